"""Kernels take contiguous, channels-last tensors. Permutes around each call make up for that, and cancel in pairs."""

import torch
from torch.fx import GraphModule, Node

from pt2e_quant.graph import aliasing
from pt2e_quant.graph.builder import Builder, replace
from pt2e_quant.graph.nodes import arguments, is_tensor, notes, op_of, operand, value
from pt2e_quant.torch_internals import is_always_contiguous

aten = torch.ops.aten

_NEED_STRIDES = frozenset({aten.as_strided, aten.view_as_complex, aten.view_as, aten.view})


def with_channels_last(build: Builder, x: Node) -> Node:
    return operand(x) if is_channels_last(x) else build.permute(x, _channels_to_back(value(x).dim()))


def from_kernel(build: Builder, y: Node, like: Node, *, channels_last: bool) -> Node:
    """Give a kernel's result the axes and the dtype of the node that it replaces."""
    y = build.cast(y, value(like).dtype)
    return build.permute(y, _channels_to_front(value(y).dim())) if channels_last else y


def is_channels_last(x: Node) -> bool:
    """Say whether a tensor is a view of one that has its channels last."""
    return x.target is aten.permute.default and arguments(x)["dims"] == _channels_to_front(value(x).dim())


def protect_strides(model: GraphModule) -> None:
    """Kernels change the strides of what follows them. Restore those that an op, a write or the caller relies on."""
    written = aliasing.written(model.graph)
    for node in list(model.graph.nodes):
        if node.target is aten.view.default and node not in written:
            node.target = aten.reshape.default
        elif node.op == "output" or (op_of(node) in _NEED_STRIDES and node not in written):
            for source in filter(_needs_contiguous, node.all_input_nodes):
                node.replace_input_with(source, Builder(node, source).call(aten.contiguous.default, source))
        if node in written and _needs_contiguous(node) and not aliasing.viewed(node):
            restored = Builder(node.next, node).call(aten.contiguous.default, node)
            node.replace_all_uses_with(restored, lambda user: user is not restored)  # noqa: B023


def cancel_permutes(model: GraphModule) -> None:
    for node in model.graph.find_nodes(op="call_function", target=aten.permute.default):
        inner = operand(node)
        if inner.target is aten.permute.default:
            order = [arguments(inner)["dims"][axis] % value(node).dim() for axis in arguments(node)["dims"]]
            if order == sorted(order) and "tap" not in notes(node):
                replace(node, operand(inner))


def _needs_contiguous(node: Node) -> bool:
    return (
        node.op == "call_function" and is_tensor(node) and value(node).dim() > 1 and is_always_contiguous(value(node))
    )


def _channels_to_back(rank: int) -> list[int]:
    return [0, *range(2, rank), 1]


def _channels_to_front(rank: int) -> list[int]:
    return [0, rank - 1, *range(1, rank - 1)]
