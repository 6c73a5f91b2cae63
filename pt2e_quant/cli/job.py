"""A model, its data and the choices for quantizing it, as the options give them."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.export.passes import move_to_device_pass
from torch.fx import GraphModule

import pt2e_quant as pq
from pt2e_quant.api import quantizer_for
from pt2e_quant.base.errors import QuantizationError
from pt2e_quant.base.torch_internals import pytree
from pt2e_quant.cli.data import Data
from pt2e_quant.cli.models import Model, open_model
from pt2e_quant.flow.batches import Call

_BATCHES_TO_COMPARE = 16


def recipe_of(config: str | None, recipe: Path | None) -> pq.Recipe:
    if config and recipe:
        raise QuantizationError("A recipe has a config of its own. Pass --config or --recipe, not both.")
    return pq.Recipe.load(recipe) if recipe else pq.Recipe(config or "w8a8")


def names_in(option: str) -> list[str]:
    return [name.strip() for name in option.split(",")]


@dataclass(frozen=True)
class Job:
    model: Model
    batches: list[Call] | None
    backend: pq.Backend
    recipe: pq.Recipe
    strict: bool
    device: torch.device

    @classmethod
    def of(
        cls,
        model: str,
        backend: pq.Backend,
        config: str | None,
        algorithms: str | None,
        recipe: Path | None,
        calibration: Path | None,
        strict: bool,
        for_serving: bool = False,
        **reading: Any,
    ) -> "Job":
        choices = recipe_of(config, recipe)
        if algorithms:
            choices = replace(choices, algorithms=names_in(algorithms))
        quantizer_for(backend, choices)  # refuses a config before a model is downloaded for it
        opened, device = open_model(model, for_serving=for_serving), backend.default_device()
        if device.type != "cpu":
            example = Call(*pytree.tree_map_only(Tensor, lambda x: x.to(device), tuple(opened.example)))
            opened = replace(opened, program=move_to_device_pass(opened.program, str(device)), example=example)
        batches = Data(calibration, **reading).batches_for(opened) if calibration else None
        return cls(opened, batches, backend, choices, strict, device)

    @property
    def samples(self) -> list[Call]:
        """The batches on which errors are measured."""
        return (self.batches or [self.model.example])[:_BATCHES_TO_COMPARE]

    def converted(self) -> GraphModule:
        without_rules = pq.Backend(self.backend.quantizer)
        program, example = self.model.program, self.model.example
        return pq.quantize(
            program, example, self.batches, backend=without_rules, config=self.recipe, strict=self.strict
        )

    def lowered(self, converted: GraphModule) -> GraphModule:
        """A backend without rules has its kernels in another runtime, so its model stays as it is."""
        return pq.lower(converted, self.backend, strict=self.strict) if self.backend.rules else converted
