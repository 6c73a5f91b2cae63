"""Moves the norm, gate or scaling before a linear layer into its kernel, which then reads each row only once."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import GraphModule, Node

from pt2e_quant.graph import aliasing, ops
from pt2e_quant.graph.builder import Builder
from pt2e_quant.graph.nodes import arguments, is_tensor, op_name, op_of, operand, same_shape, sole_user, value
from pt2e_quant.lowering.fused import read_fused
from pt2e_quant.patterns import Match, Step, Subgraph, either, subgraph
from pt2e_quant.patterns.matcher import COPY
from pt2e_quant.patterns.steps import look_through

aten = torch.ops.aten

_ACTIVATION = Step(ops.ACTIVATIONS - {aten.leaky_relu}, lambda node: sole_user(node) is not None)


def _gate(x: Tensor, factor: Tensor) -> Any:
    return _ACTIVATION(x) * factor


def _norm(x: Tensor, width: int, factor: Tensor | None, shift: Tensor | None, epsilon: Any) -> Tensor:
    return either(F.layer_norm(x, [width], factor, shift, epsilon), F.rms_norm(x, [width], factor, epsilon))


def _spelled_rms_norm(x: Tensor, factor: Tensor, epsilon: float) -> Tensor:
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + epsilon) * factor


def _scaling(x: Tensor, factor: Tensor) -> Tensor:
    return x * factor


def _check_same_shape(match: Match) -> str | None:
    return None if same_shape(match["x"], match["factor"]) else "its factors broadcast"


def _check_per_channel(match: Match) -> str | None:
    is_vector = value(match["factor"]).dim() == 1 and same_shape(match["factor"], match["x"], slice(-1, None))
    return None if is_vector else "its factor is not one for each channel"


NORM = subgraph(_norm)
SPELLED_RMS_NORM = subgraph(_spelled_rms_norm, check=_check_per_channel)
_GATE = subgraph(_gate, check=_check_same_shape)
_SCALING = subgraph(_scaling, check=_check_per_channel)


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
            if op_of(node) in self.kernels and value(operand(node)).dtype in self.dtypes:
                self._fuse_into(node)

    def find(self, node: Node, reader: Node, *patterns: Subgraph) -> Prologue | None:
        """Return the first prologue that computes `node`, and that the kernels could run at `reader`."""
        for pattern in patterns:
            for match in pattern.ending_at(node, reader):
                is_known = pattern is not NORM or op_of(node) in self.norms
                if is_known and all(value(x).dtype in self.dtypes for x in match.captured.values() if is_tensor(x)):
                    return _describe(pattern, match)
        return None

    def _fuse_into(self, kernel: Node) -> None:
        passed = COPY.where(lambda node: value(operand(node)).dtype in self.dtypes)
        if self.through_rows:
            passed |= Step({aten.slice, aten.select, aten.index, aten.reshape}, _keeps_rows)
        *before, x = look_through(operand(kernel), passed)
        found = self.find(x, kernel, _GATE, NORM, SPELLED_RMS_NORM, _SCALING)
        # The input's dtype decides the result's, so it has to be the one that the kernel was given.
        dtype = value(operand(kernel)).dtype
        if found is None or not all(map(sole_user, (*before, x))) or not _holds(dtype, value(found.input).dtype):
            return
        build, moves = Builder(kernel), [node for node in before if not COPY.matches(node)]
        found = found._replace(input=build.cast(_moved(build, found.input, moves), dtype))
        if found.is_gate and found.factor:
            found = found._replace(factor=_moved(build, found.factor, moves))
        source, *_ = prepared = self.prepare(build, found)
        given = [prepared._asdict().get(name, argument) for name, argument in arguments(kernel).items()]
        kernel.args, kernel.kwargs = (source, *given[1:]), {}


def _describe(pattern: Subgraph, match: Match) -> Prologue:
    x, factor = match["x"], match["factor"]
    if pattern is NORM:
        epsilon = torch.finfo(torch.float32).eps if match["epsilon"] is None else match["epsilon"]  # 16-bit floats' too
        return Prologue(x, op_name(match.output), factor, match["shift"], epsilon)
    if pattern is SPELLED_RMS_NORM:
        return Prologue(x, "rms_norm", factor, None, match["epsilon"])
    activations = list(filter(_ACTIVATION.matches, match.nodes))
    return Prologue(x, read_fused(x, activations).activation if activations else "scale", factor)


def is_gate(activation: Node, kernels: Collection[Any]) -> bool:
    """In a gated unit, leaving the activation to the product after it lets the two linear layers merge."""
    product = sole_user(activation)
    if op_of(activation) not in ops.ACTIVATIONS or product is None or op_of(product) is not aten.mul:
        return False
    # The other layer may be lowered by now, or not yet.
    others = [factor for factor in product.all_input_nodes if factor is not activation]
    return any(op_of(other) is aten.linear or op_of(other) in kernels for other in others)


def _holds(wide: torch.dtype, dtype: torch.dtype) -> bool:
    return torch.promote_types(wide, dtype) == wide


def _keeps_rows(node: Node) -> bool:
    """Say whether each row of a result is a whole row of its first argument, as the last token's is."""
    op = op_of(node)
    if op in (aten.slice, aten.select):
        return bool((arguments(node)["dim"] + 1) % value(operand(node)).dim())
    if op is aten.index:
        indices = arguments(node)["indices"]
        by_number = all(index is None or value(index).dtype == torch.int64 for index in indices)
        return by_number and len(indices) < value(operand(node)).dim()
    return same_shape(node, operand(node), slice(-1, None))


def _moved(build: Builder, x: Node, moves: list[Node]) -> Node:
    for move in reversed(moves):
        x = build.call(move.target, x, *move.args[1:], **move.kwargs)  # type: ignore[arg-type]
    return x
