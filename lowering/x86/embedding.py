"""Lowers an embedding to a lookup in packed weights, which a layer that is tied to the table shares."""

import torch
from torch.fx import Node

from pt2e_quant.backend import Rule
from pt2e_quant.graph import ops
from pt2e_quant.graph.builder import Builder
from pt2e_quant.graph.nodes import layer_name, op_of, operand, value
from pt2e_quant.kernels.x86 import grouped
from pt2e_quant.lowering.weights import Weights, read_weights
from pt2e_quant.lowering.x86 import grouped_products, int8_products
from pt2e_quant.patterns import Match
from pt2e_quant.qdq.read import dequantized
from pt2e_quant.quantizers.x86 import EMBEDDING

aten = torch.ops.aten


def _table(match: Match) -> Weights:
    return read_weights(match.weight, None, layer_name(match.node))


def _lower(match: Match, build: Builder) -> Node:
    table, rows, inputs = _table(match), match.arguments["indices"], value(match.weight).shape[1]
    format, tied = table.format, _tied_layer(match)
    plain_int8 = (
        format.dtype == torch.int8 and format.bits == 8 and not table.group_size and not table.qparams.zero_point.any()
    )
    if plain_int8 and (tied is None or int8_products.takes(operand(tied), table, None)):
        # The scale comes first, because looking it up refuses an index that is out of range.
        scale = build.call(aten.embedding.default, build.constant(table.qparams.scale, f"{table.name}_scales"), rows)
        if tied is None:
            codes = build.call(aten.embedding.default, build.constant(table.codes, f"{table.name}_codes"), rows)
        else:
            codes = build.inline(
                lambda w, r: grouped.gather_codes(w, r, inputs, format),
                int8_products.packed_matrix(build, table)[0],
                rows,
            )
        values = build.call(aten.mul.Tensor, codes, scale)
    else:
        packed = grouped_products.packed_matrix(build, table)
        values = build.inline(
            lambda r, *w: grouped.gather(grouped.GroupedWeights(*w), r, inputs, format), rows, *packed
        )
    return build.cast(values, value(match.output).dtype)


def _tied_layer(match: Match) -> Node | None:
    table = dequantized(match.weight)
    assert table is not None
    return next((user for weight in table.codes.users for user in weight.users if op_of(user) in ops.LINEAR), None)


RULE = Rule(EMBEDDING, _lower, lambda match: grouped_products.refusal(_table(match)))
