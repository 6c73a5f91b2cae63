"""Talking to the other processes of torch.distributed's default group. Alone, a process talks to itself."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from pt2e_quant.base.errors import QuantizationError

Value = TypeVar("Value")

_LARGEST_TO_PICKLE = 2**16  # elements
_withdrawals: list[None] = []  # torch.compile can read a list, but not a context variable


@contextmanager
def this_rank_only() -> Iterator[None]:
    """Calibrate, prune or train in here without the other processes of torch.distributed."""
    _withdrawals.append(None)
    try:
        yield
    finally:
        _withdrawals.pop()


def count() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() and not _withdrawals else 1


def gathered(value: Value) -> list[Value]:
    """Return every rank's value, in the order of the ranks. Values are pickled, so keep their tensors on the CPU."""
    if count() == 1:
        return [value]
    values: list[Any] = [None] * count()
    dist.all_gather_object(values, value)
    return values


@contextmanager
def failing_together() -> Iterator[None]:
    """If the block raises on one rank, raise on all, rather than leave the others waiting. It must not communicate."""
    try:
        yield
    except Exception as error:
        gathered(f"{error}" or type(error).__name__)
        raise
    for rank, message in enumerate(gathered("")):
        if message:
            raise QuantizationError(f"On rank {rank}: {message}")


def dealt(own: int) -> tuple[list[int], int]:
    """Number all ranks' batches as if they had been dealt in turn. Return this rank's numbers, and the total."""
    turns = sorted((turn, rank) for rank, batches in enumerate(gathered(own)) for turn in range(batches))
    own_rank = dist.get_rank() if count() > 1 else 0
    return [number for number, (_, rank) in enumerate(turns) if rank == own_rank], len(turns)


def combined(parts: dict[Hashable, Tensor], *, maxima: bool = False) -> dict[Hashable, Tensor]:
    """Return each name's sum, or its maximum, over the ranks that have it. The parts are used up."""
    if count() == 1:
        return parts
    offers = {
        name: (part.device.type, part.cpu() if maxima or part.numel() <= _LARGEST_TO_PICKLE else part.to("meta"))
        for name, part in parts.items()
    }
    totals: dict[Hashable, Tensor] = {}
    for name, (device, part) in (offer for each in gathered(offers) for offer in each.items()):
        if not part.is_meta:
            combine = torch.maximum if maxima else torch.add
            totals[name] = combine(totals[name], part.to(device)) if name in totals else part.to(device)
        elif name not in totals:
            totals[name] = (parts[name] if name in parts else torch.zeros_like(part, device=device)).contiguous()
            dist.all_reduce(totals[name])
    return totals


def widest(low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
    """Return the range that holds every rank's."""
    if count() == 1:
        return low, high
    both = torch.stack([-low, high])
    dist.all_reduce(both, dist.ReduceOp.MAX)
    return -both[0], both[1]


def mean(x: Tensor) -> Tensor:
    if count() == 1:
        return x
    share = x / count()
    dist.all_reduce(share)
    return share


def whole(tensor: Tensor) -> Tensor:
    """Return a tensor that may be sharded, as FSDP2's parameters are, in full."""
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
