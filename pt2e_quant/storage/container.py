"""A safetensors file with a description in JSON, a version and a checksum."""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from pt2e_quant.base.errors import QuantizationError
from pt2e_quant.graph.fingerprints import bytes_of, checksum
from pt2e_quant.storage.tensors import TensorReader, TensorWriter

Build = Callable[[dict[str, Any], Callable[[int], Tensor]], Any]  # a model, from its description and its tensors

_MALFORMED = (
    safetensors.SafetensorError,
    ValueError,
    LookupError,
    TypeError,
    AttributeError,
    RuntimeError,
    SyntaxError,
)


@dataclass(frozen=True)
class Container:
    format: str
    version: int
    writer: str  # the function that users call

    def write(self, file: Path, description: dict[str, Any], tensors: TensorWriter, build: Build) -> None:
        """Then do all that `read` does, but hold only one of the file's tensors at a time."""
        text = json.dumps(description | {"tensors": tensors.entries})
        digest = _checksum(str(self.version), text, tensors.stored.keys(), tensors.stored.__getitem__)
        metadata = {"format": self.format, "version": str(self.version), "model": text, "sha256": digest}
        safetensors.torch.save_file(tensors.stored, file, metadata)
        tensors.stored.clear()
        try:
            with self._opened(file) as (found, reader):
                for index, original in enumerate(tensors.originals):
                    if checksum(reader.read(index)) != checksum(original):
                        raise ValueError(f"a tensor of {original.dtype} {list(original.shape)} comes back changed")
                build(found, tensors.originals.__getitem__)
        except _MALFORMED as error:
            raise QuantizationError(
                f"This model's file would not load, so none was written ({error}). Use export_aoti or "
                "torch.export.save."
            ) from error

    def read(self, file: Path, build: Build) -> Any:
        try:
            with self._opened(file) as (description, reader):
                return build(description, reader.read)
        except QuantizationError as error:
            raise QuantizationError(f"Cannot load '{file}': {str(error).rstrip('.')}.") from None
        except _MALFORMED as error:
            raise QuantizationError(
                f"Cannot load '{file}': it is truncated, damaged, or not a file that {self.writer} wrote ({error!r}). "
                "Save or copy it again."
            ) from error

    @contextmanager
    def _opened(self, file: Path) -> Iterator[tuple[dict[str, Any], TensorReader]]:
        with safetensors.safe_open(file, "pt") as opened:
            metadata = opened.metadata() or {}
            self._check_version(metadata)
            digest = _checksum(metadata["version"], metadata["model"], opened.keys(), opened.get_tensor)
            if digest != metadata["sha256"]:
                raise QuantizationError(
                    "its checksum does not match, so it was altered or damaged. Save or copy it again"
                )
            description = json.loads(metadata["model"])
            yield description, TensorReader(description["tensors"], opened.get_tensor, file.stat().st_size)

    def _check_version(self, metadata: dict[str, str]) -> None:
        if metadata.get("format") != self.format:
            raise QuantizationError(f"it holds tensors, but no model. Pass a file that {self.writer} wrote")
        if int(metadata["version"]) > self.version:
            raise QuantizationError(
                f"it has format version {metadata['version']}, which is newer than this release's {self.version}. "
                "Upgrade pt2e_quant"
            )


def usable_device(device: torch.device | str) -> torch.device:
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, TypeError) as error:
        raise QuantizationError(f"Cannot load onto the device {device!r} ({error}). Name another.") from None


def _checksum(version: str, description: str, names: Iterable[str], tensor_named: Callable[[str], Tensor]) -> str:
    digest = hashlib.sha256(f"{version}\n{description}".encode())
    for name in sorted(names):
        tensor = tensor_named(name)
        digest.update(f"\n{name} {tensor.dtype} {list(tensor.shape)}\n".encode())
        digest.update(bytes_of(tensor).numpy().data)
    return digest.hexdigest()
