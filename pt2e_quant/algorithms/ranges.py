"""Chooses each activation's range by its effect on the model's outputs, with room for data that is yet to come.

An observer minimizes its own tensor's error on the batches that it saw. But the rare large values of a network's
last layers decide its answer, and new inputs exceed them, while coarser steps cost next to nothing there.
"""

import math
from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from pt2e_quant.algorithms.fitting.layer import FittedObserver
from pt2e_quant.algorithms.statistics.influence import Exposure, Influence, has_free_range
from pt2e_quant.flow.prepare import observer_nodes
from pt2e_quant.flow.simulation import is_constant
from pt2e_quant.graph.nodes import attribute
from pt2e_quant.numerics import affine
from pt2e_quant.numerics.affine import QParams
from pt2e_quant.observers import Observer

_STRETCHES = torch.logspace(0, 3, 25, base=2, dtype=torch.float64)  # of each end of the observer's range
_DEVIATIONS = torch.linspace(-4, 4, 17, dtype=torch.float64)
_SPARE, _MOST_EXTRA = 0.2, 3  # a share of the typical range's rounding noise, and a factor
_LEAST_DRIFT = 0.02  # below this, a tensor is bounded
_COHERENCE = 4  # neighbours are clipped together, so their errors add up where those of rounding cancel


def widen_ranges(model: GraphModule, influence: Influence, among: Collection[Node] | None = None) -> None:
    nodes = observer_nodes(model)
    with_constants = {node.target for node in nodes if is_constant(node)}
    chosen = (node for node in nodes if node.target not in with_constants and (among is None or node in among))
    observers = {str(node.target): attribute(node) for node in chosen}
    choices = {
        name: _least_error(observer, exposure)
        for name, observer in observers.items()
        if has_free_range(observer) and observer.has_data() and (exposure := influence.exposure(name))
    }
    spare = _SPARE * sum(choice.rounding for choice in choices.values()) / max(len(choices), 1)
    for name, choice in choices.items():
        # Where rounding costs next to nothing beside the rest of the model, more room is free insurance.
        extra = min(max(math.sqrt(spare / (choice.rounding or math.inf)), 1), _MOST_EXTRA) if choice.drifts else 1
        scale, zero_point = choice.qparams
        model.add_submodule(name, FittedObserver(observers[name].encoding, scale * extra, zero_point))


class _Choice(NamedTuple):
    qparams: QParams
    rounding: float  # the noise in the outputs
    drifts: bool


def _least_error(observer: Observer, exposure: Exposure) -> _Choice:
    format, _, symmetric, _ = observer.encoding
    low, high = observer.range()
    lows, highs = torch.cartesian_prod(min(float(low), 0) * _STRETCHES, max(float(high), 0) * _STRETCHES).T
    scale, zero_point = affine.choose_qparams(lows, highs, format, symmetric=symmetric)
    step, limits = scale.double(), (format.max - zero_point, zero_point - format.min)
    rounding = (step[:, None].square() / 12).minimum(exposure.magnitudes.square()) @ exposure.weights.sum(0)
    clipping = sum(_clipping(exposure, side, limit * step) for side, limit in enumerate(limits))
    best = (rounding + _COHERENCE * clipping).argmin()
    qparams = QParams(scale[best].to(low.device), zero_point[best].to(low.device))
    return _Choice(qparams, float(rounding[best]), exposure.drift > _LEAST_DRIFT)


def _clipping(exposure: Exposure, side: int, limits: Tensor) -> Tensor:
    """Let each value vary as much as the peak does from batch to batch."""
    odds = (-_DEVIATIONS.square() / 2).softmax(0)
    values = torch.outer(exposure.magnitudes, (exposure.drift * _DEVIATIONS).exp()).flatten()
    weights = torch.outer(exposure.weights[side], odds).flatten()
    reached = (values > limits.min()) & (weights > 0)
    return (values[reached] - limits[:, None]).clamp(min=0).square() @ weights[reached]
