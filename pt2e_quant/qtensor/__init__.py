"""QTensor: a quantized tensor for eager models."""

from pt2e_quant.qtensor import gemm, reshaping, writing  # noqa: F401 - they register QTensor's ops
from pt2e_quant.qtensor.creation import quantize_tensor, quantize_weights
from pt2e_quant.qtensor.tensor import QTensor, implements

__all__ = ["QTensor", "implements", "quantize_tensor", "quantize_weights"]
