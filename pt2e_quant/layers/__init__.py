"""Layers: what any node has of weights and work, and why a layer stays in float."""

import math
from enum import Enum

import torch
from torch.fx import Node

from pt2e_quant.graph.contractions import read_contraction
from pt2e_quant.graph.nodes import elements, is_tensor, note, notes, op_of, shape
from pt2e_quant.layers import kinds  # noqa: F401 - registers them
from pt2e_quant.layers.kind import Kind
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
    NEEDS_EXPORT = "quantize_weights does not take this kind of layer"
    OUTSIDE = "it is outside the quantized submodules"
    NO_GRAPH = "no graph can stand in for its module"
    READ_DIRECTLY = "code outside its module reads it"
    NOT_CALLED = "no example or batch reaches it"
    ADDED = "it is only added to the input, as a table of positions is"
    BIAS = "it holds the biases of experts"
    ROTATION = "it is a rotation that a recovery method added"
    SCALE = "it is a norm's scale, a mask or a fixed table that scales each value once"


def leave_in_float(node: Node, reason: Reason, detail: str = "") -> None:
    note(node, reason=f"{reason.value}: {detail}" if detail else reason.value)


def reason_for(node: Node) -> str:
    return str(notes(node).get("reason", (Reason.NOT_LOWERED if is_quantized(node) else Reason.NOT_ANNOTATED).value))


def is_layer(node: Node) -> bool:
    return op_of(node) in Kind.ops


def weights_of(node: Node) -> list[Node]:
    return layer.weights if (layer := Kind.of(node)) else []


def multiply_adds(node: Node) -> int:
    return layer.multiply_adds if (layer := Kind.of(node)) else 0


def is_quantized(node: Node) -> bool:
    return all(map(dequantized, weights_of(node) or node.args[:2]))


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
