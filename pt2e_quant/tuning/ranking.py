"""Orders the ways to widen a layer by the error that each removes for the time that it costs."""

import math
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import torch
from torch.fx import GraphModule

from pt2e_quant.algorithms.runs import stages
from pt2e_quant.algorithms.runs.best import rescaling_for
from pt2e_quant.algorithms.runs.checkpoint import Checkpoint
from pt2e_quant.algorithms.runs.recovery import methods_of
from pt2e_quant.algorithms.statistics.data import stored
from pt2e_quant.api import prepare_pt2e, quantizer_for
from pt2e_quant.base.errors import NothingAnnotatedError
from pt2e_quant.flow.batches import Call
from pt2e_quant.flow.convert import convert_opened
from pt2e_quant.flow.lower import lower_with
from pt2e_quant.flow.normalize import normalize
from pt2e_quant.graph.modules import opened
from pt2e_quant.graph.nodes import all_nodes, layer_name, notes
from pt2e_quant.layers import is_layer, multiply_adds
from pt2e_quant.layers.records import LOWERED
from pt2e_quant.quantizers.recipe import Recipe
from pt2e_quant.reporting.layer_times import layer_seconds
from pt2e_quant.specs.presets import as_config, preset
from pt2e_quant.tuning.sensitivity import sensitivities
from pt2e_quant.tuning.trials import Workload

_BATCHES = 32
_LEAST_COST = 0.05  # of a step, as a share of a typical layer's time, so that fewer steps are better


class _Measured(NamedTuple):
    """By the layers' names."""

    noise: dict[str, float]
    cost: dict[str, float]


class Ranking:
    """A sequence of steps, each of which gives one layer a wider config. It stops short of an all-float model."""

    def __init__(self, workload: Workload, start: Recipe) -> None:
        self._workload, self._start = workload, start
        self._base = self._measure(start)
        self._options: dict[str | None, _Measured] = {None: _Measured({}, self._float_costs())}
        for name in self._wider_presets():
            with suppress(NothingAnnotatedError):
                self._options[name] = self._measure(Recipe(name, algorithms=start.algorithms))
        self._steps = self._order()

    def __len__(self) -> int:
        return len(self._steps)

    def recipe(self, steps: int) -> Recipe:
        return replace(self._start, layers={**self._start.layers, **dict(self._steps[:steps])})

    def presets_faster_than(self, steps: int | None) -> list[Recipe]:
        """Return the wider presets that promise to be faster as a whole than so many steps, or than no solution."""
        widened = {name: self._options[option].cost[name] for name, option in self._steps[:steps]}
        limit = math.inf if steps is None else sum((self._base.cost | widened).values())
        return [
            replace(self._start, config=name)
            for name, measured in self._options.items()
            if name is not None and sum(measured.cost.values()) < limit
        ]

    def _order(self) -> list[tuple[str, str | None]]:
        now = {name: (noise, self._base.cost[name]) for name, noise in self._base.noise.items()}
        least_cost = _LEAST_COST * sum(self._base.cost.values()) / max(len(now), 1) or 1.0
        steps: list[tuple[str, str | None]] = []

        def after(name: str, option: str | None) -> tuple[float, float]:
            return self._options[option].noise.get(name, 0.0), self._options[option].cost[name]

        def worth(step: tuple[str, str | None]) -> float:
            (noise, cost), (new_noise, new_cost) = now[step[0]], after(*step)
            return (noise - new_noise) / (max(new_cost - cost, 0) + least_cost)

        while now:
            # A wider preset is worth a step only if it removes much of the error.
            possible = (
                (name, option)
                for name in now
                for option in self._options
                if option is None or after(name, option)[0] < now[name][0] / 2
            )
            steps.append(step := max(possible, key=worth))
            now[step[0]] = after(*step)
            if step[1] is None:
                del now[step[0]]
        return steps[:-1]

    def _wider_presets(self) -> list[str]:
        config = as_config(self._start.config)
        assert config is not None
        weights = config.weight
        is_low_bit = weights is not None and (weights.format.bits < 8 or not weights.format.is_integer)
        if config.is_static:
            names = ["w8a8-dynamic", "w8a16"]
        else:
            names = ["w8a8-dynamic" if is_low_bit and config.input_activation else "w8"]
        quantizer = self._workload.backend.new_quantizer()
        return [name for name in names if name != config.name and quantizer.supports(preset(name))]

    @torch.no_grad()
    def _measure(self, recipe: Recipe) -> _Measured:
        """Rescaling changes which layers suffer, so it comes first. Fitting helps all of them, and is left out."""
        work = self._workload
        model = prepare_pt2e(work.program, quantizer_for(work.backend, recipe))
        with stored(model, work.batches() or [work.example_args]) as all_data:
            data, methods = all_data.at_most(_BATCHES), methods_of(recipe.algorithms)
            if len(work.store):
                methods = [rescaling_for(model)] if methods is None else methods
                stages.rescale(model, methods, data, Checkpoint(None, model, data, None))
            stages.observe(model, data)
            noise = sensitivities(model, data)
        if not work.backend.rules:
            return _Measured(noise, _arithmetic(model, quantized=True))
        return _Measured(noise, self._seconds(opened(lower_with(convert_opened(model), work.backend, strict=False))))

    def _float_costs(self) -> dict[str, float]:
        model = normalize(self._workload.program)
        return self._seconds(model) if self._workload.backend.rules else _arithmetic(model, quantized=False)

    def _seconds(self, model: GraphModule) -> dict[str, float]:
        names = {notes(node).get("origin"): layer_name(node) for node in all_nodes(model) if is_layer(node)}
        names |= {layer.origin: layer.name for layer in model.meta.get(LOWERED, ()) if layer.kernel}
        costs: dict[str, float] = defaultdict(float)
        for origin, seconds in layer_seconds(model, Call.of(self._workload.example_args)).items():
            costs[names.get(origin, origin)] += seconds
        return costs


def _arithmetic(model: GraphModule, *, quantized: bool) -> dict[str, float]:
    """Where nothing can be timed, take a float multiply-add to cost two integer ones."""
    costs: dict[str, float] = defaultdict(float)
    for node in filter(is_layer, all_nodes(model)):
        costs[layer_name(node)] += multiply_adds(node) * (1 if quantized else 2)
    return costs
