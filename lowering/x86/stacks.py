"""Lowers a stack of experts, or a batch of matrices, to one kernel."""

from functools import partial
from typing import Any

import torch
from torch.fx import Node

from pt2e_quant.flow.lower import Rule
from pt2e_quant.graph.builder import Builder
from pt2e_quant.graph.nodes import operand, value
from pt2e_quant.kernels.x86.ops import x86
from pt2e_quant.kernels.x86.packing import pad_channels, sums_fit
from pt2e_quant.lowering.layout import from_kernel
from pt2e_quant.lowering.tables import read_table
from pt2e_quant.lowering.weights import Weights
from pt2e_quant.lowering.windows import Window
from pt2e_quant.lowering.x86 import int8_gemm, low_bit_gemm
from pt2e_quant.lowering.x86.epilogue import Epilogue
from pt2e_quant.lowering.x86.operands import as_indices, is_dynamic_int8, to_kernel
from pt2e_quant.patterns import Match
from pt2e_quant.qdq.read import dequantized
from pt2e_quant.quantizers.fusions import BATCHED, EXPERTS

aten = torch.ops.aten


def _lower_experts(match: Match, build: Builder) -> Node:
    (x, _, experts, count), weights = match.arguments.values(), read_table(match)
    if is_dynamic_int8(x) and int8_gemm.takes(x, weights, None) and sums_fit(weights.codes):
        op, operands = x86.int8_experts, _int8_operands(build, x, weights)
    else:
        op, operands = x86.grouped_experts, low_bit_gemm.operands(build, x, weights, None)
    y = build.call(op.default, *operands, as_indices(build, experts), count)
    return from_kernel(build, y, match.output, channels_last=False)


def _int8_operands(build: Builder, x: Node, weights: Weights) -> tuple[Any, ...]:
    rows = to_kernel(build, operand(operand(x)), channels_last=False)  # the kernel quantizes them itself
    scales = build.constant(pad_channels(weights.qparams.scale.flatten()), f"{weights.name}_scales")
    bias = build.constant(pad_channels(weights.bias), f"{weights.name}_bias")
    return rows, *int8_gemm.packed_matrix(build, weights), scales, bias, *reversed(weights.codes.shape)


def _lower_batched(match: Match, build: Builder) -> Node:
    x, weights = match.input, read_table(match)
    is_int8 = int8_gemm.takes(x, weights, None) and sums_fit(weights.codes)
    if is_int8 and is_dynamic_int8(x):
        y = build.call(x86.int8_batched.default, *_int8_operands(build, x, weights))
    elif is_int8 and (quantized := dequantized(x)) and quantized.per_tensor:
        y = _as_grouped_convolution(build, x, weights)
    else:
        y = build.call(x86.grouped_batched.default, *low_bit_gemm.operands(build, x, weights, None))
    return from_kernel(build, y, match.output, channels_last=False)


def _as_grouped_convolution(build: Builder, x: Node, weights: Weights) -> Node:
    """With one static scale for its input, a batch is a 1 × 1 convolution in groups, which takes one call."""
    codes, count = operand(x), value(x).shape[-2]
    rows = build.call(aten.flatten.using_ints, build.call(aten.unsqueeze.default, codes, 0), 0, -3)
    rows = build.call(aten.flatten.using_ints, build.call(aten.unsqueeze.default, rows, 0), 2)
    image = build.call(x.target, build.permute(rows, [0, 2, 1]), *x.args[1:], **x.kwargs)  # type: ignore[arg-type]
    taps = weights.moved(partial(torch.unsqueeze, dim=-1))._replace(groups=count)
    y = int8_gemm.multiply(build, image, taps, Window([1], [1], [0, 0], [1]), Epilogue())
    image.graph.erase_node(image)  # the kernel reads its codes
    return build.inline(lambda y, codes: y.view(*codes.shape[:-1], len(weights.codes) // count), y, codes)


def _check(match: Match) -> str | None:
    return low_bit_gemm.refusal(read_table(match))


RULES = (Rule(EXPERTS, _lower_experts, _check), Rule(BATCHED, _lower_batched, _check))
