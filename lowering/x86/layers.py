"""Lowers linear layers and convolutions with int8 weights and integer activations."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from pt2e_quant.backend import Rule
from pt2e_quant.graph import ops
from pt2e_quant.graph.builder import Builder
from pt2e_quant.graph.constants import evaluate
from pt2e_quant.graph.nodes import layer_name, op_of, value
from pt2e_quant.kernels.x86 import packing
from pt2e_quant.kernels.x86.ops import x86
from pt2e_quant.lowering.x86 import transposed
from pt2e_quant.lowering.x86.epilogue import Epilogue, epilogue_for, requantizing
from pt2e_quant.lowering.x86.layout import from_kernel, to_kernel
from pt2e_quant.lowering.x86.operands import as_bytes, dynamic_source, operand_for
from pt2e_quant.numerics.formats import FORMATS
from pt2e_quant.patterns import Match, Pattern
from pt2e_quant.qdq.read import Quantized, dequantized
from pt2e_quant.quantizers.x86 import LAYER

aten = torch.ops.aten


class Window(NamedTuple):
    kernel: list[int]
    stride: list[int]
    padding: list[int]
    dilation: list[int]


class Weights(NamedTuple):
    codes: Tensor  # [outputs, inputs per group, *kernel]
    scales: Tensor  # for each output
    bias: Tensor
    groups: int = 1


# Adds a kernel call for (input, its zero point, its scale, whether to add the bias, epilogue).
Kernel = Callable[[Node, int, float, bool, Epilogue], Node]


def check(match: Match) -> str | None:
    weight, x = dequantized(match.weight), dequantized(match.input)
    assert weight is not None
    axis = int(op_of(match.node) in ops.TRANSPOSED_CONVOLUTION)
    if weight.format.dtype != torch.int8 or not weight.symmetric or {*weight.block[:axis], *weight.block[axis + 1 :]} != {-1} or weight.block[axis] > 1:
        return f"its weight is {weight.encoding}, not symmetric int8 per channel or per tensor"
    if x is None or not (_is_static(x) or _is_dynamic(x, match.node)):
        return f"its input is {x.encoding if x else 'float'}, not static per tensor, or dynamic int8 per token or image"
    if not packing.sums_fit(weight.int_repr().transpose(0, axis)):
        return "its sums could overflow 32 bits"
    return None


def lower_linear(match: Match, build: Builder) -> Node:
    return _lower(match, build, _weights_of(match), None)


def lower_conv(match: Match, build: Builder) -> Node:
    given, weights = match.arguments, _weights_of(match)
    window = Window(list(weights.codes.shape[2:]), given["stride"], given["padding"] * 2, given["dilation"])
    return _lower(match, build, weights, window)


def lower_transposed_conv(match: Match, build: Builder) -> Node:
    given, (codes, scales, bias, groups) = match.arguments, _weights_of(match)
    phases = transposed.Phases(codes.shape[2:], given)
    weights = Weights(phases.split(codes, groups), phases.repeat(scales), phases.repeat(bias), groups)
    epilogue = epilogue_for(build, match.node, match.nodes[1:])
    y = integer_product(build, match.input, weights, Window(*phases.window()), epilogue, layer_name(match.node))
    return from_kernel(build, phases.interleave(build, y), match.output, channels_last=True)


def integer_product(build: Builder, x: Node, weights: Weights, window: Window | None, epilogue: Epilogue, name: str) -> Node:
    """Multiply a dequantized activation by int8 weights: as a convolution if there is a window, else as a linear."""
    quantized, channels_last = dequantized(x), window is not None
    assert quantized is not None
    kernel = _kernel(build, weights, window, name)
    if quantized.dynamic:
        return kernel(to_kernel(build, dynamic_source(quantized), channels_last=channels_last), 0, 1.0, True, epilogue)
    if as_bytes(x):
        codes, (scale, zero_point) = operand_for(build, x, channels_last=channels_last)
        return kernel(codes, int(zero_point), scale, True, epilogue)

    # A 16-bit activation is two bytes, each with a product of its own. The second call adds the first's result.
    offset = 0 if quantized.format.min >= 0 else 2**15
    words = build.call(aten.add.Tensor, build.cast(quantized.codes, torch.int32), offset)
    high, low = (
        to_kernel(build, build.cast(build.call(op, words, operand), torch.uint8), channels_last=channels_last)
        for op, operand in ((aten.__rshift__.Scalar, 8), (aten.bitwise_and.Scalar, 255))
    )
    high_zero, low_zero = divmod(quantized.zero_point + offset, 256)
    partial = kernel(low, low_zero, quantized.scale, False, Epilogue(*epilogue[:2]))
    return kernel(high, high_zero, quantized.scale * 256, True, epilogue._replace(residual=partial, residual_qparams=()))


def _lower(match: Match, build: Builder, weights: Weights, window: Window | None) -> Node:
    epilogue = epilogue_for(build, match.node, match.nodes[1:], channels_last=window is not None)
    y = integer_product(build, match.input, weights, window, epilogue, layer_name(match.node))
    return from_kernel(build, y, match.output, channels_last=window is not None)


def _kernel(build: Builder, weights: Weights, window: Window | None, name: str) -> Kernel:
    codes, groups = weights.codes, weights.groups
    inputs, outputs = codes.shape[1] * groups, len(codes)
    pad: Callable[[Tensor], Tensor]
    if window is not None and inputs == outputs == groups > 1:
        op, packed, sizes = x86.int8_depthwise_conv, packing.pack_depthwise(codes), [inputs]
        pad = packing.pad_depthwise_channels
    else:
        codes, groups = packing.merge_groups(codes, groups)
        op, packed, sizes = x86.int8_conv if window else x86.int8_linear, packing.pack(codes, groups), [inputs, outputs]  # type: ignore[assignment]
        pad = lambda values: packing.pad_channels(values, groups)  # noqa: E731
    stored = [build.constant(tensor, f"{name}_packed") for tensor in packed]

    def call(x: Node, zero_point: int, scale: float, with_bias: bool, epilogue: Epilogue) -> Node:
        scales = build.constant(pad(weights.scales * scale), f"{name}_scales")
        bias = build.constant(pad(weights.bias if with_bias else torch.zeros_like(weights.bias)), f"{name}_bias")
        arguments: list[Any] = [x, zero_point, *stored, scales, bias, *sizes, *(window or ()), *epilogue]
        return build.call(op.default, *arguments)

    return call


def _weights_of(match: Match) -> Weights:
    weight = dequantized(match.weight)
    assert weight is not None
    codes, groups = weight.int_repr(), match.arguments.get("groups", 1)
    outputs = codes.shape[1] * groups if op_of(match.node) in ops.TRANSPOSED_CONVOLUTION else len(codes)
    scales = weight.qparams.scale.flatten().float()
    bias = torch.zeros(outputs) if match.bias is None else evaluate(match.bias).float().expand(outputs)
    return Weights(codes, scales.repeat(outputs // len(scales)), bias, groups)


def _is_static(x: Quantized) -> bool:
    return x.per_tensor and x.format.is_integer and x.format.bits <= 16


def _is_dynamic(x: Quantized, layer: Node) -> bool:
    rank = value(x.codes).dim()
    rows = (*[1] * (rank - 1), -1) if op_of(layer) is aten.linear else (1, *[-1] * (rank - 1))
    return x.dynamic and x.format == FORMATS["int8"] and not x.symmetric and x.block == rows


def _pattern(kinds: frozenset[Any], *, residual: bool = True) -> Pattern:
    return requantizing(Pattern(LAYER.first.where(lambda node: op_of(node) in kinds), LAYER.then[0 if residual else 1 :]))


RULES = (
    Rule(_pattern(ops.LINEAR), lower_linear, check),
    Rule(_pattern(ops.CONVOLUTION), lower_conv, check),
    Rule(_pattern(ops.TRANSPOSED_CONVOLUTION, residual=False), lower_transposed_conv, check),
)
