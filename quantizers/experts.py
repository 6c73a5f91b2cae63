"""Annotates stacks of experts, and leaves the layers that choose among them in float."""

import torch
from torch.fx import GraphModule, Node

from pt2e_quant import patterns
from pt2e_quant.flow.quantizer import Quantizer
from pt2e_quant.graph import ops
from pt2e_quant.graph.nodes import is_tensor, op_of, value
from pt2e_quant.layers import Reason, leave_in_float
from pt2e_quant.patterns import Match, annotate_node
from pt2e_quant.quantizers.layers import in_runnable_groups

EXPERTS = patterns.layer(ops.EXPERTS)


def annotate_experts(quantizer: Quantizer, model: GraphModule) -> None:
    """Call it before annotating linear layers, which routers are."""
    for match in EXPERTS.find(model):
        if (config := quantizer.config_for(match)) and config.weight:
            match.annotate(input=config.input_activation, weight=in_runnable_groups(config.weight, match))
    for node in model.graph.find_nodes(op="call_function", target=torch.ops.pt2e_quant.expert_linear.default):
        for router in _routers(Match((node,))):
            if patterns.is_free(router) and not quantizer.selection.singles_out(router):
                annotate_node(router, {})
                leave_in_float(router, Reason.ROUTER)


def _routers(experts: Match) -> list[Node]:
    """Return the last linear layers on the way to the experts' numbers, if they give a score for each expert."""
    seen, pending = set(), [experts.arguments["experts"]]
    while pending:
        # A size says nothing of its tensor's values.
        if (node := pending.pop()) not in seen and (is_tensor(node) or isinstance(node.meta.get("val"), tuple | list)):
            seen.add(node)
            pending += [] if ops.weights_of(node) else node.all_input_nodes
    return [node for node in seen if op_of(node) in ops.LINEAR and value(node).shape[-1] == experts.arguments["count"]]
