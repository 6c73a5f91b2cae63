"""YAQA: GPTQ in which a layer's outputs also make up for each other's errors, as the rest of the model sees them."""

from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from pt2e_quant.algorithms.fitting.feedback import Rounded, Rounder
from pt2e_quant.algorithms.fitting.layer import Layer, output_hessians
from pt2e_quant.algorithms.fitting.least_squares import cholesky
from pt2e_quant.algorithms.gptq import GPTQ
from pt2e_quant.algorithms.statistics.data import Sight

_SHRINKAGE = 0.3  # of the correlations between outputs, which gradients show only roughly


@dataclass(frozen=True)
class YAQA(GPTQ):
    """Rounds the outputs of a low-bit linear layer in so many `turns`, from the most important down.

    The error is weighed by a Hessian of the inputs and one of the outputs, which comes from the model's gradients.
    Other layers get plain GPTQ.
    """

    turns: int = 8
    sight = Sight.GRADIENTS

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require("turns", 1, 1000, int)

    def _round(self, layer: Layer, ideal: Tensor, rounder: Rounder) -> Rounded:
        if not (hessians := output_hessians(layer)):
            return super()._round(layer, ideal, rounder)
        bands = [_Band(*each) for each in zip(hessians, accumulate(map(len, hessians), initial=0), strict=False)]
        errors, done, parts = torch.zeros_like(ideal[0]), list[Tensor](), list[Rounded]()
        for turn in reversed(range(self.turns)):
            shares = [band.share(turn, self.turns, errors) for band in bands]
            outputs, shifts = map(torch.cat, zip(*shares, strict=True))
            if len(outputs):
                done.append(outputs)
                parts.append(rounder(ideal[:, outputs] + shifts, outputs))
                errors[outputs] = ideal[0, outputs] - parts[-1].weights[0]
        places, scales = torch.cat(done).argsort(), [part.scales for part in parts if part.scales is not None]
        weights = torch.cat([part.weights for part in parts], 1)[:, places]
        return Rounded(weights, torch.cat(scales, 1)[:, places] if scales else None)


class _Band:
    """Some neighbouring outputs, from the least important to the most."""

    def __init__(self, hessian: Tensor, first: int) -> None:
        sizes, order = hessian.diagonal().sort(stable=True)
        self._outputs = first + order
        self._root = cholesky(hessian[order[:, None], order][None], _SHRINKAGE * sizes + 0.01 * sizes.mean())[0]

    def share(self, turn: int, turns: int, errors: Tensor) -> tuple[Tensor, Tensor]:
        """Return a turn's outputs, and the shifts of their weights that best make up for the later turns' errors."""
        start, end = (len(self._outputs) * each // turns for each in (turn, turn + 1))
        pushed = self._root[end:, start:end].T @ errors[self._outputs[end:]]
        shifts = torch.linalg.solve_triangular(self._root[start:end, start:end].T, pushed, upper=True)
        return self._outputs[start:end], shifts
