"""Cuts a model into a graph for each of its blocks, and a shell: one graph for all that lies around them.

A rehearsal on fake tensors shows which modules are called, and where each of their tensors comes from.
"""

import copy
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Node
from torch.overrides import TorchFunctionMode

from pt2e_quant.base.errors import ExportError
from pt2e_quant.base.torch_internals import pytree, without_computing
from pt2e_quant.blockwise import repeats
from pt2e_quant.graph import aliasing, relations
from pt2e_quant.graph.guard import DynamicSize, guard_of
from pt2e_quant.graph.nodes import shape, value


class Piece(NamedTuple):
    """A graph from tensors to a tuple of them. Each tensor has a number, and the model's inputs have the first."""

    name: str
    graph: GraphModule
    inputs: Sequence[int]
    outputs: Sequence[int]


class Pieces(NamedTuple):
    shell: Piece  # its first output is the model's
    blocks: Sequence[Piece]  # in the order of their calls
    input_count: int


@dataclass(frozen=True)
class Example:
    tensors: Sequence[Tensor]
    # The corners of the region of the dynamic sizes. Each maps the example's sizes, which are primes, to its own.
    corners: Sequence[Mapping[int, int]]
    # A block may be handed objects that hold one of the model's inputs, as a cache holds the number of past tokens.
    held: int  # that input's index
    renewed: Callable[[Any, Tensor], Any]  # makes such an object anew for that input, and returns any other as it is

    def dynamic_shapes(self, tensors: Sequence[Tensor]) -> list[Any]:
        axes = ([axis for axis, size in enumerate(each.shape) if self.is_dynamic(size)] for each in tensors)
        return [dict.fromkeys(each, torch.export.Dim.DYNAMIC) or None for each in axes]

    def is_dynamic(self, size: int) -> bool:
        return size > 0 and any(size % each == 0 for each in self.corners[0])


def cut(model: nn.Module, forward: repeats.Forward, example: Example) -> Pieces:
    """Trace `forward(model, *example.tensors)`, which gives one tensor. The model must be a copy that may be edited."""
    rehearsal = _Rehearsal(example)
    rehearsal.run(model, forward)
    known, blocks = repeats.Repeats(), []
    for call in rehearsal.calls:
        tensors = rehearsal.examples(call.inputs)
        graph = known.trace(
            call.name, call.module, partial(call.run, example), tensors, example.dynamic_shapes(tensors)
        )
        blocks.append(Piece(call.name, graph, call.inputs, call.outputs))
    pieces = Pieces(_shell(model, forward, rehearsal), blocks, len(example.tensors))
    for piece in (pieces.shell, *blocks):
        _require_joinable(piece, example)
    return pieces


