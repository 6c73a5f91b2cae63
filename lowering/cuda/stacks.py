"""Lowers a stack of experts, or a batch of matrices, to the kernel that reads only the chosen ones."""

import torch
from torch.fx import Node

from pt2e_quant.flow.lower import Rule
from pt2e_quant.graph.builder import Builder
from pt2e_quant.graph.nodes import value
from pt2e_quant.kernels.cuda import load
from pt2e_quant.layers.kind import Gemm
from pt2e_quant.lowering.cuda import gemm
from pt2e_quant.lowering.tables import read_table
from pt2e_quant.patterns import Match
from pt2e_quant.quantizers.fusions import BATCHED, EXPERTS


def _multiply(match: Match, build: Builder, x: Node, experts: Node) -> Node:
    stack, count = read_table(match), Gemm.at(match.node).groups
    matrix = gemm.low_bit_matrix(build, stack)
    return build.call(load().narrow_experts.default, x, experts, count, stack.codes.shape[1], *matrix)


def _lower_experts(match: Match, build: Builder) -> Node:
    return _multiply(match, build, match.input, match.arguments["experts"])


def _lower_batched(match: Match, build: Builder) -> Node:
    """A batch is a stack whose experts take turns."""
    x, outputs = match.input, value(match.node).shape[-1]
    turns = build.inline(lambda x: torch.arange(x.shape[-2], device=x.device).expand(x.shape[:-1]).flatten(), x)
    y = _multiply(match, build, build.call(torch.ops.aten.flatten.using_ints, x, 0, -2), turns)
    return build.inline(lambda y, x: y.view(*x.shape[:-1], outputs), y, x)


def _check(match: Match) -> str | None:
    return gemm.low_bit_refusal(read_table(match))


RULES = (Rule(EXPERTS, _lower_experts, _check), Rule(BATCHED, _lower_batched, _check))
