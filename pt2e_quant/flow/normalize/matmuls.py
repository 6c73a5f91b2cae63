"""Rewrites every product with constant matrices as `linear`, `batched_linear` or `expert_linear`."""

import math
from typing import Any

import torch
from torch.fx import GraphModule, Node

from pt2e_quant.flow.normalize.experts import Stacks, drop_spare_axes, is_one, name_after
from pt2e_quant.graph import aliasing
from pt2e_quant.graph.builder import Builder, replace
from pt2e_quant.graph.constants import find_constants
from pt2e_quant.graph.contractions import WITH_ADDEND, read_contraction
from pt2e_quant.graph.nodes import arguments, is_float, op_of, operand, same_shape, sole_user, value
from pt2e_quant.layers.kinds.batched import batched_linear

aten = torch.ops.aten

# Batches of smaller matrices are mostly geometry, where rounding costs much and gains nothing.
_SHORTEST_BATCHED_SUM = 8
_VIEWS = (aten.view, aten.reshape)


def matmuls_to_linear(module: GraphModule) -> None:
    constants = find_constants(module.graph)
    stacks = Stacks(constants, aliasing.written(module.graph))
    matrices: dict[Any, Node] = {}  # so that a batch is stored once, however often it is used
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
            result = _as_linear(
                build, x, list(x_labels), weight, list(weight_labels), list(contraction.result), matrices
            )
        else:
            result = stacks.indexed(node, contraction)
        if result is not None:
            replace(node, result := _with_addend(node, result, build) if op_of(node) in WITH_ADDEND else result)
            drop_spare_axes(result)


def keep_leading_axes(module: GraphModule) -> None:
    """Drop the reshapes around a linear layer that only make its input a matrix. Nothing would fuse through them."""
    written = aliasing.written(module.graph)
    for node in module.graph.find_nodes(op="call_function", target=aten.linear.default):
        rows, result = operand(node), sole_user(node)
        if op_of(rows) not in _VIEWS or result is None or op_of(result) not in _VIEWS:
            continue
        x = operand(rows)
        keeps_rows = same_shape(x, rows, slice(-1, None)) and same_shape(x, result, slice(-1))
        if keeps_rows and written.isdisjoint((x, result)):
            node.update_arg(0, x)
            node.meta["val"] = value(result)
            replace(result, node)


def _as_linear(
    build: Builder, x: Node, xs: list[Any], weight: Node, ws: list[Any], result: list[Any], matrices: dict[Any, Node]
) -> Node | None:
    """Return None if the product is no layer."""
    if len(set(xs)) < len(xs) or len(set(ws)) < len(ws):
        return None
    x_sizes, sizes = dict(zip(xs, value(x).shape, strict=True)), dict(zip(ws, value(weight).shape, strict=True))
    repeats_x = any(is_one(x_sizes.get(label)) and not is_one(sizes[label]) for label in ws)
    if op_of(weight) is aten.expand and value(operand(weight)).dim() <= len(ws) and not repeats_x:
        weight, ws = operand(weight), ws[len(ws) - value(operand(weight)).dim() :]
        sizes = dict(zip(ws, value(weight).shape, strict=True))
    summed = [label for label in xs if label not in result]
    shared = [label for label in ws if label in xs and label in result]
    broadcast = [label for label in shared if sizes[label] == 1]
    spread = [label for label in shared if label not in broadcast and is_one(x_sizes[label])]  # one input for all
    batch = [label for label in shared if label not in (*broadcast, *spread)]
    kept = [label for label in xs if label not in (*summed, *spread, *batch)]
    new = [label for label in result if label not in (*kept, *batch)]
    if not summed or {*summed, *shared, *new} != set(ws) or any(x_sizes[label] != sizes[label] for label in summed):
        return None
    depth = math.prod(sizes[label] for label in summed)
    # An outer product is no layer. Rotary embeddings use one on positions, which need every bit.
    if depth == 1 or (batch + spread and (depth < _SHORTEST_BATCHED_SUM or not new)):
        return None

    order = [ws.index(label) for label in (*broadcast, *batch, *new, *summed)]
    outputs = math.prod(sizes[label] for label in (*batch, *new))
    if (key := (weight, outputs, *order)) not in matrices or not batch:
        matrices[key] = build.call(aten.reshape.default, build.permute(weight, order), [outputs, -1])
    x = build.permute(x, [xs.index(label) for label in (*kept, *batch, *spread, *summed)])
    if len(spread + summed) > 1:
        x = build.call(aten.flatten.using_ints, x, len(kept + batch))
    if len(batch) > 1:
        x = build.call(aten.flatten.using_ints, x, len(kept), -2)
    y = build.call(batched_linear.default if batch else aten.linear.default, x, matrices[key])
    if batch:
        name_after(y, weight)
    if len(batch) > 1:
        y = build.call(aten.unflatten.int, y, -2, [sizes[label] for label in batch])
    if len(new) > 1:
        y = build.call(aten.unflatten.int, y, -1, [sizes[label] for label in new])
    elif not new:
        y = build.call(aten.squeeze.dim, y, -1)
    order = [(*kept, *batch, *new).index(label) for label in result]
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
