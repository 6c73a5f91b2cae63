"""The modules that stand where a prepared model has observers, and round what passes through them.

Their state has its final shapes from the start, as DDP and distributed checkpoints need, and they never branch on
a tensor's values under torch.compile.
"""

import copy
import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from pt2e_quant.base import ranks
from pt2e_quant.flow.simulation import qparams_for
from pt2e_quant.numerics import affine, block_scales, blocks
from pt2e_quant.numerics.affine import QParams
from pt2e_quant.observers import Observer
from pt2e_quant.observers.given import DerivedObserver, GivenObserver
from pt2e_quant.observers.min_max import ordinary_extremes
from pt2e_quant.observers.weights import MeanMagnitudeObserver
from pt2e_quant.training.qat.rounding import rounded, rounded_dynamically, straight_through
from pt2e_quant.training.qat.snapshot import snapshot

_MOMENTUM = 0.1  # of an activation's range, as of BatchNorm's statistics


class FakeQuantizer(Observer):
    """Stands in for an observer. While `calibrate` runs, it passes its tensor on unchanged."""

    def __init__(self, observer: Observer) -> None:
        super().__init__(observer.encoding)
        self._observers = [copy.deepcopy(observer)]  # in a list, to keep their changing shapes out of the state
        self._observers[0].reset()
        self.frozen = False

    def forward(self, x: Tensor, site: int = 0) -> Tensor:
        """`site` tells apart the tensors that share these scales."""
        if len(self._observers) > 1:
            return self._calibrate(self._observers[-1], x)
        return self.round(x, site) if x.numel() else x

    @contextmanager
    def calibrating(self) -> Iterator[Observer]:
        self._observers.append(gatherer := self.new_observer())
        try:
            yield gatherer
        finally:
            self._observers.pop()
        self.adopt(gatherer)

    def round(self, x: Tensor, site: int) -> Tensor:
        raise NotImplementedError

    def has_data(self) -> bool:
        return True

    def adopt(self, observer: Observer) -> None:
        """Start from what an observer has seen."""

    def settled(self) -> Observer:
        """Return the observer from which conversion takes the scales."""
        return self.new_observer()

    def new_observer(self) -> Observer:
        return copy.deepcopy(self._observers[0])

    def _calibrate(self, gatherer: Observer, x: Tensor) -> Tensor:
        return x

    def _rounded(self, x: Tensor, qparams: QParams, *, clips: bool = True) -> Tensor:
        sizes = blocks.resolve(self.encoding.block, x.dim(), weight=True)
        grid = blocks.grid(x.shape, sizes)
        on_grid = QParams(qparams.scale.reshape(grid), qparams.zero_point.reshape(grid))
        return rounded(x, on_grid, self.encoding.format, sizes, clips=clips)


class DynamicQuantizer(FakeQuantizer):
    """Takes its scales from each tensor."""

    def round(self, x: Tensor, site: int) -> Tensor:
        # Inductor computes some of torch's ops wrongly, and calls Python for the others.
        return rounded_dynamically(x, self.encoding, as_converted=not (self.training or torch.compiler.is_compiling()))


class DerivedQuantizer(FakeQuantizer):
    """Derives its scales from those of other fake quantizers, on each call."""

    def __init__(self, observer: DerivedObserver, sources: list[FakeQuantizer]) -> None:
        super().__init__(observer)
        self._sources, self._derive = sources, observer.derive

    def round(self, x: Tensor, site: int) -> Tensor:
        if not (self.training or all(source.has_data() for source in self._sources)):
            return x
        scale, zero_point = self.qparams()
        block = (self.encoding.block or blocks.per_channel(0)) if scale.numel() > 1 else None
        sizes = blocks.resolve(block, x.dim(), weight=True)
        grid = blocks.grid(x.shape, sizes)
        on_grid = QParams(scale.reshape(grid), zero_point.reshape(grid))
        return rounded(x, on_grid, self.encoding.format, sizes, clips=False)

    @torch.no_grad()
    def qparams(self) -> QParams:
        scale, zero_point = self._derive(self._sources)
        scale = torch.as_tensor(scale).float()
        return QParams(scale, torch.as_tensor(zero_point, device=scale.device).int().expand(scale.shape))


class StaticQuantizer(FakeQuantizer):
    """Holds a scale and a zero point for each block. A learned scale is that scale times exp(`log_scale`)."""

    scale: Tensor
    zero_point: Tensor

    def __init__(self, observer: Observer, start: QParams, *, learned: bool = False) -> None:
        super().__init__(observer)
        self.register_buffer("scale", start.scale.clone())
        self.register_buffer("zero_point", start.zero_point.clone(memory_format=torch.contiguous_format))
        # FSDP2 shards parameters along their first axis, and refuses scalars.
        self.log_scale = nn.Parameter(start.scale.new_zeros(start.scale.numel())) if learned else None

    def round(self, x: Tensor, site: int) -> Tensor:
        return self._rounded(x, self.qparams())

    def qparams(self) -> QParams:
        return self._learned(QParams(self.scale.float(), self.zero_point))

    def settled(self) -> Observer:
        return GivenObserver(self.encoding, *(values.detach().clone() for values in self.qparams()))

    def _learned(self, qparams: QParams) -> QParams:
        if self.log_scale is None:
            return qparams
        scale = qparams.scale * ranks.whole(self.log_scale).float().exp().view(qparams.scale.shape)
        return qparams._replace(scale=self._as_stored(scale))

    def _as_stored(self, scale: Tensor) -> Tensor:
        if self.encoding.format.scale_format:
            return straight_through(scale, block_scales.nearest(scale.detach(), self.encoding.format))
        return straight_through(scale, scale.bfloat16().float()) if blocks.group_size(self.encoding.block) else scale

    def _spanning(self, low: Tensor, high: Tensor) -> QParams:
        format, block, symmetric, _ = self.encoding
        return affine.choose_qparams(low, high, format, symmetric=symmetric, short_scale=blocks.group_size(block) > 0)

    @torch.no_grad()
    def _store(self, qparams: QParams) -> None:
        self.scale.copy_(qparams.scale.reshape(self.scale.shape))
        self.zero_point.copy_(qparams.zero_point.reshape(self.scale.shape))


