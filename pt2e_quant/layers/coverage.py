"""Follows each stored tensor to the ops at which it meets an input.

An op counts as a product unless it is listed here as something else, so one that nobody knows cannot hide weights.
"""

import operator
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import Enum, auto
from functools import reduce
from itertools import starmap
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Node

from pt2e_quant.base.torch_internals import pytree
from pt2e_quant.graph import aliasing, ops, regions
from pt2e_quant.graph.nodes import arguments, attribute, elements, is_tensor, op_name, op_of, shape, value
from pt2e_quant.layers import weights_of
from pt2e_quant.layers.kinds.experts import Experts
from pt2e_quant.qdq.ops import CHOOSE, DEQUANTIZE, QUANTIZE

# ATen ops go by their bare names, which cover their in-place and private spellings too.
_READS_NO_VALUE = ("sym_size", "sym_numel", "sym_stride", "sym_storage_offset", "assert_tensor_metadata")
_READS_FIRST_VALUE = ("type_as", "expand_as", "view_as", "reshape_as", "to")
_COPIES = ("clone", "to_copy", "alias_copy", "view_copy", "permute_copy", "repeat", "flip", "roll")
_PLACES = (
    *("cat", "concat", "stack", "hstack", "vstack", "copy", "put", "index_put", "index_copy", "index_add"),
    *("scatter", "scatter_add", "scatter_reduce", "slice_scatter", "select_scatter", "masked_scatter"),
)
_ADDS = (*_PLACES, "add", "sub", "subtract", "rsub", "where", "masked_fill", "fill", "broadcast_tensors")
_COMPARES = ("max", "min", "maximum", "minimum", "clamp", "clip", "clamp_min", "clamp_max", "bucketize", "searchsorted")
_LOOKUPS = (  # in their first argument
    *("embedding", "embedding_bag", "embedding_bag_forward_only", "embedding_renorm", "index", "unsafe_index"),
    *("index_select", "gather", "take", "take_along_dim", "masked_select", "select", "slice", "narrow"),
    *("repeat_interleave", "grid_sampler", "grid_sampler_2d", "grid_sampler_3d"),
)
_NORMS = ("layer_norm", "native_layer_norm", "rms_norm", "fused_rms_norm", "group_norm", "batch_norm", "instance_norm")
_ADDS_FIRST = ("addmm", "addmv", "addbmm", "baddbmm", "addr", "addcmul", "addcdiv")
_ADDED_ARGUMENTS = ("bias", "attn_mask", "attn_bias")
_SPREADS = ("expand", "expand_as", "broadcast_to", "repeat", "tile", "outer", "einsum")
_LOOP_STATE = {"while_loop": 2, "scan": 1}  # the argument that each step passes on to the next


class Role(Enum):
    FACTOR = auto()
    TABLE = auto()
    SCALE = auto()  # of one value each, and either a norm's or not learned, as a mask or a rotary table
    BIAS = auto()  # of a stack of experts, looked up as their matrices are


class Use(NamedTuple):
    """An op that multiplies an input with a stored tensor, or looks one up in it."""

    stored: Node  # reads the tensor, or dequantizes it
    operand: Node  # what has become of it by the time of the op
    inputs: list[Node]  # the op's other operands that depend on an input
    role: Role
    changes: bool  # from call to call


def find_uses(module: GraphModule) -> dict[Node, list[Use]]:
    """Return the uses at each op of an opened model, but for the layers whose weights are stored as they read them."""
    uses: dict[Node, list[Use]] = {}
    _Walk(module, {}, uses).run()
    return uses


def has_stored_weights(node: Node, written: set[Node]) -> bool:
    """Say whether a node is a layer of the kind that quantizers annotate."""
    tensors = [stored_tensor(weight) for weight in weights_of(node)]
    return bool(tensors) and all(each.op == "get_attr" and each not in written for each in tensors)


def stored_tensor(node: Node) -> Node:
    """Look through the ops that quantize and dequantize a weight."""
    while op_of(node) in QUANTIZE or op_of(node) in DEQUANTIZE:
        node = node.all_input_nodes[0]
    return node


@dataclass(frozen=True)
class _Flow:
    """What a value is made of."""

    varies: bool = False  # with the model's inputs
    made_from: frozenset[Node] = frozenset()  # stored tensors that have not met an input yet
    holds: frozenset[Node] = frozenset()  # stored matrices that were added to an input, joined with one or picked by it

    def __or__(self, other: "_Flow") -> "_Flow":
        return _Flow(self.varies or other.varies, self.made_from | other.made_from, self.holds | other.holds)


_INPUT = _Flow(varies=True)


