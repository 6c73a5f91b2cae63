"""Rewrites an exported graph so that quantizers and lowerings see one spelling of each op."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

from torch.fx import GraphModule

from pt2e_quant.flow.normalize import folding, in_place, inference, inlining, matmuls, recurrent, spelling
from pt2e_quant.graph import aliasing, branches, strides
from pt2e_quant.graph.modules import Program, editable_copy, finish
from pt2e_quant.graph.nodes import note, notes
from pt2e_quant.layers.kind import Kind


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
        if graph_path and (layer := Kind.of(node)) and layer.module_type:
            path, _, leaf = str(notes(layer.weights[0]).get("source", "")).rpartition(".")
            if leaf == "weight":
                node.meta["nn_module_stack"] = {**node.meta.get("nn_module_stack", {}), path: (path, layer.module_type)}
