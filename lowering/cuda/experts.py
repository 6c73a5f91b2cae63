"""Lowers a stack of experts to the kernel that reads only the chosen ones."""

from torch.fx import Node

from pt2e_quant.flow.lower import Rule
from pt2e_quant.graph.builder import Builder
from pt2e_quant.kernels.cuda import load
from pt2e_quant.lowering.cuda import gemm
from pt2e_quant.lowering.tables import read_table
from pt2e_quant.patterns import Match
from pt2e_quant.quantizers.fusions import EXPERTS


def _lower(match: Match, build: Builder) -> Node:
    x, _, experts, count = match.arguments.values()
    stack = read_table(match)
    matrix = gemm.low_bit_matrix(build, stack)
    return build.call(load().narrow_experts.default, x, experts, count, stack.codes.shape[1], *matrix)


RULE = Rule(EXPERTS, _lower, lambda match: gemm.low_bit_refusal(read_table(match)))
