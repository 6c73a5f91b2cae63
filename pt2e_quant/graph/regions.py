"""Nested graphs: the bodies of no_grad and autocast regions, and of control flow such as `cond`."""

from typing import Any

from torch.fx import GraphModule, Node

from pt2e_quant.base.torch_internals import OpOverload, pytree
from pt2e_quant.graph.nodes import attribute


def bodies(node: Node) -> list[tuple[GraphModule, dict[Node, Any]]]:
    """Return each graph that a node runs, with a map from its placeholders to the values passed in.

    Every such op takes its operands last, in the order of the body's placeholders.
    """
    if node.op != "call_function" or isinstance(node.target, OpOverload):
        return []
    candidates = (attribute(argument) for argument in node.all_input_nodes if argument.op == "get_attr")
    return [(body, _operands(node, body)) for body in candidates if isinstance(body, GraphModule)]


def _operands(call: Node, body: GraphModule) -> dict[Node, Any]:
    placeholders = body.graph.find_nodes(op="placeholder")
    return dict(zip(reversed(placeholders), reversed(pytree.tree_leaves(call.args)), strict=False))
