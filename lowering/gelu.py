"""Finds GELU's approximation where a model spells it out, so that a kernel can take it as one activation."""

import math

import torch
from torch import Tensor
from torch.fx import GraphModule

from pt2e_quant.graph.builder import Builder
from pt2e_quant.graph.nodes import value
from pt2e_quant.patterns import Match, either, subgraph


def _gelu(x: Tensor, slope: float) -> Tensor:
    cubic = either(slope * (x + 0.044715 * x**3), x * slope * (1 + 0.044715 * x * x))
    return either(0.5 * x * (1 + torch.tanh(cubic)), x * (0.5 * (1 + torch.tanh(cubic))))


def _check(match: Match) -> str | None:
    is_gelu = math.isclose(match["slope"], math.sqrt(2 / math.pi), rel_tol=1e-7)
    return None if is_gelu and value(match["x"]).dtype == value(match.output).dtype else "it is another function"


_GELU = subgraph(_gelu, check=_check)


def respell_gelus(model: GraphModule) -> None:
    for tanh in model.graph.find_nodes(op="call_function", target=torch.ops.aten.tanh.default):
        ends = [end for user in tanh.users for product in user.users for end in (product, *product.users)]
        if match := next((each for end in ends for each in _GELU.ending_at(end, end)), None):
            gelu = Builder(match.output).call(torch.ops.aten.gelu.default, match["x"], approximate="tanh")
            match.output.replace_all_uses_with(gelu)
            for node in reversed(match.nodes):
                if not node.users:
                    model.graph.erase_node(node)
