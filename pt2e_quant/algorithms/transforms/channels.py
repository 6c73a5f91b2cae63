"""The channels between some layers, as a method that rescales them sees them."""

from collections.abc import Callable, Hashable, Iterable
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from pt2e_quant.algorithms.fitting.layer import row_weights
from pt2e_quant.algorithms.statistics.data import Data
from pt2e_quant.algorithms.statistics.totals import Totals
from pt2e_quant.algorithms.transforms.links import Link, weight_of
from pt2e_quant.base import ranks
from pt2e_quant.flow.batches import progress
from pt2e_quant.flow.simulation import Simulation, observer_at
from pt2e_quant.graph.nodes import elements, layer_name, operand
from pt2e_quant.layers import multiply_adds
from pt2e_quant.layers.kind import Affine, Gemm
from pt2e_quant.numerics import affine, blocks
from pt2e_quant.observers.base import MASK_MAGNITUDE
from pt2e_quant.specs import Encoding

_SAMPLED_ROWS = 256  # of an input, and of a weight
# A rescaling has to bring the error down to this share, which depends on what it costs at inference.
_WORTH_ABSORBING, _WORTH_MULTIPLYING, _WORTH_A_PASS = 0.98, 0.8, 0.3
_STRONG, _SURPRISE = 0.95, 3  # a quantile of the channels, and a number of standard deviations
_REUSE_THAT_HIDES_A_PASS = 512  # multiply-adds for each value of a tensor


class Activity(NamedTuple):
    """A layer's input in the float model, by channel."""

    peak: Tensor  # the largest magnitude in every other batch, so that the rest can show how well it holds
    low: Tensor
    high: Tensor
    energy: Tensor  # the mean square
    nonzero: Tensor  # the share of values
    sample: Tensor | None  # [rows, channels], if each row has a scale of its own


class Channels:
    """The channels of an activation that one or more layers read. Each statistic has a value for each channel.

    Dividing them by factors multiplies those layers' weights by the same. The ops that produce them absorb the
    division if `is_absorbed`. Otherwise the graph gets a multiplication. That `is_cheap` if it joins the pass
    that quantizes a norm's result, or if the layers do far more work on each value. `shares_scales` says
    that all channels are rounded with one scale, and `is_static` that calibration fixes it.
    """

    def __init__(self, link: Link, activities: Callable[[], dict[Node, Activity]]) -> None:
        self._link, self._activities = link, activities
        self.name = layer_name(link.consumers[0])
        self.is_absorbed = bool(link.producers)
        self.is_static = all(
            (encoding := _encoding_at(operand(layer))) and not encoding.dynamic for layer in link.consumers
        )
        inputs = (_encoding_at(operand(layer)) for layer in link.consumers)
        self.shares_scales = any(encoding and not blocks.group_size(encoding.block) for encoding in inputs)
        self._is_own_pass = not self.is_absorbed and (link.follows_kernel or not self.is_static)
        reuse = sum(multiply_adds(layer) / max(elements(operand(layer)), 1) for layer in link.consumers)
        # Low-bit weights are for a few rows at a time, where each further op counts.
        weights = (_encoding_at(operand(layer, 1)) for layer in link.consumers)
        self.is_low_bit = any(encoding and encoding.format.bits < 8 for encoding in weights)
        self.is_cheap = not self._is_own_pass or (reuse >= _REUSE_THAT_HIDES_A_PASS and not self.is_low_bit)

    @cached_property
    def weight_peaks(self) -> Tensor:
        """The largest magnitude among the weights that read a channel."""
        peaks = [weight_of(layer).abs().amax((1, 3)).flatten() for layer in self._link.consumers]
        return torch.stack(peaks).amax(0)

    @cached_property
    def producer_peaks(self) -> Tensor | None:
        """The largest magnitude among the weights that write a channel, if only layers do."""
        if not self.is_absorbed or not all(map(Affine.of, self._link.producers)):
            return None
        return torch.stack([weight_of(layer).abs().amax((2, 3)).flatten() for layer in self._link.producers]).amax(0)

    @cached_property
    def activation_peaks(self) -> Tensor:
        """The largest magnitude, as a share of the largest of all channels."""
        return self._relative(lambda seen: seen.peak)

    @cached_property
    def activation_sizes(self) -> Tensor:
        """The root mean square, as a share of the largest of all channels."""
        return self._relative(lambda seen: seen.energy.sqrt())

    def least_error(self, candidates: Iterable[Tensor], *, weight_share: float = 1.0) -> Tensor | None:
        """Return the factors that leave the least error in the layers' outputs, or None if none is worth its cost.

        `weight_share` discounts the weights' error, for when a later method will remove some of it.
        """
        models = [_ErrorModel(layer, seen) for layer, seen in self._seen.items()]
        options = [torch.ones_like(self.weight_peaks), *map(tamed, candidates)]
        for model in models:
            options[1:] = map(model.within_range, options[1:])
        totals = Totals()  # an error rests on samples of rows, so it is a statistic too
        for model in models:
            totals.add("errors", torch.stack([model.error(factors, weight_share) for factors in options]))
        if (errors := totals.result().get("errors")) is None:
            return None
        worth = _WORTH_ABSORBING if self.is_absorbed else _WORTH_A_PASS if self._is_own_pass else _WORTH_MULTIPLYING
        return options[int(errors.argmin())] if errors.min() < errors[0] * worth else None

    @cached_property
    def _seen(self) -> dict[Node, Activity]:
        activities = self._activities()
        return {layer: activities[operand(layer)] for layer in self._link.consumers if operand(layer) in activities}

    def _relative(self, statistic: Callable[[Activity], Tensor]) -> Tensor:
        shares = [(each / each.max()).nan_to_num(0) for each in map(statistic, self._seen.values())]
        return torch.stack([torch.zeros_like(self.weight_peaks), *shares]).amax(0)


