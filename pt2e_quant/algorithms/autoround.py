"""AutoRound: learns the rounding and the ranges of a whole block's weights together, from the block's output."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from pt2e_quant.algorithms.algorithm import Algorithm
from pt2e_quant.algorithms.fitting import search
from pt2e_quant.algorithms.fitting.block import Block
from pt2e_quant.algorithms.fitting.layer import Layer
from pt2e_quant.algorithms.statistics.data import Sight
from pt2e_quant.numerics import affine, blocks
from pt2e_quant.numerics.affine import QParams

_BATCHES_TO_CHECK = 8
_RANGE_SPEED = 2.0  # in steps at the end of the range, for each step that a weight may move


@dataclass(frozen=True)
class AutoRound(Algorithm):
    """Takes `steps` of descent along the gradient's sign, each on one batch. A weight moves by at most half a step.

    A block that ends up worse keeps what it had. Float formats of more than 4 bits are left alone.
    """

    steps: int = 200
    sight = Sight.GRADIENTS

    def __post_init__(self) -> None:
        self._require("steps", 1, math.inf, int)

    def fit_block(self, block: Block) -> None:
        formats = {layer: layer.encoding.format for layer in block.layers}
        learners = {layer: _Learner(layer) for layer, each in formats.items() if each.is_integer or each.bits <= 4}
        if not learners:
            return
        checked = range(0, block.batches, -(-block.batches // _BATCHES_TO_CHECK))
        before = block.error({layer: layer.rounded() for layer in learners}, checked)
        for step in range(self.steps):
            gradients = block.gradients({layer: each.rounded() for layer, each in learners.items()}, step)
            for learner, gradient in zip(learners.values(), gradients, strict=True):
                learner.descend(gradient, (self.steps - step) / self.steps / (self.steps + 1))
        weights = {layer: each.rounded() for layer, each in learners.items()}
        if block.error(weights, checked) < before:
            for layer, learner in learners.items():
                layer.weight, layer.qparams = weights[layer], QParams(learner.scale, layer.qparams.zero_point)


class _Learner:
    """One weight, with an offset for each value and a stretch for each scale."""

    def __init__(self, layer: Layer) -> None:
        format, (self._first_scale, zero_point) = layer.encoding.format, layer.qparams
        self._layer, self._values, self._zero_point = (
            layer,
            blocks.split(layer.weight, layer.block),
            blocks.spread(zero_point),
        )
        self._nearest, self._stored = affine.rounder(format, layer.weight.device), search.storing(layer)
        self._step = 1 if format.is_integer else (format.max - format.min) / (2**format.bits - 1)
        self._offsets, self._stretches = torch.zeros_like(self._values), torch.zeros_like(self._first_scale)
        self._range_speed = _RANGE_SPEED * min(2 * self._step / (format.max - format.min), 0.5)

    def rounded(self) -> Tensor:
        self.scale = self._stored(self._first_scale * self._stretches.exp())
        scale = blocks.spread(self.scale)
        self._steps = torch.addcdiv(self._zero_point, self._values, scale)
        self._codes = self._nearest(self._steps + self._offsets)
        return blocks.join((self._codes - self._zero_point).mul_(scale), self._layer.weight.shape)

    def descend(self, gradient: Tensor, rate: float) -> None:
        """The gradient passes straight through the latest rounding, where that did not clip."""
        format, block = self._layer.encoding.format, self._layer.block
        slopes = blocks.split(gradient, block) * blocks.spread(self.scale.sign())
        is_within = self._steps.clamp(format.min - self._step / 2, format.max + self._step / 2) == self._steps
        growth = self._codes - self._steps.where(is_within, self._zero_point)  # of each value, with its scale
        self._stretches.sub_(
            (slopes * growth).sum(blocks.inner_axes(len(block))).sign_(), alpha=rate * self._range_speed
        )
        self._offsets.sub_(slopes.sign_(), alpha=rate * self._step)
