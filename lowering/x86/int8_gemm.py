"""Calls the int8 kernels: int8 weights times integer activations."""

from collections.abc import Callable
from functools import partial

from torch import Tensor
from torch.fx import GraphModule, Node

from pt2e_quant.graph.builder import Builder
from pt2e_quant.graph.nodes import arguments, attribute, value
from pt2e_quant.kernels.x86 import packing
from pt2e_quant.kernels.x86.derived import derived_weights
from pt2e_quant.kernels.x86.ops import x86
from pt2e_quant.lowering.weights import Weights, stored_once
from pt2e_quant.lowering.windows import Window
from pt2e_quant.lowering.x86.epilogue import Epilogue
from pt2e_quant.lowering.x86.operands import as_bytes, is_dynamic_int8, operand_for, to_kernel
from pt2e_quant.qdq.read import dequantized
from pt2e_quant.quantizers.convolutions import embeds_patches

# Adds a kernel call for (input, its zero point, its scale, epilogue, the parameters of 16-bit codes).
_Kernel = Callable[[Node, int, float, Epilogue, list[float]], Node]
_WORDS_BY_IMAGE = [0.0, 32768.0, 1.0, 65535.0]  # with a scale of zero, the kernel chooses one for each image


def takes(x: Node, weights: Weights, window: Window | None) -> bool:
    quantized, rank = dequantized(x), value(x).dim()
    if quantized is None:
        is_int8 = packing.suits_int8_gemm(weights.format, weights.block, weights.qparams)
        return is_int8 and window is not None and embeds_patches(weights.codes.shape, window.stride, weights.groups)
    if quantized.dynamic:
        per_image = (1, *[-1] * (rank - 1)) if window else None
        in_words = quantized.symmetric and (quantized.format.min, quantized.format.max) == (-32767, 32767)
        in_integers = is_dynamic_int8(x, per_image) or (in_words and quantized.block == per_image)
    else:
        in_integers = quantized.per_tensor and quantized.format.is_integer and quantized.format.bits <= 16
    low_bit_too = bool(window) or not quantized.dynamic  # grouped_linear would multiply those in float
    return in_integers and packing.suits_int8_gemm(
        weights.format, weights.block, weights.qparams, low_bit_too=low_bit_too
    )


def multiply(build: Builder, x: Node, weights: Weights, window: Window | None, epilogue: Epilogue) -> Node:
    """Add a convolution if there is a window, and a linear layer otherwise."""
    quantized, channels_last = dequantized(x), window is not None
    kernel = _kernel(build, weights, window)
    if quantized is None:  # 16 bits hold all that a picture has, and multiply three times as fast as floats
        return kernel(to_kernel(build, x, channels_last=True), 0, 1.0, epilogue, _WORDS_BY_IMAGE)
    if as_bytes(x):
        codes, (scale, zero_point) = operand_for(build, x, channels_last=channels_last)
        return kernel(codes, int(zero_point), scale, epilogue, [])
    # The kernel quantizes the floats itself. Codes that the graph stores or moves are dequantized for it.
    source = quantized.source or build.call(x.target, *x.args, **x.kwargs)  # type: ignore[arg-type]
    floats = to_kernel(build, source, channels_last=channels_last)
    if quantized.dynamic:
        return kernel(floats, 0, 1.0, epilogue, _WORDS_BY_IMAGE if quantized.format.bits == 16 else [])
    format = quantized.format
    codes_from_zero = [float(code - min(format.min, 0)) for code in (quantized.zero_point, format.min, format.max)]
    return kernel(floats, 0, quantized.scale, epilogue, [quantized.scale, *codes_from_zero])


def packed_matrix(build: Builder, weights: Weights) -> list[Node]:
    unpack = partial(packing.unpack, shape=weights.codes.shape)
    return stored_once(build, weights, "int8", lambda: packing.pack(weights.codes), unpack)


def _with_merged_groups(codes: Tensor, groups: int) -> Tensor:
    return packing.merge_groups(codes, groups)[0]


def _kernel(build: Builder, weights: Weights, window: Window | None) -> _Kernel:
    inputs, outputs = weights.codes.shape[1] * weights.groups, len(weights.codes)
    pad: Callable[[Tensor], Tensor] = packing.pad_channels
    key: list[Node | None] = []
    if window is None:
        op, sizes, packed = x86.int8_linear, [inputs, outputs], packed_matrix(build, weights)
    elif inputs == outputs == weights.groups > 1:
        op, sizes, pad = x86.int8_depthwise_conv, [inputs], packing.pad_depthwise_channels
        unpack = partial(packing.unpack_depthwise, shape=weights.codes.shape)
        packed = stored_once(build, weights, "depthwise", lambda: packing.pack_depthwise(weights.codes), unpack)
    else:
        merged = weights.moved(partial(_with_merged_groups, groups=weights.groups)) if weights.groups > 1 else weights
        codes, groups = merged.codes, inputs // merged.codes.shape[1]
        op, sizes, pad = x86.int8_conv, [inputs, outputs], partial(packing.pad_channels, groups=groups)
        unpack = partial(packing.unpack, shape=codes.shape)
        packed = stored_once(build, merged, f"{groups} groups", lambda: packing.pack(codes, groups), unpack)
        key = stored_once(build, weights, "winograd", lambda: [packing.winograd_key(codes)], None)

    def call(x: Node, zero_point: int, scale: float, epilogue: Epilogue, words: list[float]) -> Node:
        scales = build.constant(pad(weights.qparams.scale.flatten() * scale), f"{weights.name}_scales")
        bias = build.constant(pad(weights.bias), f"{weights.name}_bias")
        given = (x, zero_point, *packed, scales, bias, *sizes, *(window or ()), *key, *epilogue)
        return build.call(op.default, *given, **({"word_qparams": words} if words else {}))

    return call


def own_derived_weights(model: GraphModule) -> None:
    """The module's meta goes with every copy of it, and so lives as long as its layers do."""
    calls = model.graph.find_nodes(op="call_function", target=x86.int8_conv.default)
    keys = [attribute(key) for call in calls if (key := arguments(call)["winograd_key"])]
    model.meta["pt2e_quant_derived_weights"] = [derived_weights(tuple(key.tolist())) for key in keys]
