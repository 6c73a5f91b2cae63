"""Saving and loading converted models. docs/file-format.md describes the file."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from pt2e_quant.base import files
from pt2e_quant.base.errors import QuantizationError
from pt2e_quant.export.table import EXPORTERS, Exporter
from pt2e_quant.flow.prepare import observer_nodes
from pt2e_quant.flow.unlower import unlowered
from pt2e_quant.graph import aliasing, devices
from pt2e_quant.graph.modules import Program, editable_copy, opened
from pt2e_quant.graph.nodes import all_nodes, attribute, describe, graphs, op_of
from pt2e_quant.storage.container import Container, usable_device
from pt2e_quant.storage.modules import decode_module, encode_module
from pt2e_quant.storage.tensors import TensorWriter

FORMAT = "pt2e_quant"
VERSION = 2

_FILE = Container(FORMAT, VERSION, "pt2e_quant.save")


def save(converted: Program, path: files.PathLike) -> None:
    """Write a converted model to one file, with its weights at their true bit width.

    A lowered model is saved as the converted one that it came from. The file is read back before it is put in place.
    """
    model = editable_copy(unlowered(converted))
    if any(map(observer_nodes, graphs(model))):
        raise QuantizationError(
            "save takes a converted model, but this one still has observers. Call convert_pt2e first."
        )
    _require_no_hidden_reads(model)
    tensors = TensorWriter(all_nodes(opened(model)))
    description = {"graph": encode_module(model, tensors.add)}
    with files.writing(path) as temporary:
        _FILE.write(temporary, description, tensors, lambda found, read: decode_module(found["graph"], read))


def load(path: files.PathLike, *, device: torch.device | str = "cpu") -> GraphModule:
    """Read a model that `save` wrote onto a device, whichever it was saved from.

    No code in the file is run, and its graph can call only allowed ops.
    """
    build = partial(_built, usable_device(device))
    return _FILE.read(files.existing(path), build)


def _built(device: torch.device, description: dict[str, Any], read_tensor: Callable[[int], Tensor]) -> GraphModule:
    model = decode_module(description["graph"], cache(lambda index: read_tensor(index).to(device)))
    devices.retarget(model, device)
    return model


def _require_no_hidden_reads(model: GraphModule) -> None:
    """A file holds a tensor's values, but as_strided also reads the memory around them."""
    for node in (aliasing.owner(node) for node in all_nodes(model) if op_of(node) is torch.ops.aten.as_strided):
        if node.op == "get_attr" and attribute(node).nbytes != attribute(node).untyped_storage().nbytes():
            raise QuantizationError(
                f"The model calls as_strided on {describe(node)}, which is a view of a larger or smaller tensor that "
                "a saved file would not hold. Give the model a clone of it."
            )


EXPORTERS[".safetensors"] = Exporter(
    lambda model, example_args, path, **_: save(model, path), lambda path, device: load(path, device=device)
)
