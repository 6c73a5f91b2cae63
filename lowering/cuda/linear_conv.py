"""Lowers linear layers and convolutions."""

import math

import torch
from torch.fx import Node

from pt2e_quant import patterns
from pt2e_quant.graph.builder import Builder
from pt2e_quant.kernels.cuda import Epilogue, load, packing
from pt2e_quant.lowering.as_gemm import layer_rules
from pt2e_quant.lowering.cuda import gemm
from pt2e_quant.lowering.fused import read_fused
from pt2e_quant.lowering.layout import with_channels_last
from pt2e_quant.lowering.prologue import is_gate
from pt2e_quant.lowering.weights import Weights
from pt2e_quant.lowering.windows import Window
from pt2e_quant.patterns import Match

_REQUANTIZE = patterns.QUANTIZE.where(lambda node: node.args[5] is torch.int8)


def _refusal(x: Node, weights: Weights, window: Window | None) -> str | None:
    return None if gemm.multiplies_bytes(x, weights, window) else gemm.low_bit_refusal(weights)


def _lower(build: Builder, match: Match, weights: Weights, window: Window | None) -> Node:
    epilogue = _epilogue(build, match, weights, channels_last=window is not None)
    y = gemm.multiply(build, match.input, weights, window, epilogue)
    if window is None:
        y.meta[gemm.UNPACKED] = weights
    return y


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


def _is_gate(node: Node) -> bool:
    return is_gate(node, (load().narrow_linear, load().scaled_linear))


RULES = layer_rules(_lower, _refusal, _is_gate, _REQUANTIZE)
