"""Lowers the resizing, the gates and the group norms of images."""

from typing import Any

import torch
from torch.fx import Node

from pt2e_quant.flow.lower import Rule
from pt2e_quant.graph import ops
from pt2e_quant.graph.builder import Builder
from pt2e_quant.graph.nodes import elements, is_tensor, op_of, value
from pt2e_quant.kernels.x86.ops import NO_EPILOGUE, x86
from pt2e_quant.kernels.x86.recording import is_kernel
from pt2e_quant.layers.kinds.convolution import AnyConvolution
from pt2e_quant.lowering.layout import from_kernel, is_channels_last
from pt2e_quant.lowering.x86.between_layers import check_only_moves_codes
from pt2e_quant.lowering.x86.epilogue import epilogue_for, requantizing
from pt2e_quant.lowering.x86.operands import as_bytes, operand_for, to_kernel
from pt2e_quant.patterns import Match
from pt2e_quant.quantizers import x86 as fusions

aten = torch.ops.aten

_KEEPING_CHANNELS = frozenset({*ops.MOVEMENT, *ops.POOLS, aten.layer_norm, aten.batch_norm, aten.cat})
_MOST_STEPS = 16


def _sizes(match: Match) -> tuple[list[Any], list[float]]:
    given = match.arguments
    if "scale_factors" in given:
        return given["output_size"] or [], given["scale_factors"] or []
    return given["output_size"], [given["scales_h"] or 0.0, given["scales_w"] or 0.0]


def _lower_nearest(match: Match, build: Builder) -> Node:
    mode = "nearest" if op_of(match.node) is aten.upsample_nearest2d else "nearest_exact"
    x = operand_for(build, match.input, channels_last=True)
    y = build.call(x86.resize.default, *x, mode, *_sizes(match), *NO_EPILOGUE[:-1], x.qparams)
    return from_kernel(build, y, match.output, channels_last=True)


def _lower_bilinear(match: Match, build: Builder) -> Node:
    """Logits that leave as planes are turned into planes while they are small. Each is an image of one channel."""
    as_planes = len(match.nodes) == 1 and value(match.node).is_contiguous() and not _reaches_convolution(match.node)
    x, qparams = operand_for(build, match.input, channels_last=not as_planes)
    if as_planes:
        x = build.call(aten.unsqueeze.default, x, -1)
    mode = "bilinear_at_corners" if match.arguments["align_corners"] else "bilinear"
    epilogue = epilogue_for(build, match.node, match.nodes[1:], channels_last=True)
    y = build.call(x86.resize.default, x, qparams, mode, *_sizes(match), *epilogue)
    if as_planes:
        y = build.call(aten.squeeze.dim, y, -1)
    return from_kernel(build, y, match.output, channels_last=not as_planes)


def _reaches_convolution(start: Node) -> bool:
    seen, pending = {start}, [start]
    while pending and op_of(pending[-1]) not in AnyConvolution.ops:
        pending += (users := pending.pop().users.keys() - seen)
        seen |= users
    return bool(pending)


def _lower_gate(match: Match, build: Builder) -> Node:
    x, factors = fusions.gated(match.node)
    operands = *operand_for(build, x, channels_last=True), to_kernel(build, factors, channels_last=True)
    epilogue = epilogue_for(build, match.node, match.nodes[1:], channels_last=True)
    return from_kernel(build, build.call(x86.gate.default, *operands, *epilogue), match.output, channels_last=True)


def _lower_group_norm(match: Match, build: Builder) -> Node:
    given, x = match.arguments, to_kernel(build, match.input, channels_last=True)
    affine = (given[name] and to_kernel(build, given[name], channels_last=False) for name in ("weight", "bias"))
    epilogue = epilogue_for(build, match.node, match.nodes[1:], channels_last=True)
    groups = given.get("num_groups", value(x).shape[-1])
    y = build.call(x86.group_norm.default, x, groups, *affine, given["eps"], *epilogue)
    return from_kernel(build, y, match.output, channels_last=True)


def _check_beside_kernel(match: Match) -> str | None:
    x = fusions.gated(match.node)[0] if op_of(match.node) is aten.mul else match.input
    if value(x).dtype == torch.float64 or not isinstance(value(x).shape[1], int):
        return "it is float64, or has any number of channels"
    is_near = is_channels_last(x) or (op_of(match.node) is not aten.mul and _follows_kernel(x))
    return None if as_bytes(x) or is_near else "its input has neither bytes nor its channels last"


def _follows_kernel(x: Node) -> bool:
    """Tokens that become an image, sums and norms mostly keep the channels last, where a kernel has put them."""
    for _ in range(_MOST_STEPS):
        is_pointwise = torch.Tag.pointwise in getattr(x.target, "tags", ())
        if not (x.all_input_nodes and (is_pointwise or op_of(x) in _KEEPING_CHANNELS)):
            break
        x = max(x.all_input_nodes, key=lambda source: elements(source) if is_tensor(source) else 0)
    return is_kernel(x.target)


def _check_moves_floats(match: Match) -> str | None:
    return "it would requantize" if as_bytes(match.input) else _check_beside_kernel(match)


RULES = (
    Rule(requantizing(fusions.NEAREST), _lower_nearest, check_only_moves_codes),
    Rule(fusions.NEAREST, _lower_nearest, _check_moves_floats),
    Rule(requantizing(fusions.BILINEAR), _lower_bilinear, _check_beside_kernel),
    Rule(requantizing(fusions.GATE), _lower_gate, _check_beside_kernel),
    Rule(requantizing(fusions.GROUP_NORM), _lower_group_norm, _check_beside_kernel),
)
