"""QTensor: a quantized tensor for eager models."""

# Importing these registers QTensor's ops.
from pt2e_quant.qtensor import attention, gemm, reshaping, shortcuts, stacks, writing  # noqa: F401
from pt2e_quant.qtensor.creation import dequantize_weights, quantize_tensor, quantize_weights
from pt2e_quant.qtensor.tensor import QTensor, implements

__all__ = ["QTensor", "dequantize_weights", "implements", "quantize_tensor", "quantize_weights"]
