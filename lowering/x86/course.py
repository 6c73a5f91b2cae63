"""The graph that a call of a lowered model follows. The model's own keeps each layer whole, for the report."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch.fx import Graph, GraphModule

from pt2e_quant.base.torch_internals import call_signature, set_call_signature
from pt2e_quant.graph.guard import GUARD
from pt2e_quant.graph.modules import editable_copy
from pt2e_quant.lowering.x86.float_ops import lower_float_ops, note_values
from pt2e_quant.lowering.x86.merging import merge_successive_linears
from pt2e_quant.lowering.x86.unread_tokens import drop_unread_tokens

SHORTCUTS = (drop_unread_tokens, merge_successive_linears)  # only the first may depend on sizes


class Course(NamedTuple):
    """Holds none of the model's tensors, which may be replaced."""

    forward: Callable[..., Any]  # takes the model first
    graph: Graph | None  # None for the model's own


OWN_COURSE = Course(lambda model, /, *args, **kwargs: model.forward(*args, **kwargs), None)


def shortest_course(model: GraphModule, inputs: Sequence[Any]) -> Course:
    """The model must have no state, since it has to run to show its strides."""
    shorter = copy_of(model, model.graph)
    calls = (node for node in model.graph.nodes if node.op == "call_function" and node.users)
    if not (has_shapes := all("val" in node.meta for node in calls)):
        note_values(shorter, inputs)
    before = list(shorter.graph.nodes)
    by_sizes, *others = SHORTCUTS
    by_sizes(shorter)
    if getattr(model, GUARD).is_dynamic() and not has_shapes and list(shorter.graph.nodes) != before:
        by_sizes(shorter := editable_copy(model))  # that traces it, for shapes that hold in every call
        for node in shorter.graph.find_nodes(op="call_module"):
            if node.target != GUARD:  # torch's own, which the model does not have
                shorter.graph.erase_node(node)
    for run in others:
        run(shorter)
    lower_float_ops(shorter, inputs)
    if list(shorter.graph.nodes) == before or not _read_by(shorter) <= _read_by(model):
        return OWN_COURSE
    shorter.recompile()
    return Course(type(shorter).forward, _copied(shorter.graph))


def copy_of(model: GraphModule, graph: Graph) -> GraphModule:
    """Return a module that runs a copy of a graph on the very tensors of a model."""
    return GraphModule(model, _copied(graph))


def _copied(graph: Graph) -> Graph:
    copy, signature = Graph(), call_signature(graph)
    copy.output(copy.graph_copy(graph, {}))
    assert signature is not None
    set_call_signature(copy, *signature)
    return copy


def _read_by(model: GraphModule) -> set[Any]:
    return {node.target for node in model.graph.nodes if node.op in ("get_attr", "call_module")}
