"""What a pattern found, and how a quantizer annotates it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch.fx import Node

from pt2e_quant.base.errors import QuantizationError
from pt2e_quant.graph import nodes
from pt2e_quant.layers import weights_of
from pt2e_quant.layers.kind import Kind
from pt2e_quant.patterns.steps import Step
from pt2e_quant.qdq.read import Quantized, dequantized, read
from pt2e_quant.specs import ANNOTATION, Edge, QuantizationAnnotation, QuantizationSpec, Spec


@dataclass(frozen=True)
class Match:
    """The nodes that a pattern matched, in order. `match[name]` is what a subgraph's parameter captured."""

    nodes: tuple[Node, ...]
    captured: dict[str, Any] = field(default_factory=dict, compare=False)

    def __getitem__(self, name: str) -> Any:
        return self.captured[name]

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
        """The float tensors that the first node reads, or that a subgraph captured, other than weights and biases."""
        if self.captured:
            return [x for x in self.captured.values() if nodes.is_float(x) and not is_stored_float(x)]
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
        return self.arguments.get("bias")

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
        """Set specs. `input` is one for all of `inputs`, or one for each. `weight` and `bias` go to each layer."""
        each = input if isinstance(input, Sequence) else [input] * len(self.inputs)
        if len(each) != len(self.inputs):
            raise QuantizationError(
                f"{nodes.describe(self.node)} has {len(self.inputs)} inputs, but got {len(each)} specs."
            )
        inputs = dict(zip(self.inputs, each, strict=True))
        for node in self.nodes:
            edges, own = {}, Match((node,))
            if node is self.node or self.captured:
                edges = {source: spec for source, spec in inputs.items() if source in node.all_input_nodes}
                edges |= {each: own._for_weight_layout(weight) for each in weights_of(node) if each not in inputs}
                if bias is not None and (node is self.node or weights_of(node)) and own.bias is not None:
                    edges[own.bias] = bias
            annotate_node(node, edges, output if node is self.output else None)

    def _for_weight_layout(self, spec: Spec | None) -> Spec | None:
        """A block of two sizes is (outputs, inputs), and a transposed convolution's weight has them swapped."""
        transposed = (layer := Kind.of(self.node)) and layer.output_axis
        if transposed and isinstance(spec, QuantizationSpec) and spec.block in ((1, -1), (1, ...)):
            return replace(spec, block=(-1, 1, ...))
        return spec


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
        old = annotation.input_qspec_map.get(source)
        annotation.input_qspec_map[source] = settle(old, spec, f"the input '{source.name}'")
    annotation.output_qspec = settle(annotation.output_qspec, output, "the output")


def is_free(node: Node) -> bool:
    return ANNOTATION not in node.meta


def is_stored_float(weight: Node) -> bool:
    return nodes.is_float(weight) and (nodes.is_stored(weight) or _is_dequantized_constant(weight))


def _is_dequantized_constant(weight: Node) -> bool:
    quantized = dequantized(weight)
    return quantized is not None and not quantized.dynamic and nodes.is_stored(quantized.source or quantized.codes)
