"""Runs linear layers that read the same input as one, so that the input is quantized and read once."""

from collections import defaultdict
from typing import Any

import torch
from torch.fx import GraphModule, Node

from pt2e_quant.graph.builder import Builder, replace
from pt2e_quant.graph.nodes import arguments, attribute, is_written, note, notes, op_of, operand
from pt2e_quant.kernels.x86.ops import x86
from pt2e_quant.kernels.x86.packing import PANEL

aten = torch.ops.aten

# The axis along which each constant argument lists its panels or channels.
_CHANNEL_AXES = {"weight": 1, "limits": 1, "weight_sums": 0, "scales": 0, "bias": 0}


def merge_sibling_linears(model: GraphModule) -> None:
    siblings: dict[Any, list[Node]] = defaultdict(list)
    for node in model.graph.find_nodes(op="call_function", target=x86.int8_linear.default):
        given, source = arguments(node), _source(operand(node))
        # A slice of bytes would have to be copied for the next kernel, and whole panels join without a gap.
        if (
            given["residual"] is None
            and not given["output_qparams"]
            and given["outputs"] % PANEL == 0
            and not is_written(source)
        ):
            options = [
                str(argument) for name, argument in given.items() if name not in ("input", "outputs", *_CHANNEL_AXES)
            ]
            siblings[(source, *options)].append(node)
    for nodes in siblings.values():
        if len(nodes) > 1:
            _merge(nodes)


def _source(x: Node) -> Node:
    while op_of(x) is aten.contiguous or (op_of(x) is aten._to_copy and x.kwargs == {"dtype": torch.float32}):
        x = operand(x)
    return x


def _merge(nodes: list[Node]) -> None:
    build, each = Builder(nodes[0]), [arguments(node) for node in nodes]
    joined = {
        name: build.constant(
            torch.cat([attribute(given[name]) for given in each], axis), f"{each[0][name].target}_merged"
        )
        for name, axis in _CHANNEL_AXES.items()
    }
    outputs = sum(given["outputs"] for given in each)
    merged = build.call(nodes[0].target, *(each[0] | joined | {"outputs": outputs}).values())  # type: ignore[arg-type]
    start = 0
    for node, given in zip(nodes, each, strict=True):
        part = Builder(node).call(aten.slice.Tensor, merged, -1, start, start + given["outputs"])
        note(part, **notes(node))
        for user in list(node.users):
            if getattr(user.target, "namespace", None) == x86.name:
                user.replace_input_with(node, Builder(user).call(aten.contiguous.default, part))
        replace(node, part)
        start += given["outputs"]
