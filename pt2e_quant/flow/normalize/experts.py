"""Rewrites every product with matrices that are picked from a constant stack as `expert_linear`."""

from typing import Any

import torch
from torch.fx import Node

from pt2e_quant.flow.normalize.folding import name_for
from pt2e_quant.graph import ops
from pt2e_quant.graph.builder import Builder, size_of
from pt2e_quant.graph.contractions import Contraction
from pt2e_quant.graph.nodes import arguments, is_float, module_stack, op_of, operand, same_shape, value
from pt2e_quant.layers.kinds.experts import expert_linear
from pt2e_quant.patterns.steps import Step, look_through

aten = torch.ops.aten

_GROUPED = ("aten._grouped_mm", "transformers.grouped_mm_fallback")  # both take (rows, stack, where each group ends)
_KEEPS_SIGNS = Step(ops.MOVEMENT | {aten.expand, aten.repeat_interleave})


class Stacks:
    """Finds the products with stacks in one graph. Its methods return the node that replaces one, or None."""

    def __init__(self, constants: set[Node], written: set[Node]) -> None:
        self._constants, self._written = constants, written
        self._matrices: dict[tuple[Any, ...], Node] = {}
        self._experts_by_ends: dict[Node, Node] = {}

    def grouped(self, node: Node) -> Node | None:
        """Read a product of rows that are sorted by expert."""
        if str(op_of(node)) not in _GROUPED:
            return None
        x, stack, ends, *options = arguments(node).values()
        if ends is None or any(options) or stack not in self._constants or not is_float(x):
            return None
        if (value(x).dim(), value(stack).dim()) != (2, 3):
            return None
        build, experts = Builder(node), self._experts_by_ends.get(ends)
        if experts is None or ends in self._written or not same_shape(experts, x, slice(1)):
            count = size_of(build, x, 0)
            rows = build.call(aten.arange.default, count, dtype=value(ends).dtype, device=value(x).device)
            experts = self._experts_by_ends[ends] = build.call(aten.searchsorted.Tensor, ends, rows, right=True)
        return self._multiply(build, x, stack, [0, 2, 1], experts)

    def indexed(self, node: Node, contraction: Contraction) -> Node | None:
        """Read a product with `stack[experts]`."""
        for (x, xs), (picked, labels) in (contraction.factors, contraction.factors[::-1]):
            picked, ws = _before_permutes(picked, list(labels))
            stack, experts = _stack_and_index(picked)
            if stack not in self._constants or picked in self._written or value(stack).device != value(x).device:
                continue
            xs, result, es = list(xs), list(contraction.result), ws[:-2]
            summed = [label for label in ws[-2:] if label in xs and label not in result]
            new = [label for label in ws[-2:] if label in result and label not in xs]
            rows = [label for label in result if label not in new]
            distinct = len({*xs}) == len(xs) and len({*ws}) == len(ws)
            if not (distinct and len(summed) == len(new) == 1 and rows and {*xs, *es} == {*rows, *summed}):
                continue
            order = [0, *(1 + ws[-2:].index(label) for label in (*new, *summed))]
            if value(x).shape[xs.index(summed[0])] != value(stack).shape[order[2]]:
                continue
            build = Builder(node)
            may_count_back = experts in self._written or not _is_never_negative(experts)
            if experts in self._written:  # it may hold other numbers by the time of the product
                experts = Builder(picked).call(aten.clone.default, experts)
            if may_count_back:
                experts = build.inline(lambda e, n: torch.where(e < 0, e + n, e), experts, len(value(stack)))
            # A vector is often made a matrix of one row, only for the product.
            spare = [label for label in rows if label not in es and is_one(value(x).shape[xs.index(label)])]
            rows = [label for label in rows if label not in spare]
            x, experts = _aligned(build, x, xs, [*rows, *summed]), _aligned(build, experts, es, rows)
            y = self._multiply_any_rows(build, x, stack, order, experts)
            return _aligned(build, y, [*rows, *new], result)
        return None

    def _multiply_any_rows(self, build: Builder, x: Node, stack: Node, order: list[int], experts: Node) -> Node:
        """Multiply [..., inputs], whose leading axes broadcast with those of `experts`."""
        if value(experts).dim() == 1 and same_shape(x, experts, slice(1)):
            return self._multiply(build, x, stack, order, experts)
        both = build.call(aten.broadcast_tensors.default, [x, build.call(aten.unsqueeze.default, experts, -1)])
        x, experts = build.item(both, 0), build.call(aten.select.int, build.item(both, 1), -1, 0)
        sizes = [size_of(build, experts, axis) for axis in range(value(experts).dim())]
        x = build.call(aten.reshape.default, x, [-1, value(x).shape[-1]])
        y = self._multiply(build, x, stack, order, build.call(aten.reshape.default, experts, [-1]))
        return build.call(aten.reshape.default, y, [*sizes, value(y).shape[1]])

    def _multiply(self, build: Builder, x: Node, stack: Node, order: list[int], experts: Node) -> Node:
        """`order` arranges the stack as [experts, outputs, inputs]."""
        if (key := (stack, value(x).dtype, *order)) not in self._matrices:
            arranged = build.cast(build.permute(stack, order), value(x).dtype)
            self._matrices[key] = build.call(aten.flatten.using_ints, arranged, 0, 1)
        y = build.call(expert_linear.default, x, self._matrices[key], experts, len(value(stack)))
        name_after(y, stack)
        return y


