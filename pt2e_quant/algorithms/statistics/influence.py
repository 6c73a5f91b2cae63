"""How much an error in each place matters, from the gradient of the float model's outputs.

Padding has no influence at all, for example, and a classifier's last block has it on one token.
"""

import itertools
import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from pt2e_quant.algorithms.statistics.data import Data, Sight
from pt2e_quant.algorithms.statistics.gradients import Differentiating
from pt2e_quant.algorithms.statistics.gram import lower_gram, mirrored
from pt2e_quant.algorithms.statistics.store import Store
from pt2e_quant.algorithms.statistics.totals import Totals
from pt2e_quant.flow.batches import progress
from pt2e_quant.flow.simulation import is_constant, observer_at
from pt2e_quant.graph.modules import editable_copy
from pt2e_quant.layers.kind import Gemm
from pt2e_quant.layers.kinds.linear import Linear
from pt2e_quant.observers import HistogramObserver, MinMaxObserver, Observer
from pt2e_quant.observers.base import is_ordinary, largest_ordinary

_DROPPED_BITS = 19  # of a float32, which leaves 16 bins to an octave
_BINS = 2 ** (31 - _DROPPED_BITS)
_WIDEST_BAND = 1536  # of outputs whose gradients are correlated, so that memory grows only with the weights


class Exposure(NamedTuple):
    """The values that pass an observer, weighted by their squared gradients."""

    magnitudes: Tensor  # [bins]
    weights: Tensor  # [positive or negative, bins]
    drift: float  # the standard deviation, over batches, of the logarithm of the largest magnitude


class Influence:
    """Measured on first use, for the model as it is now. A model without gradients has none."""

    def __init__(
        self, model: GraphModule, data: Data, *, with_exposures: bool = False, sight: Sight = Sight.ERRORS
    ) -> None:
        self.is_wanted = sight >= Sight.ERRORS
        self._model: GraphModule | None = editable_copy(model)
        self._data, self._options = data, (with_exposures, sight >= Sight.GRADIENTS)
        self.numbers = data.numbers
        self._totals: dict[Any, Tensor] = {}
        self._rows = Store(share=0.125)  # for each batch, the norms of all layers in one tensor
        self._shapes: list[dict[str, torch.Size]] = []

    def close(self) -> None:
        self._rows.close()

    def of_rows(self, layer: Node, batch: int) -> Tensor | None:
        """Return the gradient's norm at each position of a layer's output."""
        self.measure()
        shapes, name = self._shapes[batch], layer.name
        if name not in shapes:
            return None
        parts: list[Tensor] = self._rows[batch].split([shape.numel() for shape in shapes.values()])
        return parts[list(shapes).index(name)].view(shapes[name])

    def of_outputs(self, layer: Node) -> list[Tensor]:
        """Return the second moments of the gradients of a low-bit linear layer's outputs, for bands of those."""
        self.measure()
        keys = itertools.takewhile(self._totals.__contains__, ((layer.name, band) for band in itertools.count()))
        hessians = [mirrored(self._totals[key]) for key in keys]
        return hessians if all(each.isfinite().all() and each.trace() > 0 for each in hessians) else []

    def exposure(self, observer: str) -> Exposure | None:
        self.measure()
        if (weights := self._totals.get((observer, "weights"))) is None or not weights.sum() > 0:
            return None
        count, total, squares = self._totals[observer, "peaks"].tolist()
        centres = (torch.arange(_BINS, dtype=torch.int32) << _DROPPED_BITS) + (1 << _DROPPED_BITS - 1)
        used = weights.any(0).cpu()
        used[0] = False  # zero is exact
        drift = math.sqrt(max(squares / count - (total / count) ** 2, 0)) if count else 0.0
        return Exposure(centres.view(torch.float32)[used].double(), weights.cpu()[:, used], drift)

    def measure(self) -> None:
        """Every rank has to come here, with batches or without."""
        if self._model is None:
            return
        totals = Totals()
        probe = _Probe(self._model, totals, *self._options)
        batches = zip(self.numbers, self._data.in_float(), self._data.gradients(), strict=True)
        for number, inputs, gradients in progress(batches, "Measuring influence", "batch", len(self.numbers)):
            probe.generator.manual_seed(number)
            rows, shapes = probe.measure(inputs, gradients)
            self._rows.append(rows)
            self._shapes.append(self._shapes[-1] if self._shapes[-1:] == [shapes] else shapes)
        self._model, self._totals = None, totals.result()