def repeated_blocks(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Yield the outermost members of ModuleLists that have weights."""
    for name, child in module.named_children():
        is_member = isinstance(module, nn.ModuleList) and not isinstance(child, nn.ModuleList)
        if not is_member:
            yield from repeated_blocks(child, f"{prefix}{name}.")
        elif next(child.parameters(), None) is not None:
            yield prefix + name, child


class _Slot(NamedTuple):
    number: int


class _Template:
    """Nested values, with numbers in the place of their tensors."""

    def __init__(self, values: Any, number_of: Callable[[Tensor], int]) -> None:
        leaves, self._structure = pytree.tree_flatten(values)
        self.leaves = [_Slot(number_of(leaf)) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        self.numbers = list(dict.fromkeys(leaf.number for leaf in self.leaves if isinstance(leaf, _Slot)))

    def filled(self, tensors: dict[int, Tensor], other: Callable[[Any], Any] = lambda leaf: leaf) -> Any:
        leaves = [tensors[leaf.number] if isinstance(leaf, _Slot) else other(leaf) for leaf in self.leaves]
        return pytree.tree_unflatten(leaves, self._structure)

    def tensors_in(self, values: Any) -> dict[int, Tensor]:
        leaves = pytree.tree_leaves(values)
        if any(isinstance(leaf, torch.SymInt | torch.SymBool | torch.SymFloat) for leaf in leaves):
            raise ExportError("a block takes or gives a size as a number")
        return {slot.number: leaf for slot, leaf in zip(self.leaves, leaves, strict=True) if isinstance(slot, _Slot)}


@dataclass
class _BlockCall:
    name: str
    module: nn.Module
    arguments: _Template
    result: _Template
    inputs: list[int]
    outputs: list[int] = field(init=False)

    def __post_init__(self) -> None:
        self.outputs = [number for number in self.result.numbers if number not in self.inputs]

    def run(self, example: Example, module: nn.Module, *tensors: Tensor) -> tuple[Tensor, ...]:
        given = dict(zip(self.inputs, tensors, strict=True))
        args, kwargs = self.arguments.filled(given, lambda leaf: example.renewed(leaf, given[example.held]))
        return tuple(map(self.result.tensors_in(module(*args, **kwargs)).__getitem__, self.outputs))


class _Rehearsal(TorchFunctionMode):
    def __init__(self, example: Example) -> None:
        super().__init__()
        self.example, self.calls = example, list[_BlockCall]()
        self.tensors: list[Tensor] = []
        self.read_by_shell: set[int] = set()
        self._numbers: dict[int, int] = {}
        self._is_in_block = False

    def run(self, model: nn.Module, forward: repeats.Forward) -> None:
        with torch.no_grad(), without_computing() as fake, _intercepted(model, self._call):
            inputs = [fake.from_tensor(each) for each in self.example.tensors]
            for each in inputs:
                self._number_of(each)
            with self:
                forward(model, *inputs).dim()  # which counts as reading it

    def examples(self, numbers: Sequence[int]) -> list[Tensor]:
        fakes = map(self.tensors.__getitem__, numbers)
        return [torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device) for x in fakes]

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not self._is_in_block:
            known = (self._numbers.get(id(leaf)) for leaf in pytree.tree_leaves((args, kwargs)))
            self.read_by_shell.update(number for number in known if number is not None)
        return function(*args, **kwargs or {})

    def _call(self, name: str, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        arguments = _Template((args, kwargs), self._number_of)
        self._is_in_block = True
        result = type(module).forward(module, *args, **kwargs)
        self._is_in_block = False
        inputs = list(dict.fromkeys([*arguments.numbers, self.example.held]))
        self.calls.append(_BlockCall(name, module, arguments, _Template(result, self._number_of), inputs))
        return result

    def _number_of(self, tensor: Tensor) -> int:
        if id(tensor) not in self._numbers:
            self._numbers[id(tensor)] = len(self.tensors)
            self.tensors.append(tensor)
        return self._numbers[id(tensor)]


@contextmanager
def _intercepted(model: nn.Module, call: Callable[..., Any]) -> Iterator[None]:
    blocks = list(repeated_blocks(model))
    for name, block in blocks:
        block.forward = partial(call, name, block)
    try:
        yield
    finally:
        for _, block in blocks:
            vars(block).pop("forward", None)


def _shell(model: nn.Module, forward: repeats.Forward, rehearsal: _Rehearsal) -> Piece:
    """What blocks give is an input of the shell, and what they take is an output."""
    count = len(rehearsal.example.tensors)
    from_blocks = {number for call in rehearsal.calls for number in call.outputs}
    inputs = [*range(count), *sorted(from_blocks & rehearsal.read_by_shell)]
    taken = {number for call in rehearsal.calls for number in call.inputs}
    outputs = sorted(taken - from_blocks - set(range(count)))

    def around_blocks(root: nn.Module, *tensors: Tensor) -> tuple[Tensor, ...]:
        calls, known = iter(rehearsal.calls), dict(zip(inputs, tensors, strict=True))

        def skip(name: str, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            call = next(calls)
            known.update(call.arguments.tensors_in((args, kwargs)))
            known.update({number: torch.empty(0) for number in call.outputs if number not in known})
            return call.result.filled(known)

        with _intercepted(root, skip):
            result = forward(root, *tensors[:count])
        return result, *map(known.__getitem__, outputs)

    root = copy.copy(model)  # a wrapper would put its own name before every layer's
    vars(root).pop("forward", None)
    root.__class__ = type(type(model).__name__, (type(model),), {"forward": around_blocks})
    tensors = rehearsal.examples(inputs)
    graph = repeats.export(root, tensors, rehearsal.example.dynamic_shapes(tensors))
    _read_sizes_early(graph)
    return Piece("", graph, inputs, [len(rehearsal.tensors), *outputs])


def _read_sizes_early(shell: GraphModule) -> None:
    """Export reads a size from the last input that has it, which may be the result of a block that needs that size."""
    first: dict[str, tuple[Node, int]] = {}
    for node in shell.graph.find_nodes(op="placeholder"):
        for axis, size in enumerate(value(node).shape):
            first.setdefault(str(size), (node, axis))
    for node in shell.graph.find_nodes(op="call_function", target=torch.ops.aten.sym_size.int):
        node.args = first.get(str(node.meta["val"]), node.args)
    shell.recompile()


def _require_joinable(piece: Piece, example: Example) -> None:
    """Joining drops the checks of each piece's inputs, and orders the shell's ops by what they read."""
    graph, guard, where = piece.graph.graph, guard_of(piece.graph), f"'{piece.name}'" if piece.name else "it"
    assert guard is not None
    sizes = [size for each in guard.inputs for size in each.shape if isinstance(size, DynamicSize)]
    for corner in example.corners:
        there = {size.symbol: math.prod(corner[p] for p in corner if size.example % p == 0) for size in sizes}
        holds = (relations.is_linear(each) and relations.evaluate(each, there) for each in guard.inputs[-1].relations)
        if not (all(size.allows(there[size.symbol]) for size in sizes) and all(holds)):
            raise ExportError(f"{where} takes another path for some lengths or batch sizes")
    for output in graph.output_node().all_input_nodes:
        if [isinstance(size, torch.SymInt) for size in value(output).shape] != [
            *map(example.is_dynamic, shape(output))
        ]:
            raise ExportError(f"{where} gives a tensor whose sizes do not follow from its inputs' in a plain way")
    writes_input = not aliasing.written(graph).isdisjoint(graph.find_nodes(op="placeholder"))
    if writes_input or (not piece.name and any(aliasing.written_by(node) and not node.users for node in graph.nodes)):
        raise ExportError(f"{where} writes into a tensor that another part of the model reads")
