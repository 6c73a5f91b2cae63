"""What is known about each layer. Lowering records it, because a kernel call no longer shows it."""

import re
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node

from pt2e_quant import layers
from pt2e_quant.base.errors import QuantizationError
from pt2e_quant.base.torch_internals import OpOverload, pytree
from pt2e_quant.graph import aliasing, ops
from pt2e_quant.graph.constants import identity
from pt2e_quant.graph.nodes import (
    all_nodes,
    attribute,
    elements,
    graphs,
    layer_name,
    note,
    notes,
    op_name,
    op_of,
    value,
)
from pt2e_quant.layers import Reason, is_layer
from pt2e_quant.layers.coverage import Role, Use, find_uses, has_stored_weights, stored_tensor
from pt2e_quant.layers.kind import Kind, Table
from pt2e_quant.patterns import Match
from pt2e_quant.qdq.ops import QUANTIZE
from pt2e_quant.qdq.read import dequantized, read

LOWERED = "pt2e_quant_lowered"  # in a lowered module's meta: its layers' records
_ALLOWED_IN_FLOAT = tuple(
    each.value for each in (Reason.ROUTER, Reason.SCALE, Reason.BIAS, Reason.ADDED, Reason.ROTATION)
)
_MOST_NAMED = 20


class Detail(NamedTuple):
    """What it takes to compare a layer's tensors with the float model's."""

    origin: str | None = None  # of the layer itself, whatever is fused into it
    input_range: tuple[float, float] | None = None  # that its codes cover, if there is one static scale
    input_factors: Any = 1.0  # by which recovery methods divided the channels, as lists that broadcast
    output_factors: Any = 1.0
    tensors: tuple[int, ...] = ()  # a number for each stored tensor that it reads as a weight
    rotated_input: bool = False
    output_rotation: int = 0  # the width of the runs that were rotated after that division


@dataclass(frozen=True)
class Layer:
    """A layer with its weights, a constant that another op multiplies with or looks up in, or a product of inputs."""

    name: str
    op: str
    weights: str  # the format, or the dtype if they are float
    activations: str
    bytes: int
    multiply_adds: int
    in_integers: bool  # whether both factors are integers
    kernel: str | None = None
    reason: str | None = None  # why it computes in float
    origin: str | None = None  # the normalized float graph's node that has this layer's output
    position: int = 0  # in its graph
    own_sqnr: float | None = None  # in dB, given the float model's input to this layer
    accumulated_sqnr: float | None = None
    detail: Detail = field(default=Detail(), repr=False)
    remark: str | None = None  # on how its weights were rounded


def describe_layers(converted: GraphModule) -> list[Layer]:
    """Describe each layer of an opened model, once for each time that it is called."""
    return [layer for described in _by_node(converted).values() for layer in described]


def one_for_each_weight(calls: Iterable[Layer]) -> list[list[Layer]]:
    """Group the calls that read the same weights under the same name, and run alike."""
    groups: dict[Hashable, list[Layer]] = {}
    for index, call in enumerate(calls):
        alike = (call.name, call.detail.tensors, call.kernel, call.in_integers, call.reason is None)
        groups.setdefault(alike if call.detail.tensors else index, []).append(call)
    return list(groups.values())


def require_none_in_float(calls: Iterable[Layer]) -> None:
    refused = (call for call in calls if call.detail.tensors and call.reason not in (None, *_ALLOWED_IN_FLOAT))
    if lines := list(dict.fromkeys(f"  '{call.name}' ({call.op}): {call.reason}" for call in refused)):
        more = [f"  and {len(lines) - _MOST_NAMED} more"] * (len(lines) > _MOST_NAMED)
        raise QuantizationError(
            "strict=True, but these weights stay in float. Give them a config that the backend runs, spell their op as "
            "a layer such as nn.Linear or nn.Embedding, or pass strict=False.\n" + "\n".join(lines[:_MOST_NAMED] + more)
        )


