"""Lowers a BatchNorm that comes before a layer, with the concatenation before it and the quantize after it."""

import torch
import torch.nn.functional as F
from torch.fx import Node

from pt2e_quant import patterns
from pt2e_quant.flow.lower import Rule
from pt2e_quant.flow.normalize.folding import batch_norm_affine
from pt2e_quant.graph import ops
from pt2e_quant.graph.builder import Builder
from pt2e_quant.graph.nodes import arguments, is_stored, op_of, operand, value, write_between
from pt2e_quant.kernels.x86.ops import x86
from pt2e_quant.kernels.x86.packing import PANEL
from pt2e_quant.lowering.layout import from_kernel
from pt2e_quant.lowering.x86.epilogue import REQUANTIZE, epilogue_for, requantizing
from pt2e_quant.lowering.x86.operands import to_kernel
from pt2e_quant.patterns import Match
from pt2e_quant.quantizers.fusions import ACTIVATION


def _check(match: Match) -> str | None:
    x = operand(match.node)
    if match.arguments["training"] or not all(is_stored(each) for each in match.node.all_input_nodes if each is not x):
        return "its statistics are not constants"
    is_image = value(x).dim() > 2 and value(x).dtype == torch.float32
    return None if is_image and REQUANTIZE.matches(match.output) else "it does not turn float32 images into bytes"


def _lower(match: Match, build: Builder) -> Node:
    parts = [to_kernel(build, part, channels_last=True) for part in _parts(operand(match.node), match.output)]
    affine = (build.constant(F.pad(each.float(), (0, PANEL)), "norm") for each in batch_norm_affine(match.arguments))
    y = build.call(x86.int8_affine.default, parts, *affine, *epilogue_for(build, match.node, match.nodes[1:]))
    return from_kernel(build, y, match.output, channels_last=True)


def _parts(x: Node, reader: Node) -> list[Node]:
    """Reading the parts where they lie saves a copy of each for every later layer of a dense block."""
    if op_of(x) not in ops.CAT or arguments(x)["dim"] % value(x).dim() != 1 or write_between(x, reader):
        return [x]
    parts: list[Node] = arguments(x)["tensors"]
    return parts if all(value(part).dim() == value(x).dim() for part in parts) else [x]


RULE = Rule(requantizing(patterns.op(torch.ops.aten.batch_norm, (ACTIVATION, patterns.CLAMP))), _lower, _check)
