"""Rounds one input's weights at a time, and lets those not yet rounded make up for the error.

It goes from the last input down. The Hessian's root is triangular, so no inverse is needed.
"""

from collections.abc import Callable
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from pt2e_quant.algorithms.fitting import search
from pt2e_quant.algorithms.fitting.layer import Layer, zero_points_of
from pt2e_quant.algorithms.fitting.least_squares import Quadratic
from pt2e_quant.numerics import affine

_INPUTS_AT_ONCE = 32
_CANDIDATES = 6


class Rounded(NamedTuple):
    weights: Tensor  # [groups, outputs, inputs]
    scales: Tensor | None  # [groups, outputs, groups of inputs], if they were chosen on the way


# Takes weights that are shaped as above, and the numbers of their outputs.
Rounder = Callable[[Tensor, Tensor], Rounded]


def with_fixed_scales(layer: Layer, quadratic: Quadratic) -> Rounder:
    """Keep the layer's scales, which allows any order of the inputs."""
    order, nearest = quadratic.order, affine.rounder(layer.encoding.format, layer.weight.device)
    qparams = [layer.as_matrices(search.per_weight(values, layer)) for values in layer.qparams]
    feedback = _feedback(quadratic.root)

    def round_outputs(weights: Tensor, outputs: Tensor) -> Rounded:
        ideal, scale, zero_point = (each.mT[:, order] for each in (weights, *(each[:, outputs] for each in qparams)))
        errors = torch.empty_like(ideal)
        for end in range(len(order), 0, -_INPUTS_AT_ONCE):
            start = max(end - _INPUTS_AT_ONCE, 0)
            wanted = torch.baddbmm(ideal[:, start:end], feedback[:, start:end, end:], errors[:, end:])
            for index in reversed(range(start, end)):
                codes = nearest(torch.addcdiv(zero_point[:, index], wanted[:, index - start], scale[:, index]))
                errors[:, index] = ideal[:, index] - codes.sub_(zero_point[:, index]).mul_(scale[:, index])
                wanted[:, : index - start].addcmul_(feedback[:, start:index, index, None], errors[:, index, None])
        return Rounded((ideal - errors)[:, order.argsort()].mT, None)

    return round_outputs


def with_searched_scales(layer: Layer, quadratic: Quadratic, size: int) -> Rounder:
    """Choose the scale of each group of `size` inputs when its turn comes, which needs its inputs side by side.

    The group is rounded with several scales at once. Each result gets the scale that suits it best, and the one with
    the least error in the layer's output stays.
    """
    (root, order, *_), format = quadratic, layer.encoding.format
    nearest, stored = affine.rounder(format, root.device), search.storing(layer)
    shares = root.new_tensor(search.shares_to_try(layer, _CANDIDATES))[:, None]
    numbers, lengths = (each.tolist() for each in (order // size).unique_consecutive(return_counts=True))
    runs = list(zip(numbers, pairwise(accumulate(lengths, initial=0)), strict=True))
    feedback = _feedback(root)
    zero_points = zero_points_of(layer).unflatten(0, (len(root), -1))

    def round_group(wanted: Tensor, zero_point: Tensor, within: slice) -> tuple[Tensor, Tensor]:
        """`wanted` is [groups, inputs, outputs]. Return its codes less the zero point, and its scales."""
        low, high = wanted.amin(1, keepdim=True).clamp_(max=0), wanted.amax(1, keepdim=True).clamp_(min=0)
        spanning = search.spanning_scales(low, high, zero_point, format)
        # A block of zeros gets a scale like its neighbours'.
        usual = spanning.abs().amax().clamp(min=affine.SMALLEST_SCALE)
        scales = stored(spanning.where(spanning.abs() > affine.SMALLEST_SCALE, usual) * shares)
        steps = (wanted[:, :, None] / scales[:, None]).flatten(2)
        exact = steps + zero_point.repeat(1, 1, len(shares)) if zero_point.any() else steps
        errors, own = torch.zeros_like(exact), feedback[:, within, within]
        inputs = list(zip(exact.split(1, 1), errors.split(1, 1), own.split(1, 1), strict=True))
        for values, error, weights in reversed(inputs):
            torch.sub(values, nearest(torch.baddbmm(values, weights, errors)), out=error)
        codes, metric = steps - errors, root[:, within, within].mT
        found = (metric @ codes).unflatten(2, scales.shape[1:])
        aimed = (metric @ (wanted / usual))[:, :, None]
        products, squares = (found * aimed).sum(1), found.square_().sum(1)
        slopes = (products / squares * usual).nan_to_num(0, 0, 0)
        scales = stored(slopes.where(slopes / scales > 0.5, scales))
        best = (scales / usual * (scales / usual * squares - 2 * products)).min(1, keepdim=True).indices
        chosen = codes.unflatten(2, scales.shape[1:]).gather(2, best[:, None].expand(-1, codes.shape[1], -1, -1))
        return chosen[:, :, 0], scales.gather(1, best)

    def round_outputs(weights: Tensor, outputs: Tensor) -> Rounded:
        ideal = weights.mT[:, order]
        errors, scales = torch.empty_like(ideal), ideal.new_empty(len(ideal), len(runs), len(outputs))
        for number, (start, end) in reversed(runs):
            pushed = feedback[:, start:end, end:] @ errors[:, end:]
            own = feedback[:, start:end, start:end]
            wanted = ideal[:, start:end] + torch.linalg.solve_triangular(own, pushed, upper=True, unitriangular=True)
            codes, scale = round_group(wanted, zero_points[:, None, outputs, number], slice(start, end))
            errors[:, start:end], scales[:, number, None] = ideal[:, start:end] - codes * scale, scale
        return Rounded((ideal - errors)[:, order.argsort()].mT, scales.mT)

    return round_outputs


def _feedback(root: Tensor) -> Tensor:
    """Return how much of each input's error each earlier input takes on, as [groups, taking, giving]."""
    return (root / root.diagonal(dim1=1, dim2=2)[:, None]).mT.contiguous()
