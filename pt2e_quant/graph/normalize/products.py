"""Rewrites every product with a constant matrix as `linear`, however it is spelled."""

import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node

from pt2e_quant.graph import ops
from pt2e_quant.graph.builder import Builder, replace
from pt2e_quant.graph.constants import find_constants
from pt2e_quant.graph.nodes import arguments, is_float, op_of, operand, value

aten = torch.ops.aten

_WITH_ADDEND = frozenset({aten.addmm, aten.addmv, aten.baddbmm})
Labels = Sequence[Hashable]


class _Contraction(NamedTuple):
    """A product in einsum's terms: a label for each axis of the two factors and of the result."""

    factors: tuple[tuple[Node, Labels], tuple[Node, Labels]]
    result: Labels


def products_to_linear(module: GraphModule) -> None:
    constants = find_constants(module.graph)
    for node in list(module.graph.nodes):
        if node in constants or not is_float(node) or (contraction := _read(node)) is None:
            continue
        (x, x_labels), (weight, weight_labels) = sorted(contraction.factors, key=lambda factor: factor[0] in constants)
        build = Builder(node)
        if weight in constants and x not in constants:
            result = _as_linear(build, x, list(x_labels), weight, list(weight_labels), list(contraction.result))
            if result is not None:
                replace(node, _with_addend(node, result, build) if op_of(node) in _WITH_ADDEND else result)


def _read(node: Node) -> _Contraction | None:
    op = op_of(node)
    if op in ops.MATMUL or op in (aten.mv, aten.linalg_matmul) or op in _WITH_ADDEND:
        first = int(op in _WITH_ADDEND)
        return _read_matmul(operand(node, first), operand(node, first + 1))
    if op is aten.einsum:
        return _read_einsum(arguments(node)["equation"], arguments(node)["tensors"])
    if op is aten.tensordot:
        a, b, a_axes, b_axes = arguments(node).values()
        return _read_tensordot(a, b, a_axes, b_axes)
    if op is aten.inner and all(value(factor).dim() for factor in node.all_input_nodes):
        return _read_tensordot(operand(node), operand(node, 1), [-1], [-1])
    return None


def _read_matmul(a: Node, b: Node) -> _Contraction:
    a_rank, b_rank = value(a).dim(), value(b).dim()
    a_labels = [*range(2 - a_rank, 0), "row", "inner"][-a_rank:]
    b_labels = [*range(2 - b_rank, 0), "inner", "column"][: b_rank if b_rank == 1 else None]
    free = [label for label in ("row", "column") if label in (*a_labels, *b_labels)]
    return _Contraction(((a, a_labels), (b, b_labels)), [*range(2 - max(a_rank, b_rank), 0), *free])


def _read_tensordot(a: Node, b: Node, a_axes: list[int], b_axes: list[int]) -> _Contraction:
    a_labels, b_labels = ([(side, axis) for axis in range(value(x).dim())] for side, x in enumerate((a, b)))
    for a_axis, b_axis in zip(a_axes, b_axes, strict=True):
        b_labels[b_axis] = a_labels[a_axis]
    every = a_labels + b_labels
    return _Contraction(((a, a_labels), (b, b_labels)), [label for label in every if every.count(label) == 1])


def _read_einsum(equation: str, tensors: list[Node]) -> _Contraction | None:
    def labels(term: str, rank: int) -> list[Any]:
        before, dots, after = term.partition("...")
        return [*before, *range(len(before + after) - rank if dots else 0, 0), *after]

    if len(tensors) != 2:
        return None
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    a, b = (labels(term, value(x).dim()) for term, x in zip(inputs.split(","), tensors, strict=True))
    if not arrow:
        output = "..." + "".join(sorted(letter for letter in inputs if letter.isalpha() and inputs.count(letter) == 1))
    broadcast = len({label for label in a + b if isinstance(label, int)})
    return _Contraction(((tensors[0], a), (tensors[1], b)), labels(output, len(output.replace("...", "")) + broadcast))


def _as_linear(build: Builder, x: Node, xs: list[Any], weight: Node, ws: list[Any], result: list[Any]) -> Node | None:
    """Return None if the product is no linear layer, as when it has another matrix for each index of a batch."""
    if len(set(xs)) < len(xs) or len(set(ws)) < len(ws):
        return None
    if op_of(weight) is aten.expand and value(operand(weight)).dim() <= len(ws):
        weight, ws = operand(weight), ws[len(ws) - value(operand(weight)).dim() :]
    x_sizes, sizes = dict(zip(xs, value(x).shape, strict=True)), dict(zip(ws, value(weight).shape, strict=True))
    summed = [label for label in xs if label not in result]
    kept = [label for label in xs if label in result]
    broadcast = [label for label in ws if label in kept]
    new = [label for label in result if label not in xs]
    if not summed or {*summed, *broadcast, *new} != set(ws) or any(sizes[label] != 1 for label in broadcast):
        return None
    # An outer product is no layer. Rotary embeddings use one on positions, which need every bit.
    if any(x_sizes[label] != sizes[label] for label in summed) or math.prod(sizes[label] for label in summed) == 1:
        return None

    weight = build.permute(weight, [ws.index(label) for label in (*broadcast, *new, *summed)])
    weight = build.call(aten.reshape.default, weight, [math.prod(sizes[label] for label in new), -1])
    x = build.permute(x, [xs.index(label) for label in (*kept, *summed)])
    if len(summed) > 1:
        x = build.call(aten.flatten.using_ints, x, len(kept))
    y = build.call(aten.linear.default, x, weight)
    if len(new) > 1:
        y = build.call(aten.unflatten.int, y, -1, [sizes[label] for label in new])
    elif not new:
        y = build.call(aten.squeeze.dim, y, -1)
    order = [(*kept, *new).index(label) for label in result]
    return y if order == sorted(order) else build.call(aten.contiguous.default, build.permute(y, order))


def _with_addend(node: Node, product: Node, build: Builder) -> Node:
    """Finish an addmm. Folding later turns a constant addend into the bias."""
    given = arguments(node)
    if given["alpha"] != 1:
        product = build.call(aten.mul.Tensor, product, given["alpha"])
    if given["beta"] == 0:
        return product
    addend = given["self"] if given["beta"] == 1 else build.call(aten.mul.Tensor, given["self"], given["beta"])
    return build.call(aten.add.Tensor, product, addend)
