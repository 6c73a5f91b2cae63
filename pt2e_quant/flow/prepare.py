"""Puts an observer wherever the plan quantizes a tensor."""

from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch.fx import GraphModule, Node

from pt2e_quant.flow.annotate import annotate, ops_to_keep
from pt2e_quant.flow.normalize import normalize
from pt2e_quant.flow.plan import Group, make_plan, producer
from pt2e_quant.flow.quantizer import Quantizer
from pt2e_quant.graph.builder import Builder
from pt2e_quant.graph.modules import Program, finish, written_buffers
from pt2e_quant.graph.nodes import all_nodes, attribute, graphs, layer_name, note, op_of
from pt2e_quant.graph.state import INITIAL_STATE
from pt2e_quant.layers import is_layer
from pt2e_quant.observers import MinMaxObserver, Observer
from pt2e_quant.observers.given import DerivedObserver, ForeignObserver, GivenObserver
from pt2e_quant.specs import ANNOTATION, DerivedQuantizationSpec, FixedQParamsQuantizationSpec, QuantizationSpec


def prepare(program: Program, parts: list[list[Quantizer]]) -> GraphModule:
    return finish(with_observers(normalize(program, ops_to_keep(parts)), parts))


def with_observers(normalized: GraphModule, parts: list[list[Quantizer]]) -> GraphModule:
    """Annotate a model and insert its observers, in place."""
    model = annotate(normalized, parts)
    for inner in list(graphs(model)):
        _insert_observers(inner, [quantizer for quantizer, *_ in parts])
    for node in all_nodes(model):
        node.meta.pop(ANNOTATION, None)
        if is_layer(node):
            note(node, layer=layer_name(node))
    model.meta[INITIAL_STATE] = {name: attrgetter(name)(model).clone() for name in written_buffers(model)}
    return model


def observer_nodes(model: GraphModule) -> list[Node]:
    return [node for node in model.graph.find_nodes(op="call_module") if isinstance(attribute(node), Observer)]


def needs_calibration(prepared: GraphModule) -> bool:
    waiting = (attribute(node) for inner in graphs(prepared) for node in observer_nodes(inner) if not node.kwargs)
    return any(not (each.encoding.dynamic or isinstance(each, GivenObserver | DerivedObserver)) for each in waiting)


def _insert_observers(model: GraphModule, quantizers: list[Quantizer]) -> None:
    groups, written = make_plan(model.graph)
    build = Builder(model.graph.output_node())
    names: dict[Group, str] = {}
    for group in groups:
        names[group] = build.attach(_observer_for(group, names), f"{producer(group.sites[0]).name}_observer")
    name_of = {site: names[group] for group in groups for site in group.sites}
    for quantizer in quantizers:
        quantizer.adjust_observers(model, name_of)

    placed: dict[tuple[Node, str], Node] = {}
    original_of: dict[Node, Node] = {}  # for the observers of outputs
    for node in list(model.graph.nodes):
        for source in list(node.all_input_nodes):
            original = original_of.get(source, source)
            name = name_of.get((original, node))
            if name is None or (source.op == "call_module" and source.target == name):
                continue
            # Memory that is written to may hold other values by the time the next consumer reads it.
            if original in written or (source, name) not in placed:
                placed[source, name] = _observe(source, name, before=node, constant=original not in written)
            node.replace_input_with(source, placed[source, name])
        if node in name_of:
            users = [user for user in node.users if op_of(user) is not torch.ops.aten.sym_size]
            observed = _observe(node, name_of[node], before=min(users, default=node.next), constant=True)
            original_of[observed] = node
            for user in users:
                user.replace_input_with(node, observed)


def _observe(source: Node, name: str, *, before: Node, constant: bool) -> Node:
    keywords: dict[str, Any] = {"constant": True} if constant and source.op == "get_attr" else {}
    with source.graph.inserting_before(before):
        node = source.graph.call_module(name, (source,), keywords)
    node.meta["val"] = source.meta["val"]
    return node


def _observer_for(group: Group, names: dict[Group, str]) -> Observer:
    spec, encoding = group.spec, group.encoding
    if isinstance(spec, FixedQParamsQuantizationSpec):
        return GivenObserver(encoding._replace(block=None), spec.scale, spec.zero_point)
    if isinstance(spec, DerivedQuantizationSpec):
        return DerivedObserver(encoding, [names[source] for source in group.sources], spec.derive_qparams_fn)
    assert isinstance(spec, QuantizationSpec)
    if spec.observer is None or encoding.dynamic:
        return MinMaxObserver(encoding)
    kind: Any = spec.observer.func if isinstance(spec.observer, partial) else spec.observer
    is_foreign = hasattr(kind, "with_args") and not (isinstance(kind, type) and issubclass(kind, Observer))
    return ForeignObserver.build(encoding, spec.observer) if is_foreign else spec.observer(encoding)
