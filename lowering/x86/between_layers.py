"""Lowers what lies between layers: pooling, sums, activations, moves of codes, and lone quantizes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node, map_arg

from pt2e_quant.flow.lower import Rule
from pt2e_quant.graph import ops
from pt2e_quant.graph.builder import Builder, replace
from pt2e_quant.graph.nodes import arguments, is_stored, op_of, operand, per_axis, value
from pt2e_quant.kernels.x86.ops import x86
from pt2e_quant.layers.kinds.convolution import AnyConvolution
from pt2e_quant.lowering.layout import channels_to_front, from_kernel, is_channels_last
from pt2e_quant.lowering.x86.epilogue import REQUANTIZE, epilogue_for, requantizing
from pt2e_quant.lowering.x86.operands import as_bytes, operand_for, to_kernel
from pt2e_quant.patterns import Match, Pattern
from pt2e_quant.qdq.read import read
from pt2e_quant.quantizers import x86 as fusions

aten = torch.ops.aten

_TAKE_IMAGES = AnyConvolution.ops | ops.POOLS


def lower_dequantizes(model: GraphModule) -> None:
    """Lower the dequantizes that feed float ops. The others have lost their users to the rules."""
    for node in list(model.graph.nodes):
        if (quantized := as_bytes(node)) and not is_stored(quantized.source or quantized.codes):
            replace(node, _pointwise(Builder(node), node, (), channels_last=is_channels_last(quantized.codes)))


def _pointwise(build: Builder, x: Node, fused: tuple[Node, ...], *, channels_last: bool) -> Node:
    epilogue = epilogue_for(build, x, fused, channels_last=channels_last)
    if channels_last and epilogue.output_qparams and epilogue.residual is None and _is_planar_image(x):
        y = build.call(x86.int8_image.default, to_kernel(build, x, channels_last=False), *epilogue)
    else:
        y = build.call(x86.int8_pointwise.default, *operand_for(build, x, channels_last=channels_last), *epilogue)
    return from_kernel(build, y, (x, *fused)[-1], channels_last=channels_last)


def _is_planar_image(x: Node) -> bool:
    """So few channels are moved faster as bytes, by our kernel, than as floats by torch's."""
    channels = value(x).shape[1]
    return isinstance(channels, int) and 1 < channels <= 4 and not as_bytes(x) and not is_channels_last(x)


def _lower_pointwise(match: Match, build: Builder) -> Node:
    sources = [quantized.codes if (quantized := as_bytes(x)) else x for x in match.inputs]
    consumers = [consumer for user in match.output.users for consumer in user.users]
    channels_last = any(map(is_channels_last, sources)) or any(op_of(each) in _TAKE_IMAGES for each in consumers)
    return _pointwise(build, match.input, match.nodes, channels_last=channels_last and value(match.output).dim() > 2)


def pooled(build: Builder, pool: Node, fused: Sequence[Node] = ()) -> Node:
    """Add the kernel for a pooling op of bytes or floats. Only an average takes the `fused` nodes."""
    given, count = arguments(pool), value(pool).dim() - 2
    x = operand_for(build, operand(pool), channels_last=True)
    if op_of(pool) in ops.ADAPTIVE_AVERAGE_POOL:
        op, options = x86.int8_adaptive_avg_pool, [per_axis(given["output_size"], count)]
    else:
        kernel = per_axis(given["kernel_size"], count)
        window = kernel, per_axis(given["stride"] or kernel, count), per_axis(given["padding"], count) * 2
        if op_of(pool) in ops.MAX_POOL:
            dilation = per_axis(given["dilation"], count)
            return build.call(x86.int8_max_pool.default, x.tensor, *window, dilation, given["ceil_mode"])
        op, options = x86.int8_avg_pool, [*window, given["ceil_mode"], given["count_include_pad"]]
    return build.call(op.default, *x, *options, *epilogue_for(build, pool, fused))


def _lower_pool(match: Match, build: Builder) -> Node:
    return from_kernel(build, pooled(build, match.node, match.nodes[1:]), match.output, channels_last=True)


def _lower_cat(match: Match, build: Builder) -> Node:
    tensors, rank = match.arguments["tensors"], value(match.node).dim()
    axis = match.arguments["dim"] % rank
    channels_last = rank > 2 and any(is_channels_last(operand(x)) for x in tensors)
    if channels_last:
        axis = channels_to_front(rank)[axis]
    # torch.cat skips empty vectors, whatever the rank of the rest.
    parts = [operand_for(build, x, channels_last=channels_last).tensor for x in tensors if value(x).dim() == rank]
    y = build.call(x86.int8_cat.default, parts, axis)
    return from_kernel(build, y, match.output, channels_last=channels_last)


def _lower_movement(match: Match, build: Builder) -> Node:
    node, quantized = match.node, as_bytes(match.input)
    assert quantized is not None
    if op_of(node) in ops.COPIES:
        return quantized.codes
    if fusions.PAD.matches(node) and match.arguments.get("mode", "constant") == "constant":
        return build.call(aten.constant_pad_nd.default, quantized.codes, node.args[1], quantized.zero_point)
    if op_of(node) is aten.slice and is_channels_last(quantized.codes):  # the permutes around it can then cancel
        axis = channels_to_front(value(node).dim())[match.arguments["dim"]]
        part = build.call(aten.slice.Tensor, operand(quantized.codes), axis, *list(match.arguments.values())[2:])
        return from_kernel(build, part, match.output, channels_last=True)
    args: Any = map_arg(node.args, lambda source: quantized.codes if source is match.input else source)
    return build.call(node.target, *args, **node.kwargs)  # type: ignore[arg-type]


def _check_has_bytes(match: Match) -> str | None:
    return None if any(map(as_bytes, match.inputs)) else "its input is float"


def check_only_moves_codes(match: Match) -> str | None:
    ends = [*map(as_bytes, match.inputs), read(match.output)]
    kinds = {end and (end.format, end.scale, end.zero_point) for end in ends}
    return None if len(kinds) == 1 and None not in kinds else "its inputs and its output do not share one scale"


def _check_is_activation(match: Match) -> str | None:
    return "it quantizes a constant" if is_stored(match.input) else None


RULES = (
    Rule(requantizing(fusions.MAX_POOL), _lower_pool, check_only_moves_codes),
    Rule(requantizing(fusions.CAT), _lower_cat, check_only_moves_codes),
    Rule(requantizing(fusions.MOVEMENT), _lower_movement, check_only_moves_codes),
    Rule(requantizing(fusions.AVERAGE_POOL), _lower_pool, _check_has_bytes),
    Rule(requantizing(fusions.SUM), _lower_pointwise, _check_has_bytes),
    Rule(requantizing(fusions.LONE_ACTIVATION), _lower_pointwise, _check_has_bytes),
    Rule(Pattern(REQUANTIZE), _lower_pointwise, _check_is_activation),
)
