"""How far outputs are from the float model's. Reports, `tune` and recovery methods all measure with this."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pt2e_quant.algorithms.statistics.data import Data
from pt2e_quant.algorithms.statistics.totals import Totals
from pt2e_quant.base import ranks
from pt2e_quant.base.torch_internals import pytree
from pt2e_quant.flow.simulation import Simulation
from pt2e_quant.numerics.affine import ELEMENTS_AT_ONCE
from pt2e_quant.observers.base import is_ordinary


@dataclass
class Noise:
    """Sums the energies of a signal and of its error. Masks, and values that are not finite, are no signal."""

    signal: float = 0.0
    error: float = 0.0

    def add(self, actual: Tensor, expected: Tensor) -> "Noise":
        if actual.shape == expected.shape:  # shapes that depend on the data may differ
            counted = is_ordinary(expected)
            self.signal += energy(expected.where(counted, 0))
            self.error += energy((actual.float() - expected.float()).where(counted, 0))
        return self

    def add_outputs(self, actual: Any, expected: Any) -> None:
        for pair in float_pairs(actual, expected):
            self.add(*pair)

    @property
    def share(self) -> float:
        """The error's energy over the signal's."""
        return math.inf if math.isnan(self.error) else self.error / max(self.signal, 1e-300)

    @property
    def sqnr(self) -> float:
        if self.error == 0:
            return math.inf if self.signal else math.nan
        return -10 * math.log10(self.share) if self.signal else -math.inf


def energy(x: Tensor) -> float:
    """Sum the squares in float64, where none overflows, and in parts, because logits can be large."""
    return float(sum(part.double().square().sum() for part in x.detach().flatten().split(ELEMENTS_AT_ONCE)))


def float_pairs(actual: Any, expected: Any) -> list[tuple[Tensor, Tensor]]:
    return [pair for pair in _pairs(actual, expected) if pair[1].is_floating_point()]


class Weighting:
    """Stretches the outputs of a piece, so that their squared errors count as they do for the whole model's loss."""

    def __init__(self, data: Data) -> None:
        totals = Totals()
        for gradients in filter(None, data.gradients()):
            for place, gradient in enumerate(gradients):
                if gradient is not None:
                    rows = gradient.float().flatten(0, -2)
                    totals.add(place, (rows * rows.norm(dim=1, keepdim=True).reciprocal().nan_to_num(0, 0)).T @ rows)
        self._roots = {place: _root(each) for place, each in totals.result().items() if each.isfinite().all()}

    def __call__(self, outputs: Any, gradients: Sequence[Tensor | None] | None) -> Any:
        if gradients is None or not self._roots:
            return outputs
        pairs = enumerate(zip(pytree.tree_leaves(outputs), gradients, strict=True))
        return [
            y.float() @ self._roots[place] * gradient.float().norm(dim=-1, keepdim=True).sqrt()
            for place, (y, gradient) in pairs
            if place in self._roots and gradient is not None
        ]


def _root(hessian: Tensor) -> Tensor:
    values, vectors = torch.linalg.eigh(hessian)
    root: Tensor = vectors * (values / values.mean()).nan_to_num(0).clamp(min=0).sqrt()
    return root


def output_noise(reference: Simulation, model: Simulation, data: Data, weighting: Weighting) -> Tensor:
    """Return the outputs' share of noise on all ranks. It has to rank any models, so no difference is left out."""
    noise = Noise()
    for float_inputs, inputs, gradients in zip(data.in_float(), data, data.gradients(), strict=True):
        wanted, found = weighting(reference(float_inputs), gradients), weighting(model(inputs), gradients)
        for actual, expected in float_pairs(found, wanted) or _pairs(found, wanted):
            if actual.shape != expected.shape:
                noise.add(torch.zeros_like(expected), expected.float())
            elif expected.is_floating_point():
                noise.add(actual, expected)
            else:
                noise.add(actual == expected, torch.ones_like(expected, dtype=torch.float32))
    (sums,) = ranks.combined({"energies": torch.tensor([noise.signal, noise.error], dtype=torch.float64)}).values()
    return sums.new_tensor(Noise(*sums.tolist()).share)


def _pairs(actual: Any, expected: Any) -> list[tuple[Tensor, Tensor]]:
    pairs = zip(pytree.tree_leaves(actual), pytree.tree_leaves(expected), strict=True)
    return [pair for pair in pairs if isinstance(pair[1], Tensor)]
