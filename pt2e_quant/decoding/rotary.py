"""Finds rotary position embeddings, so that an attention kernel can apply them as it reads its inputs."""

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from pt2e_quant.decoding.attention import CAUSAL_ATTENTION
from pt2e_quant.graph import aliasing
from pt2e_quant.graph.nodes import arguments, same_shape, value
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


def _first_features(rotated: Tensor, x: Tensor, width: int) -> Tensor:
    return torch.cat([rotated, x[..., width:]], -1)


def _slice(x: Tensor, width: int) -> Tensor:
    return x[..., :width]


_JOINED, _SLICE = subgraph(_first_features), subgraph(_slice)


def fuse_rotations(model: GraphModule) -> None:
    """Where a query and a key are rotated alike, give attention them as they were, with the cosines and sines."""
    aliasing.mark_written(model.graph)
    for node in model.graph.find_nodes(op="call_function", target=CAUSAL_ATTENTION):
        given = arguments(node)
        query, key = (_unrotated(given[name], node) for name in ("query", "key"))
        if query and key and query[1:] == key[1:] and given["cos"] is None:
            given |= {"query": query[0], "key": key[0], "cos": query[1], "sin": query[2]}
            node.args, node.kwargs = tuple(given.values()), {}


def _unrotated(y: Node, reader: Node) -> tuple[Node, Node, Node] | None:
    """Return a tensor before the rotation of each head, or of its first features, and the cosines and sines."""
    joined = next(_JOINED.ending_at(y, reader), None)
    rotation = next(_ROTATION.ending_at(joined["rotated"] if joined else y, reader), None)
    if rotation is None:
        return None
    if joined is None:
        return rotation["x"], rotation["cos"], rotation["sin"]
    part = next(_SLICE.ending_at(rotation["x"], reader), None)
    if (
        part is None
        or (part["x"], part["width"]) != (joined["x"], joined["width"])
        or value(part["x"]).dtype != value(y).dtype
    ):
        return None
    return part["x"], rotation["cos"], rotation["sin"]
