"""Reads any product of two tensors in einsum's terms."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from pt2e_quant.graph import ops
from pt2e_quant.graph.nodes import arguments, op_of, operand, value

aten = torch.ops.aten

WITH_ADDEND = frozenset({aten.addmm, aten.addmv, aten.baddbmm})
Labels = Sequence[Hashable]


class Contraction(NamedTuple):
    """A label for each axis of the two factors and of the result."""

    factors: tuple[tuple[Node, Labels], tuple[Node, Labels]]
    result: Labels


def read_contraction(node: Node) -> Contraction | None:
    op = op_of(node)
    if op in ops.MATMUL or op in (aten.mv, aten.linalg_matmul) or op in WITH_ADDEND:
        first = int(op in WITH_ADDEND)
        return _read_matmul(operand(node, first), operand(node, first + 1))
    if op is aten.einsum:
        return _read_einsum(arguments(node)["equation"], arguments(node)["tensors"])
    if op is aten.tensordot:
        a, b, a_axes, b_axes = arguments(node).values()
        return _read_tensordot(a, b, a_axes, b_axes)
    if op is aten.inner and all(value(factor).dim() for factor in node.all_input_nodes):
        return _read_tensordot(operand(node), operand(node, 1), [-1], [-1])
    return None


def _read_matmul(a: Node, b: Node) -> Contraction:
    a_rank, b_rank = value(a).dim(), value(b).dim()
    a_labels = [*range(2 - a_rank, 0), "row", "inner"][-a_rank:]
    b_labels = [*range(2 - b_rank, 0), "inner", "column"][: b_rank if b_rank == 1 else None]
    free = [label for label in ("row", "column") if label in (*a_labels, *b_labels)]
    return Contraction(((a, a_labels), (b, b_labels)), [*range(2 - max(a_rank, b_rank), 0), *free])


def _read_tensordot(a: Node, b: Node, a_axes: list[int], b_axes: list[int]) -> Contraction:
    a_labels, b_labels = ([(side, axis) for axis in range(value(x).dim())] for side, x in enumerate((a, b)))
    for a_axis, b_axis in zip(a_axes, b_axes, strict=True):
        b_labels[b_axis] = a_labels[a_axis]
    every = a_labels + b_labels
    return Contraction(((a, a_labels), (b, b_labels)), [label for label in every if every.count(label) == 1])


def _read_einsum(equation: str, tensors: list[Node]) -> Contraction | None:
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
    return Contraction(((tensors[0], a), (tensors[1], b)), labels(output, len(output.replace("...", "")) + broadcast))
