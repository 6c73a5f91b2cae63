"""Runs a recording in this process: its native steps in C++, and the calls of torch between them from here."""

import ctypes
import functools
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from pt2e_quant.base.torch_internals import schema
from pt2e_quant.kernels.x86 import library
from pt2e_quant.kernels.x86.encoding import Encoding, Part
from pt2e_quant.kernels.x86.recording import Place, Recording, Role, Step

Owners = list[Any]  # for each block the tensor that it is, in one run. The arena comes first.

_HUGE_PAGE, _MADV_COLLAPSE = 2 << 20, 25


class Tape:
    """Holds the constants' addresses, and nothing that a run changes, so threads may share it."""

    def __init__(self, recording: Recording, after_step: Callable[[], object] | None = None) -> None:
        self._library, self._encoding = _typed_library(), Encoding(recording, step_by_step=after_step is not None)
        self._after_step = after_step
        number = self._encoding.block
        self.arena_bytes = self._encoding.arena_bytes
        self._wholes = {p.block: p for p in (*recording.inputs, *(p for s in recording.steps for p in s.writes()))}
        self._inputs = [number(place.block) for place in recording.inputs]
        self._fresh = [(number(block), block.nbytes) for block in self._encoding.fresh]
        self._parts = [(self._runner(part), part.finished) for part in self._encoding.parts]
        self._outputs = list(map(self._getter, recording.outputs))
        self._table = _words(self._encoding.table())
        addresses = [None if b.storage is None else b.storage.data_ptr() for b in self._encoding.blocks]
        self._addresses = (ctypes.c_void_p * (len(addresses) + 1))(None, *addresses)
        _gather_in_huge_pages([b.storage for b in self._encoding.blocks if b.storage is not None])
        self._handle = self._library.pt2e_quant_new_tape(self._table, len(self._table), self._addresses)
        weakref.finalize(self, self._library.pt2e_quant_delete_tape, self._handle).atexit = False

    def __call__(self, inputs: Sequence[Tensor], arena: Tensor) -> list[Tensor] | None:
        """Return None if a kernel has failed, or if torch has given another shape than the recorded one."""
        addresses = type(self._addresses).from_buffer_copy(self._addresses)
        owners: Owners = [None] * len(addresses)
        fresh = [(block, new_memory(nbytes)) for block, nbytes in self._fresh]
        for block, tensor in ((0, arena), *zip(self._inputs, inputs, strict=True), *fresh):
            owners[block], addresses[block] = tensor, tensor.data_ptr()
        for run, finished in self._parts:
            if not run(self._handle, owners, addresses):
                return None
            for block in finished:
                owners[block] = None
            if self._after_step:
                self._after_step()
        return [get(owners) for get in self._outputs]

    def _runner(self, part: Part) -> Callable[[int, Owners, Any], bool]:
        if not part.words:
            return self._torch_runner(part.steps[0])
        run, words, size = self._library.pt2e_quant_run_tape, _words(part.words), len(part.words)
        return lambda handle, _, addresses: run(handle, words, size, addresses)

    def _torch_runner(self, step: Step) -> Callable[[int, Owners, Any], bool]:
        op, parameters = step.op, schema(step.op)  # type: ignore[arg-type]
        args = [self._getter(step.arguments[each.name]) for each in parameters.arguments if not each.kwarg_only]
        kwargs = {each.name: self._getter(step.arguments[each.name]) for each in parameters.arguments[len(args) :]}
        places = [
            (index, place, self._encoding.block(place.block)) for index, place in enumerate(step.results) if place
        ]

        def run(_: int, owners: Owners, addresses: Any) -> bool:
            results = op(*[get(owners) for get in args], **{name: get(owners) for name, get in kwargs.items()})  # type: ignore[misc]
            for index, place, block in places:
                result = results if isinstance(results, Tensor) else results[index]
                if result.shape != place.shape or result.dtype != place.dtype:
                    return False
                if result.stride() != place.strides:
                    result = result.new_empty_strided(place.shape, place.strides).copy_(result)
                owners[block], addresses[block] = result, result.data_ptr()
            return True

        return run

    def _getter(self, argument: Any) -> Callable[[Owners], Any]:
        """Return a function that gives an argument in a run."""
        if type(argument) is list and Place in map(type, argument):
            getters = list(map(self._getter, argument))
            return lambda owners: [get(owners) for get in getters]
        if type(argument) is not Place:
            return lambda _: argument
        if isinstance(argument.block.storage, UntypedStorage):
            constant = argument.over(argument.block.storage)
            return lambda _: constant
        block, offset = self._encoding.address(argument)
        if argument.block.role in (Role.INPUT, Role.RETURNED) and argument == self._wholes[argument.block]:
            return lambda owners: owners[block]
        start = offset - argument.offset

        def view(owners: Owners) -> Tensor:
            owner = owners[block]
            return argument.over(owner.untyped_storage(), start + owner.storage_offset() * owner.itemsize)

        return view


def new_memory(nbytes: int) -> Tensor:
    memory = torch.empty(nbytes, dtype=torch.uint8, device="cpu")
    _typed_library().pt2e_quant_prefer_huge_pages(memory.data_ptr(), nbytes)
    return memory


def _gather_in_huge_pages(constants: list[UntypedStorage]) -> None:
    """Ask Linux for huge pages where weights lie densely, as in a package. No address changes, and it may refuse."""
    if sys.platform != "linux":
        return
    filled = Counter[int]()
    for start, end in ((each.data_ptr(), each.data_ptr() + each.nbytes()) for each in constants):
        for page in range(start - start % _HUGE_PAGE, end, _HUGE_PAGE):
            filled[page] += min(end, page + _HUGE_PAGE) - max(start, page)
    advise = ctypes.CDLL(None).madvise
    for page in (page for page, nbytes in filled.items() if nbytes >= _HUGE_PAGE // 8):
        advise(ctypes.c_void_p(page), ctypes.c_size_t(_HUGE_PAGE), _MADV_COLLAPSE)


def _words(words: list[int]) -> Any:
    return (ctypes.c_int64 * len(words))(*words)


@functools.cache
def _typed_library() -> ctypes.CDLL:
    loaded, pointer, integer = library.loaded(), ctypes.c_void_p, ctypes.c_int64
    for function, result, arguments in (
        (loaded.pt2e_quant_new_tape, pointer, (pointer, integer, pointer)),
        (loaded.pt2e_quant_delete_tape, None, (pointer,)),
        (loaded.pt2e_quant_run_tape, ctypes.c_bool, (pointer, pointer, integer, pointer)),
        (loaded.pt2e_quant_prefer_huge_pages, None, (pointer, integer)),
    ):
        function.restype, function.argtypes = result, arguments
    return loaded
