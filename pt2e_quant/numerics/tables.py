"""Rounding to, and reading from, formats whose codes index a table of values."""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor

from pt2e_quant.numerics.formats import Format

_CELLS = 512


def encode(values: Tensor, format: Format) -> Tensor:
    """Return the code of the nearest value. A tie goes to the higher one."""
    midpoints = values.new_tensor([(low + high) / 2 for low, high in pairwise(format.table)])
    return torch.bucketize(values.contiguous(), midpoints, out_int32=True, right=True).to(torch.uint8)


def decode(codes: Tensor, format: Format) -> Tensor:
    """Return the float32 values of codes."""
    table = torch.tensor(format.table, dtype=torch.float32, device=codes.device)
    return table.index_select(0, codes.flatten().int()).view(codes.shape)


def rounder(format: Format, device: torch.device) -> Callable[[Tensor], Tensor]:
    """Round to a table of bytes, five times as fast as `encode`: all values within half a unit have one code."""
    cells = decode(encode(format.min + (torch.arange(_CELLS, device=device) + 0.5) / 2, format), format)
    offset, last = cells.new_tensor(-2 * format.min), 2 * (format.max - format.min)

    def nearest(steps: Tensor) -> Tensor:
        index = torch.add(offset, steps, alpha=2).clamp_(0, last).int().bitwise_and_(_CELLS - 1)  # NaN is any integer
        return cells.index_select(0, index.flatten()).view(steps.shape)

    return nearest


def shares_to_try(format: Format, count: int) -> list[float]:
    """Return multiples of the scale that spans a block. Half of them put its peak at the table's other end."""
    upright, mirrored = (torch.linspace(0.92, 1.08, each).tolist() for each in (count - count // 2, count // 2))
    return [*upright, *(share * format.min / format.max for share in mirrored)]
