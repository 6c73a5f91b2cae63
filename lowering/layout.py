"""Kernels take contiguous, channels-last tensors. Permutes around each call make up for that, and cancel in pairs."""

import torch
from torch.fx import GraphModule, Node

from pt2e_quant.base.torch_internals import OpOverload
from pt2e_quant.graph import aliasing, strides
from pt2e_quant.graph.builder import Builder, replace
from pt2e_quant.graph.nodes import arguments, is_tensor, notes, op_of, operand, value

aten = torch.ops.aten

_NEED_CONTIGUOUS = frozenset({aten.view_as_complex, aten.view_as, aten.view})
_KNOWN_NAMESPACES = ("aten", "quantized_decomposed", "pt2e_quant")


def with_channels_last(build: Builder, x: Node) -> Node:
    return operand(x) if is_channels_last(x) else build.permute(x, _channels_to_back(value(x).dim()))


def from_kernel(build: Builder, y: Node, like: Node, *, channels_last: bool) -> Node:
    """Give a kernel's result the axes and the dtype of the node that it replaces."""
    y = build.cast(y, value(like).dtype)
    return build.permute(y, channels_to_front(value(y).dim())) if channels_last else y


def is_channels_last(x: Node) -> bool:
    """Say whether a tensor is a view of one that has its channels last."""
    return x.target is aten.permute.default and arguments(x)["dims"] == channels_to_front(value(x).dim())


def protect_strides(model: GraphModule) -> None:
    """Kernels change the strides of what follows them. Restore those that an op, a write or the caller relies on."""
    written, pinned = aliasing.written(model.graph), strides.pinned(model.graph)
    for node in list(model.graph.nodes):
        if node in written or node in pinned:
            if node in written and _is_computed(node) and not aliasing.viewed(node):
                users = list(node.users)
                restored = strides.as_recorded(Builder(node.next, node), node)
                for user in users:
                    user.replace_input_with(node, restored)
        elif node.target is aten.view.default:
            node.target = aten.reshape.default
        elif op_of(node) in _NEED_CONTIGUOUS:
            copy = Builder(node).call(aten.clone.default, operand(node), memory_format=torch.contiguous_format)
            node.update_arg(0, copy)
        elif node.op == "output" or _is_foreign(node):
            for source in filter(_is_computed, node.all_input_nodes):
                if strides.axis_order(value(source)) is not None:
                    node.replace_input_with(source, strides.as_recorded(Builder(node, source), source))


def cancel_permutes(model: GraphModule) -> None:
    for node in list(model.graph.nodes):
        if (outer := permutation(node)) and op_of(operand(node)) is aten.permute:
            inner = permutation(operand(node))
            order = [inner[axis] for axis in outer]
            if order == sorted(order) and "tap" not in notes(node):
                replace(node, operand(operand(node)))


def permutation(node: Node) -> list[int]:
    """Return the axes that a permute or a transpose takes, and none for any other op."""
    if node.target is aten.permute.default:
        return [axis % value(node).dim() for axis in arguments(node)["dims"]]
    if node.target is not aten.transpose.int or not value(node).dim():
        return []
    order, first, second = list(range(value(node).dim())), arguments(node)["dim0"], arguments(node)["dim1"]
    order[first], order[second] = order[second], order[first]
    return order


def _is_computed(node: Node) -> bool:
    return node.op == "call_function" and is_tensor(node) and value(node).dim() > 1


def _is_foreign(node: Node) -> bool:
    """Someone else's op may take for granted the strides that it has always been given."""
    return isinstance(node.target, OpOverload) and not node.target.namespace.startswith(_KNOWN_NAMESPACES)


def _channels_to_back(rank: int) -> list[int]:
    return [0, *range(2, rank), 1]


def channels_to_front(rank: int) -> list[int]:
    return [0, rank - 1, *range(1, rank - 1)]
