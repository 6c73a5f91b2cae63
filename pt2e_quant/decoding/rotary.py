"""Finds rotary position embeddings, so that an attention kernel can apply them as it reads its inputs."""

from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node

from pt2e_quant.graph import aliasing
from pt2e_quant.graph.constants import ancestors
from pt2e_quant.graph.nodes import arguments, is_tensor, op_of, operand, same_shape, value

aten = torch.ops.aten


class _Rotation(NamedTuple):
    """`x * cos + cat([-second_half, first_half], -1) * sin`, with the same angles for every head."""

    x: Node
    cos: Node
    sin: Node


def fuse_rotations(cached: GraphModule) -> None:
    """Where a query and a key are rotated alike, give `attend` them as they were, and then the cosines and sines."""
    written = aliasing.written(cached.graph)
    for node in cached.graph.find_nodes(op="call_method"):
        query, key = (_rotation(operand(node, index)) for index in (2, 3))
        if query and key and query[1:] == key[1:] and not (written and written & ancestors([node])):
            node.args = (*node.args[:2], query.x, key.x, *node.args[4:], query.cos, query.sin)
    cached.recompile()


def _rotation(node: Node) -> _Rotation | None:
    if node.target is not aten.add.Tensor or arguments(node)["alpha"] != 1:
        return None
    if any(op_of(term) is not aten.mul for term in node.args):
        return None
    factors: list[Any] = [*operand(node).args, *operand(node, 1).args]
    if not all(is_tensor(each) and value(each).dtype == value(node).dtype for each in factors):
        return None
    x, cos, turned, sin = factors
    fits = same_shape(x, node) and _is_for_all_heads(cos, node) and _is_for_all_heads(sin, node)
    return _Rotation(x, cos, sin) if fits and _is_turned(turned, x) else None


def _is_for_all_heads(angles: Node, result: Node) -> bool:
    shape = value(angles).shape
    return len(shape) == 4 and isinstance(shape[1], int) and shape[1] == 1 and same_shape(angles, result, slice(2, 4))


def _is_turned(node: Any, x: Node) -> bool:
    if op_of(node) is not aten.cat or arguments(node)["dim"] % 4 != 3 or len(parts := arguments(node)["tensors"]) != 2:
        return False
    width = value(x).shape[3]
    if not isinstance(width, int) or width % 2 or op_of(parts[0]) is not aten.neg:
        return False
    return [_columns(part, x) for part in (operand(parts[0]), parts[1])] == [
        range(width // 2, width),
        range(width // 2),
    ]


def _columns(node: Node, x: Node) -> range | None:
    """Return the part of the last axis of `x` that a slice takes."""
    if op_of(node) is not aten.slice:
        return None
    given = arguments(node)
    bounds = [given[name] for name in ("start", "end", "step")]
    if given["self"] is not x or given["dim"] % 4 != 3 or any(isinstance(bound, Node) for bound in bounds):
        return None
    return range(value(x).shape[3])[slice(*bounds)]
