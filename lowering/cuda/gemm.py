"""Calls the kernel that multiplies a layer's input and weights."""

from functools import partial

import torch
from torch import Tensor
from torch.fx import Node

from pt2e_quant.graph.builder import Builder
from pt2e_quant.graph.nodes import value
from pt2e_quant.kernels.cuda import Epilogue, cards, load, packing
from pt2e_quant.kernels.cuda.packing import FP8_BLOCK, LowBitWeights
from pt2e_quant.lowering.cuda.activations import as_bytes, bytes_for
from pt2e_quant.lowering.weights import Weights, note_packed_qparams, stored_once
from pt2e_quant.lowering.windows import Window, patches
from pt2e_quant.numerics import blocks

UNPACKED = "unpacked_weights"  # in the meta of a linear layer's call, until siblings are merged


def multiplies_bytes(x: Node, weights: Weights, window: Window | None) -> bool:
    """Otherwise the low-bit kernel takes the input's float values, even if they come from a dequantize."""
    inputs = as_bytes(x, images=window is not None)
    return inputs is not None and packing.suits_scaled_gemm(
        inputs.format, weights.format, weights.block, weights.qparams, weights.codes[0].numel()
    )


def low_bit_refusal(weights: Weights) -> str | None:
    if not packing.can_pack(weights.format, weights.block, weights.codes[0].numel()):
        return f"the kernels take at most 8 bits, in groups of a multiple of {packing.SMALLEST_GROUP}"
    return "a grouped convolution needs int8 weights and activations" if weights.groups > 1 else None


def multiply(build: Builder, x: Node, weights: Weights, window: Window | None, epilogue: Epilogue) -> Node:
    """Add a convolution, with its channels last, if there is a window, and a linear layer otherwise."""
    if not multiplies_bytes(x, weights, window):
        rows, inputs = patches(build, x, window) if window else x, weights.codes[0].numel()
        return build.call(load().narrow_linear.default, rows, inputs, *low_bit_matrix(build, weights), *epilogue)
    quantized = as_bytes(x, images=window is not None)
    assert quantized is not None
    cards.card_for(value(x).device, fp8=not weights.format.is_integer)
    operands = (*bytes_for(quantized, images=window is not None), *byte_matrix(build, weights))
    if window is None:
        return build.call(load().scaled_linear.default, *operands, value(x).dtype, *epilogue)
    geometry = (window.stride, window.padding, window.dilation, weights.groups)
    return build.call(load().int8_conv.default, *operands, *geometry, value(x).dtype, *epilogue)


def bias_for(build: Builder, weights: Weights) -> Node | None:
    return build.constant(weights.bias.contiguous(), f"{weights.name}_bias") if weights.bias.any() else None


def low_bit_matrix(build: Builder, weights: Weights) -> LowBitWeights:
    """Return the op's arguments for a matrix, with nodes in the place of tensors."""

    def pack() -> LowBitWeights:
        return packing.pack_low_bit(weights.codes.flatten(1), weights.qparams, weights.format, weights.block)

    shape, format = weights.codes.shape, weights.format
    packed = stored_once(build, weights, "low_bit", pack, partial(packing.unpack_codes, shape=shape, format=format))
    note_packed_qparams(build, weights, partial(packing.unpack_qparams, inputs=shape[1], format=format), *packed)
    return LowBitWeights(*packed)


def byte_matrix(build: Builder, weights: Weights) -> list[Node]:
    """Return the codes with their inputs innermost, the scales and, for int8, the sums."""

    def pack() -> tuple[Tensor, Tensor, Tensor | None]:
        codes, scale = weights.codes, weights.qparams.scale
        if weights.group_size and torch.equal(blocks.for_each_row(scale[::FP8_BLOCK], FP8_BLOCK, len(scale)), scale):
            scale = scale[::FP8_BLOCK]  # so a tile loads one scale for each step
        sums = packing.weight_sums(codes) if weights.format.is_integer else None
        return codes.movedim(1, -1).contiguous(), scale.contiguous(), sums

    return stored_once(build, weights, "bytes", pack, _with_inputs_second)


def _with_inputs_second(codes: Tensor) -> Tensor:
    return codes.movedim(-1, 1)
