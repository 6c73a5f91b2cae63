"""Searches for the fastest quantized model within a budget of accuracy."""

import math
import warnings
from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

from torch import nn
from torch.export import ExportedProgram

from pt2e_quant.algorithms.runs.recovery import Algorithms
from pt2e_quant.algorithms.statistics.store import Store
from pt2e_quant.api import DEFAULT_BACKEND, DEFAULT_CONFIG, backend_named
from pt2e_quant.base.errors import QuantizationError
from pt2e_quant.base.ranks import this_rank_only
from pt2e_quant.flow.batches import Batch, calls, copied
from pt2e_quant.flow.lower import Backend
from pt2e_quant.flow.quantizer import Quantizer
from pt2e_quant.flow.tracing import trace
from pt2e_quant.quantizers.recipe import Recipe
from pt2e_quant.reporting.table import render_columns
from pt2e_quant.specs.presets import QuantizationConfig, preset
from pt2e_quant.tuning.ranking import Ranking
from pt2e_quant.tuning.trials import Bench, Trial, Workload

_RESOLUTION = 8  # the search ends when it knows the number of layers to one part in so many


@dataclass(frozen=True, repr=False)
class Tuned:
    """What `tune` found. `quantize` makes the same model from `recipe`. Prints as a table of the trials."""

    model: nn.Module
    recipe: Recipe
    met: bool
    trials: tuple[Trial, ...]

    def __repr__(self) -> str:
        columns: dict[str, Callable[[Trial], str]] = {
            "": lambda trial: "*" * (trial.recipe is self.recipe),
            "config": lambda trial: str(trial.recipe.config),
            "algorithms": lambda trial: str(trial.recipe.algorithms or ""),
            "other layers": lambda trial: str(len(trial.recipe.layers)),
            "drop": lambda trial: f"{trial.drop:.4g}",
            "times float's speed": lambda trial: "" if trial.speedup is None else f"{trial.speedup:.2f}",
        }
        verdict = "The budget is met." if self.met else "No quantized model met the budget."
        verdict += " The result is the float model." * (self.recipe.config is None)
        return f"{render_columns(self.trials, columns, numeric=list(columns)[3:])}\n\n{verdict}"


@this_rank_only()  # its choices rest on timings, which ranks would not agree on
def tune(
    model: nn.Module | ExportedProgram,
    example_args: Batch,
    calibration: Iterable[Batch] | None,
    *,
    evaluate: Callable[[nn.Module], Any],
    max_drop: float,
    backend: str | Backend = DEFAULT_BACKEND,
    config: str | QuantizationConfig | Recipe = DEFAULT_CONFIG,
    dynamic_shapes: Any = None,
    algorithms: Algorithms = "best",
) -> Tuned:
    """Seek the fastest model whose `evaluate(model)`, of which more is better, is within `max_drop` of float's.

    It tries `config` as it is, then with `algorithms`, and then with wider formats or float for the fewest layers.
    The result is never slower than the float model on `example_args`.
    """
    if not callable(evaluate):
        raise QuantizationError("evaluate must be a function that takes a model and returns its score.")
    if isinstance(max_drop, bool) or not isinstance(max_drop, int | float) or math.isnan(max_drop):
        raise QuantizationError(f"max_drop must be a number in the units of evaluate, but is {max_drop!r}.")
    if not isinstance(config, str | QuantizationConfig | Recipe) or getattr(config, "config", config) is None:
        raise QuantizationError("tune needs a config to start from, such as 'w8a8'. To fix some layers, pass a Recipe.")
    if config is DEFAULT_CONFIG and isinstance(own := backend_named(backend).new_quantizer(), Quantizer):
        config = config if own.selection.everywhere == preset(config) else own.selection.everywhere or config
    start = config if isinstance(config, Recipe) else Recipe(config)
    recovering = replace(start, algorithms=start.algorithms or algorithms)
    with closing(Store(share=0.25)) as batches:
        for call in calls(calibration, "Reading") if calibration is not None else ():
            batches.append(copied(call.kwargs or call.args))
        program = trace(model, example_args, dynamic_shapes)
        workload = Workload(program, example_args, batches, backend_named(backend))
        bench = Bench(workload, model, evaluate, max_drop)
        if not (bench.meets(start) or bench.meets(recovering)):
            _widen(bench, Ranking(workload, recovering))
    return _conclude(bench)


def _widen(bench: Bench, ranking: Ranking) -> None:
    """Double the number of steps until they suffice, and then bisect."""
    too_few, enough = 0, None
    while enough is None and too_few < len(ranking):
        count = min(2 * too_few or 1, len(ranking))
        too_few, enough = (too_few, count) if bench.meets(ranking.recipe(count)) else (count, None)
    while enough is not None and enough - too_few > max(1, enough // _RESOLUTION):
        count = (too_few + enough) // 2
        too_few, enough = (too_few, count) if bench.meets(ranking.recipe(count)) else (count, enough)
    for recipe in ranking.presets_faster_than(enough):
        bench.meets(recipe)


def _conclude(bench: Bench) -> Tuned:
    trials, (chosen, model) = tuple(bench.trials), bench.choice
    met = any(trial.drop <= bench.max_drop for trial in trials)
    if not met:
        warnings.warn(
            f"No quantized model is within max_drop={bench.max_drop:g}: the least drop was "
            f"{min(trial.drop for trial in trials):g}. The result is the nearest that is not slower than float.",
            stacklevel=3,
        )
    elif chosen is None or chosen.drop > bench.max_drop:
        warnings.warn("Every model within the budget is slower than float, so the result is float.", stacklevel=3)
        chosen = None
    return Tuned(model, chosen.recipe, met, trials) if chosen else Tuned(bench.float_model(), Recipe(None), met, trials)
