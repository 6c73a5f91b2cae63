"""GPTQ: rounds one input's weights at a time, and lets those not yet rounded make up for the error."""

from dataclasses import dataclass

import torch
from torch import Tensor

from pt2e_quant.algorithms.algorithm import Algorithm
from pt2e_quant.algorithms.fitting import search
from pt2e_quant.algorithms.fitting.layer import Layer
from pt2e_quant.algorithms.fitting.least_squares import quadratic_of
from pt2e_quant.numerics.formats import Format

_INPUTS_AT_ONCE = 64


@dataclass(frozen=True)
class GPTQ(Algorithm):
    """With `correct`, it aims at the float model's output, so that a layer also makes up for the errors before it.

    Scales are chosen first, so rounding the strongest inputs first, with `activation_order`, leaves groups in place.
    `damping` is added to the Hessian's diagonal, as a share of its mean. With `clip`, the scales of low-bit weights
    are searched again, with each weight's error counted by what it will cost.
    """

    damping: float = 0.01
    activation_order: bool = True
    clip: bool = True
    correct: bool = True

    def __post_init__(self) -> None:
        self._require("damping", 1e-6, 100)

    def fit(self, layer: Layer) -> None:
        quadratic = quadratic_of(layer, self.damping, ordered=self.activation_order, correct=self.correct)
        if quadratic is None:
            return
        root, order, ideal, *_ = quadratic
        layer.weight = layer.as_weight(ideal)
        if self.clip and layer.encoding.format.bits < 8:  # more bits gain little, and a rare input may need its weight
            costs = root.diagonal(dim1=1, dim2=2).square()[:, None, order.argsort()]
            layer.qparams = search.least_error_scales(layer, layer.as_weight((costs / costs.max()).expand(ideal.shape)))
        scale, zero_point = (layer.as_matrices(search.per_weight(values, layer)) for values in layer.qparams)
        by_input = (values.permute(2, 0, 1)[order] for values in (ideal, scale, zero_point))
        rounded = _round_in_turn(root, *by_input, format=layer.encoding.format)
        quadratic.finish(layer, rounded[order.argsort()].permute(1, 2, 0))


def _round_in_turn(root: Tensor, ideal: Tensor, scale: Tensor, zero_point: Tensor, *, format: Format) -> Tensor:
    """Round [inputs, groups, outputs] from the last input down. The root is triangular, so no inverse is needed."""
    influence = (root / root.diagonal(dim1=1, dim2=2)[:, None]).permute(1, 2, 0)  # [from, on, groups]
    wanted, rounded = ideal.clone(), torch.empty_like(ideal)
    for end in range(len(ideal), 0, -_INPUTS_AT_ONCE):
        start = max(end - _INPUTS_AT_ONCE, 0)
        for index in reversed(range(start, end)):
            codes = search.nearest(torch.addcdiv(zero_point[index], wanted[index], scale[index]), format)
            rounded[index] = codes.sub_(zero_point[index]).mul_(scale[index])
            wanted[start:index].addcmul_(influence[index, start:index, :, None], ideal[index] - rounded[index])
        errors = (ideal[start:end] - rounded[start:end]).transpose(0, 1)
        wanted[:start] += (influence[start:end, :start].permute(2, 1, 0) @ errors).transpose(0, 1)
    return rounded
