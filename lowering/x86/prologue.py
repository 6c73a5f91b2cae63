"""The prologues of the x86 kernels."""

import torch
from torch.fx import GraphModule, Node

from pt2e_quant.graph.builder import Builder
from pt2e_quant.graph.nodes import op_of
from pt2e_quant.kernels.x86.ops import x86
from pt2e_quant.lowering.prologue import NORM, Prologue, Prologues

aten = torch.ops.aten
LINEARS = (x86.int8_linear, x86.grouped_linear)


def _contiguous(build: Builder, found: Prologue) -> Prologue:
    if found.is_gate:  # it reads its slices in place
        return found
    return Prologue._make(build.call(aten.contiguous.default, x) if isinstance(x, Node) else x for x in found)


PROLOGUES = Prologues(LINEARS, {torch.float32}, {aten.layer_norm, aten.rms_norm}, _contiguous)


def lower_norms(model: GraphModule) -> None:
    """Run the other norms of linear layers' results as prologues of their own. Inductor takes three passes for one."""
    for node in list(model.graph.nodes):
        found = PROLOGUES.find(node, node, NORM) if node.users else None
        if found and op_of(found.input) in LINEARS:
            build = Builder(node)
            node.replace_all_uses_with(build.call(x86.prologue.default, *_contiguous(build, found)))
