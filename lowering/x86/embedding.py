"""Lowers any kind of table to a lookup in packed weights, which a layer that is tied to the table shares."""

import torch
from torch.fx import Node

from pt2e_quant.graph.builder import Builder
from pt2e_quant.graph.nodes import operand, value
from pt2e_quant.kernels.x86.ops import x86
from pt2e_quant.lowering.tables import read_table, table_rule, tied_layer
from pt2e_quant.lowering.x86 import int8_gemm, low_bit_gemm
from pt2e_quant.lowering.x86.operands import as_indices
from pt2e_quant.patterns import Match

aten = torch.ops.aten


def _look_up(match: Match, build: Builder, rows: Node) -> Node:
    table, inputs = read_table(match), value(match.weight).shape[1]
    rows, tied = as_indices(build, rows), tied_layer(match)
    if table.is_plain_int8 and (tied is None or int8_gemm.takes(operand(tied), table, None)):
        codes = int8_gemm.packed_matrix(build, table)[0] if tied else build.constant(table.codes, f"{table.name}_codes")
        scales = build.constant(table.qparams.scale, f"{table.name}_scales")
        codes, scales = (build.call(aten.contiguous.default, each) for each in (codes, scales))
        values = build.call(x86.int8_lookup.default, rows, codes, scales, inputs)
    else:
        values = build.call(x86.grouped_lookup.default, rows, inputs, *low_bit_gemm.packed_matrix(build, table))
    return build.cast(values, value(match.weight).dtype)


RULE = table_rule(_look_up, low_bit_gemm.refusal)
