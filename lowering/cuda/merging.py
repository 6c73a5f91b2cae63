"""Which of the CUDA kernels' calls merge. Their weights are packed anew, because a layout depends on all its values."""

import operator
from collections import Counter, defaultdict
from collections.abc import Hashable
from typing import Any

from torch.fx import GraphModule, Node

from pt2e_quant.graph.builder import Builder
from pt2e_quant.graph.nodes import arguments, attribute, is_written, operand, value
from pt2e_quant.kernels.cuda import load
from pt2e_quant.kernels.cuda.packing import LowBitWeights
from pt2e_quant.lowering.cuda import gemm
from pt2e_quant.lowering.merging import merge_siblings
from pt2e_quant.lowering.weights import Weights, concatenated

_BYTE_MATRIX = ("weight", "weight_scale", "weight_sums")


def merge_sibling_linears(model: GraphModule) -> None:
    unpacked = {node: node.meta.pop(gemm.UNPACKED) for node in model.graph.nodes if gemm.UNPACKED in node.meta}
    packed_forms: dict[tuple[Any, ...], dict[str, Any]] = defaultdict(dict)  # for layers that run several times

    def join(build: Builder, nodes: list[Node]) -> dict[str, Any]:
        weights = concatenated([unpacked.pop(node) for node in nodes], packed_forms[tuple(map(_stored_name, nodes))])
        is_low_bit = nodes[0].target is load().narrow_linear.default
        matrix = gemm.low_bit_matrix(build, weights) if is_low_bit else gemm.byte_matrix(build, weights)
        return dict(zip(_matrix_names(nodes[0]), matrix, strict=True), bias=gemm.bias_for(build, weights))

    merge_siblings(model, _keys(model, unpacked).get, join)


def _keys(model: GraphModule, unpacked: dict[Node, Weights]) -> dict[Node, Hashable]:
    """Weights that are read elsewhere too merge only if they do so everywhere, or they would be stored twice."""
    own = {node: key for node, weights in unpacked.items() if (key := _key(node, weights))}
    uses: dict[Any, Counter[Hashable]] = defaultdict(Counter)
    for stored in model.graph.find_nodes(op="get_attr"):
        uses[stored.target].update(own.get(user) for user in stored.users)
    everywhere = {name: frozenset(keys.items()) for name, keys in uses.items() if None not in keys}
    return {node: (key, everywhere[name]) for node, key in own.items() if (name := _stored_name(node)) in everywhere}


def _key(node: Node, weights: Weights) -> Hashable | None:
    given = arguments(node)
    # A slice of bytes would have to be copied for the next kernel.
    if given["residual"] is not None or given["requantize"] is not None or is_written(operand(node)):
        return None
    options = [_identity(argument) for name, argument in given.items() if name not in (*_matrix_names(node), "bias")]
    return node.target, weights.format, weights.group_size, weights.qparams.zero_point.is_floating_point(), *options


def _identity(argument: Any) -> Hashable:
    """Each layer has nodes of its own for the input's codes and scales, even where it shares them."""
    if isinstance(argument, Node) and argument.target is operator.getitem:
        return operand(argument), str(argument.args[1])
    if isinstance(argument, Node) and argument.op == "get_attr" and value(argument).numel() == 1:
        return value(argument).shape, attribute(argument).item()
    return argument


def _matrix_names(node: Node) -> tuple[str, ...]:
    return LowBitWeights._fields if node.target is load().narrow_linear.default else _BYTE_MATRIX


def _stored_name(node: Node) -> Any:
    return arguments(node)["weight"].target
