"""Keeps only a part of a float model in memory. The rest stays in its checkpoint, which is mapped."""

import copy
import ctypes
import gc
import mmap
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from pt2e_quant.base.torch_internals import make_wrapper_tensor, pytree
from pt2e_quant.graph.modules import held_as

Module = TypeVar("Module", bound=nn.Module)

_MADV_PAGEOUT = 21  # unlike MADV_DONTNEED, it never loses a value
_MOST_GARBAGE = 100 << 20  # bytes of weights between two collections
_libc = ctypes.CDLL(None) if sys.platform == "linux" else None


def unwritten(module: Module, dtype: torch.dtype | None, device: torch.device) -> Module:
    """Copy a module for tracing alone. Parameters of another dtype or device get memory that is never touched."""

    def stand_in(tensor: Tensor) -> Tensor:
        wanted = _dtype_for(tensor, dtype)
        if not isinstance(tensor, nn.Parameter):
            return read(tensor, dtype, device)
        if isinstance(tensor, _Joined):
            return torch.empty(tensor.shape, dtype=wanted, device=device)
        fits = (tensor.dtype, tensor.device) == (wanted, device)
        return tensor.detach() if fits else torch.empty_like(tensor, dtype=wanted, device=device)

    return with_tensors(module, stand_in)


def with_tensors(module: Module, replace: Callable[[Tensor], Tensor]) -> Module:
    """Copy a module, with `replace(tensor)` in the place of each parameter and buffer."""
    tensors = (*module.parameters(), *module.buffers())
    return copy.deepcopy(module, {id(each): held_as(each, replace(each)) for each in tensors})


def read(tensor: Tensor, dtype: torch.dtype | None, device: torch.device, *, once: bool = False) -> Tensor:
    """Return a tensor in `dtype`, if it is a float, on a device. A copy frees the memory of a file that is mapped.

    With `once`, a mapped tensor is copied even if nothing changes.
    """
    garbage.collect()
    if isinstance(tensor, _Joined):
        return tensor.join([read(part, dtype, device, once=True) for part in tensor.parts])
    is_mapped = _is_mapped(tensor)
    result = tensor.detach().to(device, _dtype_for(tensor, dtype), copy=once and is_mapped)
    if is_mapped and _libc and result.data_ptr() != tensor.data_ptr():
        start, offset = tensor.data_ptr(), tensor.data_ptr() % mmap.PAGESIZE
        _libc.madvise(*map(ctypes.c_size_t, (start - offset, tensor.nbytes + offset)), _MADV_PAGEOUT)
    return result


class JoiningLater(TorchFunctionMode):
    """Puts off stacking and concatenating mapped tensors, such as a checkpoint's experts, until they are read."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (
            function in (torch.stack, torch.cat)
            and args
            and all(isinstance(x, _Joined) or _is_mapped(x) for x in args[0])
        ):
            rest, options = args[1:], kwargs or {}
            return _Joined(lambda parts: function(parts, *rest, **options), list(args[0]))
        return function(*args, **kwargs or {})


class _Joined(Tensor):
    def __new__(cls, join: Callable[[list[Tensor]], Tensor], parts: list[Tensor]) -> Any:
        like = join([torch.empty(part.shape, dtype=part.dtype, device="meta") for part in parts])
        return make_wrapper_tensor(cls, like.shape, like.stride(), like.dtype, parts[0].device)

    def __init__(self, join: Callable[[list[Tensor]], Tensor], parts: list[Tensor]) -> None:
        self.join, self.parts = join, parts

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if op is torch.ops.aten.detach.default:
            return cls(args[0].join, args[0].parts)
        args, kwargs = pytree.tree_map_only(cls, lambda each: read(each, None, each.device), (args, kwargs or {}))
        return op(*args, **kwargs)


class _Garbage:
    """Graphs are cycles, which keep their weights until Python collects them. It counts objects, and not bytes."""

    def __init__(self) -> None:
        self._bytes = 0

    def expect(self, module: nn.Module) -> None:
        self._bytes += sum(each.nbytes for each in (*module.parameters(), *module.buffers()))

    def collect(self) -> None:
        if self._bytes > _MOST_GARBAGE:
            self._bytes = 0
            gc.collect()
            if trim := getattr(_libc, "malloc_trim", None):  # glibc's
                trim(0)


garbage = _Garbage()


def _is_mapped(tensor: Tensor) -> bool:
    """torch can resize all memory that it allocated itself."""
    return tensor.is_cpu and type(tensor) in (Tensor, nn.Parameter) and not tensor.untyped_storage().resizable()


def _dtype_for(tensor: Tensor, dtype: torch.dtype | None) -> torch.dtype:
    return dtype if dtype is not None and tensor.is_floating_point() else tensor.dtype
