"""The stages of a run, each of which edits a prepared model in place: rescale, transform, observe, fit."""

from collections.abc import Iterable, Sequence
from contextlib import closing
from functools import cache, partial
from typing import Any

from torch import Tensor
from torch.fx import GraphModule, Node

from pt2e_quant.algorithms.algorithm import Algorithm, having, sight_of
from pt2e_quant.algorithms.fitting.layer import Layer, apply_changes, changes
from pt2e_quant.algorithms.runs.blocks import Blocks
from pt2e_quant.algorithms.runs.checkpoint import Checkpoint, Tensors
from pt2e_quant.algorithms.runs.sweep import Reader, fittable_weights, sweep
from pt2e_quant.algorithms.statistics.data import Data, Sight
from pt2e_quant.algorithms.statistics.influence import Influence
from pt2e_quant.algorithms.transforms.channels import Channels, gather_activities
from pt2e_quant.algorithms.transforms.links import Link, apply_factors, find_links, weight_of
from pt2e_quant.base import ranks
from pt2e_quant.base.errors import QuantizationError
from pt2e_quant.flow.batches import progress
from pt2e_quant.flow.prepare import needs_calibration
from pt2e_quant.flow.simulation import Observing, observer_at
from pt2e_quant.graph.nodes import graphs
from pt2e_quant.observers import Observer
from pt2e_quant.observers.gathering import gathering
from pt2e_quant.observers.given import DerivedObserver, ForeignObserver, GivenObserver

_FEW_BATCHES = 4


def rescale(model: GraphModule, methods: Sequence[Algorithm], data: Data, checkpoint: Checkpoint) -> list[Link]:
    """Return the links that changed."""
    changed: list[Link] = []
    for method in having("rescale", methods):
        seen = data if method.sight > Sight.INPUTS else data.at_most(_FEW_BATCHES)
        for _ in range(method.rounds):
            if not (links := _rescale_once(model, method, seen, checkpoint)):
                break
            changed += links
    return changed


def transform(model: GraphModule, methods: Sequence[Algorithm]) -> None:
    transforming = having("transform", methods)
    for method in transforming:
        method.transform(model)
    for observer in model.modules() if transforming else ():
        if (
            isinstance(observer, Observer)
            and observer.calls
            and not isinstance(observer, GivenObserver | DerivedObserver)
        ):
            _forget(observer)


def observe(model: GraphModule, data: Data) -> None:
    if needs_calibration(model):
        observing = Observing(model)
        with gathering(model), ranks.failing_together():
            for inputs in progress(data, "Calibrating", "batch"):
                observing(inputs)


def fit(
    model: GraphModule, methods: Sequence[Algorithm], data: Data, checkpoint: Checkpoint, influence: Influence
) -> None:
    """Fit each layer, and then each block."""
    blocks = Blocks(model, data) if having("fit_block", methods) and len(data) else None  # while the weights are float
    if fitting := having("fit", methods):
        _fit_layers(model, fitting, data, checkpoint, influence)
    if blocks:
        blocks.fit(having("fit_block", methods), checkpoint)


def _fit_layers(
    model: GraphModule, methods: Sequence[Algorithm], data: Data, checkpoint: Checkpoint, influence: Influence
) -> None:
    sees_errors = sight_of(methods) >= Sight.ERRORS

    def inputs() -> Iterable[Sequence[list[Any]]]:
        return zip(data.in_float(), data, strict=True) if sees_errors else zip(data)

    def fitted(weight: Node, rows: Reader | None) -> Tensors:
        layer = Layer(weight, rows, influence)
        for method in methods:
            method.fit(layer)
        return changes(layer)

    count = sum(len(fittable_weights(module)) for module in graphs(model))
    with closing(sweep(model, inputs if len(data) else None, influence)) as weights:
        for weight, rows in progress(weights, "Fitting", "layer", count):
            apply_changes(weight, checkpoint.step(partial(fitted, weight, rows)))


def _rescale_once(model: GraphModule, method: Algorithm, data: Data, checkpoint: Checkpoint) -> list[Link]:
    """Show the method each link after those before it have changed. That leaves every other link's tensors alone."""
    links = find_links(model)
    activities = cache(partial(gather_activities, model, links, data))
    chosen: Tensors = {}

    def choose() -> Tensors:
        for index, link in enumerate(progress(links, "Rescaling", "tensor")):
            channels = Channels(link, activities)
            if (factors := method.rescale(channels)) is not None:
                chosen[str(index)] = _checked(factors, link, f"{type(method).__name__} gave '{channels.name}'")
                _apply(link, chosen[str(index)])
        return chosen

    if (kept := checkpoint.step(choose)) is not chosen:
        for index in sorted(kept, key=int):
            _apply(links[int(index)], kept[index])
    return [links[int(index)] for index in kept]


def _checked(factors: Tensor, link: Link, context: str) -> Tensor:
    if not (isinstance(factors, Tensor) and factors.shape == (link.channels,) and factors.log().isfinite().all()):
        raise QuantizationError(f"{context} bad factors. Return {link.channels} positive, finite numbers, or None.")
    return factors.float()


def _apply(link: Link, factors: Tensor) -> None:
    apply_factors(link, factors.to(weight_of(link.consumers[0]).device))
    for observer in filter(None, map(observer_at, link.tensors)):
        if observer.calls:
            _forget(observer)


def _forget(observer: Observer) -> None:
    """Drop the statistics of an earlier calibration, and keep the observer's options."""
    if isinstance(observer, ForeignObserver):
        observer.reset()
        return
    try:  # a user's observer may not have its own `reset`
        observer.load_state_dict(type(observer)(observer.encoding).state_dict())
    except TypeError:
        raise QuantizationError(
            f"A {type(observer).__name__} has seen values that are now rescaled. Prepare the model again, and "
            "calibrate it once, with `algorithms`."
        ) from None
