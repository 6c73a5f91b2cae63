"""The prologues of the CUDA kernels."""

import torch
from torch.fx import GraphModule

from pt2e_quant.graph.builder import Builder
from pt2e_quant.graph.constants import evaluate, find_constants
from pt2e_quant.kernels.cuda import load
from pt2e_quant.lowering.prologue import Prologue, Prologues

aten = torch.ops.aten


def fuse_prologues(model: GraphModule) -> None:
    constants = find_constants(model.graph)

    def with_stored_factor(build: Builder, found: Prologue) -> Prologue:
        """A factor such as `1 + weight` would otherwise cost a launch on every call."""
        if found.factor is None or found.factor.op == "get_attr" or found.factor not in constants:
            return found
        return found._replace(factor=build.constant(evaluate(found.factor).contiguous(), f"{found.factor.name}_factor"))

    kernels = (load().narrow_linear, load().quantize_dynamic)
    dtypes = {torch.float32, torch.float16, torch.bfloat16}
    Prologues(kernels, dtypes, {aten.rms_norm}, with_stored_factor, through_rows=True).fuse(model)
