"""What is known about each layer. Lowering records it, because a kernel call no longer shows it."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from pt2e_quant import layers
from pt2e_quant.graph import ops
from pt2e_quant.graph.nodes import layer_name, note, notes, op_name, op_of, value
from pt2e_quant.patterns import Match
from pt2e_quant.qdq.ops import QUANTIZE
from pt2e_quant.qdq.read import dequantized, read
from pt2e_quant.torch_internals import OpOverload

LOWERED = "pt2e_quant_lowered"  # in a lowered module's meta: its layers' records


class Detail(NamedTuple):
    """What it takes to compare a layer's tensors with the float model's."""

    origin: str | None = None  # of the layer itself, whatever is fused into it
    input_range: tuple[float, float] | None = None  # that its codes cover, if there is one static scale
    input_factors: Any = 1.0  # by which recovery methods divided the channels, as lists that broadcast
    output_factors: Any = 1.0


@dataclass(frozen=True)
class Layer:
    """A linear, convolution or recurrent layer, a stack of experts, an embedding, or a product of two activations."""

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


def is_layer(node: Node) -> bool:
    return bool(ops.weights_of(node)) or op_of(node) in ops.MATMUL | ops.ATTENTION


def describe_layer(node: Node) -> Layer:
    """Describe a layer of a converted graph."""
    weights = ops.weights_of(node)
    factors = [a for a in node.args[: 1 if weights else 2] if isinstance(a, Node) and a not in weights]
    quantized = [dequantized(factor) for factor in (*weights, *factors)]
    return Layer(
        name=layer_name(node),
        op=op_name(node),
        weights=_format_of(weights[0]) if weights else "",
        activations=_format_of(factors[0]) if factors else "",
        bytes=sum(map(_bytes_of, weights)),
        multiply_adds=layers.multiply_adds(node),
        in_integers=all(q is not None and q.format.is_integer for q in quantized) and op_of(node) not in ops.RECURRENT,
        reason=None if layers.is_quantized(node) else layers.reason_for(node),
        origin=notes(node).get("origin"),
        remark=notes(node).get("remark"),
        position=notes(node).get("position", 0),
        detail=Detail(
            notes(node).get("origin"),
            _range_of(factors[0]) if factors else None,
            *(notes(node).get(name, 1.0) for name in ("input_factors", "output_factors")),
        ),
    )


def describe_unlowered(node: Node) -> Layer:
    """Describe a layer that lowering left as it was. It computes in float, whatever its operands' formats."""
    return replace(describe_layer(node), in_integers=False, reason=layers.reason_for(node))


class Recorder:
    """Keeps a record of each layer that is lowered, and marks the node that has its output."""

    def __init__(self) -> None:
        self.records: list[Layer] = []

    def record(self, match: Match, added: list[Node], result: Node) -> None:
        if not is_layer(match.node):
            return
        products = [node for node in added if isinstance(node.target, OpOverload) and node.target.namespace != "aten"]
        kernels = [str(op_of(node)) for node in products] or [
            "a lookup of codes" if op_of(match.node) is torch.ops.aten.embedding else "ATen ops"
        ]
        last_float = [node for node in match.nodes if op_of(node) not in QUANTIZE][-1]
        origin = notes(last_float).get("origin")
        output = read(match.output) if op_of(match.output) in QUANTIZE else None
        # The next rule may look through a final permute, so the mark goes on what it permutes.
        tapped, axes = result.args if op_of(result) is torch.ops.aten.permute else (result, None)
        assert isinstance(tapped, Node)
        note(tapped, tap={"origin": origin, "axes": axes, "qparams": output and [output.scale, output.zero_point]})
        kernel = " and ".join(dict.fromkeys(kernels))
        for node in products:
            note(node, multiply_adds=layers.multiply_adds(match.node) // len(products))
        self.records.append(replace(describe_layer(match.node), kernel=kernel, origin=origin))


def _format_of(node: Node) -> str:
    quantized = dequantized(node)
    return str(quantized.encoding) if quantized else str(value(node).dtype).removeprefix("torch.")


def _range_of(node: Node) -> tuple[float, float] | None:
    if (quantized := dequantized(node)) is None or not quantized.per_tensor:
        return None
    low, high = (
        (code - quantized.zero_point) * quantized.scale for code in (quantized.format.min, quantized.format.max)
    )
    return low, high


def _bytes_of(weight: Node) -> int:
    """Count a weight at its true bit width, with its scales."""
    elements, quantized = layers.elements(weight), dequantized(weight)
    if quantized is None:
        return elements * value(weight).element_size()
    if quantized.dynamic:
        return 0
    format = quantized.format
    scale_bytes = (1 if format.scale_format else 2 if max(quantized.block) > 1 else 4) + (not quantized.symmetric)
    factor_bytes = 4 * (format.scale_format == "e4m3")
    return -(-elements * format.bits // 8) + quantized.qparams.scale.numel() * scale_bytes + factor_bytes
