"""C++ kernels for x86, and portable ones for other CPUs, as torch ops."""

from pt2e_quant.kernels.x86.library import instruction_set

__all__ = ["instruction_set"]
