"""Blocks: the parts of a tensor that share one scale.

A block gives a size per axis, where -1 is the whole axis. `...` stands for any number of whole axes, and
None for the whole tensor. The scales of a tensor form a grid with the tensor's rank.
"""

from collections.abc import Sequence
from types import EllipsisType

import torch
import torch.nn.functional as F
from torch import Tensor

from pt2e_quant.base.errors import QuantizationError
from pt2e_quant.numerics.formats import Format

Block = tuple[int | EllipsisType, ...] | None
Sizes = tuple[int, ...]  # a resolved block: one size per axis


def as_block(block: Sequence[int | EllipsisType] | None) -> Block:
    """Check a user's block."""
    if block is None:
        return None
    valid = isinstance(block, Sequence) and all(s is ... or (type(s) is int and (s > 0 or s == -1)) for s in block)
    if not valid or list(block).count(...) > 1:
        raise QuantizationError(f"A block is a tuple of positive sizes, or -1 for a whole axis, but got {block!r}.")
    return None if all(size in (-1, ...) for size in block) else tuple(block)


def for_format(block: Sequence[int | EllipsisType] | None, format: Format, rank: int = 2) -> Block:
    """Check a user's block. That of a block-scaled format runs along one axis, by default the last."""
    if not format.group_size:
        return as_block(block)
    own = (*[1] * (rank - 1), format.group_size)
    checked = own if block is None else as_block(block)
    if not rank or checked is None or [size for size in checked if size != 1] != [format.group_size]:
        raise QuantizationError(
            f"{format} has blocks of {format.group_size} values along one axis, such as (1, {format.group_size}), but "
            f"got {block if rank else 'a tensor without axes'}. For other blocks, use '{format.elements}'."
        )
    return checked


def per_channel(axis: int) -> Block:
    """Return the block with one scale for each index of an axis, at any rank."""
    return (*[-1] * axis, 1, ...) if axis >= 0 else (..., 1, *[-1] * (-axis - 1))


def group_size(block: Block) -> int:
    """Return the longest run that a block cuts an axis into, or 0 if it has only single indices and whole axes."""
    return max((size for size in block or () if isinstance(size, int) and size > 1), default=0)


def resolve(block: Block, rank: int, *, weight: bool = False) -> Sizes:
    """Give a block one size per axis.

    A block that is too short is extended as its tensor would be flattened to a matrix: a weight's trailing axes
    are whole, and an activation's leading axes have size 1. So (1, -1) is per output channel for any weight,
    and per token for any activation.
    """
    if block is None:
        return (-1,) * rank
    sizes = tuple(size for size in block if not isinstance(size, EllipsisType))
    missing = rank - len(sizes)
    if missing < 0 and ... not in block:
        kept, dropped = (sizes[:rank], sizes[rank:]) if weight else (sizes[-missing:], sizes[:-missing])
        if set(dropped) == {-1 if weight else 1}:
            return kept
    if missing < 0:
        raise QuantizationError(f"The block {block} has more axes than its tensor, which has {rank}. Shorten it.")
    if ... in block or weight:
        position = block.index(...) if ... in block else len(sizes)
        return (*sizes[:position], *[-1] * missing, *sizes[position:])
    return (*[1] * missing, *sizes)


def grid(shape: Sequence[int], sizes: Sizes) -> tuple[int, ...]:
    """Return the shape of a tensor's scales."""
    return tuple(1 if size == -1 else (length + size - 1) // size for length, size in zip(shape, sizes, strict=True))


def channel_axis(sizes: Sizes) -> int | None:
    """Return the axis if the block has one scale for each index of a single axis."""
    return sizes.index(1) if sizes.count(1) == 1 and sizes.count(-1) == len(sizes) - 1 else None


def split(x: Tensor, sizes: Sizes, fill: float = 0.0) -> Tensor:
    """View each axis as [blocks, size]. A short last block is padded with `fill`."""
    counts = grid(x.shape, sizes)
    extents = [length if size == -1 else size for length, size in zip(x.shape, sizes, strict=True)]
    shortfalls = [
        count * size - length if size > 1 else 0 for length, size, count in zip(x.shape, sizes, counts, strict=True)
    ]
    if any(shortfalls):
        x = F.pad(x, [side for shortfall in reversed(shortfalls) for side in (0, shortfall)], value=fill)
    return x.reshape([n for pair in zip(counts, extents, strict=True) for n in pair])


def join(blocks: Tensor, shape: Sequence[int]) -> Tensor:
    """Undo `split`."""
    whole = blocks.reshape([blocks.shape[2 * axis] * blocks.shape[2 * axis + 1] for axis in range(len(shape))])
    whole = whole.contiguous()
    if tuple(whole.shape) == tuple(shape):
        return whole
    # Given a slice, Inductor's CPU code would loop over the whole blocks alone, and leave the short one unwritten.
    return whole.as_strided(shape, whole.stride()).contiguous()


def spread(per_block: Tensor) -> Tensor:
    """Shape a grid of values so that it broadcasts over the result of `split`."""
    return per_block.reshape([n for count in per_block.shape for n in (count, 1)])


def for_each_row(per_block: Tensor, size: int, rows: int) -> Tensor:
    """Repeat a grid's rows, so that there is one for each row of the tensor."""
    return per_block if size == 1 else per_block.repeat_interleave(rows if size == -1 else size, dim=0)[:rows]


def inner_axes(rank: int) -> list[int]:
    """Return the axes of the result of `split` that run within a block."""
    return list(range(1, 2 * rank, 2))


def extremes(x: Tensor, sizes: Sizes, *, with_zero: bool = True) -> tuple[Tensor, Tensor]:
    """Return each block's range as float32, by default widened to hold zero."""
    if any(isinstance(size, int) and size == 0 for size in x.shape):  # a traced size may depend on the data
        return (x.new_zeros(grid(x.shape, sizes), dtype=torch.float32),) * 2
    axes = inner_axes(x.dim())
    low, high = split(x, sizes, torch.inf).amin(axes).float(), split(x, sizes, -torch.inf).amax(axes).float()
    return (low.clamp(max=0), high.clamp(min=0)) if with_zero else (low, high)
