"""Triton kernels for NVIDIA GPUs, as torch ops. Only `load` imports Triton."""

from pt2e_quant.kernels.cuda.library import NAMESPACE, Epilogue, Prologue, load

__all__ = ["NAMESPACE", "Epilogue", "Prologue", "load"]
