"""Annotates tables and stacks, as our x86 and CUDA kernels both want them."""

from torch.fx import GraphModule, Node

from pt2e_quant import patterns
from pt2e_quant.base.errors import QuantizationError
from pt2e_quant.flow.quantizer import Quantizer
from pt2e_quant.graph.nodes import describe, is_tensor, value
from pt2e_quant.layers import Reason, leave_in_float, weights_of
from pt2e_quant.layers.kind import Affine, Gemm
from pt2e_quant.layers.kinds.linear import Linear
from pt2e_quant.patterns import Match
from pt2e_quant.patterns.match import annotate_node, is_free
from pt2e_quant.quantizers.fusions import TABLE
from pt2e_quant.specs import QuantizationSpec

_GROUP_MULTIPLE = 32


def annotate_tables(quantizer: Quantizer, model: GraphModule) -> dict[Node, QuantizationSpec]:
    """Annotate the embeddings, and return each table's spec. A layer that is tied to one takes it too."""
    tables = {}
    for match in TABLE.find(model):
        if (config := quantizer.config_for(match)) and config.embedding:
            match.annotate(weight=in_runnable_groups(config.embedding, match))
            tables[match.weight] = config.embedding
    return tables


def in_runnable_groups(spec: QuantizationSpec, match: Match) -> QuantizationSpec:
    group = spec.block[-1] if spec.block else -1
    if spec.format.group_size:  # which the user cannot choose. A quantizer that lacks it does not support the config.
        return spec
    if isinstance(group, int) and 1 < group < value(match.weight).shape[1] and group % _GROUP_MULTIPLE:
        raise QuantizationError(
            f"The kernels cannot run {describe(match.node)} in groups of {group}. "
            f"Choose a group_size that is a multiple of {_GROUP_MULTIPLE}."
        )
    return spec


def annotate_stacks(quantizer: Quantizer, model: GraphModule) -> None:
    """Annotate the products that fuse nothing. Call it before annotating linear layers, which routers are."""
    for match in patterns.layer(Gemm.ops - Affine.ops).find(model):
        if (config := quantizer.config_for(match)) and config.weight:
            match.annotate(input=config.input_activation, weight=in_runnable_groups(config.weight, match))
    for layer in filter(None, map(Gemm.of, model.graph.nodes)):
        for router in _routers(layer):
            if is_free(router) and not quantizer.selection.singles_out(router):
                annotate_node(router, {})
                leave_in_float(router, Reason.ROUTER)


def _routers(experts: Gemm) -> list[Node]:
    """Return the last linear layers on the way to the experts' numbers, if they give a score for each expert."""
    seen, pending = set(), [experts.routes] if experts.routes else []
    while pending:
        # A size says nothing of its tensor's values.
        if (node := pending.pop()) not in seen and (is_tensor(node) or isinstance(node.meta.get("val"), tuple | list)):
            seen.add(node)
            pending += [] if weights_of(node) else node.all_input_nodes
    return [node for node in seen if Linear.of(node) and value(node).shape[-1] == experts.groups]
