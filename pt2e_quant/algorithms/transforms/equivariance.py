"""Which ops let a positive factor for each channel pass, so that op(x / factors) is op(x) / factors."""

import math
from collections.abc import Collection
from itertools import permutations

import torch
from torch.fx import Node

from pt2e_quant.flow.simulation import observer_at, unobserved
from pt2e_quant.graph import ops
from pt2e_quant.graph.nodes import arguments, attribute, is_float, op_of, operand, value
from pt2e_quant.layers.kind import Affine
from pt2e_quant.observers.given import GivenObserver

aten = torch.ops.aten

Axes = tuple[int, ...]  # those that count a tensor's channels, the slowest first: heads and features make two

_ELEMENTWISE = ops.COPIES | {aten.leaky_relu, aten.neg, aten.to, aten._to_copy}
_SPATIAL = ops.POOLS | {aten.upsample_nearest2d, aten.upsample_bilinear2d}


def channel_sizes(node: Node, axes: Axes) -> list[int]:
    """Return the sizes of some axes, with 0 for one that varies."""
    return [size if isinstance(size := value(node).shape[axis], int) else 0 for axis in axes]


def ways_to_hold(node: Node, channels: int) -> list[Axes]:
    wide = [axis for axis in range(value(node).dim()) if channel_sizes(node, (axis,))[0] > 1]
    choices = (axes for count in (1, 2) for axes in permutations(wide, count))
    return [axes for axes in choices if math.prod(channel_sizes(node, axes)) == channels]


def equivariance(node: Node, axes: Axes, scaled: Collection[Node]) -> dict[Node, Axes] | None:
    """Return the inputs to divide so that a node's result is divided along `axes`, or None if that cannot be done.

    Where there is a choice, an input that is `scaled` already is taken.
    """
    op, rank = op_of(node), value(node).dim()
    if observer_at(node):
        return None if isinstance(attribute(node), GivenObserver) else {operand(node): axes}
    if op in (aten.add, aten.sub):
        return _broadcast(node, axes, node.args[:2])
    if op in ops.CAT:
        parts = arguments(node)["tensors"]
        return None if arguments(node)["dim"] % rank in axes else _broadcast(node, axes, parts)
    if op is aten.mul:
        return _broadcast(node, axes, _likeliest_factor(node, axes, scaled))
    if op is aten.div and not arguments(node).get("rounding_mode"):
        return _broadcast(node, axes, node.args[:1])
    if op in ops.ATTENTION | ops.MATMUL and rank - 2 not in axes:  # the values of attention, however it is spelled
        values = node.args[2 if op in ops.ATTENTION else 1]
        is_plain = node.args.count(values) == 1 and all(value(operand(node, index)).dim() > 1 for index in (0, 1))
        return _broadcast(node, axes, [values]) if is_plain else None
    if not (node.args and is_float(node.args[0])):
        return None
    before = _before_unary(node, axes)
    return None if before is None else {operand(node): before}


def _before_unary(node: Node, axes: Axes) -> Axes | None:
    op, rank = op_of(node), value(operand(node)).dim()
    given = arguments(node) if hasattr(op, "overloads") else {}
    if op in _ELEMENTWISE or ops.clamp_bounds(node) == (0, math.inf):
        return axes
    if op in _SPATIAL:
        return axes if axes == (1,) and rank == 2 + int(op.__name__[-2]) else None
    if op in (aten.pad, aten.constant_pad_nd):
        return axes if not given["value"] and max(axes) < rank - len(given["pad"]) // 2 else None
    if op in ops.RESHAPES:
        return _before_reshape(node, axes)
    if op in ops.PERMUTES:
        order = list(given.get("dims", range(rank)))
        if op is not aten.permute:
            first, second = given.get("dim0", 0), given.get("dim1", -1)
            order[first], order[second] = order[second], order[first]
        return tuple(order[axis] % rank for axis in axes)
    if op in ops.SLICES | {aten.mean, aten.sum, aten.amax} and given.get("dim") not in (None, []):
        cut = {axis % rank for axis in (given["dim"] if isinstance(given["dim"], list | tuple) else [given["dim"]])}
        kept = [axis for axis in range(rank) if axis not in cut or value(node).dim() == rank]
        before = tuple(kept[axis] for axis in axes)
        return None if cut.intersection(before) else before
    return None


def _before_reshape(node: Node, axes: Axes) -> Axes | None:
    """Channels are the same where they are neighbouring axes with equally many elements after them."""

    def elements_after(tensor: Node, axes: Axes) -> str | None:
        neighbours = axes == tuple(range(axes[0], axes[-1] + 1))
        return str(math.prod(value(tensor).shape[axes[-1] + 1 :])) if neighbours else None

    source, wanted = operand(node), elements_after(node, axes)
    ways = ways_to_hold(source, math.prod(channel_sizes(node, axes))) if wanted else []
    return next((way for way in ways if elements_after(source, way) == wanted), None)


def _broadcast(node: Node, axes: Axes, sources: Collection[object]) -> dict[Node, Axes] | None:
    found = {}
    for source in sources:
        if not (isinstance(source, Node) and is_float(source)):
            return None
        found[source] = tuple(axis + value(source).dim() - value(node).dim() for axis in axes)
        if min(found[source]) < 0 or channel_sizes(source, found[source]) != channel_sizes(node, axes):
            return None
    return found or None


def _likeliest_factor(product: Node, axes: Axes, scaled: Collection[Node]) -> list[Node]:
    factors = [x for x in product.all_input_nodes if product.args.count(x) == 1 and _broadcast(product, axes, [x])]

    def promise(factor: Node) -> tuple[bool, ...]:
        source = unobserved(factor)
        op = op_of(source)
        return factor in scaled, source.op == "get_attr", op in Affine.ops, op not in ops.ACTIVATIONS

    return [max(factors, key=promise)] if factors else []