def tamed(factors: Tensor) -> Tensor:
    """Centre factors on 1. A channel that was dead or faint in calibration may wake, so it is not blown up."""
    usable = factors.isfinite() & (factors > 0)
    if not usable.any():
        return torch.ones_like(factors)
    return (factors / factors[usable].median()).where(usable, 1).clamp(1 / 4, 256)


class _ErrorModel:
    """Estimates the noise in a layer's output, as a share of its signal, taking channels to be independent."""

    def __init__(self, layer: Node, seen: Activity) -> None:
        weight = weight_of(layer)
        self._layer, self._seen = layer, seen
        self._gains = weight.square().sum((1, 3)).flatten()
        self._inputs, self._weights = (_encoding_at(operand(layer, index)) for index in (0, 1))
        has_row_scales = self._weights and self._weights.block and self._weights.block[0] == 1
        self._stride = -(-weight.shape[1] // _SAMPLED_ROWS) if has_row_scales else 1
        self._weight = weight[:, :: self._stride]

    def within_range(self, factors: Tensor) -> Tensor:
        """Enlarge no channel so much that new data is likely to take it beyond a static range.

        A channel that seldom fires may grow as much as peaks grew from half the batches to all, up to the strong ones.
        """
        if self._inputs is None or self._inputs.dynamic:
            return factors
        peaks = torch.maximum(-self._seen.low, self._seen.high)
        strong = peaks.quantile(_STRONG)
        growth = ((peaks + strong / 16) / (self._seen.peak + strong / 16)).log().square().mean().sqrt()
        likely = peaks.maximum(((peaks + strong / 16) * (_SURPRISE * growth).exp()).minimum(strong))
        return factors.fmax(likely / (peaks / factors).max())

    def error(self, factors: Tensor, weight_share: float) -> Tensor:
        energy = self._seen.energy / factors.square()
        noise = (self._input_noise(factors).clamp(max=energy) * self._gains * factors.square()).sum()
        noise += weight_share * (self._weight_noise(factors) * energy).sum()
        return (noise / (self._seen.energy * self._gains).sum()).nan_to_num(0, 0)

    def _input_noise(self, factors: Tensor) -> Tensor:
        if self._inputs is None:
            return torch.zeros_like(factors)
        format, _, symmetric, _ = self._inputs
        seen = self._seen
        rows = (torch.stack([seen.low, seen.high]) if seen.sample is None else seen.sample) / factors
        if not format.is_integer:
            return seen.energy / factors.square() * 4.0 ** -(format.mantissa_bits or 0) / 24
        ends = blocks.extremes(
            rows, (1 if _has_row_scales(self._inputs) else -1, blocks.group_size(self._inputs.block) or -1)
        )
        steps = affine.choose_qparams(*ends, format, symmetric=symmetric).scale * (ends[1] > ends[0])
        return steps.square().mean() / 12 * seen.nonzero

    def _weight_noise(self, factors: Tensor) -> Tensor:
        if self._weights is None:
            return torch.zeros_like(factors)
        format, block, symmetric, _ = self._weights
        scaled = self._weight * factors.view(len(self._weight), 1, -1, 1)
        matrix = scaled.flatten(2).flatten(0, 1)
        sizes = (1, blocks.group_size(block) or -1) if block else (-1, -1)
        encoding = affine.choose_qparams(*blocks.extremes(matrix, sizes), format, symmetric=symmetric), format, sizes
        error = affine.dequantize(affine.quantize(matrix, *encoding), *encoding) - matrix
        return error.view(scaled.shape).square().sum((1, 3)).flatten() * self._stride


def _encoding_at(node: Node) -> Encoding | None:
    observer = observer_at(node)
    return observer.encoding if observer else None


def _has_row_scales(inputs: Encoding) -> bool:
    return inputs.dynamic and inputs.block is not None


def gather_activities(model: GraphModule, links: list[Link], data: Data) -> dict[Node, Activity]:
    """Run the float model, and describe the input of each link's layers."""
    gathering = _Gathering(model, links, len(data))
    for number, inputs in zip(data.numbers, progress(data, "Measuring channels", "batch"), strict=True):
        gathering.number = number
        gathering(inputs)
    totals = gathering.totals.result()
    samples = {name: rows[rows.any(1)] for name, rows in ranks.combined(gathering.samples).items() if rows.any()}
    return {
        node: Activity(
            totals[name, "peak"],
            -totals[name, "low"],
            totals[name, "high"],
            totals[name, "energy"] / float(totals[name, "rows"]),
            totals[name, "nonzero"] / float(totals[name, "rows"]),
            samples.get(name),
        )
        for name, node in enumerate(gathering.readers)
        if (name, "rows") in totals
    }


class _Gathering(Simulation):
    def __init__(self, model: GraphModule, links: list[Link], batches: int) -> None:
        super().__init__(model)
        self.readers = {operand(layer): layer for link in links for layer in link.consumers}
        self._names = {layer: name for name, layer in enumerate(self.readers.values())}
        self.number = 0  # of the batch
        self.totals = Totals()
        self.samples: dict[Hashable, Tensor] = {}
        self._rows_per_batch = -(-_SAMPLED_ROWS // max(batches, 1))

    def compute(self, node: Node, args: Any, kwargs: Any) -> Any:
        if node in self._names:
            self._add(node, Gemm.at(node).at_positions(args[0]).flatten(0, -2).float())
        return super().compute(node, args, kwargs)

    def _add(self, layer: Node, rows: Tensor) -> None:
        ordinary = torch.linalg.vector_norm(rows, dim=1) < MASK_MAGNITUDE
        if not ordinary.any():
            return
        rows = rows if ordinary.all() else rows[ordinary]
        name, encoding = self._names[layer], _encoding_at(operand(layer))
        if encoding is None or _has_row_scales(encoding):  # no range has to hold the huge rows
            rows = rows * row_weights(rows)
        if encoding and _has_row_scales(encoding):
            self._sample(name, rows)
        low, high = rows.amin(0), rows.amax(0)
        self.totals.raise_to((name, "peak"), torch.maximum(-low, high) * (1 - self.number % 2))
        self.totals.raise_to((name, "low"), -low)
        self.totals.raise_to((name, "high"), high)
        self.totals.add((name, "energy"), rows.square().sum(0))
        self.totals.add((name, "nonzero"), rows.sign().abs_().sum(0))
        self.totals.add((name, "rows"), len(rows))

    def _sample(self, name: int, rows: Tensor) -> None:
        """Each batch has its own place among zeros, so that the ranks' samples add up."""
        if name not in self.samples:
            self.samples[name] = rows.new_zeros(_SAMPLED_ROWS, rows.shape[1])
        own = self.samples[name][self.number * self._rows_per_batch :][: min(self._rows_per_batch, len(rows))]
        own.copy_(rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(self.number))[: len(own)]])
