"""Reads any linear layer or convolution as weights and, for a convolution, a window."""

from functools import partial

from pt2e_quant.graph import ops
from pt2e_quant.graph.nodes import layer_name, op_of
from pt2e_quant.lowering.transposed import Phases
from pt2e_quant.lowering.weights import Weights, by_output, read_weights
from pt2e_quant.lowering.windows import Window
from pt2e_quant.numerics.affine import QParams
from pt2e_quant.patterns import Match
from pt2e_quant.qdq.read import dequantized


def scales_refusal(match: Match) -> str | None:
    """Say why `read_layer` cannot read a layer, or return None."""
    weight = dequantized(match.weight)
    assert weight is not None
    if not by_output(weight, output_axis(match)):
        return f"its weight is {weight.encoding}, but not along its outputs"
    if output_axis(match) and not weight.symmetric:
        return "a transposed convolution needs symmetric weights"
    return None


def read_layer(match: Match) -> tuple[Weights, Window | None]:
    given, axis = match.arguments, output_axis(match)
    weights = read_weights(
        match.weight, match.bias, layer_name(match.node), output_axis=axis, groups=given.get("groups", 1)
    )
    if op_of(match.node) in ops.LINEAR:
        return weights, None
    if op_of(match.node) in ops.CONVOLUTION:
        return weights, Window(list(weights.codes.shape[2:]), given["stride"], given["padding"] * 2, given["dilation"])
    phases = Phases(match)
    split = weights.moved(partial(phases.split, groups=weights.groups))._replace(
        qparams=QParams(*map(phases.repeat, weights.qparams)),
        bias=phases.repeat(weights.bias),
        packed_forms={},  # they depend on the stride
    )
    return split, phases.window()


def output_axis(match: Match) -> int:
    return int(op_of(match.node) in ops.TRANSPOSED_CONVOLUTION)
