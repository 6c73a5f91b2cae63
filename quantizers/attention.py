"""Respells attention that a model writes out with two matmuls and a softmax, so that one kernel can take it."""

import math
import operator
from collections.abc import Callable
from functools import reduce
from itertools import pairwise
from typing import Any

import torch
from torch.fx import GraphModule, Node

from pt2e_quant.graph import ops
from pt2e_quant.graph.builder import Builder, size_of
from pt2e_quant.graph.nodes import (
    BYPASSED,
    arguments,
    is_tensor,
    is_written,
    op_of,
    operand,
    same_shape,
    sole_user,
    value,
    write_between,
)
from pt2e_quant.patterns.match import is_free

aten = torch.ops.aten

_MOST_FEATURES = 512  # more are the pixels of an attention between channels
_HIDING = -1e9  # adding so little to a score is as good as replacing it
_RESHAPES = (aten.view, aten.reshape)


def respell_attention(model: GraphModule, config_for: Callable[[Node], Any]) -> None:
    """The second matmul becomes the attention, and so keeps its name and its readers."""
    for softmax in model.graph.find_nodes(op="call_function", target=aten.softmax.int):
        chain = _chain_through(softmax)
        if chain and _is_attention(chain) and _is_untouched(chain):
            first, *others = map(config_for, (softmax, chain[0], chain[-1]))
            if first is not None and all(other == first for other in others):
                _respell(chain)


def _chain_through(softmax: Node) -> list[Node] | None:
    """Return the nodes from one matmul to the other."""
    if value(softmax).dim() < 3 or (arguments(softmax)["dim"] + 1) % value(softmax).dim():
        return None
    before, after = _back_to_matmul(operand(softmax)), [softmax]
    if (regrouped := sole_user(softmax)) and op_of(regrouped) in _RESHAPES and _possible_scores(regrouped):
        after.append(regrouped)
    mixing = sole_user(after[-1])
    is_mixing = mixing and op_of(mixing) in ops.MATMUL and operand(mixing, 1) is not after[-1]
    return [*before, *after, mixing] if before and mixing and is_mixing else None


def _back_to_matmul(scores: Node, steps_left: int = 12) -> list[Node] | None:
    if not (sole_user(scores) and steps_left and is_tensor(scores) and value(scores).dtype == torch.float32):
        return None
    if op_of(scores) in ops.MATMUL:
        return [scores]
    chains = (_back_to_matmul(source, steps_left - 1) for source in _possible_scores(scores))
    return next(([*chain, scores] for chain in chains if chain), None)


def _possible_scores(node: Node) -> list[Node]:
    """Return the operands that an op only scales, masks or regroups."""
    if _factor(node) is not None or _scales_rows(node):
        return [operand(node)]
    if op_of(node) in _RESHAPES:
        return [operand(node)] * same_shape(node, operand(node), slice(-2, None))
    if node.target is aten.add.Tensor and arguments(node)["alpha"] == 1 and len(node.all_input_nodes) == 2:
        pairs = [(operand(node, index), operand(node, 1 - index)) for index in (0, 1)]
    elif node.target is aten.masked_fill.Scalar and _is_number(fill := node.args[2]) and fill <= _HIDING:  # type: ignore[operator]
        pairs = [(operand(node), operand(node, 1))]
    else:
        return []
    return [x for x, mask in pairs if is_tensor(x) and is_tensor(mask) and _masks(mask, x, node)]


def _masks(mask: Node, scores: Node, result: Node) -> bool:
    return same_shape(scores, result) and same_shape(mask, scores, slice(-1, None))


def _is_number(argument: Any) -> bool:
    return isinstance(argument, int | float)


def _factor(node: Node) -> float | None:
    if node.target not in (aten.mul.Tensor, aten.div.Tensor) or not is_tensor(node.args[0]):
        return None
    number: Any = node.args[1]
    if not (_is_number(number) and 0 < number < math.inf):
        return None
    return float(number if op_of(node) is aten.mul else 1 / number)


def _scales_rows(node: Node) -> bool:
    """Say whether a product's scores get a factor that its queries could take, such as a temperature for each head."""
    if node.target is not aten.mul.Tensor or op_of(node.args[0]) not in ops.MATMUL or not is_tensor(node.args[1]):
        return False
    factors = value(operand(node, 1))
    is_even = all(isinstance(size, int) and size == 1 for size in factors.shape[-1:])
    return is_even and factors.dtype == torch.float32 and same_shape(node, operand(node))


