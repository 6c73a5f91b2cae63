"""Spells a recording in the 64-bit words that binding/tape.h reads."""

import struct
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any, NamedTuple

import torch

from pt2e_quant.kernels.x86 import schemas
from pt2e_quant.kernels.x86.recording import Block, Place, Recording, Role, Step

DTYPES = (
    *(torch.float32, torch.float64, torch.float16, torch.bfloat16),
    *(torch.uint8, torch.int8, torch.uint16, torch.int16, torch.int32, torch.int64, torch.bool),
)
_COPY = -1
_OPS = {name: (number, schemas.parameters(name)) for number, name in enumerate(schemas.ARGUMENTS)}


class Part(NamedTuple):
    """Native steps in a row, or one call of torch."""

    steps: list[Step]
    words: list[int]  # of native steps
    finished: list[int]  # the blocks from torch that nothing reads afterwards


class Encoding:
    """Numbers a recording's blocks and tensors. Block 0 is the arena."""

    def __init__(self, recording: Recording, *, step_by_step: bool = False) -> None:
        self._offsets, self.arena_bytes = recording.plan_arena()
        self.blocks: dict[Block, int] = {}
        self.places: dict[Place, int] = {}
        self.fresh = list({p.block: None for p in recording.outputs if p.block.role is Role.FRESH})
        kept = {place.block for place in recording.outputs}
        ends = {b: last for b, (_, last) in recording.lifetimes().items() if b.role is Role.RETURNED and b not in kept}
        self.parts = []
        for group in _grouped(recording.steps, step_by_step):
            steps = [step for _, step in group]
            words = [word for step in steps if step.is_native for word in listed(self._native(step))]
            finished = [self.block(block) for block, last in ends.items() if group[0][0] <= last <= group[-1][0]]
            self.parts.append(Part(steps, words, finished))

    def block(self, block: Block) -> int:
        return 0 if block.role is Role.SCRATCH else self.blocks.setdefault(block, len(self.blocks) + 1)

    def address(self, place: Place) -> tuple[int, int]:
        return self.block(place.block), self._offsets.get(place.block, 0) + place.offset

    def place(self, place: Place) -> int:
        self.block(place.block)
        return self.places.setdefault(place, len(self.places))

    def table(self) -> list[int]:
        """Describe the tensors that have been given a number."""
        rows = ((*self.address(p), DTYPES.index(p.dtype), *listed(p.shape), *listed(p.strides)) for p in self.places)
        return [word for row in rows for word in row]

    def _native(self, step: Step) -> list[int]:
        (target,) = step.writes()
        if step.op is None:
            source = step.arguments["source"]
            return [_COPY, *self.address(target), *self.address(source), *_copy_layout(target, source)]
        number, parameters = _OPS[step.op.overloadpacket.__name__]
        arguments = (word for kind, name in parameters for word in self._argument(kind, step.arguments[name]))
        return [number, *self.address(target), target.nbytes, *arguments]

    def _argument(self, kind: str, given: Any) -> list[int]:
        if kind.endswith("[]"):
            return listed(word for each in given for word in self._argument(kind[:-2], each))
        if kind.endswith("?"):
            return [0] if given is None else [1, *self._argument(kind[:-1], given)]
        if kind == "float":
            return list(struct.unpack("q", struct.pack("d", given)))
        return text(given) if kind == "str" else [self.place(given) if kind == "Tensor" else int(given)]


def listed(words: Iterable[int]) -> list[int]:
    words = list(words)
    return [len(words), *words]


def text(string: str) -> list[int]:
    encoded = string.encode()
    return listed(memoryview(encoded + bytes(8 - len(encoded) % 8)).cast("q"))


def _grouped(steps: list[Step], step_by_step: bool) -> Iterator[list[tuple[int, Step]]]:
    groups = groupby(enumerate(steps), lambda pair: (pair[1].is_native and not step_by_step) or str(pair[0]))
    return (list(group) for _, group in groups)


def _copy_layout(target: Place, source: Place) -> list[int]:
    """Return the element's width, and the axes in the order of the target's memory."""
    width = target.dtype.itemsize
    axes = sorted(zip(target.shape, source.strides, target.strides, strict=True), key=lambda axis: -axis[2])
    return [width, *listed(word for size, origin, to in axes for word in (size, origin * width, to * width))]
