"""Patterns: an op, and the ops after it that a backend fuses into it. Annotation and lowering share them."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import GraphModule, Node

from pt2e_quant.base.errors import QuantizationError
from pt2e_quant.graph import nodes, ops
from pt2e_quant.layers import weights_of
from pt2e_quant.layers.kind import Kind
from pt2e_quant.layers.kinds.convolution import Convolution, TransposedConvolution
from pt2e_quant.layers.kinds.linear import Linear
from pt2e_quant.patterns.steps import Step, follow
from pt2e_quant.qdq import ops as qdq_ops
from pt2e_quant.qdq.read import Quantized, dequantized, read
from pt2e_quant.specs import ANNOTATION, Edge, QuantizationAnnotation, QuantizationSpec, Spec

__all__ = ["ADD", "CLAMP", "QUANTIZE", "RELU", "Match", "Pattern", "Step", "add", "cat", "conv", "linear", "op"]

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
class Match:
    """The nodes that a pattern matched, in order."""

    nodes: tuple[Node, ...]

    @property
    def node(self) -> Node:
        return self.nodes[0]

    @property
    def output(self) -> Node:
        return self.nodes[-1]

    @property
    def arguments(self) -> dict[str, Any]:
        """The first node's arguments by their names in its schema."""
        return nodes.arguments(self.node)

    @property
    def inputs(self) -> list[Node]:
        """The first node's float tensors, other than a layer's weights and biases."""
        if (layer := Kind.of(self.node)) and layer.weights:
            return layer.inputs
        return [source for source in self.node.all_input_nodes if nodes.is_float(source)]

    @property
    def input(self) -> Node:
        return self.inputs[0]

    @property
    def weight(self) -> Node:
        return weights_of(self.node)[0]

    @property
    def bias(self) -> Node | None:
        bias: Node | None = self.arguments.get("bias")
        return bias

    @property
    def input_edge(self) -> Edge:
        return self.input, self.node

    @property
    def weight_edge(self) -> Edge:
        return self.weight, self.node

    def follower(self, step: Step) -> Node | None:
        """Return the node after the first that `step` matched, if there is one."""
        return next((node for node in self.nodes[1:] if step.matches(node)), None)

    def quantized(self, node: Node | None) -> Quantized | None:
        """In a converted graph, describe the codes behind an operand, or those of an output that QUANTIZE matched."""
        return read(node) if node is self.output else dequantized(node)

    def annotate(
        self,
        *,
        input: Spec | Sequence[Spec | None] | None = None,
        weight: Spec | None = None,
        bias: Spec | None = None,
        output: Spec | None = None,
    ) -> None:
        """Set specs. `input` is one spec for all of `inputs`, or one for each."""
        each = input if isinstance(input, Sequence) else [input] * len(self.inputs)
        if len(each) != len(self.inputs):
            raise QuantizationError(
                f"{nodes.describe(self.node)} has {len(self.inputs)} inputs, but got {len(each)} specs."
            )
        edges = dict(zip(self.inputs, each, strict=True))
        edges |= dict.fromkeys(weights_of(self.node), self._for_weight_layout(weight))
        if bias is not None and self.bias is not None:
            edges[self.bias] = bias
        for node in self.nodes:
            annotate_node(node, edges if node is self.node else {}, output if node is self.output else None)

    def _for_weight_layout(self, spec: Spec | None) -> Spec | None:
        """A block of two sizes is (outputs, inputs), and a transposed convolution's weight has them swapped."""
        transposed = (layer := Kind.of(self.node)) and layer.output_axis
        if transposed and isinstance(spec, QuantizationSpec) and spec.block in ((1, -1), (1, ...)):
            return replace(spec, block=(-1, 1, ...))
        return spec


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


Then = Step | Sequence[Step]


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
    return _pattern(Step(kinds, lambda node: all(map(_is_stored_float, weights_of(node)))), then)


def annotate_node(node: Node, inputs: dict[Node, Spec | None], output: Spec | None = None) -> None:
    """Add specs to a node's annotation. Replacing one spec by another is a conflict."""
    annotation = node.meta.setdefault(ANNOTATION, QuantizationAnnotation())

    def settle(old: Spec | None, new: Spec | None, what: str) -> Spec | None:
        if old is not None and new is not None and old != new:
            raise QuantizationError(
                f"Conflicting specs for {what} of {nodes.describe(node)}: {old} and {new}. Annotate it once."
            )
        return old or new

    for source, spec in inputs.items():
        annotation.input_qspec_map[source] = settle(
            annotation.input_qspec_map.get(source), spec, f"the input '{source.name}'"
        )
    annotation.output_qspec = settle(annotation.output_qspec, output, "the output")


def _pattern(first: Step, then: Then) -> Pattern:
    return Pattern(first, (then,) if isinstance(then, Step) else tuple(then))


def is_free(node: Node) -> bool:
    return ANNOTATION not in node.meta


def _computes_floats(node: Node) -> bool:
    return nodes.is_float(node) and any(map(nodes.is_float, node.all_input_nodes))


def _is_stored_float(weight: Node) -> bool:
    return nodes.is_float(weight) and (nodes.is_stored(weight) or _is_dequantized_constant(weight))


def _is_dequantized_constant(weight: Node) -> bool:
    quantized = dequantized(weight)
    return quantized is not None and not quantized.dynamic and nodes.is_stored(quantized.source or quantized.codes)
