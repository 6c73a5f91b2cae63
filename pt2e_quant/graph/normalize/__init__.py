"""Rewrites an exported graph so that quantizers and lowerings see one spelling of each op."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.fx import GraphModule

from pt2e_quant.graph import aliasing, branches, strides
from pt2e_quant.graph.modules import Program, editable_copy, finish
from pt2e_quant.graph.nodes import note, notes, op_of
from pt2e_quant.graph.normalize import folding, in_place, inference, inlining, matmuls, recurrent, spelling
from pt2e_quant.graph.ops import weights_of

_MODULE_TYPES = {
    torch.ops.aten.linear: nn.Linear,
    torch.ops.aten.conv1d: nn.Conv1d,
    torch.ops.aten.conv2d: nn.Conv2d,
    torch.ops.aten.conv3d: nn.Conv3d,
}


def _passes(keep: Collection[Any]) -> tuple[Callable[[GraphModule], None], ...]:
    return (
        inference.require_eval_mode,
        strides.pin,
        in_place.remove_in_place_ops,
        inference.remove_no_ops,
        partial(spelling.respell, keep=keep),
        recurrent.split_recurrent_layers,
        matmuls.matmuls_to_linear,
        folding.fold_weight_expressions,
        folding.fold_channel_affines,
    )


def normalize(program: Program, keep: Collection[Any] = ()) -> GraphModule:
    """Return a copy of an exported model that computes the same, in normal form but for the ops to `keep`."""
    module = inlined(program)
    branches.sink_constants(module)
    for path, inner in [(path, inner) for path, inner in module.named_modules() if isinstance(inner, GraphModule)]:
        for run in _passes(keep):
            run(inner)
            inner.graph.eliminate_dead_code()
        leave_notes(inner, path)
    return module


def inlined(program: Program) -> GraphModule:
    """Return a copy of an exported model in which only control flow has nested graphs."""
    module = editable_copy(program)
    inlining.inline_regions(module)
    return finish(module)


def leave_notes(module: GraphModule, graph_path: str = "") -> None:
    """Mark the memory that is written to, and give each node a name that outlasts later rewrites."""
    aliasing.mark_written(module.graph)
    for position, node in enumerate(module.graph.nodes):
        note(node, origin=f"{graph_path}.{node.name}".lstrip("."), position=position)
        # Export drops the modules of a branch's nodes, but a layer's weight tells which one it came from.
        path, _, leaf = str(notes(weights[0]).get("source", "") if (weights := weights_of(node)) else "").rpartition(
            "."
        )
        if graph_path and leaf == "weight" and (kind := _MODULE_TYPES.get(op_of(node))):
            node.meta["nn_module_stack"] = {**node.meta.get("nn_module_stack", {}), path: (path, kind)}