class Recorder:
    """Describes a model before it is lowered, notes each kernel, and marks the node that has its output."""

    def __init__(self, converted: GraphModule) -> None:
        self._described = _by_node(converted)
        self._lowered: set[Node] = set()

    def record(self, match: Match, added: list[Node], result: Node) -> None:
        computed = [node for node in match.nodes if node is match.node or layers.is_layer(node)]
        if not (computed := [node for node in computed if node in self._described]):
            return
        products = [node for node in added if isinstance(node.target, OpOverload) and node.target.namespace != "aten"]
        kernels = ["a lookup of codes"] if Table.of(match.node) else [str(op_of(node)) for node in products]
        last_float = [node for node in match.nodes if op_of(node) not in QUANTIZE][-1]
        origin = notes(last_float).get("origin")
        output = read(match.output) if op_of(match.output) in QUANTIZE else None
        # The next rule may look through a final permute, so the mark goes on what it permutes.
        tapped, axes = result.args if op_of(result) is torch.ops.aten.permute else (result, None)
        assert isinstance(tapped, Node)
        note(tapped, tap={"origin": origin, "axes": axes, "qparams": output and [output.scale, output.zero_point]})
        kernel = " and ".join(dict.fromkeys(kernels)) or "ATen ops"
        for node in products:
            note(node, multiply_adds=sum(map(layers.multiply_adds, computed)) // len(products))
        # A kernel that takes what a dequantize gives multiplies floats, though they are rounded ones.
        reading = [node for node in added if op_of(node) is not torch.ops.aten.sym_size]
        self._lowered.update(computed)
        for old in computed:
            takes_floats = any(factor in node.all_input_nodes for factor in _factors(old) for node in reading)
            self._described[old] = [
                replace(layer, kernel=kernel, origin=origin, in_integers=layer.in_integers and not takes_floats)
                for layer in self._described[old]
            ]

    def records(self, lowered: GraphModule) -> list[Layer]:
        """What lowering left as it was computes in float, whatever its operands' formats."""
        left = set(all_nodes(lowered)) - self._lowered
        return [
            replace(layer, in_integers=False, reason=layer.reason or _why_not_lowered(node)) if node in left else layer
            for node, described in self._described.items()
            for layer in described
        ]


def _why_not_lowered(node: Node) -> str:
    return str(notes(node).get("reason", Reason.NOT_LOWERED.value))


def _by_node(module: GraphModule) -> dict[Node, list[Layer]]:
    uses, tally = find_uses(module), _Tally()
    written = {node for inner in graphs(module) for node in aliasing.written(inner.graph)}
    described = {}
    for node in all_nodes(module):
        if "rotation" in notes(node):
            described[node] = [describe_rotation(node)]
        elif has_stored_weights(node, written):
            described[node] = [tally.count(_describe_layer(node), layers.weights_of(node))]
        elif uses.get(node):
            described[node] = [tally.count(_describe_use(node, use, uses[node]), [use.stored]) for use in uses[node]]
        elif is_layer(node) and layers.multiply_adds(node):
            described[node] = [replace(_describe_layer(node), weights="")]
    return described


class _Tally:
    """Gives a stored tensor's bytes to the first layer that reads it."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}
        self._owners: dict[int, str] = {}

    def count(self, layer: Layer, weights: list[Node]) -> Layer:
        keys = [identity(attribute(stored_tensor(weight))) for weight in weights]
        tensors = {self._numbers.setdefault(key, len(self._numbers)): w for key, w in zip(keys, weights, strict=True)}
        size = sum(_bytes_of(weight) for number, weight in tensors.items() if number not in self._owners)
        owners = {self._owners.setdefault(number, layer.name) for number in tensors} - {layer.name}
        remark = ", ".join(filter(None, (layer.remark, *(f"tied to {owner}" for owner in sorted(owners)))))
        return replace(layer, bytes=size, remark=remark or None, detail=layer.detail._replace(tensors=tuple(tensors)))


def _factors(node: Node) -> list[Node]:
    """Return what an op multiplies, or an embedding's table."""
    if (layer := Kind.of(node)) is None:
        return [source for source in node.all_input_nodes if dequantized(source)]
    return [*layer.weights, *(x for x in layer.inputs if x not in layer.weights)]


def _describe_layer(node: Node) -> Layer:
    weights, factors = layers.weights_of(node), _factors(node)
    inputs = factors[len(weights) :]
    return Layer(
        name=layer_name(node),
        op=op_name(node),
        weights=_format_of(weights[0]) if weights else "",
        activations=_format_of(inputs[0]) if inputs else "",
        bytes=0,
        multiply_adds=layers.multiply_adds(node),
        in_integers=_are_integers(factors) and Kind.at(node).multiplies_codes,
        reason=None if layers.is_quantized(node) else layers.reason_for(node),
        origin=notes(node).get("origin"),
        remark=notes(node).get("remark"),
        position=notes(node).get("position", 0),
        detail=Detail(
            notes(node).get("origin"),
            _range_of(inputs[0]) if inputs else None,
            input_factors=notes(node).get("input_factors", 1.0),
            output_factors=notes(node).get("output_factors", 1.0),
            rotated_input=notes(node).get("rotated_input", False),
            output_rotation=notes(node).get("output_rotation", 0),
        ),
    )


def describe_rotation(node: Node) -> Layer:
    x, matrix = node.all_input_nodes
    name, work = f"rotation {notes(node)['rotation']} {layer_name(node)}", elements(x) * len(value(matrix))
    formats, position = (_format_of(matrix), _format_of(x)), notes(node).get("position", 0)
    return Layer(
        name, op_name(node), *formats, _bytes_of(matrix), work, False, reason=Reason.ROTATION.value, position=position
    )


def _describe_use(node: Node, use: Use, at_node: list[Use]) -> Layer:
    """Name it after its tensor, because one op or module may read several."""
    tensor, result = stored_tensor(use.stored), pytree.tree_leaves(node.meta.get("val"))[:1]
    name = str(notes(tensor).get("source", tensor.target)).removesuffix("_codes")
    inputs = [each for each in use.inputs if isinstance(each.meta.get("val"), torch.Tensor)]
    if use.role is not Role.FACTOR:
        work = 0
    elif total := layers.multiply_adds(node):
        work = total // len(at_node)
    else:
        sharing = sum(each.operand is use.operand for each in at_node)
        work = layers.multiply_adds_with(node, use.operand, inputs) // sharing
    # Measuring a layer's own error overwrites its result.
    can_measure = any(isinstance(each, torch.Tensor) for each in result) and not aliasing.written_by(node)
    can_measure &= op_of(node) not in ops.SLICES
    return Layer(
        name=re.sub(r"[._]weight$", "", name),
        op=op_name(node),
        weights=_format_of(use.stored),
        activations=_format_of(inputs[0]) if inputs and use.role in (Role.FACTOR, Role.SCALE) else "",
        bytes=0,
        multiply_adds=work,
        in_integers=_are_integers(_factors(node) if is_layer(node) else [use.operand, *inputs]),
        reason=_reason_for(use),
        origin=notes(node).get("origin") if can_measure else None,
        position=notes(node).get("position", 0),
    )


def _reason_for(use: Use) -> str | None:
    if dequantized(use.stored):
        return None
    if use.role in (Role.SCALE, Role.BIAS):
        return (Reason.SCALE if use.role is Role.SCALE else Reason.BIAS).value
    if use.changes:
        return Reason.CHANGES.value
    return (Reason.ROUNDED_LATE if dequantized(use.operand) else Reason.NOT_A_LAYER).value


def _are_integers(factors: list[Node]) -> bool:
    return all(quantized is not None and quantized.format.has_integer_values for quantized in map(dequantized, factors))


def _format_of(node: Node) -> str:
    quantized = dequantized(node)
    return str(quantized.encoding) if quantized else str(value(node).dtype).removeprefix("torch.")


def _range_of(node: Node) -> tuple[float, float] | None:
    if (quantized := dequantized(node)) is None or not quantized.per_tensor:
        return None
    scale, zero_point = quantized.scale, quantized.zero_point
    return (quantized.format.min - zero_point) * scale, (quantized.format.max - zero_point) * scale


def _bytes_of(weight: Node) -> int:
    """Count a weight at its true bit width, with its scales."""
    count, quantized = elements(weight), dequantized(weight)
    if quantized is None or quantized.dynamic:
        return count * value(weight).element_size()
    format = quantized.format
    scale_bytes = (1 if format.scale_format else 2 if max(quantized.block) > 1 else 4) + (not quantized.symmetric)
    factor_bytes = 4 * (format.scale_format == "e4m3")
    return -(-count * format.bits // 8) + quantized.qparams.scale.numel() * scale_bytes + factor_bytes
