"""Talking to the other processes of torch.distributed's default group. Alone, a process talks to itself."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from pt2e_quant.errors import QuantizationError

Value = TypeVar("Value")


def count() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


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
