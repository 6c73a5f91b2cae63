"""Quantization-aware training.

A model is annotated as the very graph that `prepare_pt2e` would show its quantizer, and that graph is kept as the
inference graph for conversion. The graph that trains is made from it, by putting back what only training needs.
"""
