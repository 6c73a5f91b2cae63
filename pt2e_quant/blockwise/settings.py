"""One set of arguments for the pipeline, which each piece of a model then goes through."""

import copy
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.fx import GraphModule

from pt2e_quant import api
from pt2e_quant.algorithms.runs.recovery import Algorithms
from pt2e_quant.base.errors import NothingAnnotatedError
from pt2e_quant.blockwise import memory
from pt2e_quant.flow.annotate import parts_of
from pt2e_quant.flow.batches import Batch
from pt2e_quant.flow.lower import Backend
from pt2e_quant.flow.prepare import observer_nodes
from pt2e_quant.flow.quantizer import Quantizer
from pt2e_quant.graph.modules import Program, opened
from pt2e_quant.graph.nodes import graphs
from pt2e_quant.graph.state import IS_PIECE, KEEPS_STRUCTURE
from pt2e_quant.layers.records import LOWERED, Layer, describe_layers, require_none_in_float
from pt2e_quant.quantizers.recipe import Recipe
from pt2e_quant.quantizers.torchao_adapter import adapt


@dataclass(frozen=True)
class Settings:
    backend: Backend
    quantizer: Any
    algorithms: Algorithms
    strict: bool
    device: torch.device
    keeps_structure: bool = False  # whether recovery methods must do without new ops and tensors
    joins_pieces: bool = False

    @classmethod
    def of(
        cls, backend: str | Backend, config: Any, algorithms: Algorithms, strict: bool, device: torch.device | None
    ) -> "Settings":
        """Take the arguments of `pt2e_quant.quantize`. A wrong config or a missing accelerator fails here, early."""
        chosen = api.backend_named(backend)
        quantizer = copy.deepcopy(api.quantizer_for(chosen, config))
        device = device or chosen.default_device()
        if chosen.device:
            chosen.require(device)
        if isinstance(config, Recipe) and algorithms is None:
            algorithms = config.algorithms
        settings = cls(chosen, quantizer, algorithms, strict, device)
        for each in settings._quantizers():
            each.selection.sees_a_part = True
        return settings

    @property
    def dtype(self) -> torch.dtype | None:
        """What a checkpoint's floats are widened to. The CPU's kernels take float32."""
        return torch.float32 if self.device.type == "cpu" else None

    @property
    def is_static(self) -> bool:
        return any(each.selection.everywhere and each.selection.everywhere.is_static for each in self._quantizers())

    def require_selectors(self, model: nn.Module) -> None:
        """No piece can tell that a name is misspelled, since it may be another piece's."""
        for each in self._quantizers():
            each.selection.require_modules(model)

    def quantize(self, program: Program, batches: Iterable[Batch] | None) -> GraphModule:
        """Return a piece with its layers' records, in float if the quantizer takes nothing in it."""
        prepared = api.prepare_pt2e(program, self.quantizer)
        if self.keeps_structure:
            prepared.meta[KEEPS_STRUCTURE] = True
        if self.joins_pieces:
            prepared.meta[IS_PIECE] = True
        memory.garbage.expect(prepared)
        if any(map(observer_nodes, graphs(prepared))):
            prepared = api.complete(prepared, batches, self.backend, self.algorithms, strict=self.strict)
        if LOWERED not in prepared.meta:
            prepared.meta[LOWERED] = describe_layers(opened(prepared))
            if self.strict:
                require_none_in_float(prepared.meta[LOWERED])
        return prepared

    def require_any_quantized(self, layers: Iterable[Layer]) -> None:
        if not any(layer.weights not in ("", "float32", "float16", "bfloat16", "float64") for layer in layers):
            raise NothingAnnotatedError(
                f"{self.quantizer} annotated nothing, so the whole model would stay in float. Check the quantizer's "
                "configs and patterns against the model."
            )

    def _quantizers(self) -> list[Quantizer]:
        return [each for chain in parts_of(self.quantizer, adapt) for each in chain]
