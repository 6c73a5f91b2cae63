"""The graphs that ExecuTorch's XNNPACK delegate accepts, and then runs wrongly or cannot load."""

from collections.abc import Iterator

import torch
from torch.fx import GraphModule, Node

from pt2e_quant.base.errors import QuantizationError
from pt2e_quant.graph import ops
from pt2e_quant.graph.nodes import all_nodes, arguments, describe, is_stored, op_of, sole_user, value
from pt2e_quant.layers import weights_of
from pt2e_quant.layers.kind import Affine
from pt2e_quant.numerics.formats import FORMATS
from pt2e_quant.qdq.ops import DEQUANTIZE, QUANTIZE, own, standard
from pt2e_quant.qdq.read import Quantized, dequantized, read

_KEEP_QPARAMS = ops.CAT | ops.MAX_POOL | ops.RESHAPES


def check(model: GraphModule) -> None:
    for node in all_nodes(model):
        if problem := next(_problems(node), None):
            subject = next(iter(node.users), node) if op_of(node) in DEQUANTIZE else node
            raise QuantizationError(
                f"XNNPACK cannot run {describe(subject)} correctly: {problem}. Quantize the model with "
                "XNNPACKQuantizer, or pass the partitioner of the backend that it was quantized for."
            )


def _problems(node: Node) -> Iterator[str]:
    op = op_of(node)
    if op in (own.quantize, own.dequantize):
        yield "ExecuTorch has no op for this format or block"
    if op in (standard.quantize_per_channel, standard.quantize_per_channel_group):
        yield "its weight is quantized at run time; convert with fold_quantize=True"
    if quantized := dequantized(node):
        if not is_stored(quantized.source or quantized.codes) or quantized.dynamic:
            yield from _activation_problems(node, quantized)
        for user in node.users:
            if Affine.of(user) and node in weights_of(user):
                yield from _weight_problems(node, quantized, dequantized(user.args[0]))
    if op in _KEEP_QPARAMS and op_of(following := sole_user(node)) in QUANTIZE:
        ends = [read(following), *map(dequantized, node.all_input_nodes)]
        if len({(end.scale, end.zero_point) for end in ends if end and end.per_tensor}) > 1:
            yield "its inputs and its output must share one scale and zero point (use SharedQuantizationSpec)"


def _activation_problems(node: Node, activation: Quantized) -> Iterator[str]:
    if activation.format != FORMATS["int8"]:
        yield f"activations must be int8 with the full range -128..127, not {activation.format}"
    readers = list(node.users)
    if activation.chooser is not None:
        parts = [user for item in activation.chooser.users for user in item.users if op_of(user) in DEQUANTIZE]
        readers = [user for part in parts for user in part.users]
    if len(set(readers)) > 1 and not all(Affine.of(reader) for reader in readers):
        yield "one dequantize is shared by ops that may not all be delegated; give each consumer its own"


def _weight_problems(node: Node, weight: Quantized, activation: Quantized | None) -> Iterator[str]:
    scale, zero_point = weight.qparams
    if zero_point.any():
        yield "weights must be symmetric, with a zero point of 0"
    if arguments(node).get("zero_points", 0) is None:
        yield "weights need a tensor of zero points, not None"
    if scale.dtype == torch.float64:
        yield "per-channel scales must be float32, not float64"
    if (scale <= 0).any():
        yield "scales must be positive, not negative or zero"
    if weight.format.bits <= 4 and value(node).dim() == 2 and value(node).shape[1] % 2:
        yield "4-bit weights need an even number of inputs"
    if (group := max(weight.block)) > 1:
        if activation is not None and not activation.dynamic:
            yield "weights in groups need dynamic activations, not static ones"
        if group % 32 or weight.format != FORMATS["int4"]:
            yield f"groups must be int4 with the range -8..7 and a size that is a multiple of 32, not {weight.encoding}"
