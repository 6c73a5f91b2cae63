"""Lowers a single recurrent layer: one product for the inputs of all steps, and a kernel for the steps themselves."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch.fx import Node

from pt2e_quant.flow.lower import Rule
from pt2e_quant.graph.builder import Builder
from pt2e_quant.graph.nodes import layer_name, op_name, value
from pt2e_quant.kernels.x86.ops import x86
from pt2e_quant.lowering.weights import Weights, read_weights
from pt2e_quant.lowering.x86 import linear_conv, low_bit_gemm
from pt2e_quant.lowering.x86.epilogue import Epilogue
from pt2e_quant.lowering.x86.operands import to_kernel
from pt2e_quant.patterns import Match
from pt2e_quant.quantizers.fusions import RECURRENT

aten = torch.ops.aten

_NO_PROJECTION = (None, None, None, None, 0, 0, 0, 0.0)


class _Direction(NamedTuple):
    for_input: Weights
    for_state: Weights
    projection: Weights | None


def _directions(match: Match) -> Iterator[_Direction]:
    given, name = match.arguments, layer_name(match.node)
    count = len(given["params"]) // (1 + given["bidirectional"])
    for first in range(0, len(given["params"]), count):
        for_input, for_state, *rest = given["params"][first : first + count]
        (input_bias, state_bias), projection = (rest[:2], rest[2:]) if given["has_biases"] else ((None, None), rest)
        yield _Direction(
            read_weights(for_input, input_bias, name),
            read_weights(for_state, state_bias, name),
            read_weights(projection[0], None, name) if projection else None,
        )


def _check(match: Match) -> str | None:
    if match.arguments["num_layers"] > 1:
        return "its layers are stacked; prepare_pt2e splits them"
    refusals = (
        linear_conv.refusal(match.input, each.for_input) or low_bit_gemm.refusal(each.for_state)
        for each in _directions(match)
    )
    return next(filter(None, refusals), None)


def _lower(match: Match, build: Builder) -> list[Node]:
    given = match.arguments
    initial = given["hx"] if isinstance(given["hx"], list) else [given["hx"]]
    time_first = [1, 0, 2] if given["batch_first"] else [0, 1, 2]
    sequences, finals = [], []
    for index, direction in enumerate(_directions(match)):
        from_input = linear_conv.multiply(build, match.input, direction.for_input, None, Epilogue())
        tensors = (
            build.permute(from_input, time_first),
            *(build.call(aten.select.int, state, 0, index) for state in initial),
        )
        from_input, first_output, *memory = (to_kernel(build, tensor, channels_last=False) for tensor in tensors)
        weights = low_bit_gemm.packed_matrix(build, direction.for_state)
        projection = low_bit_gemm.packed_matrix(build, direction.projection) if direction.projection else _NO_PROJECTION
        arguments = (from_input, first_output, memory[0] if memory else None, op_name(match.node), bool(index))
        rows = build.call(x86.recurrent.default, *arguments, *weights, *projection)
        width = value(first_output).shape[1]
        outputs = build.call(aten.slice.Tensor, rows, 2, 0, width)
        sequences.append(build.call(aten.slice.Tensor, outputs, 0, 0, -1))
        finals.append([build.call(aten.select.int, outputs, 0, 0 if index else -2)])
        finals[-1] += [build.call(aten.select.int, rows, 0, -1)] * len(memory)
    sequence = build.permute(build.call(aten.cat.default, sequences, 2), time_first)
    results = [sequence, *(build.call(aten.stack.default, list(states)) for states in zip(*finals, strict=True))]
    return [build.cast(result, value(match.input).dtype) for result in results]


RULE = Rule(RECURRENT, _lower, _check)
