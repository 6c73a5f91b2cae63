"""Checks that a graph was exported for inference, and removes what does nothing there."""

from collections.abc import Callable

import torch
from torch.fx import GraphModule, Node

from pt2e_quant.base.errors import QuantizationError
from pt2e_quant.base.torch_internals import ASSERT_METADATA, OpOverload
from pt2e_quant.graph import aliasing, ops
from pt2e_quant.graph.builder import replace
from pt2e_quant.graph.nodes import arguments, describe, is_tensor, op_name, op_of, operand, value
from pt2e_quant.layers.kinds.recurrent import Recurrent

aten = torch.ops.aten

DROPOUTS = frozenset({aten.dropout, aten.feature_dropout, aten.alpha_dropout, aten.feature_alpha_dropout})
_ALIASES = frozenset({aten.detach, aten.alias})
_CASTS = frozenset({aten.to, aten.type_as})


def require_eval_mode(module: GraphModule) -> None:
    for node in module.graph.nodes:
        if isinstance(node.target, OpOverload) and trains(node):
            raise QuantizationError(
                f"The model was exported in training mode: {describe(node)} runs {op_name(node)} as in training. "
                "Call model.eval() before exporting it."
            )


def remove_no_ops(module: GraphModule, keep: Callable[[Node], bool] = lambda node: False) -> None:
    for node in list(module.graph.nodes):
        if node.target is ASSERT_METADATA:
            module.graph.erase_node(node)
        elif (op_of(node) in DROPOUTS | _ALIASES or _casts_to_itself(node)) and not keep(node):
            replace(node, operand(node))
    written = aliasing.written(module.graph)
    for node in module.graph.find_nodes(op="call_function", target=aten.clone.default):
        # A decomposed program spells dropout as a clone.
        if "memory_format" not in node.kwargs and not {node, operand(node)} & written and _is_intermediate(node):
            replace(node, operand(node))


def trains(node: Node) -> bool:
    """Say whether an op computes something else than it would in eval mode."""
    name = op_name(node)
    if "dropout" in name:
        given = arguments(node)
        return bool(given.get("train") and given.get("p"))
    if "batch_norm" in name:
        given = arguments(node)
        return bool(given.get("training")) and given.get("running_mean") is not None
    if Recurrent.of(node):
        given = arguments(node)
        return bool(given["train"] and given["dropout"] and given["num_layers"] > 1)
    return op_of(node) in ops.ATTENTION and arguments(node)["dropout_p"] > 0


def _casts_to_itself(node: Node) -> bool:
    if op_of(node) not in _CASTS or not is_tensor(node):
        return False
    given, before, after = arguments(node), value(operand(node)), value(node)
    may_copy = given.get("copy") or given.get("memory_format")
    return not may_copy and (before.dtype, before.device) == (after.dtype, after.device)


def _is_intermediate(node: Node) -> bool:
    is_computed = operand(node).op == "call_function" and not aliasing.viewed(operand(node))
    return is_computed and all(user.op != "output" for user in node.users)
