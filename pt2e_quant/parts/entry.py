"""A graph as a submodule calls it.

Calls that share weights lie side by side in one graph, so that the weights are rounded and stored once: the submodules
that a table ties, or a submodule's several structures of arguments. Each is an entry, with its own inputs and outputs.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx import Graph, GraphModule, Node

from pt2e_quant.base.errors import QuantizationError
from pt2e_quant.base.torch_internals import TORCH_GUARD
from pt2e_quant.graph import relations
from pt2e_quant.graph.guard import GUARD, DynamicSize, InputGuard
from pt2e_quant.parts.interface import Arguments, Interface
from pt2e_quant.parts.structure import Structure, flatten

_BLANK = torch.empty(0)


@dataclass(frozen=True, eq=False)
class Entry:
    graph: GraphModule
    takes: Structure
    gives: Structure
    inputs: range  # of the graph's
    outputs: range
    optional: Sequence[str] = ()  # arguments for which None means the same as a mask that hides nothing
    needs_torchs_guard: bool = False  # which knows more than ours, but also refuses inner results of size 1

    def inputs_for(self, arguments: Arguments) -> list[Tensor] | None:
        """Return None if the graph was not made for these arguments."""
        if blanks := [name for name in self.optional if arguments.get(name) is None]:
            arguments = dict.fromkeys(self.takes.context, _BLANK) | arguments | dict.fromkeys(blanks, _BLANK)
        try:
            structure, tensors = flatten(arguments)
            if structure != self.takes or sum(each is _BLANK for each in tensors) != len(blanks):
                return None
            tensors = self._with_masks(tensors) if blanks else tensors
            for guard in self._guards:
                guard(*tensors)
        except (QuantizationError, AssertionError, KeyError):
            return None
        return tensors

    def run(self, inputs: Sequence[Tensor]) -> Any:
        with torch.no_grad():
            return self.gives.filled(self._code(self.graph, *inputs))

    @cached_property
    def guard(self) -> InputGuard:
        whole = getattr(self.graph, GUARD).inputs
        *others, last = (whole[index] for index in self.inputs)
        sizes = {
            size.symbol: size.example
            for each in (*others, last)
            for size in each.shape
            if isinstance(size, DynamicSize)
        }
        own = [each for each in whole[-1].relations if _is_about(each, sizes)]
        return InputGuard([*others, replace(last, relations=own)])

    @cached_property
    def _guards(self) -> list[Callable[..., None]]:
        is_needed = self.needs_torchs_guard and len(self.inputs) == len(getattr(self.graph, GUARD).inputs)
        torchs = [getattr(self.graph, TORCH_GUARD)] if is_needed and hasattr(self.graph, TORCH_GUARD) else []
        return [each.forward for each in (self.guard, *torchs)]

    @cached_property
    def _code(self) -> Callable[..., Any]:
        """This entry's nodes, as a function of the graph's module and the inputs."""
        graph, copies = Graph(), dict[Node, Node]()
        placeholders = self.graph.graph.find_nodes(op="placeholder")
        for index in self.inputs:
            copies[placeholders[index]] = graph.placeholder(f"input_{index}")
        for node in self.graph.graph.nodes:
            is_own = node.op != "placeholder" and all(source in copies for source in node.all_input_nodes)
            if is_own and node.op != "output" and node.target not in (GUARD, TORCH_GUARD):
                copies[node] = graph.node_copy(node, copies.__getitem__)
        results: Any = self.graph.graph.output_node().args[0]
        graph.output([copies[results[index]] for index in self.outputs])
        module = GraphModule(self.graph, graph)
        module.graph.eliminate_dead_code()
        module.recompile()
        return type(module).forward

    def _with_masks(self, tensors: list[Tensor]) -> list[Tensor]:
        pairs, sizes = list(zip(self.guard.inputs, tensors, strict=True)), dict[str, int]()
        device = next((each.device for each in tensors if each is not _BLANK), None)
        for expected, tensor in pairs:
            expected.accepts(tensor, sizes) if tensor is not _BLANK else None
        for index, (expected, tensor) in enumerate(pairs):
            if tensor is _BLANK:
                dtype = getattr(torch, str(expected.dtype))
                shape = [size if isinstance(size, int) else sizes[size.symbol] for size in expected.shape]
                row = torch.full(shape[-1:], not dtype.is_floating_point, dtype=dtype, device=device)
                tensors[index] = row.expand(shape)
        return tensors

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}


def _is_about(relation: Any, sizes: dict[str, int]) -> bool:
    try:
        relations.evaluate(relation, sizes)
    except KeyError:
        return False
    return True


class Member(NamedTuple):
    """A float submodule that is called with one structure of arguments."""

    name: str
    module: nn.Module
    interface: Interface
    takes: Structure = Structure(dict, ())

    def result(self, tensors: Iterable[Tensor]) -> Any:
        return self.interface.call(self.module, self.takes.filled(tensors))


class SideBySide(nn.Module):
    """What a graph is traced from: submodules under their full names, on one list of tensors."""

    def __init__(self, members: Sequence[Member]) -> None:
        super().__init__()
        self._members = members
        for member in members:
            *parents, leaf = member.name.split(".")
            holder: nn.Module = self
            for parent in parents:
                if not hasattr(holder, parent):
                    holder.add_module(parent, nn.Module())
                holder = getattr(holder, parent)
            holder.add_module(leaf, member.module)

    def forward(self, *tensors: Tensor) -> list[Tensor]:
        rest = iter(tensors)
        return [tensor for member in self._members for tensor in flatten(member.result(rest))[1]]
