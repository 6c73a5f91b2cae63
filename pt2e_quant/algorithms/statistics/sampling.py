"""Turns a layer's tensors for each batch into a sample of rows, in pieces that multiply quickly."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from pt2e_quant.algorithms.fitting.layer import Rows, Sample
from pt2e_quant.layers.kind import Gemm
from pt2e_quant.observers.base import MASK_MAGNITUDE

_ROWS_PER_INPUT, _FEWEST_ROWS = 8, 2**14  # of a layer that has more, a sample is enough
_ROWS_AT_ONCE = 1024
_LIGHTEST, _HEAVIEST = 0.01, 16.0  # weights of rows, whose mean is about 1
_ALWAYS_KEPT = 1 / 4  # where there is no need to sample, lighter rows are still thinned out


class Seen(NamedTuple):
    """A layer's tensors for one batch."""

    number: int  # among the batches of all ranks
    layer: Node
    float_input: Tensor
    quantized_input: Tensor
    residual: tuple[Tensor, Tensor] | None  # in the float and in the quantized model
    influence: Tensor | None  # for each position


def sampled_rows(batches: Iterable[Seen], count: int, weight: Tensor) -> Iterator[Sample]:
    """`weight` is the layer's, as matrices, and `count` the number of batches."""
    wanted = max(_FEWEST_ROWS, _ROWS_PER_INPUT * weight.shape[2]) / max(count, 1)
    waiting: tuple[list[tuple[Tensor, ...]], ...] = [], []

    def joined(half: int) -> Sample:
        inputs, differences, residuals, misses, weights = map(torch.cat, zip(*waiting[half], strict=True))
        waiting[half].clear()
        ordinary = torch.linalg.vector_norm(differences, dim=1) + misses.abs().sum(1) < MASK_MAGNITUDE
        x, difference, residual, miss = (
            (each if ordinary.all() else each[ordinary]).unflatten(1, (len(weight), -1)).transpose(0, 1)
            for each in (inputs, differences, residuals, misses)
        )
        rows = Rows(x, torch.baddbmm(miss, difference, weight.mT), weights[ordinary], half)
        return Sample(rows, residual)

    for seen in batches:
        waiting[seen.number % 2].append(_sample(seen, wanted, weight, torch.Generator().manual_seed(seen.number)))
        if sum(len(part[0]) for part in waiting[seen.number % 2]) >= _ROWS_AT_ONCE:
            yield joined(seen.number % 2)
    yield from (joined(half) for half in range(2) if waiting[half])


def _sample(seen: Seen, wanted: float, weight: Tensor, generator: torch.Generator) -> tuple[Tensor, ...]:
    """Return some rows' inputs, the errors in those, their residuals, the errors in those, and their weights."""
    layer, rounded = Gemm.at(seen.layer), seen.quantized_input.float()
    inputs, differences = (layer.rows(x) for x in (rounded, seen.float_input.float() - rounded))
    positions = inputs.shape[: layer.at_positions(rounded).dim() - 1]
    weights = rounded.new_ones(positions)
    if seen.influence is not None and seen.influence.shape == positions and seen.influence.any():
        weights = (seen.influence / seen.influence.mean()).clamp(_LIGHTEST, _HEAVIEST)
    odds = (weights * (wanted / positions.numel() if wanted < positions.numel() else 1 / _ALWAYS_KEPT)).clamp(max=1)
    index = (torch.rand(positions, generator=generator).to(odds.device) < odds).nonzero(as_tuple=True)
    if seen.residual is None:
        exact = added = rounded.new_zeros(len(index[0]), weight.shape[0] * weight.shape[1])
    else:
        exact, added = (layer.at_positions(each)[index].float() for each in seen.residual)
    return inputs[index].flatten(1), differences[index].flatten(1), added, exact - added, (weights / odds)[index]
