"""Calls the kernel for low-bit or grouped weights, which takes float activations."""

from functools import partial
from typing import Any

from torch.fx import Node

from pt2e_quant.graph.builder import Builder
from pt2e_quant.graph.nodes import attribute, operand, value
from pt2e_quant.kernels.x86 import grouped
from pt2e_quant.kernels.x86.grouped import GroupedWeights
from pt2e_quant.kernels.x86.ops import x86
from pt2e_quant.lowering.weights import Weights, note_packed_qparams, stored_once
from pt2e_quant.lowering.windows import Window, patches
from pt2e_quant.lowering.x86.epilogue import Epilogue
from pt2e_quant.lowering.x86.operands import is_dynamic_int8, to_kernel
from pt2e_quant.numerics import blocks
from pt2e_quant.qdq.read import dequantized
from pt2e_quant.specs.presets import GROUPED_INPUTS


def refusal(weights: Weights) -> str | None:
    if not grouped.can_pack(weights.format, weights.block, weights.codes[0].numel()):
        return f"the kernels take at most 8 bits, in groups of {grouped.BLOCK // 2} or a multiple of {grouped.BLOCK}"
    return "a grouped convolution needs int8 weights and integer activations" if weights.groups > 1 else None


def multiply(build: Builder, x: Node, weights: Weights, window: Window | None, epilogue: Epilogue) -> Node:
    """Add a linear layer. With a window, it runs on the input's patches."""
    return build.call(x86.grouped_linear.default, *operands(build, x, weights, window), *epilogue)


def operands(build: Builder, x: Node, weights: Weights, window: Window | None) -> tuple[Any, ...]:
    """Return the op's arguments that come before the epilogue."""
    packed, quantized = packed_matrix(build, weights), dequantized(x)
    kernel_rounds_alike = _is_quantized_in_blocks if grouped.scales_blocks(weights.format) else is_dynamic_int8
    in_integers = window is None and kernel_rounds_alike(x) and packed.multiplies_in_integers(weights.format)
    if quantized is not None and in_integers:
        x = operand(quantized.codes)
    rows = to_kernel(build, patches(build, x, window) if window else x, channels_last=False)
    return rows, in_integers, weights.codes[0].numel(), *packed


def packed_matrix(build: Builder, weights: Weights) -> GroupedWeights:
    """Return the op's arguments for a matrix, with nodes in the place of tensors."""

    def pack() -> GroupedWeights:
        return grouped.pack(weights.codes.flatten(1), weights.qparams, weights.format, weights.block)

    unpack = partial(grouped.unpack_codes, shape=weights.codes.shape, format=weights.format)
    packed: Any = GroupedWeights(*stored_once(build, weights, "grouped", pack, unpack))
    if weights.bias.any():
        channels = grouped.with_bias(attribute(packed.channels), weights.bias)
        packed = packed._replace(channels=build.constant(channels, f"{weights.name}_channels"))
    qparams = packed.group_scales, packed.group_zeros, packed.zero, packed.outputs, weights.format, packed.channels
    note_packed_qparams(build, weights, grouped.unpack_qparams, *qparams)
    result: GroupedWeights = packed
    return result


def _is_quantized_in_blocks(x: Node) -> bool:
    if (quantized := dequantized(x)) is None:
        return False
    block = blocks.as_block(blocks.resolve(GROUPED_INPUTS.block, value(x).dim()))
    return quantized.dynamic and quantized.encoding == GROUPED_INPUTS.encoding._replace(block=block)
