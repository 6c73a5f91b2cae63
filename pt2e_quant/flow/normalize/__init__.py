"""Rewrites an exported graph so that quantizers and lowerings see one spelling of each op."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any, NamedTuple

from torch.fx import GraphModule

from pt2e_quant.flow.normalize import folding, in_place, inference, inlining, matmuls, recurrent, spelling
from pt2e_quant.graph import aliasing, branches, strides
from pt2e_quant.graph.modules import Program, editable_copy, finish
from pt2e_quant.graph.nodes import note, notes
from pt2e_quant.layers.kind import Kind

Pass = Callable[[GraphModule], None]

IS_NORMAL = "pt2e_quant_normal"  # in the meta of a graph that was normalized in pieces, and must keep their origins


class Passes(NamedTuple):
    """The way to normal form, in order. QAT replaces the passes that would lose what training needs."""

    pin_strides: Pass = strides.pin
    remove_in_place_ops: Pass = in_place.remove_in_place_ops
    check_mode: Pass = inference.require_eval_mode
    remove_no_ops: Pass = inference.remove_no_ops
    respell: Pass = spelling.respell
    split_recurrent_layers: Pass = recurrent.split_recurrent_layers
    matmuls_to_linear: Pass = matmuls.matmuls_to_linear
    fold_weight_expressions: Pass = folding.fold_weight_expressions
    fold_channel_affines: Pass = folding.fold_channel_affines
    keep_leading_axes: Pass = matmuls.keep_leading_axes

    def run(self, module: GraphModule, graph_path: str = "") -> None:
        for each in self:
            each(module)
            module.graph.eliminate_dead_code()
        _leave_notes(module, graph_path)


def normalize(program: Program, keep: Collection[Any] = ()) -> GraphModule:
    """Return a copy of an exported model that computes the same, in normal form but for the ops to `keep`."""
    module = inlined(program)
    branches.sink_constants(module)
    for path, inner in [(path, inner) for path, inner in module.named_modules() if isinstance(inner, GraphModule)]:
        Passes(respell=partial(spelling.respell, keep=keep)).run(inner, path)
    return module


def inlined(program: Program) -> GraphModule:
    """Return a copy of an exported model in which only control flow has nested graphs."""
    module = editable_copy(program)
    inlining.inline_regions(module)
    return finish(module)


def _leave_notes(module: GraphModule, graph_path: str) -> None:
    """Mark the memory that is written to, and give each node a name that outlasts later rewrites."""
    aliasing.mark_written(module.graph)
    for position, node in enumerate(module.graph.nodes):
        note(node, origin=f"{graph_path}.{node.name}".lstrip("."), position=position)
        # Export drops the modules of a branch's nodes, but a layer's weight tells which one it came from.
        if graph_path and (layer := Kind.of(node)) and layer.module_type:
            path, _, leaf = str(notes(layer.weights[0]).get("source", "")).rpartition(".")
            if leaf == "weight":
                node.meta["nn_module_stack"] = {**node.meta.get("nn_module_stack", {}), path: (path, layer.module_type)}
