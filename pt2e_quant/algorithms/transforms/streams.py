"""Finds the sets of tensors whose last axis can be rotated together without changing what a graph computes.

The rotations meant here leave a vector of ones as it is. So they pass a subtraction of the mean, and a layer norm.
"""

import math
from dataclasses import dataclass, field

import torch
from torch.fx import GraphModule, Node

from pt2e_quant.algorithms.transforms.links import SHAPE_READERS, is_own_constant
from pt2e_quant.decoding.attention import CAUSAL_ATTENTION, CROSS_ATTENTION
from pt2e_quant.flow.simulation import observer_at
from pt2e_quant.graph import aliasing, ops
from pt2e_quant.graph.nodes import arguments, attribute, is_float, is_tensor, op_of, operand, value
from pt2e_quant.layers.kind import Gemm
from pt2e_quant.layers.kinds.embedding import Embedding
from pt2e_quant.layers.kinds.experts import Experts
from pt2e_quant.layers.kinds.linear import Linear
from pt2e_quant.observers.given import GivenObserver

aten = torch.ops.aten

NORMS = frozenset({aten.layer_norm, aten.rms_norm})
_ATTENTION = ops.ATTENTION | {CAUSAL_ATTENTION.overloadpacket, CROSS_ATTENTION.overloadpacket}
_SUMS = frozenset({aten.sum, aten.mean})
_ALONG_ONE_AXIS = ops.SLICES | {aten.index_select, aten.repeat_interleave}


@dataclass
class Stream:
    """Tensors whose last axis falls into runs of `width`, such as a residual stream, or the values of each head."""

    width: int = 0
    tensors: set[Node] = field(default_factory=set)
    writers: list[Node] = field(default_factory=list)  # layers and constants, which absorb the rotation
    readers: list[Node] = field(default_factory=list)  # layers, which undo it
    gains: dict[Node, list[Node]] = field(default_factory=dict)  # norms and products, and the readers that absorb those
    entries: list[Node] = field(default_factory=list)  # tensors that nothing before them can rotate
    exits: list[tuple[Node, Node]] = field(default_factory=list)  # a tensor, and a user that needs it as it was


def find_streams(module: GraphModule) -> list[Stream]:
    written, streams, seen = aliasing.written(module.graph), [], set[Node]()
    for node in module.graph.nodes:
        start = operand(node) if is_reader(node, written) else node if _is_writer(node, written) else None
        if start is not None and start.op != "get_attr" and start not in seen:
            stream = _spread(start, written)
            seen |= stream.tensors
            if stream.width > 2 and written.isdisjoint(stream.tensors):
                streams.append(stream)
    return streams


def is_reader(node: Node, written: set[Node]) -> bool:
    return op_of(node) in Linear.ops | Experts.ops and is_own_constant(operand(node, 1), written)


def _is_writer(node: Node, written: set[Node]) -> bool:
    if node.op == "get_attr":
        return is_own_constant(node, written)
    if op_of(node) in Embedding.ops:
        return is_own_constant(operand(node), written)
    return is_reader(node, written) and _is_own_vector(Gemm.at(node).bias, node, written)


def _spread(start: Node, written: set[Node]) -> Stream:
    stream, pending = Stream(), [start]
    while pending:
        if (node := pending.pop()) in stream.tensors:
            continue
        stream.tensors.add(node)
        stream.width = math.gcd(stream.width, _width(node) or 1)
        if _is_writer(node, written):
            stream.writers.append(node)
        elif sources := _sources(node, written):
            pending += sources
            if gains_of(node):
                stream.gains[node] = _absorbers(node, written)
        else:
            stream.entries.append(node)
        for user in node.users:
            if is_reader(user, written) and operand(user) is node:
                stream.readers.append(user)
            elif node in _sources(user, written):
                pending.append(user)
            elif not (_reads_no_value(user, node) or _is_invariant(user)):
                stream.exits.append((node, user))
    return stream


