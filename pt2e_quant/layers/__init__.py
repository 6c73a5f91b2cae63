"""Compute ops: linear, convolution, recurrent and expert layers with constant weights, and why one stays in float."""

import math
from enum import Enum

import torch
from torch.fx import GraphModule, Node

from pt2e_quant.base.torch_internals import size_range
from pt2e_quant.graph import ops
from pt2e_quant.graph.constants import find_constants
from pt2e_quant.graph.nodes import arguments, graphs, is_tensor, note, notes, op_of, value
from pt2e_quant.graph.normalize.contractions import read_contraction
from pt2e_quant.qdq.read import dequantized


class Reason(Enum):
    """Every reason for which a layer stays in float."""

    EXCLUDED = "its config is None"
    NOT_ANNOTATED = "the quantizer did not annotate it"
    UNSUPPORTED = "the backend cannot quantize it"
    ROUTER = "it chooses the experts, and a small error would choose others"
    NOT_LOWERED = "no kernel takes it"
    NOT_A_LAYER = "the op that reads it is no layer"
    CHANGES = "the model writes to it, or mixes an input into it"
    ROUNDED_LATE = "it is stored in float, and rounded on every call"
    NEEDS_EXPORT = "quantize_weights takes only nn.Linear and nn.Embedding"
    BIAS = "it holds the biases of experts"
    SCALE = "it is a norm's scale, a mask or a fixed table that scales each value once"


def leave_in_float(node: Node, reason: Reason, detail: str = "") -> None:
    note(node, reason=f"{reason.value}: {detail}" if detail else reason.value)


def reason_for(node: Node) -> str:
    return str(notes(node).get("reason", (Reason.NOT_LOWERED if is_quantized(node) else Reason.NOT_ANNOTATED).value))


def compute_ops(module: GraphModule) -> list[Node]:
    """Return the compute ops of a module and of the graphs nested in it, whose constants must have been sunk."""
    found = []
    for inner in graphs(module):
        constants = find_constants(inner.graph)
        layers = (node for node in inner.graph.nodes if op_of(node) in ops.LAYERS | ops.RECURRENT | ops.EXPERTS)
        found += [node for node in layers if all(weight in constants for weight in ops.weights_of(node))]
    return found


def is_quantized(node: Node) -> bool:
    return all(map(dequantized, ops.weights_of(node) or node.args[:2]))


def multiply_adds(node: Node) -> int:
    """Count a product's multiply-adds at the sizes of the example input. Other ops have none."""
    op = op_of(node)
    if op in ops.LINEAR | ops.CONVOLUTION | ops.EXPERTS:
        return elements(node) * math.prod(shape(ops.weights_of(node)[0])[1:])
    if op in ops.TRANSPOSED_CONVOLUTION:
        return elements(node.args[0]) * math.prod(shape(ops.weights_of(node)[0])[1:])
    if op in ops.RECURRENT:
        return math.prod(shape(node.args[0])[:-1]) * sum(map(elements, ops.weights_of(node)))
    if op in ops.MATMUL:
        return elements(node) * shape(node.args[0])[-1]
    if op in ops.ATTENTION:
        query, key, values = (shape(arguments(node)[name]) for name in ("query", "key", "value"))
        return math.prod(query[:-1]) * key[-2] * (key[-1] + values[-1])
    return 0


def multiply_adds_with(node: Node, weight: Node, inputs: list[Node]) -> int:
    """Count the multiply-adds of any op with one operand. An unknown op is taken for a linear layer."""
    if is_tensor(node) and torch.Tag.pointwise in getattr(node.target, "tags", ()):
        return elements(node)
    if op_of(node) is torch.ops.aten.bilinear:
        return elements(node) * math.prod(shape(weight)[1:])
    if contraction := read_contraction(node):
        sizes: dict[object, int] = {}
        for factor, labels in contraction.factors:
            sizes |= {label: max(size, sizes.get(label, 0)) for label, size in zip(labels, shape(factor), strict=False)}
        return math.prod(sizes.values())
    *batch, width = max(map(shape, filter(is_tensor, inputs)), key=math.prod, default=None) or [1]
    is_stack = len(shape(weight)) > 2 and width in shape(weight)[-2:]
    return math.prod(batch) * (math.prod(shape(weight)[-2:]) if is_stack else elements(weight))


def shape(node: object) -> list[int]:
    assert isinstance(node, Node)
    return [size if isinstance(size, int) else size_range(size)[0] for size in value(node).shape]


def elements(node: object) -> int:
    return math.prod(shape(node))
