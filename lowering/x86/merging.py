"""Runs linear layers that read the same input as one, so that the input is quantized once and threads start once."""

from collections import defaultdict
from typing import Any

import torch
from torch.fx import GraphModule, Node

from pt2e_quant.graph.builder import Builder, replace
from pt2e_quant.graph.nodes import arguments, attribute, is_written, note, notes, op_of, operand, value
from pt2e_quant.kernels.x86.ops import x86
from pt2e_quant.kernels.x86.packing import PANEL

aten = torch.ops.aten

# For each op: its argument that counts the outputs, and the axis along which each constant lists them.
_OUTPUTS: dict[Any, tuple[str, dict[str, int]]] = {
    x86.int8_linear.default: ("outputs", {"weight": 1, "limits": 1, "weight_sums": 0, "scales": 0, "bias": 0}),
    x86.grouped_linear.default: (
        "weight_outputs",
        {"weight": 0, "weight_group_scales": 0, "weight_group_zeros": 0, "weight_channels": 1},
    ),
}


def merge_sibling_linears(model: GraphModule) -> None:
    siblings: dict[Any, list[Node]] = defaultdict(list)
    for node in model.graph.nodes:
        if node.target in _OUTPUTS and (key := _merge_key(node)) is not None:
            siblings[key].append(node)
    for nodes in siblings.values():
        if len(nodes) > 1:
            _merge(nodes)


def _merge_key(node: Node) -> tuple[Any, ...] | None:
    """Return what two calls must have in common to become one, or None for a call that has to stay alone."""
    (count, axes), given, source = _OUTPUTS[node.target], arguments(node), _source(operand(node))
    # A slice of bytes would have to be copied for the next kernel, and only whole panels join without a gap.
    if given["residual"] is not None or given["output_qparams"] or given[count] % PANEL or is_written(source):
        return None
    layouts = [
        (value(given[name]).dtype, value(given[name]).shape[axis + 1 :]) for name, axis in axes.items() if given[name]
    ]
    options = [argument for name, argument in given.items() if name not in ("input", count, *axes)]
    return source, node.target, str([layout for layout in layouts if layout[1]]), str(options)


def _source(x: Node) -> Node:
    while op_of(x) is aten.contiguous or (op_of(x) is aten._to_copy and x.kwargs == {"dtype": torch.float32}):
        x = operand(x)
    return x


def _merge(nodes: list[Node]) -> None:
    (count, axes), each, build = _OUTPUTS[nodes[0].target], [arguments(node) for node in nodes], Builder(nodes[0])
    joined = {
        name: build.constant(
            torch.cat([attribute(given[name]) for given in each], axis), f"{each[0][name].target}_merged"
        )
        for name, axis in axes.items()
        if each[0][name] is not None
    }
    total = {count: sum(given[count] for given in each)}
    merged = build.call(nodes[0].target, *(each[0] | joined | total).values())  # type: ignore[arg-type]
    note(merged, multiply_adds=sum(notes(node).get("multiply_adds", 0) for node in nodes))
    start = 0
    for node, given in zip(nodes, each, strict=True):
        part = Builder(node).call(aten.slice.Tensor, merged, -1, start, start + given[count])
        note(part, tap=notes(node).get("tap"))
        for user in list(node.users):
            if getattr(user.target, "namespace", None) == x86.name:
                user.replace_input_with(node, Builder(user).call(aten.contiguous.default, part))
        replace(node, part)
        start += given[count]
