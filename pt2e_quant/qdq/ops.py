"""The quantize and dequantize ops: torch's standard ones, and ours for what those cannot express."""

from typing import Any

import torch
from torch import Tensor

from pt2e_quant.base import torch_internals  # noqa: F401 - defines the standard ops
from pt2e_quant.numerics import affine, blocks
from pt2e_quant.numerics.affine import QParams
from pt2e_quant.numerics.formats import as_format

standard = torch.ops.quantized_decomposed
own = torch.ops.pt2e_quant


def choose_qparams(
    x: Tensor, format: str, low: float, high: float, block: list[int], symmetric: bool
) -> tuple[Tensor, Tensor]:
    restricted = as_format(format).with_range(low, high)
    scale, zero_point = affine.choose_dynamic_qparams(x, tuple(block), restricted, symmetric=symmetric)
    return scale, zero_point


def quantize(
    x: Tensor, scale: Tensor, zero_point: Tensor, format: str, low: float, high: float, block: list[int]
) -> Tensor:
    return affine.quantize(x, QParams(scale, zero_point), as_format(format).with_range(low, high), tuple(block))


def dequantize(
    codes: Tensor,
    scale: Tensor,
    zero_point: Tensor,
    format: str,
    low: float,
    high: float,
    block: list[int],
    dtype: torch.dtype,
) -> Tensor:
    return affine.dequantize(codes, QParams(scale, zero_point), as_format(format), tuple(block)).to(dtype)


def _like_qparams(x: Tensor, format: str, low: float, high: float, block: list[int], _: bool) -> tuple[Tensor, Tensor]:
    """Tracing the arithmetic on symbolic sizes would take long."""
    grid = blocks.grid(x.shape, tuple(block))
    return x.new_empty(grid, dtype=torch.float32), x.new_empty(grid, dtype=torch.int32)


for _function, _fake in ((choose_qparams, _like_qparams), (quantize, quantize), (dequantize, dequantize)):
    torch.library.custom_op(f"pt2e_quant::{_function.__name__}", _function, mutates_args=()).register_fake(_fake)


class _Ops(frozenset[Any]):
    """Ops, and one of torchao's, which is known by its name because it exists only once torchao is imported."""

    torchaos: str

    @classmethod
    def of(cls, torchaos: str, *ops: Any) -> "_Ops":
        result = cls(ops)
        result.torchaos = torchaos
        return result

    def __contains__(self, op: object) -> bool:
        return super().__contains__(op) or getattr(op, "__name__", None) == self.torchaos


CHOOSE = _Ops.of(
    "choose_qparams_affine",
    standard.choose_qparams,
    standard.choose_qparams_symmetric,
    standard.choose_qparams_per_token_asymmetric,
    own.choose_qparams,
)
QUANTIZE = _Ops.of(
    "quantize_affine",
    standard.quantize_per_tensor,
    standard.quantize_per_channel,
    standard.quantize_per_token,
    standard.quantize_per_channel_group,
    own.quantize,
)
DEQUANTIZE = _Ops.of(
    "dequantize_affine",
    standard.dequantize_per_tensor,
    standard.dequantize_per_channel,
    standard.dequantize_per_token,
    standard.dequantize_per_channel_group,
    own.dequantize,
)
