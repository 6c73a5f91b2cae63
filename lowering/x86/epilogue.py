"""The arguments with which a kernel does the ops that were fused into it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch.fx import Node

from pt2e_quant import patterns
from pt2e_quant.graph import ops
from pt2e_quant.graph.builder import Builder
from pt2e_quant.graph.nodes import arguments, op_name, op_of
from pt2e_quant.lowering.x86.operands import operand_for
from pt2e_quant.patterns import Pattern
from pt2e_quant.qdq.read import read

REQUANTIZE = patterns.QUANTIZE.where(lambda node: node.args[5] is torch.uint8)


class Epilogue(NamedTuple):
    residual: Node | None = None
    residual_qparams: Sequence[float] = ()
    activation: str = "none"
    slope: float = 0.0
    clamp: Sequence[float] = ()
    output_qparams: Sequence[float] = ()


def requantizing(pattern: Pattern) -> Pattern:
    """Let a quantizer's pattern also take the quantize that follows it."""
    return Pattern(pattern.first, (*pattern.then, REQUANTIZE))


def epilogue_for(build: Builder, value: Node, fused: Sequence[Node], *, channels_last: bool = False) -> Epilogue:
    """Describe the chain of `fused` nodes, the first of which consumes `value`."""
    epilogue, low, high = Epilogue(), -math.inf, math.inf
    for node in fused:
        if op_of(node) is torch.ops.aten.add:
            other = next(source for source in node.all_input_nodes if source is not value)
            residual = operand_for(build, other, channels_last=channels_last)
            epilogue = epilogue._replace(residual=residual.tensor, residual_qparams=residual.qparams)
        elif op_of(node) in ops.CURVES:
            given = arguments(node)
            name = "gelu_tanh" if given.get("approximate") == "tanh" else op_name(node)
            epilogue = epilogue._replace(activation=name, slope=float(given.get("negative_slope", 0)))
        elif bounds := ops.clamp_bounds(node):
            low, high = bounds
        elif output := read(node):
            epilogue = epilogue._replace(output_qparams=[output.scale, float(output.zero_point)])
            if (output.format.min, output.format.max) != (0, 255):
                first, last = (
                    (code - output.zero_point) * output.scale for code in (output.format.min, output.format.max)
                )
                low, high = (min(max(bound, first), last) for bound in (low, high))
    return epilogue if (low, high) == (-math.inf, math.inf) else epilogue._replace(clamp=[low, high])
