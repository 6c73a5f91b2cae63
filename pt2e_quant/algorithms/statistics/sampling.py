"""Turns a layer's tensors for each batch into a sample of rows, in pieces that multiply quickly."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Node
from torch.nn.utils.rnn import pad_sequence

from pt2e_quant.algorithms.fitting.layer import RoutedRows, Rows, Sample
from pt2e_quant.layers.kind import Gemm
from pt2e_quant.observers.base import MASK_MAGNITUDE

_ROWS_PER_INPUT, _FEWEST_ROWS = 8, 2**14  # of a layer that has more, a sample is enough
_ROWS_AT_ONCE, _ROWS_PER_EXPERT = 1024, 128
_LIGHTEST, _HEAVIEST = 0.01, 16.0  # weights of rows, whose mean is about 1
_ALWAYS_KEPT = 1 / 4  # where there is no need to sample, lighter rows are still thinned out


class Seen(NamedTuple):
    """A layer's tensors for one batch."""

    number: int  # among the batches of all ranks
    layer: Node
    float_input: Tensor
    quantized_input: Tensor
    residual: tuple[Tensor, Tensor] | None  # in the float and in the quantized model
    routes: Tensor | None  # each row's expert
    influence: Tensor | None  # for each position


def sampled_rows(batches: Iterable[Seen], count: int, weight: Tensor) -> Iterator[Sample]:
    """`weight` is the layer's, as matrices, and `count` the number of batches."""
    wanted = max(_FEWEST_ROWS, _ROWS_PER_INPUT * weight.shape[2]) / max(count, 1)
    waiting: tuple[list[tuple[Tensor, ...]], ...] = [], []

    def joined(half: int) -> Sample:
        inputs, differences, residuals, misses, weights, *routes = map(torch.cat, zip(*waiting[half], strict=True))
        waiting[half].clear()
        ordinary = torch.linalg.vector_norm(differences, dim=1) + misses.abs().sum(1) < MASK_MAGNITUDE
        if routes:
            x, shares = (_by_expert(each[ordinary], routes[0][ordinary], len(weight)) for each in (inputs, weights))
            zeros = x.new_zeros(*shares.shape, weight.shape[1])
            routed = RoutedRows(x, zeros, x.new_ones(x.shape[1]), half)
            routed.shares = shares
            return Sample(routed, zeros)
        x, difference, residual, miss = (
            (each if ordinary.all() else each[ordinary]).unflatten(1, (len(weight), -1)).transpose(0, 1)
            for each in (inputs, differences, residuals, misses)
        )
        rows = Rows(x, torch.baddbmm(miss, difference, weight.mT), weights[ordinary], half)
        return Sample(rows, residual)

    for seen in batches:
        waiting[seen.number % 2].append(_sample(seen, wanted, weight, torch.Generator().manual_seed(seen.number)))
        enough = max(_ROWS_AT_ONCE, 0 if seen.routes is None else _ROWS_PER_EXPERT * len(weight))
        if sum(len(part[0]) for part in waiting[seen.number % 2]) >= enough:
            yield joined(seen.number % 2)
    yield from (joined(half) for half in range(2) if waiting[half])


def _sample(seen: Seen, wanted: float, weight: Tensor, generator: torch.Generator) -> tuple[Tensor, ...]:
    """Return some rows' inputs, the errors in those, their residuals, the errors in those, weights and routes."""
    layer, rounded = Gemm.at(seen.layer), seen.quantized_input.float()
    inputs, differences = (layer.rows(x) for x in (rounded, seen.float_input.float() - rounded))
    positions = inputs.shape[: layer.at_positions(rounded).dim() - 1]
    weights = rounded.new_ones(positions)
    if seen.influence is not None and seen.influence.shape == positions and seen.influence.any():
        weights = (seen.influence / seen.influence.mean()).clamp(_LIGHTEST, _HEAVIEST)
    if seen.routes is None:
        share = wanted / positions.numel() if wanted < positions.numel() else 1 / _ALWAYS_KEPT
        odds = (weights * share).clamp(max=1)
    else:  # each expert has a sample of its own, so that a rare one keeps all its rows
        numbers = seen.routes.clamp(0, len(weight) - 1)
        odds = (wanted / numbers.bincount()[numbers]).clamp(max=1) * (numbers == seen.routes)
    index = (torch.rand(positions, generator=generator).to(odds.device) < odds).nonzero(as_tuple=True)
    if seen.residual is None:
        outputs = weight.shape[0] * weight.shape[1] if seen.routes is None else 0
        exact = added = rounded.new_zeros(len(index[0]), outputs)
    else:
        exact, added = (layer.at_positions(each)[index].float() for each in seen.residual)
    rows = inputs[index].flatten(1), differences[index].flatten(1), added, exact - added, (weights / odds)[index]
    return rows if seen.routes is None else (*rows, seen.routes[index])


def _by_expert(rows: Tensor, routes: Tensor, count: int) -> Tensor:
    """Sort [rows, ...] into [experts, rows, ...], with zeros after each expert's last."""
    lengths = routes.bincount(minlength=count).tolist()
    return pad_sequence(list(rows[routes.argsort(stable=True)].split(lengths)), batch_first=True)
