"""Lowers linear layers and convolutions."""

from typing import Any

from torch.fx import Node

from pt2e_quant.flow.lower import Rule
from pt2e_quant.graph.builder import Builder
from pt2e_quant.graph.nodes import op_of
from pt2e_quant.kernels.x86 import packing
from pt2e_quant.layers.kinds.convolution import Convolution, TransposedConvolution
from pt2e_quant.layers.kinds.linear import Linear
from pt2e_quant.lowering.as_gemm import read_layer, scales_refusal
from pt2e_quant.lowering.layout import from_kernel
from pt2e_quant.lowering.prologue import is_gate
from pt2e_quant.lowering.transposed import Phases
from pt2e_quant.lowering.weights import Weights
from pt2e_quant.lowering.windows import Window
from pt2e_quant.lowering.x86 import int8_gemm, low_bit_gemm
from pt2e_quant.lowering.x86.epilogue import Epilogue, epilogue_for, requantizing
from pt2e_quant.lowering.x86.prologue import LINEARS
from pt2e_quant.patterns import Match, Pattern
from pt2e_quant.quantizers.fusions import LAYER


def refusal(x: Node, weights: Weights, window: Window | None = None) -> str | None:
    """Say why no kernel can multiply these, or return None."""
    if int8_gemm.takes(x, weights, window):
        return None if packing.sums_fit(weights.codes) else "its sums could overflow 32 bits"
    return low_bit_gemm.refusal(weights)


def multiply(build: Builder, x: Node, weights: Weights, window: Window | None, epilogue: Epilogue) -> Node:
    products = int8_gemm if int8_gemm.takes(x, weights, window) else low_bit_gemm
    result: Node = products.multiply(build, x, weights, window, epilogue)
    return result


def _check(match: Match) -> str | None:
    return scales_refusal(match) or refusal(match.input, *read_layer(match))


def _lower(match: Match, build: Builder) -> Node:
    weights, window = read_layer(match)
    epilogue = epilogue_for(build, match.node, match.nodes[1:], channels_last=window is not None)
    y = multiply(build, match.input, weights, window, epilogue)
    if TransposedConvolution.of(match.node):
        y = Phases(match).interleave(build, y)
    return from_kernel(build, y, match.output, channels_last=window is not None)


def _pattern(kinds: set[Any], steps: slice) -> Pattern:
    then = tuple(step.where(lambda node: not is_gate(node, LINEARS)) for step in LAYER.then[steps])
    return requantizing(Pattern(LAYER.first.where(lambda node: op_of(node) in kinds), then))


RULES = (
    Rule(_pattern(Linear.ops | Convolution.ops, slice(None)), _lower, _check),
    # Phases are interleaved after the epilogue, so it cannot add a residual.
    Rule(_pattern(TransposedConvolution.ops, slice(1, None)), _lower, _check),
)
