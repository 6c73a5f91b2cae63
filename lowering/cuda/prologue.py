"""The prologues of the CUDA kernels."""

import torch
from torch.fx import GraphModule

from pt2e_quant.graph import aliasing
from pt2e_quant.graph.builder import Builder
from pt2e_quant.graph.constants import evaluate, find_constants
from pt2e_quant.graph.nodes import is_written, value
from pt2e_quant.kernels.cuda import load
from pt2e_quant.lowering.prologue import SPELLED_RMS_NORM, Prologue, Prologues

aten = torch.ops.aten


def fuse_prologues(model: GraphModule) -> None:
    _prologues(model).fuse(model)


def lower_norms(model: GraphModule) -> None:
    """Run the other RMS norms as torch's op, which is one launch where their spelling is up to eight."""
    prologues = _prologues(model)
    aliasing.mark_written(model.graph)
    for node in list(model.graph.nodes):
        found = prologues.find(node, node, SPELLED_RMS_NORM)
        if found is None or is_written(node):
            continue
        build = Builder(node)
        x, _, factor, _, epsilon = prologues.prepare(build, found)
        assert factor is not None
        dtype = torch.promote_types(value(x).dtype, value(factor).dtype)  # it is one launch only if they agree
        x, factor = build.cast(x, dtype), build.cast(factor, dtype)
        y = build.call(aten.rms_norm.default, x, list(value(factor).shape), factor, epsilon)
        node.replace_all_uses_with(build.cast(y, value(node).dtype))


def _prologues(model: GraphModule) -> Prologues:
    constants = find_constants(model.graph)

    def with_stored_factor(build: Builder, found: Prologue) -> Prologue:
        """A factor such as `1 + weight` would otherwise cost a launch on every call."""
        if found.factor is None or found.factor.op == "get_attr" or found.factor not in constants:
            return found
        return found._replace(factor=build.constant(evaluate(found.factor).contiguous(), f"{found.factor.name}_factor"))

    kernels = (load().narrow_linear, load().narrow_experts, load().quantize_dynamic)
    dtypes = {torch.float32, torch.float16, torch.bfloat16}
    return Prologues(kernels, dtypes, {aten.rms_norm}, with_stored_factor, through_rows=True)
