"""AdaRound: learns for each weight whether to round it up or down."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from pt2e_quant.algorithms.algorithm import Algorithm
from pt2e_quant.algorithms.fitting import search
from pt2e_quant.algorithms.fitting.layer import Layer
from pt2e_quant.algorithms.fitting.least_squares import quadratic_of
from pt2e_quant.numerics import affine
from pt2e_quant.numerics.formats import Format

_DAMPING = 0.01
_MOMENTUM = 0.9


@dataclass(frozen=True)
class AdaRound(Algorithm):
    """Relaxes each choice to a share between 0 and 1, and descends on the layer's output error for `steps`.

    A growing penalty drives the shares to 0 or 1. An output that ends up worse than with nearest rounding takes that.
    Weights in a floating-point format are left alone.
    """

    steps: int = 100

    def __post_init__(self) -> None:
        self._require("steps", 1, math.inf, int)

    def fit(self, layer: Layer) -> None:
        format = layer.encoding.format
        if not format.is_integer or (quadratic := quadratic_of(layer, _DAMPING)) is None:
            return
        root, ideal = quadratic.root[:, quadratic.order.argsort()], quadratic.ideal
        layer.weight = layer.as_weight(ideal)
        scale, zero_point = (layer.as_matrices(search.per_weight(values, layer)) for values in layer.qparams)
        exact = ideal / scale + zero_point
        learned, nearest = self._learn(exact, scale, root @ root.mT, format), affine.nearest(exact, format)
        errors = [(((codes - exact) * scale) @ root).square().sum(2, keepdim=True) for codes in (learned, nearest)]
        quadratic.finish(layer, (learned.where(errors[0] < errors[1], nearest) - zero_point) * scale)

    def _learn(self, exact: Tensor, scale: Tensor, hessian: Tensor, format: Format) -> Tensor:
        """Descend with momentum, in units in which the error's curvature along each weight is 1."""
        down = exact.floor().clamp(format.min, format.max - 1)
        norms = hessian.diagonal(dim1=1, dim2=2).sqrt()[:, None]
        correlations, units = hessian / norms / norms.mT, scale * norms
        rate = 1 / _largest_eigenvalues(correlations)
        target = exact - down
        shares = previous = target.clamp(0, 1)
        for penalty in torch.linspace(0, 1, self.steps).square().tolist():
            ahead = torch.lerp(previous, shares, 1 + _MOMENTUM)
            slope = (((ahead - target) * units) @ correlations).div_(units).sub_(ahead - 0.5, alpha=2 * penalty)
            previous, shares = shares, ahead.addcmul_(slope, rate, value=-1).clamp_(0, 1)
        return down + shares.round()


def _largest_eigenvalues(matrices: Tensor) -> Tensor:
    """Estimate them a little too high, as [groups, 1, 1], by power iteration."""
    vector = matrices.sum(2, keepdim=True).abs() + matrices[:, :, :1]
    for _ in range(20):
        vector = matrices @ (vector / vector.norm(dim=1, keepdim=True))
    return 1.2 * vector.norm(dim=1, keepdim=True)
