"""Loads the ops, and names the arguments that they share."""

import importlib
from typing import Any, NamedTuple

import torch

from pt2e_quant.base.errors import QuantizationError

NAMESPACE = "pt2e_quant_cuda"
EPILOGUE_SCHEMA = (
    "Tensor? bias, Tensor? residual, str activation, float slope, float? low, float? high, Tensor? requantize"
)
PROLOGUE_SCHEMA = 'str prologue="none", Tensor? factor=None, float epsilon=0.0'


class Prologue(NamedTuple):
    """What an op does to its input first, in float32. A graph has a node for the tensor."""

    prologue: str = "none"  # "rms_norm", "scale" or, for a gate, one of Epilogue's activations
    factor: Any = None  # multiplies the result: shaped as the input for a gate, and a vector otherwise
    epsilon: float = 0.0  # of the norm


class Epilogue(NamedTuple):
    """What every product does to its result, in the order in which they are applied. A graph has nodes for tensors."""

    bias: Any = None  # [outputs]
    residual: Any = None  # floats, shaped as the result
    activation: str = "none"  # an ATen op's name, or "gelu_tanh"
    slope: float = 0.0  # of leaky_relu
    low: float | None = None
    high: float | None = None
    requantize: Any = None  # from `packing.rounding`. With it, the result is int8.

    @property
    def is_light(self) -> bool:
        return self.residual is None and self.activation == "none"


def load() -> Any:
    """Define the ops, and return their namespace."""
    try:
        importlib.import_module("triton")
    except ImportError as error:
        raise QuantizationError(
            "The CUDA backend needs Triton. Install it with: pip install 'pt2e_quant[cuda]'"
        ) from error
    importlib.import_module("pt2e_quant.kernels.cuda.ops")
    return getattr(torch.ops, NAMESPACE)
