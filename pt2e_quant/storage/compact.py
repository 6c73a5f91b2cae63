"""Smaller forms of tensors with structure: ternary codes, and matrices with 2:4 sparsity."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from pt2e_quant.base.errors import QuantizationError
from pt2e_quant.numerics.packing import TWO_OF_FOUR, pack, unpack

_POSITION = "uint3"  # an index into TWO_OF_FOUR
_POWERS = (1, 3, 9, 27, 81)
_AS_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def pack_ternary(codes: Tensor) -> Tensor:
    """Put five codes in a byte, as the digits of a number in base 3."""
    digits = F.pad(codes.flatten() + 1, (0, -codes.numel() % 5)).view(torch.uint8).view(-1, 5)
    return (digits * torch.tensor(_POWERS, dtype=torch.uint8)).sum(1, dtype=torch.uint8)


def unpack_ternary(packed: Tensor, shape: tuple[int, ...]) -> Tensor:
    if packed.dtype != torch.uint8 or packed.shape != (-(-math.prod(shape) // 5),):
        raise QuantizationError(f"its ternary codes do not fit the shape {list(shape)}. Save it again")
    digits = packed[:, None] // torch.tensor(_POWERS, dtype=torch.uint8) % 3
    return (digits.view(torch.int8).flatten()[: math.prod(shape)] - 1).view(shape)


def split_sparse(matrix: Tensor) -> tuple[Tensor, Tensor] | None:
    """Return the kept values and their packed positions, if all the other bits of a contiguous matrix are zero."""
    if matrix.dim() != 2 or matrix.shape[1] % 4 or not matrix.numel() or matrix.itemsize not in _AS_BITS:
        return None
    fours = matrix.view(_AS_BITS[matrix.itemsize]).view(-1, 4)
    if 2 * fours.count_nonzero() > fours.numel():
        return None
    masks, used = torch.tensor(TWO_OF_FOUR, dtype=torch.bool), fours != 0
    positions = torch.full((len(fours),), len(masks), dtype=torch.uint8)
    for index, mask in enumerate(masks):
        positions.masked_fill_(~(used & ~mask).any(1), index)
    if positions.max() == len(masks):
        return None
    return fours[masks[positions.int()]].view(matrix.dtype).view(len(matrix), -1), pack(positions, _POSITION)


def join_sparse(kept: Tensor, positions: Tensor) -> Tensor:
    masks = torch.tensor(TWO_OF_FOUR, dtype=torch.bool)[unpack(positions, _POSITION, (kept.numel() // 2,)).int()]
    bits = kept.view(_AS_BITS[kept.itemsize])
    return bits.new_zeros(masks.shape).masked_scatter_(masks, bits).view(kept.dtype).view(len(kept), -1)