def name_after(layer: Node, stack: Node) -> None:
    """One module holds several stacks, so each goes by its parameter's name, as if that were a module."""
    name, modules = name_for(stack), module_stack(layer)
    if modules and name.rpartition(".")[0] == modules[-1][0]:
        layer.meta["nn_module_stack"] = {**layer.meta["nn_module_stack"], name: (name, "torch.nn.parameter.Parameter")}


def drop_spare_axes(product: Node) -> None:
    """Let what squeezes a product's spare axis read the product itself."""
    if product.target is aten.unsqueeze.default:
        axis, rank = arguments(product)["dim"], value(product).dim()
        for user in list(product.users):
            if user.target is aten.squeeze.dim and arguments(user)["dim"] % rank == axis % rank:
                user.replace_all_uses_with(operand(product))


def _before_permutes(node: Node, labels: list[Any]) -> tuple[Node, list[Any]]:
    """Look through casts and permutes, and label the axes of what they read."""
    while (op := op_of(node)) in ops.CASTS | ops.COPIES | {aten.permute, aten.transpose, aten.mT}:
        if op is aten.permute:
            axes = [axis % len(labels) for axis in arguments(node)["dims"]]
            labels = [labels[axes.index(axis)] for axis in range(len(labels))]
        elif op in (aten.transpose, aten.mT):
            first, second = arguments(node).get("dim0", -2), arguments(node).get("dim1", -1)
            labels[first], labels[second] = labels[second], labels[first]
        node = operand(node)
    return node, labels


def _stack_and_index(node: Node) -> tuple[Any, Any]:
    if node.target is aten.index.Tensor and len(indices := arguments(node)["indices"]) == 1:
        index = indices[0]
    elif node.target is aten.index_select.default and arguments(node)["dim"] in (0, -3):
        index = arguments(node)["index"]
    else:
        return None, None
    stack = operand(node)
    by_number = value(index).dtype in (torch.int32, torch.int64) and value(index).dim() + 2 == value(node).dim()
    fits = by_number and value(stack).dim() == 3 and is_float(stack) and value(index).device == value(stack).device
    return (stack, index) if fits else (None, None)


def _is_never_negative(index: Node) -> bool:
    index = look_through(index, _KEEPS_SIGNS)[-1]
    if bounds := ops.clamp_bounds(index):
        return bounds[0] >= 0
    is_position = index.args[1:] == (1,) and op_of(index.args[0]) in (aten.topk, aten.sort, aten.max)
    return is_position or op_of(index) in (aten.argmax, aten.argsort)


def _aligned(build: Builder, x: Node, labels: list[Any], wanted: list[Any]) -> Node:
    """Give a tensor the wanted axes. Those that it gains or loses have size 1."""
    for axis in reversed([axis for axis, label in enumerate(labels) if label not in wanted]):
        was_added = x.target is aten.unsqueeze.default and arguments(x)["dim"] % value(x).dim() == axis
        x = operand(x) if was_added else build.call(aten.squeeze.dim, x, axis)
    kept = [label for label in labels if label in wanted]
    x = build.permute(x, [kept.index(label) for label in wanted if label in kept])
    for axis in [axis for axis, label in enumerate(wanted) if label not in kept]:
        x = build.call(aten.unsqueeze.default, x, axis)
    return x


def is_one(size: Any) -> bool:
    return isinstance(size, int) and size == 1
