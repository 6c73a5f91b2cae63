"""Looks up once what a model gathers from its own constants on every call, such as a relative position bias."""

import torch
from torch.fx import GraphModule

from pt2e_quant.graph.builder import Builder, replace
from pt2e_quant.graph.constants import evaluate, find_constants
from pt2e_quant.graph.nodes import value

_MOST_VALUES = 2**16  # more would weigh on the file


def fold_lookups(model: GraphModule) -> None:
    """Inductor would repeat the lookup for each value that the result is broadcast to."""
    constants = find_constants(model.graph)
    for node in model.graph.find_nodes(op="call_function", target=torch.ops.aten.index.Tensor):
        if node in constants and isinstance(size := value(node).numel(), int) and size <= _MOST_VALUES:
            replace(node, Builder(node).constant(evaluate(node).contiguous(), node.name))
