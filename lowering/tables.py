"""Reads a table, or a stack of matrices, which is one matrix too, and makes a backend's rules for them."""

from collections.abc import Callable
from functools import partial

from torch.fx import Node

from pt2e_quant.flow.lower import Rule
from pt2e_quant.graph.builder import Builder
from pt2e_quant.graph.nodes import layer_name
from pt2e_quant.layers.kind import Table
from pt2e_quant.layers.kinds.linear import Linear
from pt2e_quant.lowering.weights import Weights, read_weights
from pt2e_quant.patterns import Match
from pt2e_quant.qdq.read import dequantized
from pt2e_quant.quantizers.fusions import TABLE


def table_rule(look_up: Callable[[Match, Builder, Node], Node], refusal: Callable[[Weights], str | None]) -> Rule:
    """`look_up` adds the nodes that fetch rows by their indices."""
    return Rule(
        TABLE,
        lambda match, build: Table.at(match.node).with_lookup(build, partial(look_up, match, build)),
        lambda match: refusal(read_table(match)),
    )


def read_table(match: Match) -> Weights:
    return read_weights(match.weight, None, layer_name(match.node))


def tied_layer(match: Match) -> Node | None:
    table = dequantized(match.weight)
    assert table is not None
    return next((user for weight in table.codes.users for user in weight.users if Linear.of(user)), None)
