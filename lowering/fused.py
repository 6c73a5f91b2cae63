"""Reads the ops that follow a layer, and that its kernel is to do."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch.fx import Node

from pt2e_quant.graph import ops
from pt2e_quant.graph.nodes import arguments, op_name, op_of
from pt2e_quant.qdq.read import Quantized, read


class Fused(NamedTuple):
    residual: Node | None = None
    activation: str = "none"
    slope: float = 0.0
    bounds: tuple[float, float] = (-math.inf, math.inf)
    output: Quantized | None = None


def read_fused(value: Node, chain: Sequence[Node]) -> Fused:
    """Describe a chain of nodes, the first of which consumes `value`."""
    fused = Fused()
    for node in chain:
        if op_of(node) is torch.ops.aten.add:
            fused = fused._replace(residual=next(source for source in node.all_input_nodes if source is not value))
        elif op_of(node) in ops.ACTIVATIONS:
            given = arguments(node)
            name = "gelu_tanh" if given.get("approximate") == "tanh" else op_name(node)
            fused = fused._replace(activation=name, slope=float(given.get("negative_slope", 0)))
        elif bounds := ops.clamp_bounds(node):
            fused = fused._replace(bounds=bounds)
        else:
            fused = fused._replace(output=read(node))
    return fused
