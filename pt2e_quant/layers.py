"""Compute ops: linear, convolution, recurrent and expert layers with constant weights, and why one stays in float."""

import math
from enum import Enum

from torch.fx import GraphModule, Node

from pt2e_quant.errors import QuantizationError
from pt2e_quant.graph import ops
from pt2e_quant.graph.constants import find_constants
from pt2e_quant.graph.nodes import arguments, describe, graphs, note, notes, op_of, value
from pt2e_quant.qdq.read import dequantized
from pt2e_quant.torch_internals import size_range


class Reason(Enum):
    """Every reason for which a layer stays in float."""

    EXCLUDED = "its config is None"
    NOT_ANNOTATED = "the quantizer did not annotate it"
    UNSUPPORTED = "the backend cannot quantize it"
    ROUTER = "it chooses the experts, and a small error would choose others"
    NOT_LOWERED = "no kernel takes it"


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


def require_none_in_float(in_float: list[Node]) -> None:
    in_float = [node for node in in_float if reason_for(node) != Reason.ROUTER.value]
    if in_float:
        lines = [f"  {describe(node)}: {reason_for(node)}" for node in in_float[:20]]
        lines += [f"  and {len(in_float) - 20} more"] * (len(in_float) > 20)
        raise QuantizationError(
            "strict=True, but these layers stay in float. Give them a config that the backend runs, or pass "
            "strict=False.\n" + "\n".join(lines)
        )


def multiply_adds(node: Node) -> int:
    """Count a product's multiply-adds at the sizes of the example input. Other ops have none."""
    op = op_of(node)
    if op in ops.LINEAR | ops.CONVOLUTION | ops.EXPERTS:
        return elements(node) * math.prod(_shape(ops.weights_of(node)[0])[1:])
    if op in ops.TRANSPOSED_CONVOLUTION:
        return elements(node.args[0]) * math.prod(_shape(ops.weights_of(node)[0])[1:])
    if op in ops.RECURRENT:
        return math.prod(_shape(node.args[0])[:-1]) * sum(map(elements, ops.weights_of(node)))
    if op in ops.MATMUL:
        return elements(node) * _shape(node.args[0])[-1]
    if op in ops.ATTENTION:
        query, key, values = (_shape(arguments(node)[name]) for name in ("query", "key", "value"))
        return math.prod(query[:-1]) * key[-2] * (key[-1] + values[-1])
    return 0


def _shape(node: object) -> list[int]:
    assert isinstance(node, Node)
    return [size if isinstance(size, int) else size_range(size)[0] for size in value(node).shape]


def elements(node: object) -> int:
    return math.prod(_shape(node))
