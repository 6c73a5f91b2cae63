"""A list of kernel calls on fixed memory, which runs with no Python between them."""

import ctypes
import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pt2e_quant.kernels.x86 import library

DTYPES = (torch.float32, torch.bfloat16, torch.int64)  # of `add_rowwise`, which computes in float32
_MOST_AXES = 6
_Sizes = ctypes.c_int64 * _MOST_AXES


# drivers/rowwise.h has the same structures.
class _Operand(ctypes.Structure):
    _fields_ = (*((name, ctypes.c_int64) for name in ("data", "type", "size", "stride")), ("strides", _Sizes))


class _Rowwise(ctypes.Structure):
    _fields_ = (("axes", ctypes.c_int64), ("sizes", _Sizes), *((name, _Operand) for name in ("output", "a", "b")))


class _Gather(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_int64) for name in ("output", "table", "indices", "count", "rows", "row_bytes", "wraps")
    )


class Calls:
    """Keeps the calls' tensors alive. The methods that add a call return False if they cannot, and run nothing."""

    def __init__(self) -> None:
        self._library = _typed_library()
        self._handle = ctypes.c_void_p(self._library.pt2e_quant_new_calls())
        self._operands: list[Any] = []
        weakref.finalize(self, self._library.pt2e_quant_delete_calls, self._handle).atexit = False

    def __len__(self) -> int:
        return len(self._operands)

    def add_op(self, call: Callable[[], Tensor], output: Tensor) -> bool:
        """Add a call of one x86 op. `output` is laid out as its result is, and takes that result's place."""
        is_recorded = False
        self._library.pt2e_quant_begin_recording(ctypes.c_void_p(output.data_ptr()))
        try:
            is_recorded = call().data_ptr() == output.data_ptr()
        finally:
            is_recorded = self._library.pt2e_quant_end_recording(self._handle if is_recorded else None)
        if is_recorded:
            self._operands.append((call, output))
        return is_recorded

    def add_rowwise(self, function: str, output: Tensor, a: Tensor, b: Tensor) -> bool:
        """Add a function of drivers/rowwise.cpp for each row. The tensors must have the same leading sizes."""
        tensors, axes = (output, a, b), [axis for axis, size in enumerate(output.shape[:-1]) if size > 1]
        if len(axes) > _MOST_AXES or not all(each.dtype in DTYPES and each.dim() and each.numel() for each in tensors):
            return False
        assert output.shape[:-1] == a.shape[:-1]
        assert a.shape == b.shape
        operands = [
            _Operand(x.data_ptr(), DTYPES.index(x.dtype), x.shape[-1], x.stride(-1), _Sizes(*map(x.stride, axes)))
            for x in tensors
        ]
        rowwise = _Rowwise(len(axes), _Sizes(*map(output.size, axes)), *operands)
        is_known: bool = self._library.pt2e_quant_add_rowwise(self._handle, function.encode(), ctypes.byref(rowwise))
        if is_known:
            self._operands.append(tensors)
        return is_known

    def add_gather(self, output: Tensor, table: Tensor, indices: Tensor, *, wraps: bool) -> bool:
        """Add `table[indices]`. A negative index fails the call, unless it `wraps`."""
        tensors = output, table, indices
        if indices.dtype != torch.int64 or not all(each.is_contiguous() and each.numel() for each in tensors):
            return False
        assert (output.dtype, output.shape) == (table.dtype, indices.shape + table.shape[1:])
        gather = _Gather(*map(Tensor.data_ptr, tensors), indices.numel(), len(table), table[0].nbytes, wraps)
        self._library.pt2e_quant_add_gather(self._handle, ctypes.byref(gather))
        self._operands.append(tensors)
        return True

    def __call__(self) -> bool:
        """Run the calls, and say whether all have succeeded."""
        return self._library.pt2e_quant_run_calls(self._handle)


@functools.cache
def _typed_library() -> ctypes.CDLL:
    loaded = library.loaded()
    loaded.pt2e_quant_new_calls.restype = ctypes.c_void_p
    for function in (loaded.pt2e_quant_end_recording, loaded.pt2e_quant_add_rowwise, loaded.pt2e_quant_run_calls):
        function.restype = ctypes.c_bool
    return loaded
