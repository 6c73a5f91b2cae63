"""Lowers any kind of table to a lookup in packed weights, which a layer that is tied to the table shares."""

from collections.abc import Sequence
from functools import partial

import torch
from torch.fx import Node

from pt2e_quant.flow.lower import Rule
from pt2e_quant.graph.builder import Builder
from pt2e_quant.graph.nodes import operand, value
from pt2e_quant.kernels.cuda import packing
from pt2e_quant.layers.kind import Table
from pt2e_quant.lowering.cuda import gemm
from pt2e_quant.lowering.tables import read_table, tied_layer
from pt2e_quant.patterns import Match
from pt2e_quant.quantizers.fusions import TABLE

aten = torch.ops.aten


def _lower(match: Match, build: Builder) -> Node | Sequence[Node]:
    return Table.at(match.node).with_lookup(build, partial(_look_up, match, build))


def _look_up(match: Match, build: Builder, rows: Node) -> Node:
    table, tied = read_table(match), tied_layer(match)
    if table.is_plain_int8 and (tied is None or gemm.multiplies_bytes(operand(tied), table, None)):
        codes, scale = (build.call(aten.embedding.default, t, rows) for t in gemm.byte_matrix(build, table)[:2])
        values = build.call(aten.mul.Tensor, codes, scale)
    else:
        inputs, format, packed = table.codes.shape[1], table.format, gemm.low_bit_matrix(build, table)
        values = build.inline(lambda r, *w: packing.gather(packing.LowBitWeights(*w), r, inputs, format), rows, *packed)
    return build.cast(values, value(match.weight).dtype)


RULE = Rule(TABLE, _lower, lambda match: gemm.low_bit_refusal(read_table(match)))
