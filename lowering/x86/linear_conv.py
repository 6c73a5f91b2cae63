"""Lowers linear layers and convolutions."""

from torch.fx import Node

from pt2e_quant.graph.builder import Builder
from pt2e_quant.kernels.x86 import packing
from pt2e_quant.lowering.as_gemm import layer_rules
from pt2e_quant.lowering.prologue import is_gate
from pt2e_quant.lowering.weights import Weights
from pt2e_quant.lowering.windows import Window
from pt2e_quant.lowering.x86 import int8_gemm, low_bit_gemm
from pt2e_quant.lowering.x86.epilogue import REQUANTIZE, Epilogue, epilogue_for
from pt2e_quant.lowering.x86.prologue import LINEARS
from pt2e_quant.patterns import Match


def refusal(x: Node, weights: Weights, window: Window | None = None) -> str | None:
    """Say why no kernel can multiply these, or return None."""
    if int8_gemm.takes(x, weights, window):
        return None if packing.sums_fit(weights.codes) else "its sums could overflow 32 bits"
    return low_bit_gemm.refusal(weights)


def multiply(build: Builder, x: Node, weights: Weights, window: Window | None, epilogue: Epilogue) -> Node:
    gemm = int8_gemm if int8_gemm.takes(x, weights, window) else low_bit_gemm
    return gemm.multiply(build, x, weights, window, epilogue)


def _lower(build: Builder, match: Match, weights: Weights, window: Window | None) -> Node:
    epilogue = epilogue_for(build, match.node, match.nodes[1:], channels_last=window is not None)
    return multiply(build, match.input, weights, window, epilogue)


RULES = layer_rules(_lower, refusal, lambda node: is_gate(node, LINEARS), REQUANTIZE)
