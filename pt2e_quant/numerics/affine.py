"""Choosing scales, quantizing and dequantizing: value = (code - zero_point) * scale."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pt2e_quant.numerics import block_scales, blocks, minifloats, tables
from pt2e_quant.numerics.blocks import Sizes
from pt2e_quant.numerics.formats import Format

SMALLEST_SCALE = 2.0**-100  # its reciprocal, and its product with another scale, stay finite
SMALLEST_DYNAMIC_SCALE = 2.0**-126  # the smallest normal number. Kernels multiply by such a scale last.
ELEMENTS_AT_ONCE = 2**17  # of a weight: larger temporaries leave the cache, and fragment the heap


class QParams(NamedTuple):
    """A float32 scale and a zero point for each block. The zero point is an integer unless it is an offset."""

    scale: Tensor
    zero_point: Tensor


def choose_qparams(
    low: Tensor,
    high: Tensor,
    format: Format,
    *,
    symmetric: bool,
    short_scale: bool = False,
    smallest: float = SMALLEST_SCALE,
) -> QParams:
    """Map each range onto a format so that zero stays exact.

    With `short_scale`, scales are rounded up to bfloat16, as kernels and files store those of groups. A block-scaled
    format has a rule of its own, which needs the ranges of all the tensor's blocks. A table is mirrored, by a negative
    scale, where its steps are then finer.
    """
    low, high = low.double().clamp(max=0), high.double().clamp(min=0)
    if format.scale_format:
        scale = block_scales.choose(torch.maximum(low.abs(), high.abs()), format)
        return QParams(scale, torch.zeros_like(scale, dtype=torch.int32))
    symmetric = symmetric or not format.is_integer
    middle = (format.max + 1 + format.min) // 2 if format.min >= 0 else 0
    below, above = middle - format.min, format.max - middle
    is_mirrored = None
    if format.table:
        upright, mirrored = (torch.maximum(ends[0] / below, ends[1] / above) for ends in ((-low, high), (high, -low)))
        scale, is_mirrored = torch.minimum(upright, mirrored), mirrored < upright
    elif not symmetric:
        scale = (high - low) / (format.max - format.min)
    elif format.bits >= 8:
        scale = torch.maximum(-low, high) / min(below, above)
    else:  # with few codes, the extra one below zero is worth using
        scale = torch.maximum(-low / below, high / max(above, 1))
    scale = torch.where(scale == 0, 1.0, scale.clamp(min=smallest)).float()
    if short_scale:
        scale = ((scale.view(torch.int32) + 0xFFFF) & -0x10000).view(torch.float32)
    if is_mirrored is not None:
        scale = torch.where(is_mirrored, -scale, scale)
    if symmetric:
        return QParams(scale, torch.full_like(scale, middle, dtype=torch.int32))
    return QParams(scale, (format.min - (low / scale).round()).clamp(format.min, format.max).to(torch.int32))


def choose_dynamic_qparams(x: Tensor, sizes: Sizes, format: Format, *, symmetric: bool) -> QParams:
    """Span each block of an activation, however small or large its values are."""
    return choose_qparams(*blocks.extremes(x, sizes), format, symmetric=symmetric, smallest=SMALLEST_DYNAMIC_SCALE)


def choose_offset_qparams(low: Tensor, high: Tensor, format: Format) -> QParams:
    """Map each range exactly onto an integer format. The zero point is a float, and zero may have no code."""
    scale = ((high.double() - low) / (format.max - format.min)).float()
    scale = torch.where(scale == 0, 1.0, scale.clamp(min=SMALLEST_SCALE))
    return QParams(scale, (format.min - low.double() / scale).float())


def quantize(x: Tensor, qparams: QParams, format: Format, sizes: Sizes) -> Tensor:
    """Round to the nearest code, ties to even, and saturate."""
    exact = torch.float64 if format.bits > 16 else torch.float32  # float32 cannot count to 2^31
    steps = blocks.split(x, sizes).to(exact) * blocks.spread(1.0 / qparams.scale.to(exact))
    if not format.is_integer:
        encoded: Tensor = _coding_of(format).encode(blocks.join(steps, x.shape), format)
        return encoded
    zero_point = blocks.spread(qparams.zero_point)
    codes = (steps + zero_point).round() if zero_point.is_floating_point() else steps.round() + zero_point
    return blocks.join(codes.clamp(format.min, format.max), x.shape).to(format.dtype)


def dequantize(codes: Tensor, qparams: QParams, format: Format, sizes: Sizes) -> Tensor:
    """Return the float32 values of codes."""
    exact = torch.float64 if format.bits > 16 else torch.float32
    steps = blocks.split(codes.to(exact) if format.is_integer else _coding_of(format).decode(codes, format), sizes)
    return blocks.join((steps - blocks.spread(qparams.zero_point)) * blocks.spread(qparams.scale), codes.shape).float()


def nearest(steps: Tensor, format: Format) -> Tensor:
    """Round to a format's values."""
    return rounder(format, steps.device)(steps)


def rounder(format: Format, device: torch.device) -> Callable[[Tensor], Tensor]:
    """Return `nearest` for a loop."""
    if format.is_integer:
        return lambda steps: steps.round().clamp_(format.min, format.max)
    if format.has_integer_values:
        return tables.rounder(format, device)
    coding = _coding_of(format)
    return lambda steps: coding.decode(coding.encode(steps, format), format)


def are_valid(scale: Tensor, format: Format) -> bool:
    return bool((scale.isfinite() & (scale != 0 if format.table else scale > 0)).all())


def quantize_in_parts(x: Tensor, qparams: QParams, format: Format, sizes: Sizes) -> Tensor:
    """Quantize a large tensor a few rows at a time, so that no float copy of it is made."""
    if x.numel() <= ELEMENTS_AT_ONCE:
        return quantize(x, qparams, format, sizes)
    block_rows = max(sizes[0], 1)
    count = max(1, ELEMENTS_AT_ONCE // (x[0].numel() * block_rows))
    codes = torch.empty(x.shape, dtype=format.dtype, device=x.device)
    for first in range(0, blocks.grid([len(x)], (block_rows,))[0], count):
        rows = slice(first * block_rows, (first + count) * block_rows)
        own = qparams if sizes[0] == -1 else QParams(*(values[first : first + count] for values in qparams))
        codes[rows] = quantize(x[rows], own, format, sizes)
    return codes


def _coding_of(format: Format) -> Any:
    return tables if format.table else minifloats
