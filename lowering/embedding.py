"""Lowers a quantized embedding to a lookup of codes, so that only the rows in use are dequantized."""

import torch
from torch.fx import Node

from pt2e_quant import patterns
from pt2e_quant.backend import Rule
from pt2e_quant.graph.builder import Builder
from pt2e_quant.graph.nodes import layer_name, value
from pt2e_quant.patterns import Match
from pt2e_quant.qdq.read import dequantized

aten = torch.ops.aten


def _check(match: Match) -> str | None:
    table = dequantized(match.weight)
    assert table is not None
    return None if table.format.is_integer and table.symmetric and table.block == (1, -1) else f"its table is {table.encoding}"


def _lower(match: Match, build: Builder) -> Node:
    table, indices, name = dequantized(match.weight), match.arguments["indices"], layer_name(match.node)
    assert table is not None
    codes = build.call(aten.embedding.default, build.constant(table.int_repr(), f"{name}_codes"), indices)
    scales = build.call(aten.embedding.default, build.constant(table.qparams.scale, f"{name}_scales"), indices)
    return build.cast(build.call(aten.mul.Tensor, codes, scales), value(match.output).dtype)


RULE = Rule(patterns.layer({aten.embedding}), _lower, _check)