class _Walk:
    """Goes through one graph. `given` has the flows of a body's placeholders."""

    def __init__(self, module: GraphModule, given: dict[Node, _Flow], uses: dict[Node, list[Use]]) -> None:
        self._graph, self._given, self._uses = module.graph, given, uses
        self._written = aliasing.written(module.graph)
        self._flows: dict[Node, _Flow] = {}
        self._owners: dict[Node, Node] = {}  # of the memory that is written to
        self._writes: dict[Node, _Flow] = defaultdict(_Flow)  # by owner
        self._caches: set[Node] = set()  # buffers that inputs are stored in
        self._joined: set[Node] = set()  # stored tensors that became a part of a larger one, as a prefix of keys does

    def run(self) -> _Flow:
        """Return the flow of the graph's results."""
        for _ in range(2 if self._written else 1):  # an op may read what a later one wrote in the call before
            for node in self._graph.nodes:
                self._flows[node] = self._visit(node)
                if node in self._written:
                    self._owners[node] = next((self._owners[base] for base in aliasing.viewed(node)), node)
                for target in aliasing.written_by(node) if self._written else ():
                    self._write(node, self._owners[target])
        return _union(map(self._flow, self._graph.output_node().all_input_nodes))

    def _flow(self, node: Node) -> _Flow:
        return self._flows[node] | self._writes[self._owners[node]] if node in self._owners else self._flows[node]

    def _write(self, node: Node, owner: Node) -> None:
        flow = self._flows[node]
        overwrites = _name(node) in _PLACES or bool(regions.bodies(node))
        if owner.op == "get_attr" and overwrites and flow.varies and not _is_learned(owner):
            self._caches.add(owner)
        # What is copied in whole stays a constant, until an input is written there too.
        self._writes[owner] |= _Flow(flow.varies, flow.made_from - {owner}, flow.holds - {owner})

    def _visit(self, node: Node) -> _Flow:
        if node.op == "placeholder":
            return self._given.get(node, _INPUT)
        if node in self._caches:
            return _Flow(varies=True, holds=frozenset({node}))
        if node.op == "get_attr":
            tensor = attribute(node)
            is_float = isinstance(tensor, Tensor) and (tensor.is_floating_point() or tensor.is_complex())
            return _Flow(made_from=frozenset({node} if is_float else ()))
        if node.op != "call_function":
            return _Flow()
        if op_of(node) in DEQUANTIZE and node.all_input_nodes[0].op == "get_attr":
            return _INPUT if node.all_input_nodes[0] in self._written else _Flow(made_from=frozenset({node}))
        return self._visit_bodies(node) if regions.bodies(node) else self._visit_op(node, _value_operands(node))

    def _visit_bodies(self, call: Node) -> _Flow:
        position = _LOOP_STATE.get(op_name(call))
        state = pytree.tree_leaves(call.args[position]) if position else []
        results: list[_Flow] = []
        passed: set[Node] = set()
        for body, operands in regions.bodies(call):
            nodes = {inner: outer for inner, outer in operands.items() if isinstance(outer, Node)}
            given = {inner: self._flow(outer) | _Flow(varies=outer in state) for inner, outer in nodes.items()}
            results.append(_Walk(body, given, self._uses).run())
            passed.update(nodes.values())
        # The call itself reads the rest, as a `cond` does its predicate.
        return _union([*results, self._visit_op(call, [each for each in call.all_input_nodes if each not in passed])])

    def _visit_op(self, node: Node, operands: list[Node]) -> _Flow:
        if is_layer := has_stored_weights(node, self._written):
            operands = [each for each in operands if each not in weights_of(node)]
        flows = {operand: self._flow(operand) for operand in operands}
        varying = [operand for operand in operands if flows[operand].varies]
        name, result = _name(node), _Flow(varies=bool(varying))
        uses: list[Use] = []
        for operand, flow in flows.items():
            if not (flow.made_from or flow.holds):
                continue
            if inputs := [each for each in varying if each is not operand]:
                uses += [] if is_layer else self._meetings(node, operand, flow, inputs)
                if name in _ADDS or name in _LOOKUPS:
                    result |= _Flow(holds=flow.holds | frozenset(filter(_is_matrix, flow.made_from)))
                if name in _PLACES:
                    self._joined |= flow.made_from
                if operand in aliasing.written_by(node):
                    result |= flow
            else:
                result |= _Flow(
                    made_from=frozenset() if _uses_up(node, operand, flow) else flow.made_from,
                    holds=flow.holds if _keeps_values(node) else frozenset(),
                )
        self._uses[node] = uses
        return result

    def _meetings(self, node: Node, operand: Node, flow: _Flow, inputs: list[Node]) -> Iterator[Use]:
        if not is_tensor(operand) or elements(operand) <= 1 or _only_adds(node, operand):
            return
        for stored in sorted(flow.made_from | flow.holds, key=str):
            if stored in flow.made_from:
                role = _role(node, operand, stored, inputs)
            else:
                role = Role.FACTOR if self._multiplies_held(node, operand, stored) else None
            if role:
                yield Use(stored, operand, inputs, role, flow.varies or stored in self._written)

    def _multiplies_held(self, node: Node, operand: Node, stored: Node) -> bool:
        """Tell a weight to which an input was added from an input to which a bias was."""
        if _is_pointwise(node) or _name(node) in (*_LOOKUPS, *_NORMS):
            return False
        if operand in weights_of(node):
            return True
        if stored in self._caches and value(stored).dim() != 2:  # a lone matrix is still a weight
            return False
        if op_of(node) in ops.ATTENTION:
            return operand is not node.args[0]
        return stored in self._joined or sorted(shape(operand)[-2:]) == sorted(shape(stored)[-2:])


