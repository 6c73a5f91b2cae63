"""Keeps only a part of a float model in memory. The rest stays in its checkpoint, which is mapped."""

import copy
import ctypes
import mmap
import sys
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor, nn

from pt2e_quant.graph.modules import held_as

Module = TypeVar("Module", bound=nn.Module)

_MADV_PAGEOUT = 21  # unlike MADV_DONTNEED, it never loses a value


def widened(module: Module, dtype: torch.dtype | None, device: torch.device) -> Module:
    """Copy a module, with its float tensors in `dtype`, on a device. Tensors that need no change are shared."""
    return with_tensors(module, lambda tensor: read(tensor, dtype, device))


def unwritten(module: Module, dtype: torch.dtype | None, device: torch.device) -> Module:
    """Copy a module for tracing alone. Parameters that `widened` would copy get memory that is never touched."""

    def stand_in(tensor: Tensor) -> Tensor:
        wanted = _dtype_for(tensor, dtype)
        if isinstance(tensor, nn.Parameter) and (tensor.dtype, tensor.device) != (wanted, device):
            return torch.empty_like(tensor, dtype=wanted, device=device)
        return read(tensor, dtype, device)

    return with_tensors(module, stand_in)


def with_tensors(module: Module, replace: Callable[[Tensor], Tensor]) -> Module:
    """Copy a module, with `replace(tensor)` in the place of each parameter and buffer."""
    tensors = (*module.parameters(), *module.buffers())
    return copy.deepcopy(module, {id(each): held_as(each, replace(each)) for each in tensors})


def read(tensor: Tensor, dtype: torch.dtype | None, device: torch.device) -> Tensor:
    result = tensor.detach().to(device, _dtype_for(tensor, dtype))
    if (result.dtype, result.device) != (tensor.dtype, tensor.device):
        page_out(tensor)
    return result


def page_out(tensor: Tensor) -> None:
    """Tell Linux that a tensor will not be read soon. If it is mapped from a file, that frees its memory."""
    if sys.platform == "linux" and tensor.is_cpu and type(tensor) in (Tensor, nn.Parameter):
        storage = tensor.untyped_storage()
        if not storage.resizable():  # or else torch allocated it, and it would go to swap
            start, offset = tensor.data_ptr(), tensor.data_ptr() % mmap.PAGESIZE
            ctypes.CDLL(None).madvise(*map(ctypes.c_size_t, (start - offset, tensor.nbytes + offset)), _MADV_PAGEOUT)


def _dtype_for(tensor: Tensor, dtype: torch.dtype | None) -> torch.dtype:
    return dtype if dtype is not None and tensor.is_floating_point() else tensor.dtype
