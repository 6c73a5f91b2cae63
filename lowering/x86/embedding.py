"""Lowers any kind of table to a lookup in packed weights, which a layer that is tied to the table shares."""

import torch
from torch.fx import Node

from pt2e_quant.graph.builder import Builder
from pt2e_quant.graph.nodes import operand, value
from pt2e_quant.kernels.x86 import grouped
from pt2e_quant.lowering.tables import read_table, table_rule, tied_layer
from pt2e_quant.lowering.x86 import int8_gemm, low_bit_gemm
from pt2e_quant.patterns import Match

aten = torch.ops.aten


def _look_up(match: Match, build: Builder, rows: Node) -> Node:
    table, inputs = read_table(match), value(match.weight).shape[1]
    format, tied = table.format, tied_layer(match)
    if table.is_plain_int8 and (tied is None or int8_gemm.takes(operand(tied), table, None)):
        # The scale comes first, because looking it up refuses an index that is out of range.
        scale = build.call(aten.embedding.default, build.constant(table.qparams.scale, f"{table.name}_scales"), rows)
        if tied is None:
            codes = build.call(aten.embedding.default, build.constant(table.codes, f"{table.name}_codes"), rows)
        else:
            weight = int8_gemm.packed_matrix(build, table)[0]
            codes = build.inline(lambda w, r: grouped.gather_codes(w, r, inputs, format), weight, rows)
        values = build.call(aten.mul.Tensor, codes, scale)
    else:
        packed = low_bit_gemm.packed_matrix(build, table)
        values = build.inline(
            lambda r, *w: grouped.gather(grouped.GroupedWeights(*w), r, inputs, format), rows, *packed
        )
    return build.cast(values, value(match.weight).dtype)


RULE = table_rule(_look_up, low_bit_gemm.refusal)