def _role(node: Node, operand: Node, stored: Node, inputs: list[Node]) -> Role | None:
    """Return None for a vector that scales or shifts each channel."""
    if _name(node) in _LOOKUPS:
        if operand is not node.args[0]:
            return None
        if not _is_learned(stored) and all(starmap(_scales_or_masks, _ends(node))):
            return Role.SCALE
        return Role.BIAS if {_adds_to_experts(user) for user, _ in _ends(node)} == {True} else Role.TABLE
    if _name(node) in _NORMS:
        return Role.SCALE if _is_matrix(stored) else None
    if _is_pointwise(node):
        if elements(node) > max(map(_size, inputs)) and (_is_matrix(stored) or _is_matrix(operand)):
            return Role.FACTOR  # a product that is spelled with broadcasting
        return (Role.FACTOR if _is_learned(stored) else Role.SCALE) if _is_matrix(stored) else None
    results = [each for each in pytree.tree_leaves(node.meta.get("val")) if isinstance(each, Tensor)]
    by_channel = any(str(elements(operand)) == str(size) for result in results for size in result.shape)
    return None if by_channel and not _is_matrix(stored) and not _is_matrix(operand) else Role.FACTOR


def _only_adds(node: Node, operand: Node) -> bool:
    """Say whether an op does no more than add an operand, compare it or put it somewhere."""
    name = _name(node)
    if name in _ADDS or name in _COMPARES or (_is_pointwise(node) and value(node).dtype == torch.bool):
        return True
    added = (*_ADDED_ARGUMENTS, "self") if name in _ADDS_FIRST else _ADDED_ARGUMENTS
    return bool(name) and not any(
        operand in pytree.tree_leaves(given) for key, given in arguments(node).items() if key not in added
    )


def _ends(rows: Node) -> Iterator[tuple[Node, Node]]:
    """Yield each op that computes with looked-up rows, and the form in which it gets them."""
    seen, pending = {rows}, [rows]
    while pending:
        form = pending.pop()
        for user in [user for user in form.users if form in _value_operands(user)]:
            if not _keeps_values(user) or _name(user) == "add" or aliasing.written_by(user):
                yield user, form
            elif user not in seen:
                seen.add(user)
                pending.append(user)


def _scales_or_masks(node: Node, rows: Node) -> bool:
    if _name(node) == "mul":
        return all(is_tensor(factor) and elements(factor) > 1 for factor in node.args)
    if _name(node) == "add":
        return all(op_of(user) in ops.SOFTMAX for user, _ in _ends(node))
    return op_of(node) in ops.SOFTMAX or (op_of(node) in ops.ATTENTION and _only_adds(node, rows))


def _adds_to_experts(node: Node) -> bool:
    def is_their_result(x: Node) -> bool:
        return op_of(x) in Experts.ops or (
            _keeps_values(x) and _name(x) != "add" and is_their_result(x.all_input_nodes[0])
        )

    return _name(node) == "add" and any(map(is_their_result, node.all_input_nodes))


def _uses_up(node: Node, operand: Node, flow: _Flow) -> bool:
    """Say whether an op's result is no longer a form of an operand's stored tensors, though no other input met them."""
    is_vector = is_tensor(operand) and not _is_matrix(operand) and not any(map(_is_matrix, flow.made_from))
    if weights_of(node) or _name(node) in _NORMS:
        return is_vector or (flow.varies and operand not in weights_of(node))
    spreads = _is_pointwise(node) or _name(node) in _SPREADS or op_of(node) in ops.MATMUL
    return is_vector and spreads and _is_matrix(node)


def _keeps_values(node: Node) -> bool:
    moves = bool(aliasing.viewed(node)) and _name(node) != "einsum" and not aliasing.written_by(node)
    return moves or _name(node) in (*_COPIES, *_ADDS, *_LOOKUPS) or stored_tensor(node) is not node


def _value_operands(node: Node) -> list[Node]:
    """Leave out the operands that give only a shape, a dtype or the scales for rounding."""
    name = _name(node)
    if name in _READS_NO_VALUE or name.startswith("new_") or name.endswith("_like"):
        return []
    first_only = name in _READS_FIRST_VALUE or op_of(node) in CHOOSE or stored_tensor(node) is not node
    return node.all_input_nodes[: 1 if first_only else None]


def _name(node: Node) -> str:
    return op_name(node).strip("_") if getattr(node.target, "namespace", None) == "aten" else ""


def _is_pointwise(node: Node) -> bool:
    return bool(_name(node)) and is_tensor(node) and torch.Tag.pointwise in getattr(node.target, "tags", ())


def _is_learned(stored: Node) -> bool:
    return stored.op == "get_attr" and isinstance(attribute(stored), nn.Parameter)


def _is_matrix(node: Node) -> bool:
    return is_tensor(node) and sum(size > 1 for size in shape(node)) > 1


def _size(node: Node) -> int:
    return elements(node) if is_tensor(node) else 1


def _union(flows: Iterable[_Flow]) -> _Flow:
    return reduce(operator.or_, flows, _Flow())
