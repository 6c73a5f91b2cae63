"""Saving and loading converted models. docs/file-format.md describes the file."""

import hashlib
import json
from collections.abc import Callable, Iterable

import safetensors
import safetensors.torch
import torch
from torch import Tensor
from torch.fx import GraphModule

from pt2e_quant import files
from pt2e_quant.errors import QuantizationError
from pt2e_quant.export.tracing import require_not_lowered
from pt2e_quant.graph import devices
from pt2e_quant.graph.modules import Program, editable_copy
from pt2e_quant.graph.nodes import graphs
from pt2e_quant.prepare import observer_nodes
from pt2e_quant.storage.modules import decode_module, encode_module
from pt2e_quant.storage.tensors import TensorReader, TensorWriter

FORMAT = "pt2e_quant"
VERSION = 2


def save(converted: Program, path: files.PathLike) -> None:
    """Write a converted model to one file, with its weights at their true bit width."""
    model = editable_copy(converted)
    require_not_lowered(model, "a saved file")
    if any(map(observer_nodes, graphs(model))):
        raise QuantizationError(
            "save takes a converted model, but this one still has observers. Call convert_pt2e first."
        )
    tensors = TensorWriter(model)
    description = json.dumps({"graph": encode_module(model, tensors.add), "tensors": tensors.entries})
    digest = _checksum(str(VERSION), description, tensors.stored.keys(), tensors.stored.__getitem__)
    with files.writing(path) as temporary:
        metadata = {"format": FORMAT, "version": str(VERSION), "model": description, "sha256": digest}
        safetensors.torch.save_file(tensors.stored, temporary, metadata)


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
        with safetensors.safe_open(file, "pt") as opened:
            metadata = opened.metadata() or {}
            _check_version(metadata)
            if (
                _checksum(metadata["version"], metadata["model"], opened.keys(), opened.get_tensor)
                != metadata["sha256"]
            ):
                raise QuantizationError(
                    "its checksum does not match, so it was altered or damaged. Save or copy it again"
                )
            description = json.loads(metadata["model"])
            tensors = TensorReader(description["tensors"], opened.get_tensor, file.stat().st_size, target)
            model = decode_module(description["graph"], tensors.read)
            devices.retarget(model, target)
            return model
    except QuantizationError as error:
        raise QuantizationError(f"Cannot load '{file}': {str(error).rstrip('.')}.") from None
    except (
        safetensors.SafetensorError,
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        RuntimeError,
        SyntaxError,
    ) as error:
        raise QuantizationError(
            f"Cannot load '{file}': it is truncated, damaged, or not a file that pt2e_quant.save wrote ({error!r}). "
            "Save or copy it again."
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
        digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
