"""Saving and loading converted models. docs/file-format.md describes the file."""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor
from torch.fx import GraphModule

from pt2e_quant.base import files
from pt2e_quant.base.errors import QuantizationError
from pt2e_quant.export.table import EXPORTERS, Exporter
from pt2e_quant.flow.prepare import observer_nodes
from pt2e_quant.flow.unlower import unlowered
from pt2e_quant.graph import aliasing, devices
from pt2e_quant.graph.fingerprints import bytes_of, checksum
from pt2e_quant.graph.modules import Program, editable_copy
from pt2e_quant.graph.nodes import all_nodes, attribute, describe, graphs, op_of
from pt2e_quant.storage.modules import decode_module, encode_module
from pt2e_quant.storage.tensors import TensorReader, TensorWriter

FORMAT = "pt2e_quant"
VERSION = 2

_MALFORMED = (
    safetensors.SafetensorError,
    ValueError,
    LookupError,
    TypeError,
    AttributeError,
    RuntimeError,
    SyntaxError,
)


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
    tensors = TensorWriter(model)
    description = json.dumps({"graph": encode_module(model, tensors.add), "tensors": tensors.entries})
    digest = _checksum(str(VERSION), description, tensors.stored.keys(), tensors.stored.__getitem__)
    with files.writing(path) as temporary:
        metadata = {"format": FORMAT, "version": str(VERSION), "model": description, "sha256": digest}
        safetensors.torch.save_file(tensors.stored, temporary, metadata)
        tensors.stored.clear()
        _read_back(temporary, tensors.originals)


def load(path: files.PathLike, *, device: torch.device | str = "cpu") -> GraphModule:
    """Read a model that `save` wrote onto a device, whichever it was saved from.

    No code in the file is run, and its graph can call only allowed ops.
    """
    try:
        target = torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, TypeError) as error:
        raise QuantizationError(f"Cannot load onto the device {device!r} ({error}). Name another.") from None
    file = files.existing(path)
    try:
        with _opened(file) as (graph, tensors):
            model = decode_module(graph, cache(lambda index: tensors.read(index).to(target)))
        devices.retarget(model, target)
        return model
    except QuantizationError as error:
        raise QuantizationError(f"Cannot load '{file}': {str(error).rstrip('.')}.") from None
    except _MALFORMED as error:
        raise QuantizationError(
            f"Cannot load '{file}': it is truncated, damaged, or not a file that pt2e_quant.save wrote ({error!r}). "
            "Save or copy it again."
        ) from error


def _require_no_hidden_reads(model: GraphModule) -> None:
    """A file holds a tensor's values, but as_strided also reads the memory around them."""
    for node in (aliasing.owner(node) for node in all_nodes(model) if op_of(node) is torch.ops.aten.as_strided):
        if node.op == "get_attr" and attribute(node).nbytes != attribute(node).untyped_storage().nbytes():
            raise QuantizationError(
                f"The model calls as_strided on {describe(node)}, which is a view of a larger or smaller tensor that "
                "a saved file would not hold. Give the model a clone of it."
            )


@contextmanager
def _opened(file: Path) -> Iterator[tuple[dict[str, Any], TensorReader]]:
    with safetensors.safe_open(file, "pt") as opened:
        metadata = opened.metadata() or {}
        _check_version(metadata)
        if _checksum(metadata["version"], metadata["model"], opened.keys(), opened.get_tensor) != metadata["sha256"]:
            raise QuantizationError("its checksum does not match, so it was altered or damaged. Save or copy it again")
        description = json.loads(metadata["model"])
        yield description["graph"], TensorReader(description["tensors"], opened.get_tensor, file.stat().st_size)


def _read_back(file: Path, originals: list[Tensor]) -> None:
    """Do all that `load` does, but hold only one of the file's tensors at a time."""
    try:
        with _opened(file) as (graph, tensors):
            for index, original in enumerate(originals):
                if checksum(tensors.read(index)) != checksum(original):
                    raise QuantizationError(f"a tensor of {original.dtype} {list(original.shape)} comes back changed")
            decode_module(graph, originals.__getitem__)
    except _MALFORMED as error:
        raise QuantizationError(
            f"This model's file would not load, so none was written ({error}). Use export_aoti or torch.export.save."
        ) from error


def _check_version(metadata: dict[str, str]) -> None:
    if metadata.get("format") != FORMAT:
        raise QuantizationError("it holds tensors, but no model. Pass a file that pt2e_quant.save wrote")
    if int(metadata["version"]) > VERSION:
        raise QuantizationError(
            f"it has format version {metadata['version']}, which is newer than this release's {VERSION}. "
            "Upgrade pt2e_quant"
        )


def _checksum(version: str, description: str, names: Iterable[str], tensor_named: Callable[[str], Tensor]) -> str:
    digest = hashlib.sha256(f"{version}\n{description}".encode())
    for name in sorted(names):
        tensor = tensor_named(name)
        digest.update(f"\n{name} {tensor.dtype} {list(tensor.shape)}\n".encode())
        digest.update(bytes_of(tensor).numpy().data)
    return digest.hexdigest()


EXPORTERS[".safetensors"] = Exporter(
    lambda model, example_args, path, **_: save(model, path), lambda path, device: load(path, device=device)
)
