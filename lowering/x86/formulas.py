"""Fuses the elementwise float ops between the kernels, so that each chain of them passes over memory once."""

import math
from collections import Counter
from collections.abc import Collection
from typing import Any

import torch
from torch.fx import GraphModule, Node

from pt2e_quant.graph import ops, strides
from pt2e_quant.graph.builder import Builder, replace
from pt2e_quant.graph.nodes import arguments, is_tensor, op_of, operand, value
from pt2e_quant.kernels.x86.ops import x86
from pt2e_quant.lowering.fused import read_fused
from pt2e_quant.lowering.layout import permutation
from pt2e_quant.lowering.x86.epilogue import Epilogue

aten = torch.ops.aten

Expression = Any  # a node, a number, or a tuple of an operation's name and its operands

_MOST_OPS = 16  # whose blocks of values fit in the L1 cache
_KERNELS = (x86.int8_pointwise, x86.gate)  # alone they stay as they are
_EXPRESSIONS: dict[Any, Any] = {  # by the op's arguments
    aten.add: lambda x, y, alpha: ("add", x, _times(y, alpha)),
    aten.sub: lambda x, y, alpha: ("sub", x, _times(y, alpha)),
    aten.rsub: lambda x, y, alpha: ("sub", y, _times(x, alpha)),
    aten.mul: lambda x, y: ("mul", x, y),
    aten.div: lambda x, y, rounding=None: None if rounding else ("div", x, y),
    aten.neg: lambda x: ("mul", x, -1),
    aten.abs: lambda x: ("abs", x),
    aten.sqrt: lambda x: ("sqrt", x),
    aten.rsqrt: lambda x: ("div", 1, ("sqrt", x)),
    aten.reciprocal: lambda x: ("div", 1, x),
    aten.square: lambda x: ("mul", x, x),
    aten.pow: lambda x, exponent: ("mul", x, x) if exponent == 2 else None,
    aten.maximum: lambda x, y: ("maximum", x, y),
    aten.minimum: lambda x, y: ("minimum", x, y),
    aten.addcmul: lambda x, y, z, factor: ("add", x, ("mul", _times(y, factor), z)),
    aten.where: lambda mask, x, y: ("where", mask, x, y),
    aten.masked_fill: lambda x, mask, fill: ("where", mask, fill, x),
}
OPS = frozenset({*_EXPRESSIONS, *ops.ACTIVATIONS, *ops.CLAMPS})


def fuse_formulas(model: GraphModule, left_alone: Collection[Node]) -> None:
    """The nodes' values must have their true strides. Other sizes or strides cost only time."""
    roots: dict[Node, Node] = {}  # the last node of the formula that each belongs to
    sizes = Counter[Node]()
    for node in reversed(model.graph.nodes):
        if node in left_alone or _expression(node, is_last=True) is None:
            continue
        root, *others = {roots.get(user) for user in node.users} or {None}
        # What is broadcast would be computed many times over.
        joins = root and not others and sizes[root] < _MOST_OPS and value(node).numel() == value(root).numel()
        if root and joins and _expression(node, is_last=False) is not None:
            roots[node] = root
            sizes[root] += _computes(node)
        elif not permutation(node):
            roots[node] = node
            sizes[node] += _computes(node) and op_of(node) not in _KERNELS
    for root in sorted(+sizes):
        _Formula(root, roots).replace_root()
    model.graph.eliminate_dead_code()


