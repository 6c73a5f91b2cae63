"""How far a model's outputs are from the float model's."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from pt2e_quant.algorithms.statistics.totals import Totals
from pt2e_quant.base.torch_internals import pytree
from pt2e_quant.flow.batches import copied
from pt2e_quant.flow.simulation import Simulation
from pt2e_quant.observers.base import is_ordinary


def output_noise(reference: Simulation, model: Simulation, batches: Iterable[list[Any]]) -> Tensor:
    """Return the energy of the outputs' error, as a share of theirs."""
    return noise_between((reference(copied(inputs)), model(inputs)) for inputs in batches)


def noise_between(results: Iterable[tuple[Any, Any]]) -> Tensor:
    """Compare the expected and the actual outputs of each batch. Integers count only if there are no floats."""
    totals = Totals()
    for name in ("signal", "noise"):
        totals.add(name, 0.0)
    for both in results:
        pairs = [pair for pair in zip(*map(pytree.tree_leaves, both), strict=True) if isinstance(pair[0], Tensor)]
        for expected, actual in [pair for pair in pairs if pair[0].is_floating_point()] or pairs:
            signal, noise = _energies(expected, actual)
            totals.add("signal", signal)
            totals.add("noise", noise)
    sums = totals.result()
    return (sums["noise"] / sums["signal"].clamp(min=1e-300)).nan_to_num(torch.inf, torch.inf)


def _energies(expected: Tensor, actual: Tensor) -> tuple[float, float]:
    if expected.shape != actual.shape:  # it depends on the data
        return float(expected.float().norm()) ** 2, float(expected.float().norm()) ** 2
    if not expected.is_floating_point():
        return expected.numel(), int((expected != actual).sum())
    counted = is_ordinary(expected)
    signal, noise = (x.where(counted, 0).square_().sum() for x in (expected.float(), actual.float() - expected.float()))
    return float(signal), float(noise)
