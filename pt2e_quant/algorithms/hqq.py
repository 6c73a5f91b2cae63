"""HQQ: fits each group's offset and scale to its weights, with no data."""

from dataclasses import dataclass

import torch
from torch import Tensor

from pt2e_quant.algorithms.algorithm import Algorithm
from pt2e_quant.algorithms.fitting import search
from pt2e_quant.algorithms.fitting.layer import Layer
from pt2e_quant.numerics import affine, blocks
from pt2e_quant.numerics.affine import QParams

_NORM = 0.7  # below 1, so that a few large errors count for little
_FIRST_STIFFNESS, _STIFFENING = 2.0, 1.02  # for errors in steps


@dataclass(frozen=True)
class HQQ(Algorithm):
    """Half-quadratic splitting: each of `steps` sets the outliers among the errors aside, and fits the rest.

    `offsets` lets the zero points become floats. By default it does for low-bit weights whose inputs are float, since
    integer kernels take no offsets. A block keeps its first parameters unless others have less squared error.
    """

    steps: int = 12
    offsets: bool | None = None
    needs_data = False

    def __post_init__(self) -> None:
        self._require("steps", 1, 1000, int)

    def fit(self, layer: Layer) -> None:
        format, (scale, zero_point) = layer.encoding.format, layer.qparams
        if not format.is_integer:
            return
        offsets = layer.has_float_inputs and format.bits < 8 if self.offsets is None else self.offsets
        fitting = _Fitting(layer, offsets)
        best = QParams(scale, zero_point.float() if offsets else zero_point)
        least = fitting.error(best)
        for trial in (best, fitting.spanning()) if offsets else (search.least_error_scales(layer),):
            for step in range(self.steps + 1):
                error = fitting.error(trial)
                best = QParams(*(new.where(error < least, old) for new, old in zip(trial, best, strict=True)))
                least, trial = torch.fmin(error, least), fitting.improved(trial, _FIRST_STIFFNESS * _STIFFENING**step)
        layer.qparams = best


class _Fitting:
    def __init__(self, layer: Layer, offsets: bool) -> None:
        self._layer, self._offsets, self._format = layer, offsets, layer.encoding.format
        self._values = blocks.split(layer.weight, layer.block)
        self._real = blocks.split(torch.ones_like(layer.weight), layer.block)  # a short last block is padded
        self._axes = blocks.inner_axes(len(layer.block))
        self._counts = self._real.sum(self._axes)

    def spanning(self) -> QParams:
        extremes = blocks.extremes(self._layer.weight, self._layer.block, with_zero=False)
        return self._stored(*affine.choose_offset_qparams(*extremes, self._format))

    def error(self, qparams: QParams) -> Tensor:
        steps = self._steps(qparams)
        return self._mean(affine.nearest(steps, self._format).sub_(steps).square_()) * qparams.scale.square()

    def improved(self, qparams: QParams, stiffness: float) -> QParams:
        """Set the outlying errors aside, and regress the rest of each weight on its code."""
        steps = self._steps(qparams)
        codes = affine.nearest(steps, self._format)
        errors = steps - codes
        sizes = errors.abs().clamp_(min=1e-6)
        outliers = (sizes - sizes.pow(_NORM - 1) / stiffness).clamp_(min=0).copysign_(errors)
        values = self._values - outliers * blocks.spread(qparams.scale)
        centre = self._mean(codes) if self._offsets else qparams.zero_point
        codes -= blocks.spread(centre)
        scale = search.storable(self._mean(codes * values) / self._mean(codes.square()), self._layer)
        scale = scale.where(scale.isfinite() & (scale > affine.SMALLEST_SCALE), qparams.scale)
        return self._stored(scale, centre - self._mean(values) / scale) if self._offsets else QParams(scale, centre)

    def _steps(self, qparams: QParams) -> Tensor:
        return self._values / blocks.spread(qparams.scale) + blocks.spread(qparams.zero_point)

    def _mean(self, values: Tensor) -> Tensor:
        return (values * self._real).sum(self._axes) / self._counts

    def _stored(self, scale: Tensor, offset: Tensor) -> QParams:
        lowest = self._format.lowest_code  # kernels count offsets from it
        return QParams(search.storable(scale, self._layer), search.storable(offset - lowest, self._layer) + lowest)
