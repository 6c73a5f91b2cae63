"""The ops. Each checks its arguments, takes tiles from the table and launches kernels. Importing them defines them."""

from pt2e_quant.kernels.cuda.ops import convolution, low_bit, quantize, scaled

__all__ = ["convolution", "low_bit", "quantize", "scaled"]
