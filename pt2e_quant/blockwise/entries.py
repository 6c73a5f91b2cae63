"""Traces a submodule for each kind of call that it gets, and checks the graphs against it."""

from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.export import Dim

from pt2e_quant.base.errors import PartError
from pt2e_quant.blockwise import repeats
from pt2e_quant.flow.batches import Call, copied
from pt2e_quant.flow.tracing import failures, shapes
from pt2e_quant.graph import relations
from pt2e_quant.graph.modules import written_buffers
from pt2e_quant.graph.nodes import value
from pt2e_quant.parts.capture import Recorded
from pt2e_quant.parts.entry import Entry, Member, SideBySide
from pt2e_quant.parts.interface import Arguments
from pt2e_quant.parts.structure import Structure, flatten

_MOST_ENTRIES = 8


class Traced(NamedTuple):
    member: Member
    entry: Entry
    example: Sequence[Tensor]


class Tracer:
    def __init__(self, *, dynamic: bool) -> None:
        self._repeats, self._dynamic = repeats.Repeats(), dynamic

    @torch.no_grad()
    def trace(
        self, member: Member, calls: Sequence[Recorded], load: Callable[[Recorded], Arguments]
    ) -> Iterator[Traced]:
        """Yield entries that serve all calls. Each is for calls that those before it would get wrong, or refuse."""
        waiting = sorted(calls, key=lambda call: (-len(flatten(call.arguments)[1]), _ones(call).count(True)))
        for _ in range(_MOST_ENTRIES):
            first, *waiting = waiting
            traced = self._trace(member, load(first))
            tensors = [name for name, given in first.arguments.items() if isinstance(given, Tensor)]
            optional = _left_out(tensors, waiting)
            entry = replace(traced.entry, optional=sorted(optional))
            # Export never sees what the code does for a size of 1, or for None.
            cases = {_case(call): call for call in waiting if entry.inputs_for(call.arguments) is not None}
            cases.pop(_case(first), None)
            wrong = {case: call for case, call in cases.items() if not _agrees(member, entry, load(call))}
            proven = _left_out(optional, cases.values()) - _left_out(optional, wrong.values())
            entry = replace(entry, optional=sorted(proven))
            waiting = [call for call in waiting if _case(call) in wrong or entry.inputs_for(call.arguments) is None]
            yield traced._replace(entry=entry)
            if not waiting:
                return
        raise PartError(f"its calls need more than {_MOST_ENTRIES} graphs, for their constants or their sizes")

    def join(self, parts: Sequence[Traced]) -> list[Entry]:
        """Put entries side by side in one graph."""
        if len(parts) == 1:
            return [parts[0].entry]
        example = [tensor for part in parts for tensor in part.example]
        graph = repeats.export(SideBySide([part.member for part in parts]), example, self._axes(example))
        inputs = pairwise(accumulate((len(part.entry.inputs) for part in parts), initial=0))
        outputs = pairwise(accumulate((len(part.entry.outputs) for part in parts), initial=0))
        return [
            replace(part.entry, graph=graph, inputs=range(*taken), outputs=range(*given))
            for part, taken, given in zip(parts, inputs, outputs, strict=True)
        ]

    def _trace(self, member: Member, arguments: Arguments) -> Traced:
        takes, tensors = flatten(arguments)
        if not tensors:
            raise PartError("it takes no tensor")
        member = member._replace(takes=takes)
        for example in self._larger(member, tensors):
            try:
                traced = self._export(member, example)
            except PartError:
                continue
            if traced.entry.inputs_for(arguments) is not None and _agrees(member, traced.entry, arguments):
                return traced
        return self._export(member, tensors)

    def _larger(self, member: Member, tensors: list[Tensor]) -> Iterator[Sequence[Tensor]]:
        """Export fixes each size that is 1 in its example."""
        if self._dynamic and 1 in tensors[0].shape:
            example = shapes.Example(member.module, Call(tuple(tensors), {}))
            example.declare(True)
            yield from (example.resized(sizes).args for sizes in example.sizes_to_try() if sizes)

    def _export(self, member: Member, example: Sequence[Tensor]) -> Traced:
        results: list[tuple[Structure, int]] = []

        def forward(_: Any, *tensors: Tensor) -> list[Tensor]:
            gives, outputs = flatten(member.result(tensors))
            results.append((gives, len(outputs)))
            return outputs

        try:
            with failures.quietly():
                graph = self._repeats.trace(member.name, member.module, forward, example, self._axes(example))
        except (PartError, MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            raise PartError(f"it does not export ({failures.gist(error, 1)})") from error
        if written := written_buffers(graph):
            raise PartError(f"it writes to '{written[0]}', and other code would not see that")
        gives, count = results[0]
        sizes: Iterable[Any] = (size for node in graph.graph.find_nodes(op="placeholder") for size in value(node).shape)
        is_known = relations.are_complete([size for size in sizes if isinstance(size, torch.SymInt)])
        entry = Entry(graph, member.takes, gives, range(len(example)), range(count), needs_torchs_guard=not is_known)
        return Traced(member, entry, example)

    def _axes(self, example: Sequence[Tensor]) -> list[Any]:
        sizes = [each.shape if self._dynamic else () for each in example]
        return [{axis: Dim.AUTO for axis, size in enumerate(shape) if size > 1} or None for shape in sizes]


def _left_out(names: Collection[str], calls: Iterable[Recorded]) -> set[str]:
    return {name for call in calls for name in names if call.arguments.get(name) is None}


def _ones(call: Recorded) -> tuple[bool, ...]:
    return tuple(size < 2 for tensor in flatten(call.arguments)[1] for size in tensor.shape)


def _case(call: Recorded) -> Hashable:
    return flatten(call.arguments)[0], _ones(call)


def _agrees(member: Member, entry: Entry, arguments: Arguments) -> bool:
    if member.interface.row_axes is not None:
        return True
    structure, tensors = flatten(arguments)
    expected = flatten(member.interface.call(member.module, structure.filled(copied(tensors))))
    try:
        actual = flatten(entry.run(entry.inputs_for(structure.filled(copied(tensors))) or ()))
    except (RuntimeError, IndexError):
        return False
    return actual[0] == expected[0] and all(map(_is_close, actual[1], expected[1]))


def _is_close(actual: Tensor, expected: Tensor) -> bool:
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return False
    if not (expected.is_floating_point() and expected.numel()):
        return torch.equal(actual, expected)
    share = max(1e-4, 2 * torch.finfo(expected.dtype).eps)
    typical = float(expected.abs().nan_to_num().clamp(max=1e4).mean())
    return torch.allclose(actual, expected, rtol=share, atol=share * typical, equal_nan=True)
