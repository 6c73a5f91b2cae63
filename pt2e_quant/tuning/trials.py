"""Builds, evaluates and times the candidates of a search."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram

from pt2e_quant.algorithms.statistics.store import Store
from pt2e_quant.api import quantize
from pt2e_quant.base.errors import QuantizationError
from pt2e_quant.flow.batches import Batch, Call, copied
from pt2e_quant.flow.lower import Backend
from pt2e_quant.graph.modules import editable_copy, written_buffers
from pt2e_quant.quantizers.recipe import Recipe
from pt2e_quant.reporting.stopwatch import latencies

_SECONDS_A_TURN = 0.03


@dataclass(frozen=True)
class Workload:
    program: ExportedProgram
    example_args: Batch
    store: Store
    backend: Backend

    def batches(self) -> Iterator[Batch] | None:
        return map(copied, self.store) if len(self.store) else None


@dataclass(frozen=True)
class Trial:
    """A candidate. `speedup` is over the float model, and None if the backend's kernels do not run in this process."""

    recipe: Recipe
    drop: float
    speedup: float | None


class Bench:
    """Keeps a record of all trials, and the model of the one that would be chosen."""

    def __init__(self, workload: Workload, model: Any, evaluate: Callable[[nn.Module], Any], max_drop: float) -> None:
        self._workload, self._model, self._evaluate, self.max_drop = workload, model, evaluate, max_drop
        self._has_state = bool(written_buffers(editable_copy(workload.program)))
        self.trials: list[Trial] = []
        self.choice: tuple[Trial | None, Any] = None, None
        self._float_score = self._score(self.float_model())
        if not math.isfinite(self._float_score):
            raise QuantizationError(f"evaluate gives the float model {self._float_score}. It must be a finite score.")

    def float_model(self) -> nn.Module:
        """Running a model that has state would change it, so a copy stands in for it."""
        is_usable = isinstance(self._model, nn.Module) and not self._has_state
        return self._model if is_usable else editable_copy(self._workload.program)

    def meets(self, recipe: Recipe) -> bool:
        known = next((trial for trial in self.trials if trial.recipe == recipe), None)
        return (known or self._try(recipe)).drop <= self.max_drop

    def _try(self, recipe: Recipe) -> Trial:
        work = self._workload
        model = quantize(work.program, work.example_args, work.batches(), backend=work.backend, config=recipe)
        drop = self._float_score - self._score(self._expendable(model))
        trial = Trial(recipe, math.inf if math.isnan(drop) else drop, self._speedup(model))
        self.trials.append(trial)
        is_fast = trial.speedup is None or trial.speedup >= 1
        if is_fast and (self.choice[0] is None or self._merit(trial) > self._merit(self.choice[0])):
            self.choice = trial, model
        return trial

    def _merit(self, trial: Trial) -> tuple[float, float]:
        """Within the budget speed decides, or else the number of exceptions. Beyond it, the drop does."""
        return -max(trial.drop, self.max_drop), trial.speedup or -len(trial.recipe.layers)

    def _score(self, model: nn.Module) -> float:
        with torch.no_grad():
            score = self._evaluate(model)
        try:
            return float(score)
        except (TypeError, ValueError, RuntimeError):
            raise QuantizationError(f"evaluate must return one number, but gave a {type(score).__name__}.") from None

    @torch.no_grad()
    def _speedup(self, model: nn.Module) -> float | None:
        if not self._workload.backend.rules:
            return None
        both = {"float": self.float_model(), "quantized": self._expendable(model)}
        milliseconds = latencies(both, Call.of(self._workload.example_args), _SECONDS_A_TURN, pause=0)
        return milliseconds["float"] / milliseconds["quantized"]

    def _expendable(self, model: nn.Module) -> nn.Module:
        return editable_copy(model) if self._has_state else model
