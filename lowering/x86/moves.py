"""The ops that only move values, which a recording does with copies of its own."""

from itertools import product
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten

Moves = list[tuple[Tensor, Tensor]]  # each source, and the part of the result that it fills

COPIES = frozenset({aten.contiguous, aten.clone, aten.reshape, aten.flatten, aten.to, aten._to_copy})


def moves_of(op: Any, given: dict[str, Any], result: Any) -> Moves:
    """Return none if the op does more. A source is a view of an argument, or else a new constant."""
    moves: Moves = []
    if op in (aten.cat, aten.stack):
        sources, axis = [each for each in given["tensors"] if each.numel()], given["dim"]
        parts = result.unbind(axis) if op is aten.stack else result.split([x.shape[axis] for x in sources], axis)
        moves = list(zip(sources, parts, strict=True))
    elif op in COPIES and (result.shape == given["self"].shape or result.is_contiguous()):
        moves = [(given["self"], result.view(given["self"].shape))]
    elif op in (aten.pad, aten.constant_pad_nd) and given.get("mode", "constant") == "constant":
        moves = _padding(given["self"], given["pad"], result)
    elif op is aten.roll and given["dims"]:
        moves = _rolling(given["self"], given["shifts"], given["dims"], result)
    is_plain = all(source.dtype == result.dtype for source, _ in moves)
    return [(source, part) for source, part in moves if part.numel()] if is_plain else []


def _padding(x: Tensor, widths: list[int], result: Tensor) -> Moves:
    if min(widths, default=0) < 0:
        return []
    moves = []
    for axis, before, after in zip(reversed(range(x.dim())), widths[::2], widths[1::2], strict=False):
        first, result, last = result.split([before, x.shape[axis], after], axis)
        moves += [(_one_run_of(border), border) for border in (first, last) if border.numel()]
    return [*moves, (x, result)]


def _one_run_of(border: Tensor) -> Tensor:
    """Return a border's equal values as one run of memory, expanded."""
    run = tuple(slice(None if stride == 1 else 1) for stride in border.stride())
    return border[run].clone(memory_format=torch.contiguous_format).expand(border.shape)


def _rolling(x: Tensor, shifts: list[int], axes: list[int], result: Tensor) -> Moves:
    totals = dict.fromkeys((axis % x.dim() for axis in axes), 0)
    for shift, axis in zip(shifts, axes, strict=True):
        totals[axis % x.dim()] += shift
    moves = []
    for halves in product((0, 1), repeat=len(totals)):
        source, part = x, result
        for half, (axis, total) in zip(halves, totals.items(), strict=True):
            source = source.tensor_split([x.shape[axis] - total % x.shape[axis]], axis)[half]
            part = part.tensor_split([total % x.shape[axis]], axis)[1 - half]
        moves.append((source, part))
    return moves