class _Formula:
    """Permutes move from within a formula to its tensors, so each value is asked for in some order of its axes."""

    def __init__(self, root: Node, roots: dict[Node, Node]) -> None:
        self._root, self._roots, self._build = root, roots, Builder(root)
        self._lists: dict[str, list[Any]] = {"tensors": [], "numbers": [], "steps": []}
        self._known: dict[str, tuple[str, int]] = {}

    def replace_root(self) -> None:
        root, build, epilogue = self._root, self._build, Epilogue()
        order = list(range(value(root).dim()))
        if op_of(root) in _KERNELS:
            given = arguments(root)
            epilogue = Epilogue(*(given[name] for name in Epilogue._fields))
            epilogue = epilogue if epilogue.residual_qparams else epilogue._replace(residual=None)
        elif op_of(root) is not aten.contiguous:
            order = strides.memory_order(value(root))
        self._add(_expression(root, is_last=True), order)
        tensors, numbers, steps = self._lists.values()
        starts = {"tensors": 0, "numbers": len(tensors), "steps": len(tensors) + len(numbers)}
        operands = [starts[kind] + index for _, *given in steps for kind, index in (given * 3)[:3]]
        names = " ".join(name for name, *_ in steps)
        y = build.call(x86.elementwise.default, tensors, numbers, names, operands, *epilogue)
        replace(root, build.permute(y, strides.inverse(order)))

    def _add(self, expression: Expression, order: list[int]) -> tuple[str, int]:
        if (key := repr((expression, order))) not in self._known:
            self._known[key] = self._new(expression, order)
        return self._known[key]

    def _new(self, expression: Expression, order: list[int]) -> tuple[str, int]:
        if isinstance(expression, tuple):
            kind, entry = "steps", (expression[0], *(self._add(each, order) for each in expression[1:]))
        elif not isinstance(expression, Node):
            kind, entry = "numbers", float(expression)  # type: ignore[assignment]
        elif self._roots.get(expression) is not self._root:
            kind, entry = "tensors", self._laid_out(expression, order)  # type: ignore[assignment]
        else:
            if inner := permutation(expression):
                spare = len(order) - len(inner)
                order = [axis if axis < spare else spare + inner[axis - spare] for axis in order]
            return self._add(_expression(expression, is_last=False), order)
        self._lists[kind].append(entry)
        return kind, len(self._lists[kind]) - 1

    def _laid_out(self, x: Node, order: list[int]) -> Node:
        while order != sorted(order) and value(x).dim() < len(order):
            x = self._build.call(aten.unsqueeze.default, x, 0)
        x = self._build.permute(x, order)
        return self._build.call(aten.contiguous.default, x) if _is_transposed(x) else x


def _is_transposed(x: Node) -> bool:
    """The kernel would read such values one by one, where a copy moves whole vectors."""
    steps = [stride for size, stride in zip(value(x).shape, value(x).stride(), strict=True) if size > 1]
    return 1 in steps and steps[-1] > 1


def _computes(node: Node) -> bool:
    return op_of(node) is not aten.contiguous and not permutation(node)


def _expression(node: Node, *, is_last: bool) -> Expression | None:
    """The last node of a formula keeps the epilogue that it has."""
    op = op_of(node)
    if op in _KERNELS:
        return _kernel_expression(arguments(node), is_last=is_last)
    if not _are_floats(node):
        return None
    if op is aten.contiguous:
        return None if node.kwargs or _is_transposed(operand(node)) else operand(node)
    if op in _EXPRESSIONS:
        given = arguments(node).values()
        return None if complex in map(type, given) else _EXPRESSIONS[op](*given)
    if op in ops.ACTIVATIONS or ops.clamp_bounds(node):
        fused = read_fused(operand(node), [node])
        return _activated(operand(node), fused.activation, fused.slope, fused.bounds)
    return operand(node) if permutation(node) else None


def _kernel_expression(given: dict[str, Any], *, is_last: bool) -> Expression | None:
    if given["input_qparams"] or (not is_last and (given["residual_qparams"] or given["output_qparams"])):
        return None
    x = _times(given["input"], given.get("factors", 1))
    if given["residual"] is not None and not given["residual_qparams"]:
        x = ("add", x, given["residual"])
    return x if is_last else _activated(x, given["activation"], given["slope"], given["clamp"] or (-math.inf, math.inf))


def _activated(x: Expression, activation: str, slope: float, bounds: tuple[float, float]) -> Expression:
    x = x if activation == "none" else (activation, x, slope)
    x = x if bounds[0] == -math.inf else ("maximum", x, bounds[0])
    return ("minimum", x, bounds[1]) if bounds[1] != math.inf or isinstance(x, Node) else x


def _times(x: Expression, factor: Expression) -> Expression:
    return x if factor == 1 else ("mul", x, factor)


def _are_floats(node: Node) -> bool:
    """Say whether a node gives float32, from tensors of that or of bools."""
    sources = node.all_input_nodes
    if not (sources and is_tensor(node) and value(node).dtype == torch.float32):
        return False
    return all(is_tensor(each) and value(each).dtype in (torch.float32, torch.bool) for each in sources)
