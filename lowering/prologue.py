"""Moves the norm, gate or scaling before a linear layer into its kernel, which then reads each row only once."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node

from pt2e_quant.graph import aliasing, ops
from pt2e_quant.graph.builder import Builder
from pt2e_quant.graph.nodes import arguments, is_tensor, op_of, operand, same_shape, sole_user, value, write_between
from pt2e_quant.lowering.fused import read_fused

aten = torch.ops.aten

_COPIES = (aten.contiguous, aten.to, aten._to_copy, aten.type_as)


class Prologue(NamedTuple):
    """What is done to each row of `input`. The other fields are the kernels' arguments of the same names."""

    input: Node
    prologue: str  # "layer_norm", "rms_norm", "scale", or a gate's activation
    factor: Node | None = None
    shift: Node | None = None
    epsilon: float = 0.0

    @property
    def is_gate(self) -> bool:
        return self.prologue not in ("layer_norm", "rms_norm", "scale")


@dataclass(frozen=True)
class Prologues:
    """What a backend's kernels can do to their first argument."""

    kernels: Collection[Any]
    dtypes: Collection[torch.dtype]  # that they read
    norms: Collection[Any]
    prepare: Callable[[Builder, Prologue], Prologue]  # gives the tensors the form that the kernels want
    through_rows: bool = False  # whether to look through ops that pick or regroup rows, which then run first

    def fuse(self, model: GraphModule) -> None:
        aliasing.mark_written(model.graph)
        for node in list(model.graph.nodes):
            if op_of(node) in self.kernels and self._is_readable(operand(node)):
                self._fuse_into(node)

    def _fuse_into(self, kernel: Node) -> None:
        x, moves = operand(kernel), []
        while sole_user(x) and (self._is_copy(x) or (self.through_rows and _keeps_rows(x))):
            moves += [x] * (op_of(x) not in _COPIES)
            x = operand(x)
        found = self._gate(x) or self.norm(x) or self.spelled_rms_norm(x) or self._scaling(x)
        if found is None or not sole_user(x) or write_between(found.input, kernel):
            return
        # The input's dtype decides the result's, so it has to be the one that the kernel was given.
        source, dtype, build = found.input, value(operand(kernel)).dtype, Builder(kernel)
        if value(source).dtype != dtype:
            source = self._before_copies(source)
        if not _holds(dtype, value(source).dtype):
            return
        found = found._replace(input=build.cast(_moved(build, source, moves), dtype))
        if found.is_gate and found.factor:
            found = found._replace(factor=_moved(build, found.factor, moves))
        source, *_ = prepared = self.prepare(build, found)
        given = [prepared._asdict().get(name, argument) for name, argument in arguments(kernel).items()]
        kernel.args, kernel.kwargs = (source, *given[1:]), {}

    def norm(self, norm: Node) -> Prologue | None:
        if op_of(norm) not in self.norms:
            return None
        given = arguments(norm)
        tensors = given["input"], given["weight"], given.get("bias")
        if len(given["normalized_shape"]) != 1 or not all(each is None or self._is_readable(each) for each in tensors):
            return None
        epsilon = torch.finfo(torch.float32).eps if given["eps"] is None else given["eps"]  # 16-bit floats' too
        return Prologue(tensors[0], op_of(norm).__name__, *tensors[1:], epsilon)

    def spelled_rms_norm(self, product: Node) -> Prologue | None:
        """Find `weight * (x * rsqrt(x.pow(2).mean(-1, keepdim=True) + epsilon))`, with casts anywhere in it."""
        if (scaling := self._scaling(product)) is None:
            return None
        for x, root in self._factors(self._before_casts(scaling.input)):
            shifted = self._under(self._before_casts(root), aten.rsqrt)
            if shifted is None or (mean := self._under(shifted, aten.add)) is None:
                continue
            square, epsilon = self._under(mean, aten.mean), shifted.args[1]
            over_rows = square and mean.args[1:] in (([-1], True), ([value(x).dim() - 1], True))
            is_square = square and self._under(square, aten.pow) is x and square.args[1] == 2
            if over_rows and is_square and isinstance(epsilon, float) and len(shifted.args) == 2:
                return Prologue(x, "rms_norm", scaling.factor, None, epsilon)
        return None

    def _gate(self, product: Node) -> Prologue | None:
        for gate, other in self._factors(product):
            activation = self._before_casts(gate)
            if (
                op_of(activation) in ops.ACTIVATIONS - {aten.leaky_relu}
                and sole_user(activation)
                and same_shape(activation, other)
            ):
                return Prologue(operand(activation), read_fused(operand(activation), [activation]).activation, other)
        return None

    def _scaling(self, product: Node) -> Prologue | None:
        for x, vector in self._factors(product):
            if value(vector).dim() == 1 and same_shape(vector, x, slice(-1, None)):
                return Prologue(x, "scale", vector)
        return None

    def _factors(self, product: Node) -> list[tuple[Node, Node]]:
        """Return a product's two tensors, in both orders."""
        if op_of(product) is not aten.mul or not all(map(self._is_readable, product.args)):
            return []
        a, b = (self._before_copies(operand(product, index)) for index in (0, 1))
        return [(a, b), (b, a)]

    def _under(self, node: Node, op: Any) -> Node | None:
        """Return the first operand of a node that plainly calls `op`."""
        plain = op_of(node) is op and not node.kwargs and self._is_readable(node.args[0])
        return self._before_copies(operand(node)) if plain else None

    def _before_copies(self, node: Node) -> Node:
        """Look through the copies and casts that change no value."""
        while self._is_copy(node) and _holds(value(node).dtype, value(operand(node)).dtype):
            node = operand(node)
        return node

    def _before_casts(self, node: Node) -> Node:
        """Also look through those that round, which a kernel that computes in float32 does without."""
        while self._is_copy(node):
            node = operand(node)
        return node

    def _is_copy(self, node: Node) -> bool:
        is_float_copy = op_of(node) in _COPIES and self._is_readable(node) and self._is_readable(operand(node))
        return is_float_copy and value(node).device == value(operand(node)).device

    def _is_readable(self, node: Any) -> bool:
        return is_tensor(node) and value(node).dtype in self.dtypes


def is_gate(activation: Node, kernels: Collection[Any]) -> bool:
    """In a gated unit, leaving the activation to the product after it lets the two linear layers merge."""
    product = sole_user(activation)
    if op_of(activation) not in ops.ACTIVATIONS or product is None or op_of(product) is not aten.mul:
        return False
    # The other layer may be lowered by now, or not yet.
    others = [factor for factor in product.all_input_nodes if factor is not activation]
    return any(op_of(other) is aten.linear or op_of(other) in kernels for other in others)


def _holds(wide: torch.dtype, narrow: torch.dtype) -> bool:
    return torch.promote_types(wide, narrow) == wide


def _keeps_rows(node: Node) -> bool:
    """Say whether each row of a result is a whole row of its first argument, as the last token's is."""
    op = op_of(node)
    if op in (aten.slice, aten.select):
        return bool((arguments(node)["dim"] + 1) % value(operand(node)).dim())
    if op is aten.index:
        indices = arguments(node)["indices"]
        by_number = all(index is None or value(index).dtype == torch.int64 for index in indices)
        return by_number and len(indices) < value(operand(node)).dim()
    return op is aten.reshape and same_shape(node, operand(node), slice(-1, None))


def _moved(build: Builder, x: Node, moves: list[Node]) -> Node:
    for move in reversed(moves):
        x = build.call(move.target, x, *move.args[1:], **move.kwargs)  # type: ignore[arg-type]
    return x
