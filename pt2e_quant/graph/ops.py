"""The families of ATen ops that have no weights, as a normalized graph spells them."""

import math

import torch
from torch.fx import Node

from pt2e_quant.graph.nodes import arguments, op_of

aten = torch.ops.aten

MATMUL = frozenset({aten.matmul, aten.bmm, aten.mm})
ATTENTION = frozenset({aten.scaled_dot_product_attention})
SOFTMAX = frozenset({aten.softmax, aten.log_softmax, aten._softmax, aten._log_softmax, aten._safe_softmax})

CLAMPS = frozenset({aten.relu, aten.relu6, aten.hardtanh, aten.clamp, aten.clip, aten.clamp_min, aten.clamp_max})
ACTIVATIONS = frozenset(
    {aten.gelu, aten.silu, aten.sigmoid, aten.tanh, aten.hardswish, aten.hardsigmoid, aten.leaky_relu}
)

MAX_POOL = frozenset({aten.max_pool1d, aten.max_pool2d, aten.max_pool3d})
AVERAGE_POOL = frozenset({aten.avg_pool1d, aten.avg_pool2d, aten.avg_pool3d})
ADAPTIVE_AVERAGE_POOL = frozenset({aten.adaptive_avg_pool1d, aten.adaptive_avg_pool2d, aten.adaptive_avg_pool3d})

POOLS = MAX_POOL | AVERAGE_POOL | ADAPTIVE_AVERAGE_POOL
CAT = frozenset({aten.cat})
RESHAPES = frozenset({aten.view, aten.reshape, aten.flatten, aten.unflatten, aten.squeeze, aten.unsqueeze})
PERMUTES = frozenset({aten.permute, aten.transpose, aten.t})
SLICES = frozenset({aten.slice, aten.narrow, aten.select})
COPIES = frozenset({aten.contiguous, aten.clone})
CASTS = frozenset({aten.to, aten._to_copy, aten.type_as})
# Ops whose result holds only values of their first argument.
MOVEMENT = RESHAPES | PERMUTES | SLICES | COPIES


def clamp_bounds(node: Node) -> tuple[float, float] | None:
    """Return the bounds of a ReLU, or of any other clamp between constants."""
    op = op_of(node)
    if op not in CLAMPS:
        return None
    if op in (aten.relu, aten.relu6):
        return 0.0, (6.0 if op is aten.relu6 else math.inf)
    given = arguments(node)
    low, high = given.get("min", given.get("min_val")), given.get("max", given.get("max_val"))
    if isinstance(low, Node) or isinstance(high, Node):
        return None
    return -math.inf if low is None else float(low), math.inf if high is None else float(high)
