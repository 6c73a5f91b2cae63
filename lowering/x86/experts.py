"""Lowers a stack of experts to one call of grouped_linear for each expert that is chosen."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from pt2e_quant.flow.lower import Rule
from pt2e_quant.graph.builder import Builder
from pt2e_quant.kernels.x86 import schemas
from pt2e_quant.kernels.x86.grouped import GroupedWeights
from pt2e_quant.kernels.x86.ops import NO_EPILOGUE, x86
from pt2e_quant.kernels.x86.packing import PANEL
from pt2e_quant.layers.kinds.experts import by_expert, can_read, own_outputs
from pt2e_quant.lowering.layout import from_kernel
from pt2e_quant.lowering.tables import read_table
from pt2e_quant.lowering.x86 import low_bit_gemm
from pt2e_quant.patterns import Match
from pt2e_quant.quantizers.fusions import EXPERTS


def grouped_experts(x: Tensor, quantize_input: bool, inputs: int, *rest: Any) -> Tensor:
    """Take grouped_linear's arguments for the whole stack, then each row's expert and their count."""
    *fields, experts, count = rest
    stack = GroupedWeights(*fields)
    outputs = stack.outputs // count

    def multiply(rows: Tensor, matrix: GroupedWeights) -> Any:
        return x86.grouped_linear(rows, quantize_input, inputs, *matrix, *NO_EPILOGUE)

    def by_one(rows: Tensor, expert: int) -> Any:
        first, skipped = divmod(expert * outputs, PANEL)  # an expert may begin within a panel
        panels = slice(first, first + math.ceil((skipped + outputs) / PANEL))
        matrix = stack._replace(
            weight=stack.weight[panels],
            group_scales=stack.group_scales[panels],
            group_zeros=None if stack.group_zeros is None else stack.group_zeros[panels],
            channels=stack.channels[:, panels.start * PANEL : panels.stop * PANEL].contiguous(),
            outputs=skipped + outputs,
        )
        return multiply(rows, matrix)[:, skipped:]

    if can_read(experts):
        return by_expert(x, experts, count, outputs, by_one)
    return own_outputs(multiply(x, stack), experts, count)


_NAME = f"{schemas.NAMESPACE}::grouped_experts"
_PRODUCT = schemas.ARGUMENTS["grouped_linear"].partition(", Tensor? residual")[0]
torch.library.define(_NAME, f"({_PRODUCT}, Tensor experts, int count) -> Tensor")
torch.library.impl(_NAME, "CompositeImplicitAutograd", grouped_experts)


def _lower(match: Match, build: Builder) -> Node:
    x, _, experts, count = match.arguments.values()
    operands = low_bit_gemm.operands(build, x, read_table(match), None)
    y = build.call(x86.grouped_experts.default, *operands, experts, count)
    return from_kernel(build, y, match.output, channels_last=False)


RULE = Rule(EXPERTS, _lower, lambda match: low_bit_gemm.refusal(read_table(match)))
