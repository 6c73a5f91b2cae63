"""Patterns: the ops that a backend fuses, as a chain or as torch code. Annotation and lowering share them."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import GraphModule, Node

from pt2e_quant.graph import nodes, ops
from pt2e_quant.layers import Reason, is_layer, is_quantized, leave_in_float, weights_of
from pt2e_quant.layers.kinds.convolution import Convolution, TransposedConvolution
from pt2e_quant.layers.kinds.linear import Linear
from pt2e_quant.patterns.match import Match, is_free, is_stored_float
from pt2e_quant.patterns.matcher import COPY, unify
from pt2e_quant.patterns.steps import Step, follow
from pt2e_quant.patterns.terms import Parameter, Term, either, ops_in, record
from pt2e_quant.qdq import ops as qdq_ops

__all__ = ["ADD", "CLAMP", "QUANTIZE", "RELU", "Match", "Pattern", "Step", "add", "cat", "conv", "linear", "op"]
__all__ += ["either", "subgraph"]

aten = torch.ops.aten


def _adds_two_tensors(node: Node) -> bool:
    return all(map(nodes.is_float, (node, *node.args[:2]))) and nodes.arguments(node)["alpha"] == 1


CLAMP = Step(ops.CLAMPS, lambda node: ops.clamp_bounds(node) is not None)
"""Any clamp between constants."""
RELU = CLAMP.where(lambda node: ops.clamp_bounds(node) in ((0, float("inf")), (0, 6)))
"""ReLU or ReLU6, however it is spelled."""
ADD = Step({aten.add.Tensor}, _adds_two_tensors)
"""The sum of two float tensors."""
QUANTIZE = Step({qdq_ops.standard.quantize_per_tensor.default})
"""A static, per-tensor quantize in a converted graph. A lowering rule that matches it returns codes."""


@dataclass(frozen=True)
class Pattern:
    """A first op, and optional steps after it. Each step is taken only by the sole user of the node before."""

    first: Step
    then: tuple[Step, ...] = ()

    def match(self, node: Node) -> Match | None:
        if node.op != "call_function" or not self.first.matches(node):
            return None
        return Match(tuple(follow(node, [step.where(is_free) for step in self.then])))

    def find(self, model: GraphModule) -> Iterator[Match]:
        """Yield the matches in graph order, skipping nodes that are already annotated."""
        for node in list(model.graph.nodes):
            if is_free(node) and (match := self.match(node)):
                yield match


@dataclass(frozen=True, kw_only=True)
class Subgraph(Pattern):
    """A graph with one result, and optional steps after it. `first` is any op in that graph."""

    parameters: Sequence[Parameter]
    result: Term
    check: Callable[[Match], str | None]

    def match(self, node: Node) -> Match | None:
        """Return the longest match that starts at a node, and that can be replaced as a whole."""
        ends = [node]  # all of its nodes lead to its result, so any path from the first passes there
        while self.first.matches(ends[-1]) and ends[-1].users:
            ends.append(next(iter(ends[-1].users)))
        for match in (match for end in reversed(ends[:-1]) for match in self._unified(end)):
            if match.node is node and all(map(is_free, match.nodes)):
                if (refusal := _check_replaceable(match) or self.check(match)) is None:
                    _, *after = follow(match.output, [step.where(is_free) for step in self.then])
                    return replace(match, nodes=(*match.nodes, *after))
                for each in filter(is_layer, match.nodes):
                    leave_in_float(each, Reason.NOT_LOWERED if is_quantized(each) else Reason.UNSUPPORTED, refusal)
        return None

    def ending_at(self, node: Node, reader: Node) -> Iterator[Match]:
        """Yield the matches that `reader` could compute for itself. Other nodes may need their inner results."""
        matches = self._unified(node)
        return (match for match in matches if not nodes.write_between(match.node, reader) and not self.check(match))

    def _unified(self, result: Node) -> Iterator[Match]:
        for bound in unify(self.result, result, {}, through_casts=False):
            if matched := sorted(key for key in bound if isinstance(key, Node)):
                yield Match(tuple(matched), {each.name: bound.get(each) for each in self.parameters})


Then = Step | Sequence[Step]


def subgraph(
    code: Callable[..., Any], then: Then = (), *, check: Callable[[Match], str | None] = lambda match: None
) -> Subgraph:
    """Match the ops that a function runs. Sums and products commute, and casts may lie anywhere in between.

    Each parameter captures a node or a constant, of its annotated type if it has one. `check(match)` returns why a
    match is not wanted, or None if it is.
    """
    parameters, result = record(code)
    first = Step({*COPY.ops, *ops_in(result)})
    return Subgraph(first, _pattern(first, then).then, parameters=parameters, result=result, check=check)


def op(targets: Any, then: Then = ()) -> Pattern:
    """Match an op such as `torch.ops.aten.sigmoid`, or any of several, where it computes on floats."""
    return _pattern(Step(frozenset(targets) if isinstance(targets, Collection) else {targets}, _computes_floats), then)


def linear(then: Then = ()) -> Pattern:
    """Match a linear layer with a constant weight."""
    return layer(Linear.ops, then)


def conv(then: Then = (), *, transposed: bool = False) -> Pattern:
    """Match a 1-D, 2-D or 3-D convolution with a constant weight."""
    return layer(TransposedConvolution.ops if transposed else Convolution.ops, then)


def add(then: Then = ()) -> Pattern:
    """Match the sum of two float tensors."""
    return _pattern(ADD, then)


def cat(then: Then = ()) -> Pattern:
    """Match a concatenation of float tensors."""
    return _pattern(Step(ops.CAT, lambda node: all(map(nodes.is_float, node.all_input_nodes))), then)


def layer(kinds: Collection[Any], then: Then = ()) -> Pattern:
    return _pattern(Step(kinds, lambda node: all(map(is_stored_float, weights_of(node)))), then)


def _pattern(first: Step, then: Then) -> Pattern:
    return Pattern(first, (then,) if isinstance(then, Step) else tuple(then))


def _check_replaceable(match: Match) -> str | None:
    for node in match.nodes[:-1]:
        if node in match.captured.values() or not node.users.keys() <= set(match.nodes):
            return f"{nodes.describe(node)} is also read outside the pattern"
    return "a tensor is written to inside the pattern" if nodes.write_between(match.node, match.output) else None


def _computes_floats(node: Node) -> bool:
    return nodes.is_float(node) and any(map(nodes.is_float, node.all_input_nodes))
