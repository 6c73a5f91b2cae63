"""Keeps the result of each step of a long run, so that the run can resume.

A checkpoint is a folder with a safetensors file for each finished step. Each names its version and its run.
"""

import hashlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor
from torch.fx import GraphModule

from pt2e_quant import files, ranks
from pt2e_quant.algorithms.engine.data import Data
from pt2e_quant.errors import QuantizationError
from pt2e_quant.graph.nodes import all_nodes, attribute, op_name
from pt2e_quant.records import is_layer
from pt2e_quant.simulation import observer_at

VERSION = 1

Tensors = dict[str, Tensor]


class Checkpoint:
    """Numbers the steps in the order in which they are asked for. Without a folder it keeps nothing."""

    def __init__(self, folder: files.PathLike | None, model: GraphModule, data: Data, methods: str) -> None:
        self._folder, self._steps = None if folder is None else Path(folder), 0
        if self._folder is None:
            return
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise QuantizationError(f"Cannot keep a checkpoint in '{folder}' ({error}). Name a folder.") from None
        self._run = _digest([methods, *_description(model)], (leaf for inputs in data for leaf in inputs))
        self._run = " ".join(ranks.gathered(self._run))

    def step(self, compute: Callable[[], Tensors]) -> Tensors:
        """Return the next step's result: the one that was kept, or else a new one."""
        self._steps += 1
        if self._folder is None:
            return compute()
        path = self._folder / f"step-{self._steps:05}.safetensors"
        if all(ranks.gathered(path.exists())):
            return self._read(path)
        result = compute()
        with files.writing(path) as temporary:
            tensors = {name: tensor.contiguous().clone() for name, tensor in result.items()}
            safetensors.torch.save_file(tensors, temporary, {"version": str(VERSION), "run": self._run})
        return result

    def _read(self, path: Path) -> Tensors:
        try:
            with safetensors.safe_open(path, "pt") as opened:
                metadata = opened.metadata() or {}
            version, run, tensors = int(metadata["version"]), metadata["run"], safetensors.torch.load_file(path)
        except (safetensors.SafetensorError, KeyError, ValueError) as error:
            raise QuantizationError(f"The checkpoint's file '{path}' is damaged ({error}). Delete it.") from None
        if version > VERSION:
            raise QuantizationError(f"The checkpoint '{self._folder}' is from a newer release. Upgrade pt2e_quant.")
        if run != self._run:
            raise QuantizationError(
                f"The checkpoint '{self._folder}' is of another model, config, list of methods or sequence of batches. "
                "Repeat the call exactly, without shuffling, or name another folder."
            )
        return tensors


def _description(model: GraphModule) -> Iterable[Any]:
    for node in all_nodes(model):
        if node.op == "get_attr" and isinstance(attribute(node), Tensor):
            yield attribute(node)
        elif observer := observer_at(node):
            yield f"{type(observer).__name__} {observer.encoding} {observer.encoding.symmetric}"
        elif is_layer(node):
            yield op_name(node)


def _digest(*parts: Iterable[Any]) -> str:
    digest = hashlib.sha256()
    for item in (item for part in parts for item in part):
        if isinstance(item, Tensor):
            digest.update(item.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
        digest.update(str(list(item.shape) if isinstance(item, Tensor) else item).encode())
    return digest.hexdigest()
