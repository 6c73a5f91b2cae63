"""Moves the norm, gate or scaling before a linear layer into its kernel, which then reads each row only once."""

from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node

from pt2e_quant.graph import aliasing, ops
from pt2e_quant.graph.builder import Builder
from pt2e_quant.graph.nodes import arguments, is_tensor, op_of, operand, same_shape, sole_user, value, write_between
from pt2e_quant.kernels.x86.ops import x86
from pt2e_quant.lowering.fused import read_fused

aten = torch.ops.aten
_LINEARS = (x86.int8_linear, x86.grouped_linear)


class Prologue(NamedTuple):
    """These replace the kernel's arguments of the same names."""

    input: Node
    prologue: str
    factor: Node | None = None
    shift: Node | None = None
    epsilon: float = 0.0


def fuse_prologues(model: GraphModule) -> None:
    aliasing.mark_written(model.graph)
    for node in list(model.graph.nodes):
        if op_of(node) not in _LINEARS or not _is_float32(x := operand(node)):
            continue
        while sole_user(x) and _is_copy(x):
            x = operand(x)
        found = (_gate(x) or _norm(x) or _spelled_rms_norm(x) or _scaling(x)) if sole_user(x) else None
        if found and not write_between(found.input, node):
            given = found._asdict()
            if found.prologue in ("layer_norm", "rms_norm", "scale"):  # a gate reads its slices in place
                given |= {name: _contiguous(each, node) for name, each in given.items() if isinstance(each, Node)}
            node.args, node.kwargs = tuple((arguments(node) | given).values()), {}


def lower_norms(model: GraphModule) -> None:
    """Run the other norms of linear layers' results as prologues of their own. Inductor takes three passes for one."""
    for node in list(model.graph.nodes):
        if node.users and (found := _norm(node)) and op_of(found.input) in _LINEARS:
            given = (_contiguous(each, node) if isinstance(each, Node) else each for each in found)
            node.replace_all_uses_with(Builder(node).call(x86.prologue.default, *given))


def _gate(product: Node) -> Prologue | None:
    for curve, other in _factors(product):
        if op_of(curve) in ops.CURVES - {aten.leaky_relu} and sole_user(curve) and same_shape(curve, other):
            return Prologue(operand(curve), read_fused(operand(curve), [curve]).activation, other)
    return None


def _norm(norm: Node) -> Prologue | None:
    if op_of(norm) not in (aten.layer_norm, aten.rms_norm):
        return None
    given = arguments(norm)
    tensors = given["input"], given["weight"], given.get("bias")
    if len(given["normalized_shape"]) != 1 or not all(each is None or _is_float32(each) for each in tensors):
        return None
    epsilon = torch.finfo(torch.float32).eps if given["eps"] is None else given["eps"]
    return Prologue(tensors[0], op_of(norm).__name__, *tensors[1:], epsilon)


def _spelled_rms_norm(product: Node) -> Prologue | None:
    """Find `weight * (x * rsqrt(x.pow(2).mean(-1, keepdim=True) + epsilon))`, as most models write it."""
    if (scaling := _scaling(product)) is None:
        return None
    for x, root in _factors(scaling.input):
        if (shifted := _under(root, aten.rsqrt)) is None or (mean := _under(shifted, aten.add)) is None:
            continue
        square, epsilon = _under(mean, aten.mean), shifted.args[1]
        over_rows = square and mean.args[1:] in (([-1], True), ([value(x).dim() - 1], True))
        is_square = square and _under(square, aten.pow) is x and square.args[1] == 2
        if over_rows and is_square and isinstance(epsilon, float) and len(shifted.args) == 2:
            return Prologue(x, "rms_norm", scaling.factor, None, epsilon)
    return None


def _scaling(product: Node) -> Prologue | None:
    for x, vector in _factors(product):
        if value(vector).dim() == 1 and same_shape(vector, x, slice(-1, None)):
            return Prologue(x, "scale", vector)
    return None


def _factors(product: Node) -> list[tuple[Node, Node]]:
    """Return a product's two tensors, in both orders."""
    if op_of(product) is not aten.mul or not all(map(_is_float32, product.args)):
        return []
    a, b = (_before_copies(operand(product, index)) for index in (0, 1))
    return [(a, b), (b, a)]


def _under(node: Node, op: Any) -> Node | None:
    """Return the first operand of a node that plainly calls `op`."""
    plain = op_of(node) is op and not node.kwargs and _is_float32(node.args[0])
    return _before_copies(operand(node)) if plain else None


def _before_copies(node: Node) -> Node:
    while _is_copy(node):
        node = operand(node)
    return node


def _is_copy(node: Node) -> bool:
    copies = (aten.contiguous, aten.to, aten._to_copy, aten.type_as)
    return op_of(node) in copies and _is_float32(node) and _is_float32(operand(node))


def _is_float32(node: Any) -> bool:
    return is_tensor(node) and value(node).dtype == torch.float32


def _contiguous(node: Node, user: Node) -> Node:
    return Builder(user).call(aten.contiguous.default, node)
