"""The code that runs on the GPU.

Inductor copies a kernel's source together with that of the functions it names. So these modules import each
other's functions by their own names, and keep to what `triton.language` has. M counts rows, N outputs and K inputs.
"""
