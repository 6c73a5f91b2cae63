"""What a file has to hold of a model with quantized submodules, beside its graphs and its state."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.fx import GraphModule

from pt2e_quant.graph import devices
from pt2e_quant.parts import serving, weights
from pt2e_quant.parts.entry import Entry
from pt2e_quant.parts.interface import Interface
from pt2e_quant.parts.structure import Structure


def describe(model: nn.Module) -> tuple[dict[str, Any], dict[str, GraphModule]]:
    """Return a description that JSON can hold, and the graphs by their paths in the model."""
    paths = {module: name for name, module in model.named_modules()}
    forwards = serving.parts_of(model)
    graphs = {paths[forward.entries[0].graph]: forward.entries[0].graph for forward in forwards.values()}
    parts = {
        path: {
            "name": forward.name,
            "graph": paths[forward.entries[0].graph],
            "keywords": forward.interface.keywords,
            "row_axes": forward.interface.row_axes,
            "entries": list(map(_encoded, forward.entries)),
        }
        for path, forward in forwards.items()
    }
    absent = {
        weights.joined(path, name): str(each.dtype).removeprefix("torch.")
        for module, path in paths.items()
        for name, each in vars(module).items()
        if isinstance(each, weights.Absent)
    }
    in_float = {path: list(weights.in_float(model, path)) for path in weights.weights_of(model)}
    return {"parts": parts, "absent": absent, "in_float": in_float}, graphs


def restore(model: nn.Module, description: Mapping[str, Any], graphs: Mapping[str, GraphModule]) -> nn.Module:
    """Put the graphs into a model that was just built, and take out the weights that they replace."""
    for path, part in description["parts"].items():
        module, graph = model.get_submodule(path), graphs[part["graph"]]
        interface = Interface(type(module), part["keywords"], part["row_axes"])
        serving.serve(module, serving.Forward(part["name"], interface, [_decoded(e, graph) for e in part["entries"]]))
        model.set_submodule(part["graph"], graph)
    device = next(map(devices.home_of, graphs.values()), devices.CPU)
    for path, dtype in description["absent"].items():
        shape = model.get_parameter(path).shape
        weights.remove(model, path, weights.Absent(shape, getattr(torch, dtype), device, path))
    for path, note in description["in_float"].items():
        weights.note_in_float(model, path, weights.InFloat(*note))
    return model


def _encoded(entry: Entry) -> dict[str, Any]:
    return {
        "takes": entry.takes.encoded(),
        "gives": entry.gives.encoded(),
        "inputs": [entry.inputs.start, entry.inputs.stop],
        "outputs": [entry.outputs.start, entry.outputs.stop],
        "optional": list(entry.optional),
    }


def _decoded(entry: Mapping[str, Any], graph: GraphModule) -> Entry:
    takes, gives = Structure.decoded(entry["takes"]), Structure.decoded(entry["gives"])
    return Entry(graph, takes, gives, range(*entry["inputs"]), range(*entry["outputs"]), entry["optional"])
