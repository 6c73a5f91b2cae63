"""A block of layers, as a recovery method sees it."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor

from pt2e_quant.algorithms.fitting.layer import Layer
from pt2e_quant.algorithms.statistics.totals import Totals


@dataclass(frozen=True)
class Block:
    """A stretch of the graph that ends where one tensor carries all its work, such as a transformer's layer.

    A method assigns to the `weight` and `qparams` of its `layers`, which have no data of their own.
    """

    layers: Sequence[Layer]
    batches: int  # on the rank that has most
    _error: Callable[[Mapping[Layer, Tensor], int], Tensor]

    def error(self, weights: Mapping[Layer, Tensor], batches: range) -> float:
        """Return how far the block's output is from the float model's, if it computes with some weights."""
        totals = Totals()
        for batch in batches:
            totals.add("error", float(self._error(weights, batch)))
        return float(totals.result()["error"])

    def gradients(self, weights: Mapping[Layer, Tensor], batch: int) -> list[Tensor]:
        """Return that error's gradient for each of the weights, which is zero where the graph has none."""
        leaves, totals = {layer: weight.detach().requires_grad_() for layer, weight in weights.items()}, Totals()
        found: Sequence[Tensor | None] = [None] * len(leaves)
        # Some ops have no gradient. An error of any other kind also shows when the block runs without one.
        with torch.enable_grad(), suppress(RuntimeError):
            found = torch.autograd.grad(self._error(leaves, batch), list(leaves.values()), allow_unused=True)
        for place, (gradient, leaf) in enumerate(zip(found, leaves.values(), strict=True)):
            totals.add(place, torch.zeros_like(leaf) if gradient is None else gradient.nan_to_num(0, 0, 0))
        return list(totals.result().values())