def _is_attention(chain: list[Node]) -> bool:
    first, *_, weights, last = chain
    factors = operand(first), operand(first, 1), operand(last, 1)
    features = value(factors[0]).shape[-1]
    return (
        value(first).dim() in (3, 4)
        and same_shape(first, weights)
        and all(value(x).dtype == torch.float32 and same_shape(x, first, slice(-2)) for x in (*factors, last))
        and isinstance(features, int)
        and 0 < features <= _MOST_FEATURES
    )


def _is_untouched(chain: list[Node]) -> bool:
    """Another quantizer may have claimed a node, and training may need a dropout between two."""
    is_plain = all(is_free(node) and BYPASSED not in node.meta for node in chain)
    return is_plain and not any(map(is_written, chain[:-1])) and not write_between(chain[0], chain[-1])


def _respell(chain: list[Node]) -> None:
    first, last, build = chain[0], chain[-1], Builder(chain[-1])
    unused, scale = [], 1.0
    masks: list[Node] = []

    def unscaled(x: Node) -> Node:
        nonlocal scale
        if (factor := _factor(x)) is None or not _can_go(x, last):
            return x
        scale *= factor
        unused.append(x)
        return operand(x)

    query, key = unscaled(operand(first)), unscaled(operand(first, 1))
    if _swaps_last_axes(key) and _can_go(key, last):
        unused.append(key)
        key = unscaled(operand(key))
    else:
        key = build.call(aten.transpose.int, key, -2, -1)
    for scores, node in pairwise(chain[:-1]):
        if (factor := _factor(node)) is not None:
            scale, masks = scale * factor, [build.call(aten.mul.Tensor, mask, factor) for mask in masks]
        elif _scales_rows(node):
            query = build.call(aten.mul.Tensor, query, operand(node, 1))
        elif op_of(node) not in (*_RESHAPES, aten.softmax):
            masks.append(_regrouped(build, _added(build, node, scores), node, first, query))
    mask = reduce(lambda a, b: build.call(aten.add.Tensor, a, b), masks) if masks else None
    last.target = aten.scaled_dot_product_attention.default
    last.args, last.kwargs = (query, key, operand(last, 1), mask), {"scale": scale}
    for node in (*reversed(chain[:-1]), *unused):
        node.graph.erase_node(node)


def _swaps_last_axes(node: Node) -> bool:
    if op_of(node) is not aten.transpose:
        return op_of(node) is aten.mT
    rank = value(node).dim()
    return {arguments(node)[name] % rank for name in ("dim0", "dim1")} == {rank - 2, rank - 1}


def _can_go(x: Node, reader: Node) -> bool:
    is_plain = is_free(x) and BYPASSED not in x.meta and value(operand(x)).dtype == value(x).dtype
    return is_plain and sole_user(x) is not None and not is_written(x) and not write_between(x, reader)


def _added(build: Builder, node: Node, scores: Node) -> Node:
    other = next(source for source in node.all_input_nodes if source is not scores)
    if op_of(node) is aten.add:
        return build.cast(other, torch.float32)
    zeros = build.call(aten.zeros_like.default, other, dtype=torch.float32)
    return build.call(aten.masked_fill.Scalar, zeros, other, node.args[2])


def _regrouped(build: Builder, mask: Node, masked: Node, product: Node, query: Node) -> Node:
    """Give a mask the axes of the product, where the model regroups the scores for it: by window, or by head."""
    rank, own_rank = value(product).dim(), value(masked).dim()
    while value(mask).dim() < own_rank:
        mask = build.call(aten.unsqueeze.default, mask, 0)
    if same_shape(masked, product):
        return mask
    # The axes that both end in stay as they are, so that the mask does not grow along them.
    kept = max(count for count in range(2, min(rank, own_rank) + 1) if same_shape(masked, product, slice(-count, None)))
    sizes = [size_of(build, query, axis) for axis in range(rank - kept)]
    own_sizes = _leading_sizes(build, masked, own_rank - kept, sizes)
    expanded = build.call(aten.expand.default, mask, [*own_sizes, *[-1] * kept])
    return build.call(aten.reshape.default, expanded, [*sizes, *(size_of(build, mask, -kept + i) for i in range(kept))])


def _leading_sizes(build: Builder, scores: Node, count: int, regrouped: list[Any]) -> list[Any]:
    reshape = scores
    while op_of(reshape) not in _RESHAPES:
        reshape = next(x for x in _possible_scores(reshape) if _back_to_matmul(x))
    given: Any = reshape.args[1]
    sizes = [size if isinstance(size, int) else given[axis] for axis, size in enumerate(value(scores).shape[:count])]
    if -1 in sizes:
        total = reduce(lambda a, b: build.call(operator.mul, a, b), regrouped)
        rest = reduce(lambda a, b: build.call(operator.floordiv, a, b), (size for size in sizes if size != -1), total)
        sizes[sizes.index(-1)] = rest
    return sizes
