"""The ops. Each checks its arguments, takes tiles from the table and launches kernels. Importing them defines them."""

from pt2e_quant.kernels.cuda.ops import convolution, narrow, quantize, scaled

__all__ = ["convolution", "narrow", "quantize", "scaled"]
