"""Lowers any kind of table to a lookup in packed weights, which a layer that is tied to the table shares."""

import torch
from torch.fx import Node

from pt2e_quant.graph.builder import Builder
from pt2e_quant.graph.nodes import operand, value
from pt2e_quant.kernels.cuda import packing
from pt2e_quant.lowering.cuda import gemm
from pt2e_quant.lowering.tables import read_table, table_rule, tied_layer
from pt2e_quant.patterns import Match

aten = torch.ops.aten


def _look_up(match: Match, build: Builder, rows: Node) -> Node:
    table, tied = read_table(match), tied_layer(match)
    if table.is_plain_int8 and (tied is None or gemm.multiplies_bytes(operand(tied), table, None)):
        codes, scale = (build.call(aten.embedding.default, t, rows) for t in gemm.byte_matrix(build, table)[:2])
        values = build.call(aten.mul.Tensor, codes, scale)
    else:
        inputs, format, packed = table.codes.shape[1], table.format, gemm.low_bit_matrix(build, table)
        values = build.inline(lambda r, *w: packing.gather(packing.LowBitWeights(*w), r, inputs, format), rows, *packed)
    return build.cast(values, value(match.weight).dtype)


RULE = table_rule(_look_up, gemm.low_bit_refusal)
