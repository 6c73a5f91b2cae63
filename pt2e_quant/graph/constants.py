"""Results that are the same on every call."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node, map_arg

from pt2e_quant.graph import aliasing, regions
from pt2e_quant.graph.nodes import attribute


def find_constants(graph: Graph) -> set[Node]:
    """Return the tensors that the graph never writes to, and everything that is computed from those alone."""
    written, constants = aliasing.written(graph), set()
    for node in graph.nodes:
        if node.op == "get_attr":
            pure = isinstance(attribute(node), Tensor)
        else:
            is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
            pure = node.op == "call_function" and not is_random and not regions.bodies(node)
        if pure and node not in written and all(source in constants for source in node.all_input_nodes):
            constants.add(node)
    return constants


@torch.no_grad()
def evaluate(node: Node) -> Any:
    """Compute a constant."""
    results: dict[Node, Any] = {}
    for step in sorted(ancestors([node])):
        if step.op == "get_attr":
            results[step] = attribute(step).detach()
        else:
            assert callable(step.target)
            args, kwargs = map_arg((step.args, step.kwargs), results.__getitem__)
            results[step] = step.target(*args, **kwargs)
    return results[node]


def identity(tensor: Tensor) -> tuple[Any, ...]:
    """Return a key that two views of the same values share, as long as both are alive."""
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride(), tensor.device


def ancestors(nodes: Iterable[Node]) -> set[Node]:
    """Return the nodes, and all that they are computed from."""
    found, pending = set(), list(nodes)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += node.all_input_nodes
    return found
