"""The quantize and dequantize ops in plain tensor arithmetic.

Inductor computes some of the standard ops wrongly and calls Python for others, so a package gets these instead.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pt2e_quant.numerics import affine, blocks
from pt2e_quant.numerics.affine import QParams
from pt2e_quant.numerics.blocks import Block
from pt2e_quant.numerics.formats import as_format
from pt2e_quant.qdq import ops
from pt2e_quant.qdq.ops import own, standard


def _on_grid(x: Tensor, scale: Any, zero_point: Any, block: Block) -> tuple[QParams, blocks.Sizes]:
    sizes = blocks.resolve(block, x.dim())
    grid = blocks.grid(x.shape, sizes)
    scale, zero_point = (
        values.reshape(grid).to(dtype) if isinstance(values, Tensor) else x.new_full(grid, values or 0, dtype=dtype)
        for values, dtype in ((scale, torch.float32), (zero_point, torch.int32))
    )
    return QParams(scale, zero_point), sizes


def _quantize(
    x: Tensor, scale: Any, zero_point: Any, low: int, high: int, dtype: torch.dtype, block: Block = None
) -> Tensor:
    qparams, sizes = _on_grid(x, scale, zero_point, block)
    return affine.quantize(x, qparams, as_format(dtype).with_range(low, high), sizes)


def _dequantize(codes: Tensor, scale: Any, zero_point: Any, block: Block, out_dtype: torch.dtype | None) -> Tensor:
    qparams, sizes = _on_grid(codes, scale, zero_point, block)
    return affine.dequantize(codes, qparams, as_format(codes.dtype), sizes).to(out_dtype or torch.float32)


def _choose(x: Tensor, block: Block, low: int, high: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    sizes, format = blocks.resolve(block, x.dim()), as_format(dtype).with_range(low, high)
    scale, zero_point = affine.choose_dynamic_qparams(x, sizes, format, symmetric=False)
    shape = scale.shape if block else (1,)
    return scale.double().reshape(shape), zero_point.long().reshape(shape)


def _dequantize_per_tensor(
    codes: Tensor, scale: Any, zero_point: Any, *_: Any, out_dtype: torch.dtype | None = None
) -> Tensor:
    return _dequantize(codes, scale, zero_point, None, out_dtype)


def _quantize_per_channel(
    x: Tensor, scale: Tensor, zero_point: Tensor, axis: int, low: int, high: int, dtype: torch.dtype
) -> Tensor:
    return _quantize(x, scale, zero_point, low, high, dtype, blocks.per_channel(axis))


def _quantize_groups(
    x: Tensor, scale: Tensor, zero_point: Tensor, low: int, high: int, dtype: torch.dtype, size: int = 128
) -> Tensor:
    return _quantize(x, scale, zero_point, low, high, dtype, (1, size))


_TOKEN = (1, -1)

DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    standard.quantize_per_tensor.default: _quantize,
    standard.quantize_per_tensor.tensor: _quantize,
    standard.quantize_per_token.default: partial(_quantize, block=_TOKEN),
    standard.quantize_per_channel.default: _quantize_per_channel,
    standard.quantize_per_channel_group.default: _quantize_groups,
    standard.dequantize_per_tensor.default: _dequantize_per_tensor,
    standard.dequantize_per_tensor.tensor: _dequantize_per_tensor,
    standard.dequantize_per_token.default: lambda x, s, z, _low, _high, _dtype, out=None: _dequantize(
        x, s, z, _TOKEN, out
    ),
    standard.dequantize_per_channel.default: lambda x, s, z, axis, *_, out_dtype=None: _dequantize(
        x, s, z, blocks.per_channel(axis), out_dtype
    ),
    standard.dequantize_per_channel_group.default: lambda x, s, z, _low, _high, _dtype, size=128, out=None: _dequantize(
        x, s, z, (1, size), out
    ),
    standard.choose_qparams.tensor: lambda x, low, high, _eps, dtype: _choose(x, None, low, high, dtype),
    standard.choose_qparams_per_token_asymmetric.default: lambda x, dtype: _choose(x, _TOKEN, -128, 127, dtype),
    own.choose_qparams.default: ops.choose_qparams,
    own.quantize.default: ops.quantize,
    own.dequantize.default: ops.dequantize,
}
