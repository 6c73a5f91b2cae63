"""GPTQ: rounds one input's weights at a time, and lets those not yet rounded make up for the error."""

from dataclasses import dataclass

import torch
from torch import Tensor

from pt2e_quant.algorithms.algorithm import Algorithm
from pt2e_quant.algorithms.fitting import feedback, search
from pt2e_quant.algorithms.fitting.layer import Layer, zero_points_of
from pt2e_quant.algorithms.fitting.least_squares import quadratic_of
from pt2e_quant.numerics.affine import QParams


@dataclass(frozen=True)
class GPTQ(Algorithm):
    """With `correct`, it aims at the float model's output, so that a layer also makes up for the errors before it.

    `activation_order` rounds the strongest inputs first, and leaves groups in place. `damping` is added to the
    Hessian's diagonal, as a share of its mean. With `clip`, the scales of low-bit weights are searched again, by the
    error that they leave in the layer's output.
    """

    damping: float = 0.01
    activation_order: bool = True
    clip: bool = True
    correct: bool = True

    def __post_init__(self) -> None:
        self._require("damping", 1e-6, 100)

    def fit(self, layer: Layer) -> None:
        clips = self.clip and layer.encoding.format.bits < 8  # more bits gain little; a rare input may need its weight
        size = _group_size(layer) if clips else 0
        quadratic = quadratic_of(layer, self.damping, ordered=self.activation_order, correct=self.correct, runs=size)
        if quadratic is None:
            return
        root, order, ideal, *_ = quadratic
        layer.weight = layer.as_weight(ideal)
        if clips and not size:
            costs = root.diagonal(dim1=1, dim2=2).square()[:, None, order.argsort()]
            layer.qparams = search.least_error_scales(layer, layer.as_weight((costs / costs.max()).expand(ideal.shape)))
        rounder = (
            feedback.with_searched_scales(layer, quadratic, size)
            if size
            else feedback.with_fixed_scales(layer, quadratic)
        )
        rounded, scales = self._round(layer, ideal, rounder)
        if scales is not None:
            layer.qparams = QParams(scales.flatten(0, 1).contiguous(), zero_points_of(layer))
        quadratic.finish(layer, rounded)

    def _round(self, layer: Layer, ideal: Tensor, rounder: feedback.Rounder) -> feedback.Rounded:
        return rounder(ideal, torch.arange(ideal.shape[1], device=ideal.device))


def _group_size(layer: Layer) -> int:
    """Return the size of the groups that a matrix's rows have, if they have any."""
    is_grouped = len(layer.block) == 2 and layer.block[0] == 1 and layer.block[1] > 1
    lists_outputs_first = torch.equal(layer.as_matrices(layer.weight).flatten(0, 1), layer.weight)
    return layer.block[1] if is_grouped and lists_outputs_first else 0
