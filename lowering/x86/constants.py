"""Computes once what a model derives from its own constants on every call: anchors, grids, a relative position bias."""

import torch
from torch.fx import GraphModule, Node

from pt2e_quant.graph import aliasing
from pt2e_quant.graph.builder import Builder, replace
from pt2e_quant.graph.constants import evaluate, find_constants
from pt2e_quant.graph.nodes import is_float, is_tensor, op_of, operand, value

aten = torch.ops.aten

_MOST_VALUES = 2**16  # more would weigh on the file


def fold_constants(model: GraphModule) -> None:
    """Inductor would repeat such work for each value that the result is broadcast to."""
    constants = find_constants(model.graph)
    plain: set[Node] = set()
    for node in model.graph.nodes:
        is_torch = getattr(node.target, "namespace", "aten") == "aten"  # a dequantize stays, with its small codes
        if node in constants and is_torch and plain.issuperset(node.all_input_nodes):
            plain.add(node)
    small = {node for node in plain - aliasing.returned(model.graph) if _is_small(node)}
    read = (node for node in small if any(_keeps(user, small) for user in node.users))
    for node in sorted(read):
        replace(node, Builder(node).constant(evaluate(node).clone(memory_format=torch.preserve_format), node.name))


def _is_small(node: Node) -> bool:
    """Views are left, since they cost nothing, and may be far larger than what they view."""
    if node.op != "call_function" or not is_tensor(node) or op_of(node) is aten.empty or _is_view(node):
        return False
    return isinstance(size := value(node).numel(), int) and size <= _MOST_VALUES


def _is_view(node: Node) -> bool:
    copies = op_of(node) is aten.contiguous and is_float(node) and not value(operand(node)).is_contiguous()
    return bool(aliasing.viewed(node)) and not copies


def _keeps(user: Node, folded: set[Node]) -> bool:
    """Say whether a node still reads its operands once those others are folded."""
    if _is_view(user):
        return any(_keeps(reader, folded) for reader in user.users)
    return user not in folded
