"""The layers that our x86 and CUDA kernels run, and what they fuse into them. The lowerings use these patterns too."""

import torch
from torch.fx import GraphModule, Node

from pt2e_quant import patterns
from pt2e_quant.base.errors import QuantizationError
from pt2e_quant.flow.quantizer import Quantizer
from pt2e_quant.graph import ops
from pt2e_quant.graph.nodes import arguments, describe, operand, same_shape, value
from pt2e_quant.patterns import Match, Pattern, Step
from pt2e_quant.specs import QuantizationSpec

aten = torch.ops.aten

_GROUP_MULTIPLE = 32


def _is_residual(add: Node) -> bool:
    a, b = operand(add), operand(add, 1)
    same_kind = value(a).dtype == value(b).dtype and same_shape(a, b)
    return a is not b and same_kind


RESIDUAL = patterns.ADD.where(_is_residual)
ACTIVATION = Step(ops.ACTIVATIONS)
EPILOGUE = (RESIDUAL, ACTIVATION, patterns.CLAMP)
LAYER = patterns.layer(ops.LAYERS, then=EPILOGUE)
RECURRENT = Pattern(patterns.layer(ops.RECURRENT).first.where(lambda node: "batch_first" in arguments(node)))
EMBEDDING = patterns.layer({aten.embedding})


def annotate_tables(quantizer: Quantizer, model: GraphModule) -> dict[Node, QuantizationSpec]:
    """Annotate the embeddings, and return each table's spec. A layer that is tied to one takes it too."""
    tables = {}
    for match in EMBEDDING.find(model):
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
