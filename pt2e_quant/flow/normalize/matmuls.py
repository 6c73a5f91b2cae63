"""Rewrites every product with a constant matrix as `linear`, and with a stack's as `expert_linear`."""

import math
from typing import Any

import torch
from torch.fx import GraphModule, Node

from pt2e_quant.flow.normalize.experts import Stacks, drop_spare_axes
from pt2e_quant.graph import aliasing
from pt2e_quant.graph.builder import Builder, replace
from pt2e_quant.graph.constants import find_constants
from pt2e_quant.graph.contractions import WITH_ADDEND, read_contraction
from pt2e_quant.graph.nodes import arguments, is_float, op_of, operand, value

aten = torch.ops.aten


def matmuls_to_linear(module: GraphModule) -> None:
    constants = find_constants(module.graph)
    stacks = Stacks(constants, aliasing.written(module.graph))
    for node in list(module.graph.nodes):
        if node in constants or not is_float(node):
            continue
        if (contraction := read_contraction(node)) is None:
            if result := stacks.grouped(node):
                replace(node, result)
            continue
        (x, x_labels), (weight, weight_labels) = sorted(contraction.factors, key=lambda factor: factor[0] in constants)
        build = Builder(node)
        if weight in constants and x not in constants:
            result = _as_linear(build, x, list(x_labels), weight, list(weight_labels), list(contraction.result))
        else:
            result = stacks.indexed(node, contraction)
        if result is not None:
            replace(node, result := _with_addend(node, result, build) if op_of(node) in WITH_ADDEND else result)
            drop_spare_axes(result)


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