def _sources(node: Node, written: set[Node]) -> list[Node]:
    """Return the inputs to rotate so that a node's result is rotated, or none if that cannot be done."""
    op = op_of(node)
    if not _width(node) or (gains_of(node) and not _absorbers(node, written)):
        return []
    if _moves_rows(node) or op in ops.RESHAPES or op is aten.neg:
        return [operand(node)] if _width(operand(node)) else []
    if op in NORMS:
        return [operand(node)] if len(arguments(node)["normalized_shape"]) == 1 else []
    if op in _SUMS:
        return [operand(node)] if _axes(node) and -1 not in _axes(node) else []
    if op in ops.CAT:
        return [] if -1 in _axes(node) or not all(map(_width, node.all_input_nodes)) else node.all_input_nodes
    if op in _ATTENTION | ops.MATMUL:
        values = operand(node, 2 if op in _ATTENTION else 1)
        return [values] if node.args.count(values) == 1 and value(values).dim() > 1 else []
    tensors = [x for x in node.args if isinstance(x, Node) and is_tensor(x)]
    wide = [x for x in tensors if x not in gains_of(node) and _width(x) != 1 and value(x).dim()]
    are_alike = all(_width(x) == _width(node) for x in wide)
    is_linear = len(wide) == 1 and (op is aten.mul or (op in (aten.div, aten.masked_fill) and wide[0] is node.args[0]))
    return wide if are_alike and not node.kwargs and (is_linear or op in (aten.add, aten.sub)) else []


def _moves_rows(node: Node) -> bool:
    """Say whether each row of a result is one of its first argument."""
    op = op_of(node)
    if observer_at(node):
        return not isinstance(attribute(node), GivenObserver)
    if not (node.op == "call_function" and node.args and _width(node) and _width(node) == _width(node.args[0])):
        return False
    given = arguments(node) if hasattr(op, "overloads") else {}
    if op is aten.permute:
        return bool(given["dims"][-1] in (-1, value(node).dim() - 1))
    if op is aten.transpose:
        return {given["dim0"], given["dim1"]}.isdisjoint({-1, value(node).dim() - 1})
    if op is aten.index:
        indices = given["indices"]
        return len(indices) < value(operand(node)).dim() and all(
            x is None or value(x).dtype == torch.int64 for x in indices
        )
    if op in _ALONG_ONE_AXIS:
        return bool(_axes(node)) and -1 not in _axes(node)
    return op in ops.COPIES | ops.CASTS | ops.RESHAPES | {aten.expand, aten.alias}


def gains_of(node: Node) -> list[Node]:
    """Return the constant vectors by which a node scales, and then shifts, its channels."""
    if op_of(node) in NORMS:
        return [each for name in ("weight", "bias") if (each := arguments(node).get(name)) is not None]
    constants = [x for x in node.all_input_nodes if x.op == "get_attr"] if op_of(node) is aten.mul else []
    return [x for x in constants if value(x).numel() == _width(x) == _width(node)][:1]


def _absorbers(node: Node, written: set[Node]) -> list[Node]:
    """Return the layers that could take over a node's gains, or none unless they are all that reads its result."""
    has_shift = op_of(node) in NORMS and arguments(node).get("bias") is not None
    if not all(each.op == "get_attr" and is_own_constant(each, written) for each in gains_of(node)):
        return []
    readers, pending = [], [node]
    while pending:
        for user in (x := pending.pop()).users:
            if is_reader(user, written) and operand(user) is x:
                bias = Gemm.at(user).bias
                if has_shift and (bias is None or not _is_own_vector(bias, user, written)):
                    return []
                readers.append(user)
            elif (_moves_rows(user) and operand(user) is x) or (
                op_of(user) is aten.mul and gains_of(user) and _absorbers(user, written)
            ):
                pending.append(user)
            elif not _reads_no_value(user, x):
                return []
    return readers


def _reads_no_value(user: Node, node: Node) -> bool:
    return op_of(user) in SHAPE_READERS or (op_of(user) in ops.CASTS and operand(user) is not node)


def _is_invariant(node: Node) -> bool:
    """Say whether a node is the mean or the energy of each row, or leads only to that."""
    if op_of(node) is aten.square or (op_of(node) is aten.pow and node.args[1] == 2):
        return all(op_of(user) in _SUMS and _is_invariant(user) for user in node.users)
    return op_of(node) in _SUMS | {aten.var} and _axes(node) == [-1]


def _is_own_vector(bias: Node | None, layer: Node, written: set[Node]) -> bool:
    return bias is None or (is_own_constant(bias, written) and list(value(bias).shape) == [_width(layer)])


def _axes(node: Node) -> list[int]:
    """Return the axes that an op works along, counted from the end."""
    given, rank = arguments(node).get("dim"), value(node.all_input_nodes[0]).dim()
    return [axis % rank - rank for axis in ([given] if isinstance(given, int) else given or ())] if rank else []


def _width(node: object) -> int:
    """Return the size of a float tensor's last axis, or 0 if that is not fixed."""
    size = value(node).shape[-1] if isinstance(node, Node) and is_tensor(node) and value(node).dim() else 0
    return size if isinstance(size, int) and (size == 1 or is_float(node)) else 0
