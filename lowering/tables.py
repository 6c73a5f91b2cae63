"""Reads a table, or a stack of matrices, which is one matrix too."""

from torch.fx import Node

from pt2e_quant.graph.nodes import layer_name
from pt2e_quant.layers.kinds.linear import Linear
from pt2e_quant.lowering.weights import Weights, read_weights
from pt2e_quant.patterns import Match
from pt2e_quant.qdq.read import dequantized


def read_table(match: Match) -> Weights:
    return read_weights(match.weight, None, layer_name(match.node))


def tied_layer(match: Match) -> Node | None:
    table = dequantized(match.weight)
    assert table is not None
    return next((user for weight in table.codes.users for user in weight.users if Linear.of(user)), None)
