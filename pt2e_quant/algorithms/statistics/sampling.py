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


class _Part(NamedTuple):
    """Some rows of one batch. Those that are known to be zeros have no columns."""

    inputs: Tensor
    differences: Tensor  # from the float model's inputs
    residuals: Tensor
    misses: Tensor  # the same for those
    weights: Tensor
    routes: Tensor


def sampled_rows(batches: Iterable[Seen], count: int, weight: Tensor) -> Iterator[Sample]:
    """`weight` is the layer's, as matrices, and `count` the number of batches."""
    wanted = max(_FEWEST_ROWS, _ROWS_PER_INPUT * weight.shape[2]) / max(count, 1)
    waiting: tuple[list[_Part], ...] = [], []

    def joined(half: int) -> Sample:
        part = _Part(*map(torch.cat, zip(*waiting[half], strict=True)))
        waiting[half].clear()
        exposed = part.differences if part.differences.shape[1] else part.inputs  # where a mask's constants show
        ordinary = torch.linalg.vector_norm(exposed, dim=1) + part.misses.abs().sum(1) < MASK_MAGNITUDE
        part = part if ordinary.all() else _Part(*(each[ordinary] for each in part))
        if part.routes.shape[1]:
            x, shares = (_by_expert(each, part.routes[:, 0], len(weight)) for each in (part.inputs, part.weights))
            zeros = x.new_zeros(*shares.shape, weight.shape[1])
            routed = RoutedRows(x, zeros, x.new_ones(x.shape[1]), half)
            routed.shares = shares
            return Sample(routed, zeros)
        x, difference, residual, miss = (
            each.unflatten(1, (len(weight), each.shape[1] // len(weight))).transpose(0, 1) for each in part[:4]
        )
        zeros = x.new_zeros(()).expand(*x.shape[:2], weight.shape[1])
        residual, miss = (each if each.shape[2] else zeros for each in (residual, miss))
        errors = torch.baddbmm(miss, difference, weight.mT) if difference.shape[2] else miss
        return Sample(Rows(x, errors, part.weights, half), residual)

    for seen in batches:
        waiting[seen.number % 2].append(_sample(seen, wanted, weight, torch.Generator().manual_seed(seen.number)))
        enough = max(_ROWS_AT_ONCE, 0 if seen.routes is None else _ROWS_PER_EXPERT * len(weight))
        if sum(len(part[0]) for part in waiting[seen.number % 2]) >= enough:
            yield joined(seen.number % 2)
    yield from (joined(half) for half in range(2) if waiting[half])


def _sample(seen: Seen, wanted: float, weight: Tensor, generator: torch.Generator) -> _Part:
    layer, rounded = Gemm.at(seen.layer), seen.quantized_input.float()
    inputs = layer.rows(rounded)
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
    rows, differences = inputs[index].flatten(1), rounded.new_zeros(len(index[0]), 0)
    exact = added = routes = differences
    if seen.float_input is not seen.quantized_input:
        differences = layer.rows(seen.float_input.float())[index].flatten(1).sub_(rows)
    if seen.residual is not None:
        exact, added = (layer.at_positions(each)[index].float() for each in seen.residual)
    if seen.routes is not None:
        routes = seen.routes[index][:, None]
    return _Part(rows, differences, added, exact - added, (weights / odds)[index], routes)


def _by_expert(rows: Tensor, routes: Tensor, count: int) -> Tensor:
    """Sort [rows, ...] into [experts, rows, ...], with zeros after each expert's last."""
    lengths = routes.bincount(minlength=count).tolist()
    return pad_sequence(list(rows[routes.argsort(stable=True)].split(lengths)), batch_first=True)
