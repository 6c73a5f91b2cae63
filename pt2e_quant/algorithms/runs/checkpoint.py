"""Keeps the result of each step of a long run, so that the run can resume.

A checkpoint is a folder with a safetensors file for each finished step. Each names its version and its run.
"""

import hashlib
from collections.abc import Callable
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from torch import Tensor
from torch.fx import GraphModule, Node

from pt2e_quant.algorithms.algorithm import Algorithm
from pt2e_quant.algorithms.statistics.data import Data
from pt2e_quant.base import files, ranks
from pt2e_quant.base.errors import QuantizationError
from pt2e_quant.flow.simulation import observer_at
from pt2e_quant.graph.fingerprints import bytes_of, fingerprint
from pt2e_quant.graph.nodes import all_nodes, attribute, op_name
from pt2e_quant.layers import is_layer

VERSION = 2

Tensors = dict[str, Tensor]
Methods = list[Algorithm] | None


class Checkpoint:
    """Numbers the steps in the order in which they are asked for. Without a folder it keeps nothing.

    `methods` is None for "best". The model must stay as it is.
    """

    def __init__(self, folder: files.PathLike | None, model: GraphModule, data: Data, methods: Methods) -> None:
        self._folder, self._steps = None if folder is None else Path(folder), 0
        if self._folder is None:
            return
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise QuantizationError(f"Cannot keep a checkpoint in '{folder}' ({error}). Name a folder.") from None
        self._run = " ".join(ranks.gathered(_digest(model, data, methods)))
        self._run_in_version_1 = cache(lambda: " ".join(ranks.gathered(_digest_of_version_1(model, data, methods))))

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
        if run != (self._run if version == VERSION else self._run_in_version_1()):
            raise QuantizationError(
                f"The checkpoint '{self._folder}' is of another model, config, list of methods or sequence of batches. "
                "Repeat the call exactly, without shuffling, or name another folder."
            )
        return tensors


def _digest(model: GraphModule, data: Data, methods: Methods) -> str:
    """Cover all that a step's result depends on."""
    options = None if methods is None else [(method, method.rounds) for method in methods]
    nodes = (node for node in all_nodes(model) if node.op != "call_module" or observer_at(node))
    return fingerprint(options, *map(_node_digest, nodes), *map(fingerprint, data)).hex()


def _node_digest(node: Node) -> bytes:
    if observer := observer_at(node):
        subject: Any = observer, observer.state_dict()
    elif node.op == "get_attr" and isinstance(attribute(node), Tensor):
        subject = attribute(node)
    else:
        subject = op_name(node)
    return fingerprint(node.name, subject, repr((node.args, node.kwargs)))


def _digest_of_version_1(model: GraphModule, data: Data, methods: Methods) -> str:
    """It left out the observers' options, and the ops between the layers."""
    described = [f"{type(method).__name__} {sorted(vars(method).items())}" for method in methods or ()]
    items: list[Any] = ["best" if methods is None else described]
    for node in all_nodes(model):
        if node.op == "get_attr" and isinstance(attribute(node), Tensor):
            items.append(attribute(node))
        elif observer := observer_at(node):
            items.append(f"{type(observer).__name__} {observer.encoding} {observer.encoding.symmetric}")
        elif is_layer(node):
            items.append(op_name(node))
    digest = hashlib.sha256()
    for item in chain(items, chain.from_iterable(data)):
        if isinstance(item, Tensor):
            digest.update(bytes_of(item).cpu().numpy().data)
        digest.update(str(list(item.shape) if isinstance(item, Tensor) else item).encode())
    return digest.hexdigest()
