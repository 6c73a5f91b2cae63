"""Lowers linear layers and convolutions."""

import math
from typing import Any

import torch
from torch.fx import Node

from pt2e_quant import patterns
from pt2e_quant.flow.lower import Rule
from pt2e_quant.graph.builder import Builder
from pt2e_quant.graph.nodes import op_of
from pt2e_quant.kernels.cuda import Epilogue, load, packing
from pt2e_quant.layers.kinds.convolution import Convolution, TransposedConvolution
from pt2e_quant.layers.kinds.linear import Linear
from pt2e_quant.lowering.as_gemm import read_layer, scales_refusal
from pt2e_quant.lowering.cuda import gemm
from pt2e_quant.lowering.fused import read_fused
from pt2e_quant.lowering.layout import from_kernel, with_channels_last
from pt2e_quant.lowering.prologue import is_gate
from pt2e_quant.lowering.transposed import Phases
from pt2e_quant.lowering.weights import Weights
from pt2e_quant.patterns import Match, Pattern
from pt2e_quant.quantizers.fusions import LAYER

_REQUANTIZE = patterns.QUANTIZE.where(lambda node: node.args[5] is torch.int8)


def _check(match: Match) -> str | None:
    if refusal := scales_refusal(match):
        return refusal
    weights, window = read_layer(match)
    return None if gemm.multiplies_bytes(match.input, weights, window) else gemm.low_bit_refusal(weights)


def _lower(match: Match, build: Builder) -> Node:
    weights, window = read_layer(match)
    epilogue = _epilogue(build, match, weights, channels_last=window is not None)
    y = gemm.multiply(build, match.input, weights, window, epilogue)
    if window is None:
        y.meta[gemm.UNPACKED] = weights
    if TransposedConvolution.of(match.node):
        y = Phases(match).interleave(build, y)
    return from_kernel(build, y, match.output, channels_last=window is not None)


def _epilogue(build: Builder, match: Match, weights: Weights, *, channels_last: bool) -> Epilogue:
    residual, activation, slope, bounds, output = read_fused(match.node, match.nodes[1:])
    if residual is not None and channels_last:
        residual = with_channels_last(build, residual)
    low, high = (bound if math.isfinite(bound) else None for bound in bounds)
    epilogue = Epilogue(gemm.bias_for(build, weights), residual, activation, slope, low, high)
    if output is None:
        return epilogue
    rounding = packing.rounding(output.scale, output.zero_point, output.format, weights.codes.device)
    return epilogue._replace(requantize=build.constant(rounding, f"{weights.name}_rounding"))


def _is_no_gate(node: Node) -> bool:
    return not is_gate(node, (load().narrow_linear, load().scaled_linear))


def _pattern(kinds: set[Any], steps: slice) -> Pattern:
    then = (step.where(_is_no_gate) for step in LAYER.then[steps])
    return Pattern(LAYER.first.where(lambda node: op_of(node) in kinds), (*then, _REQUANTIZE))


RULES = (
    Rule(_pattern(Linear.ops | Convolution.ops, slice(None)), _lower, _check),
    # Phases are interleaved after the epilogue, so it cannot add a residual.
    Rule(_pattern(TransposedConvolution.ops, slice(1, None)), _lower, _check),
)
