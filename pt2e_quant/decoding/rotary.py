"""Finds rotary position embeddings, so that an attention kernel can apply them as it reads its inputs."""

import torch
from torch import Tensor
from torch.fx import GraphModule

from pt2e_quant.graph import aliasing
from pt2e_quant.graph.nodes import operand, same_shape, value
from pt2e_quant.patterns import Match, subgraph


def _rotation(x: Tensor, cos: Tensor, sin: Tensor, half: int) -> Tensor:
    return x * cos + torch.cat([-x[..., half:], x[..., :half]], -1) * sin


def _check(match: Match) -> str | None:
    x, y, angles = match["x"], match.output, (match["cos"], match["sin"])
    if any(value(each).dim() != 4 or value(each).dtype != value(y).dtype for each in (x, *angles)):
        return "its tensors are not alike"
    if not same_shape(x, y) or str(value(x).shape[3]) != str(2 * match["half"]):
        return "it does not swap the halves of each head"
    are_shared = all(str(value(each).shape[1]) == "1" and same_shape(each, y, slice(2, 4)) for each in angles)
    return None if are_shared else "its angles differ between the heads"


_ROTATION = subgraph(_rotation, check=_check)


def fuse_rotations(cached: GraphModule) -> None:
    """Where a query and a key are rotated alike, give `attend` them as they were, and then the cosines and sines."""
    aliasing.mark_written(cached.graph)
    for node in cached.graph.find_nodes(op="call_method"):
        query, key = (next(_ROTATION.ending_at(operand(node, index), node), None) for index in (2, 3))
        if query and key and (query["cos"], query["sin"]) == (key["cos"], key["sin"]):
            node.args = (*node.args[:2], query["x"], key["x"], *node.args[4:], query["cos"], query["sin"])
    cached.recompile()