def has_free_range(observer: Observer) -> bool:
    format, block, _, dynamic = observer.encoding
    return type(observer) in (HistogramObserver, MinMaxObserver) and format.is_integer and not (block or dynamic)


class _Probe(Differentiating):
    def __init__(self, model: GraphModule, totals: Totals, with_exposures: bool, with_hessians: bool) -> None:
        super().__init__(model)
        self._totals, self._with_exposures, self._with_hessians = totals, with_exposures, with_hessians

    def measure(
        self, inputs: list[Any], gradients: Sequence[Tensor | None] | None
    ) -> tuple[Tensor, dict[str, torch.Size]]:
        self._rows: dict[str, Tensor] = {}
        self._peaks: dict[Any, float] = {}
        self._exposures: dict[Any, Tensor] = {}
        self.differentiate(inputs, gradients)
        # Batches count alike, or else the few inputs that a classifier is unsure of would be all that counts.
        size = sum(float(self._exposures[observer].sum()) * peak**2 for observer, peak in self._peaks.items())
        for observer, peak in self._peaks.items():
            self._totals.add((observer, "weights"), self._exposures.pop(observer).double() / (size or 1))
            moments = [math.log(peak) ** power if peak else 0.0 for power in range(3)]
            self._totals.add((observer, "peaks"), torch.tensor(moments, dtype=torch.float64))
        # Many small tensors that outlive the large ones around them would fragment the heap.
        joined = torch.cat([norms.flatten() for norms in self._rows.values()] or [torch.zeros(0)])
        shapes = {name: norms.shape for name, norms in self._rows.items()}
        self._rows.clear()
        return joined, shapes

    def compute(self, node: Node, args: Any, kwargs: Any) -> Any:
        result = super().compute(node, args, kwargs)
        layer = Gemm.of(node)
        return self.watch(result, partial(self._add_rows, node)) if layer and not layer.routes else result

    def observe(self, node: Node, observer: Observer, x: Tensor) -> Tensor:
        if not (self._with_exposures and has_free_range(observer)) or is_constant(node):
            return x
        return self.watch(x, partial(self._add_exposure, node.target, self.save(x)))

    def _add_rows(self, layer: Node, gradient: Tensor) -> None:
        norms = Gemm.at(layer).at_positions(gradient).float().square().sum(-1).sqrt()
        self._rows[layer.name] = norms.nan_to_num(0, 0)
        weights = observer_at(layer.args[1])
        if self._with_hessians and Linear.of(layer) and weights and weights.encoding.format.bits < 8:
            # A row counts by its norm, as it does for the inputs. By the square, a few would be all that counts.
            rows = (torch.atleast_2d(gradient).float() * norms.rsqrt().nan_to_num(0, 0)[..., None]).flatten(0, -2)
            for band, columns in enumerate(rows.tensor_split(-(-rows.shape[1] // _WIDEST_BAND), 1)):
                self._totals.add((layer.name, band), lower_gram(columns))

    def _add_exposure(self, observer: Any, saved: Tensor | int, gradient: Tensor) -> None:
        if not (x := self.load(saved)).numel():
            return
        if not (peak := x.abs().max()) < largest_ordinary(x.dtype):
            peak = (x := x.where(is_ordinary(x), 0)).abs().max()
        self._peaks[observer] = max(self._peaks.get(observer, 0.0), float(peak))
        bins = (x.float().flatten().contiguous().view(torch.int32) >> _DROPPED_BITS) & (2 * _BINS - 1)
        weights = torch.bincount(bins, gradient.float().flatten().square(), 2 * _BINS)
        weights = weights.nan_to_num(0, 0).view(2, _BINS)
        self._exposures[observer] = weights.add_(self._exposures.get(observer, 0))
