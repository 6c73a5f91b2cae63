"""Keeps values for each batch within a fixed amount of memory."""

import os
import tempfile
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pt2e_quant.base import files
from pt2e_quant.base.errors import QuantizationError
from pt2e_quant.base.torch_internals import pytree

_LIMIT = "PT2E_QUANT_STORE_MB"
_DEFAULT_MEGABYTES = 2048


class _Entry(NamedTuple):
    leaves: list[Any]  # with None for each tensor that is in the file
    structure: pytree.TreeSpec
    bytes: int  # in memory
    file: Path | None


class Store:
    """A list of nested tensors. What exceeds its share of the limit goes to files, which last as long as it does."""

    def __init__(self, share: float = 1.0) -> None:
        megabytes = os.environ.get(_LIMIT) or str(_DEFAULT_MEGABYTES)
        if not megabytes.isdecimal():
            raise QuantizationError(f"{_LIMIT} must be a whole number of megabytes, but is {megabytes!r}.")
        self._room = int(int(megabytes) * 2**20 * share)
        self._entries: dict[int, _Entry] = {}

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: int) -> Any:
        leaves, structure, _, file = self._entries[index]
        tensors = torch.load(file, weights_only=True) if file else {}
        return pytree.tree_unflatten([tensors.get(place, leaf) for place, leaf in enumerate(leaves)], structure)

    def __setitem__(self, index: int, item: Any) -> None:
        if old := self._entries.get(index):
            self._room += old.bytes
            if old.file:
                old.file.unlink()
        leaves, structure = pytree.tree_flatten(item)
        tensors = {place: leaf for place, leaf in enumerate(leaves) if isinstance(leaf, Tensor)}
        storages = (tensor.untyped_storage() for tensor in tensors.values())
        size = sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
        if size <= self._room:
            self._room -= size
            self._entries[index] = _Entry(leaves, structure, size, None)
            return
        try:
            torch.save(tensors, file := Path(self._folder.name, str(index)))
        except (OSError, RuntimeError) as error:
            raise QuantizationError(
                f"Cannot keep activations in '{files.cache_folder()}' ({error}). Make room there, set "
                f"PT2E_QUANT_CACHE to another folder, raise {_LIMIT}, or pass fewer batches."
            ) from error
        others = [None if place in tensors else leaf for place, leaf in enumerate(leaves)]
        self._entries[index] = _Entry(others, structure, 0, file)

    def append(self, item: Any) -> None:
        self[len(self)] = item

    def close(self) -> None:
        self._entries.clear()
        if "_folder" in vars(self):
            self._folder.cleanup()

    @cached_property
    def _folder(self) -> "tempfile.TemporaryDirectory[str]":
        files.cache_folder().mkdir(parents=True, exist_ok=True)  # the usual temporary folder may be in memory
        return tempfile.TemporaryDirectory(dir=files.cache_folder(), prefix="activations-")
