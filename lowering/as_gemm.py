"""Reads any linear layer or convolution as weights and, for a convolution, a window."""

from functools import partial

from pt2e_quant.graph.nodes import layer_name
from pt2e_quant.layers.kind import Affine
from pt2e_quant.layers.kinds.convolution import Convolution
from pt2e_quant.layers.kinds.linear import Linear
from pt2e_quant.lowering.transposed import Phases
from pt2e_quant.lowering.weights import Weights, by_output, read_weights
from pt2e_quant.lowering.windows import Window
from pt2e_quant.numerics.affine import QParams
from pt2e_quant.patterns import Match
from pt2e_quant.qdq.read import dequantized


def scales_refusal(match: Match) -> str | None:
    """Say why `read_layer` cannot read a layer, or return None."""
    weight, output_axis = dequantized(match.weight), Affine.at(match.node).output_axis
    assert weight is not None
    if not by_output(weight, output_axis):
        return f"its weight is {weight.encoding}, but not along its outputs"
    if output_axis and not weight.symmetric:
        return "a transposed convolution needs symmetric weights"
    return None


def read_layer(match: Match) -> tuple[Weights, Window | None]:
    given, layer = match.arguments, Affine.at(match.node)
    weights = read_weights(
        match.weight, match.bias, layer_name(match.node), output_axis=layer.output_axis, groups=layer.groups
    )
    if Linear.of(match.node):
        return weights, None
    if Convolution.of(match.node):
        return weights, Window(list(weights.codes.shape[2:]), given["stride"], given["padding"] * 2, given["dilation"])
    phases = Phases(match)
    split = weights.moved(partial(phases.split, groups=weights.groups))._replace(
        qparams=QParams(*map(phases.repeat, weights.qparams)),
        bias=phases.repeat(weights.bias),
        packed_forms={},  # they depend on the stride
    )
    return split, phases.window()
