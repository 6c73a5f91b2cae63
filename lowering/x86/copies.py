"""Gives our kernels the copies, and the few float ops, that follow the kernels of images.

The strides of a kernel's result are known, and so are those of its views. A copy that would change nothing goes.
"""

import torch
from torch.fx import GraphModule, Node

from pt2e_quant.graph import ops, strides
from pt2e_quant.graph.builder import Builder, replace
from pt2e_quant.graph.nodes import arguments, is_written, note, notes, op_of, operand, value
from pt2e_quant.kernels.x86 import schemas
from pt2e_quant.kernels.x86.ops import x86
from pt2e_quant.lowering.x86.epilogue import epilogue_for

aten = torch.ops.aten

# Inductor does better with the floats of other kernels, whose copies it fuses with arithmetic.
_IMAGE_KERNELS = (x86.int8_conv, x86.int8_depthwise_conv, x86.int8_cat, x86.resize, x86.gate, x86.group_norm)
_VIEWS = ops.MOVEMENT - {aten.clone}


def lower_copies(model: GraphModule) -> None:
    placed: set[Node] = set()  # whose fake values have their true strides
    copies: dict[Node, Node] = {}
    for node in list(model.graph.nodes):
        if is_written(node):
            continue
        if getattr(node.target, "namespace", None) == schemas.NAMESPACE:
            if op_of(node) in _IMAGE_KERNELS or value(node).dtype == torch.uint8:
                placed.add(node)
        elif op_of(node) in _VIEWS and operand(node) in placed:
            placed.add(_lower_view(node, copies))
        elif op_of(node) in ops.CAT and placed.issuperset(node.all_input_nodes):
            placed.update(_lower_cat(node))
        elif op_of(node) in {*ops.ACTIVATIONS, aten.softmax} and operand(node) in placed:
            placed.update(_lower_float_op(node))
    for node in model.graph.find_nodes(op="call_function", target=x86.int8_cat.default):
        node.update_arg(0, [_uncopied(part) for part in arguments(node)["parts"]])


def _lower_view(node: Node, copies: dict[Node, Node]) -> Node:
    build, x = Builder(node), operand(node)
    result = build.infer(node.target, *node.args, **node.kwargs)
    if result.untyped_storage() is value(x).untyped_storage():
        node.meta["val"] = result
        return _replaced(node, x) if op_of(node) is aten.contiguous and "tap" not in notes(node) else node
    if node.kwargs:  # a memory format
        node.meta["val"] = result
        return node
    if x not in copies:
        copies[x] = build.call(x86.int8_cat.default, [x], 0)
    node.replace_input_with(x, copies[x])
    return _lower_view(node, copies)


def _lower_cat(node: Node) -> list[Node]:
    parts, build = arguments(node)["tensors"], Builder(node)
    if any((value(part).dtype, value(part).dim()) != (value(node).dtype, value(node).dim()) for part in parts):
        return []
    orders = {tuple(strides.axis_order(value(part)) or ()) for part in parts}
    # Images stay channels-last, for the kernels that may follow.
    order = [0, 2, 3, 1] if orders == {(0, 2, 3, 1)} else list(range(value(node).dim()))
    axis = order.index(arguments(node)["dim"] % len(order))
    return [_restored(node, build.call(x86.int8_cat.default, [build.permute(x, order) for x in parts], axis), order)]


def _lower_float_op(node: Node) -> list[Node]:
    build, x = Builder(node), operand(node)
    order = strides.axis_order(value(x))
    if not order or not value(x).dtype == value(node).dtype == torch.float32:
        return []
    if op_of(node) is aten.softmax:
        axis = order.index(arguments(node)["dim"] % len(order))
        if axis == len(order) - 1:
            y = build.call(x86.softmax.default, build.permute(x, order), *epilogue_for(build, x, ()))
        else:
            y = build.call(x86.inner_softmax.default, build.permute(x, order), axis)
    else:
        y = build.call(x86.int8_pointwise.default, build.permute(x, order), [], *epilogue_for(build, x, (node,)))
    return [_restored(node, y, order)]


def _restored(node: Node, permuted: Node, order: list[int]) -> Node:
    return _replaced(node, Builder(node).permute(permuted, strides.inverse(order)))


def _replaced(old: Node, new: Node) -> Node:
    if tap := notes(old).get("tap"):
        note(new, tap=tap)
    replace(old, new)
    return new


def _uncopied(part: Node) -> Node:
    is_copy = op_of(part) is x86.int8_cat and len(arguments(part)["parts"]) == 1 and len(part.users) == 1
    return arguments(part)["parts"][0] if is_copy else part