class ActivationQuantizer(StaticQuantizer):
    """Spans the moving average of the range at each of its sites, over the batches of all ranks."""

    low: Tensor
    high: Tensor

    def __init__(
        self, observer: Observer, sites: int, grid: tuple[int, ...], device: torch.device, *, learned: bool
    ) -> None:
        ones = torch.ones(grid, device=device)
        super().__init__(observer, QParams(ones, torch.zeros_like(ones, dtype=torch.int32)), learned=learned)
        self.register_buffer("low", ones.new_full((sites, *grid), math.inf))
        self.register_buffer("high", ones.new_full((sites, *grid), -math.inf))
        self.adopt(observer)

    def round(self, x: Tensor, site: int) -> Tensor:
        if self.training and not self.frozen:
            self._follow(x.detach(), site)
            return self._rounded(x, self._learned(QParams(snapshot(self.scale.float()), snapshot(self.zero_point))))
        result = self._rounded(x, self.qparams())
        return result if self.training else result.where((self.low <= self.high).any(), x)

    def has_data(self) -> bool:
        return bool((self.low <= self.high).any())

    @torch.no_grad()
    def adopt(self, observer: Observer) -> None:
        if observer.has_data():
            self._store(observer.qparams())
            self.low.copy_((self.encoding.format.min - self.zero_point) * self.scale)
            self.high.copy_((self.encoding.format.max - self.zero_point) * self.scale)
            if self.log_scale is not None:
                self.log_scale.zero_()

    def settled(self) -> Observer:
        return super().settled() if self.has_data() else self.new_observer()

    def _calibrate(self, gatherer: Observer, x: Tensor) -> Tensor:
        gatherer.observe(x)
        return x

    @torch.no_grad()
    def _follow(self, x: Tensor, site: int) -> None:
        extremes = ranks.widest(*ordinary_extremes(x, self.encoding.block))
        for average, latest in zip((self.low[site], self.high[site]), extremes, strict=True):
            moved = torch.where(average.isfinite(), average + _MOMENTUM * (latest - average), latest)
            average.copy_(torch.where(latest.isfinite(), moved, average))
        self._store(self._spanning(self.low.amin(0), self.high.amax(0)))


class WeightQuantizer(StaticQuantizer):
    """Takes its scales from the weight as it is on each call, until it is frozen.

    The spec's observer may search for its scales, which is too slow for every step. It is asked once, and each
    block keeps the `ratio` of its answer to a scale that is quick to compute.
    """

    ratio: Tensor

    def __init__(self, observer: Observer, weight: Tensor, *, learned: bool) -> None:
        fitted = qparams_for(observer, weight)
        super().__init__(observer, fitted, learned=learned)
        self.register_buffer("ratio", fitted.scale / self._quick(weight).scale)
        self._latest = fitted

    def round(self, x: Tensor, site: int) -> Tensor:
        qparams = self._learned(self._observed(x.detach()))
        self._latest = QParams(qparams.scale.detach(), qparams.zero_point)
        # While the scale follows the weight, a value at the edge of the range can still move it.
        return self._rounded(x, qparams, clips=self.frozen)

    def qparams(self) -> QParams:
        """Return the parameters of the latest call, from which others may be derived."""
        return self._latest

    @torch.no_grad()
    def refit(self, weight: Tensor) -> None:
        fitted = qparams_for(self._observers[0], weight)
        self.ratio.copy_(fitted.scale / self._quick(weight).scale)
        self._store(fitted)

    def hold(self, weight: Tensor) -> None:
        """Keep the weight's present scales for the time that it is frozen."""
        self._store(self._observed(weight))

    def settled_for(self, weight: Tensor) -> Observer:
        return GivenObserver(self.encoding, *(values.clone() for values in self._learned(self._observed(weight))))

    def _observed(self, weight: Tensor) -> QParams:
        if self.frozen:
            return QParams(self.scale.float(), self.zero_point)
        scale, zero_point = self._quick(weight)
        return QParams(self._as_stored(scale * self.ratio), zero_point)

    def _quick(self, weight: Tensor) -> QParams:
        observer, sizes = self._observers[0], blocks.resolve(self.encoding.block, weight.dim(), weight=True)
        if isinstance(observer, MeanMagnitudeObserver):
            scale = observer.fit(weight.float(), sizes, self.scale)
            return QParams(scale, observer.zero_point_for(scale))
        return self._spanning(*blocks.extremes(weight, sizes))
