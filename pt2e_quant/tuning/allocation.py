"""Gives each layer's weights a width, under a mean number of bits."""

import heapq
from collections.abc import Iterable, Sequence
from typing import Any

from torch import nn
from torch.export import ExportedProgram

from pt2e_quant.api import DEFAULT_BACKEND, backend_named, prepare_pt2e, quantizer_for
from pt2e_quant.base.errors import QuantizationError
from pt2e_quant.base.ranks import this_rank_only
from pt2e_quant.flow.batches import Batch
from pt2e_quant.flow.lower import Backend
from pt2e_quant.flow.tracing import trace
from pt2e_quant.quantizers.recipe import Recipe
from pt2e_quant.specs import QuantizationSpec
from pt2e_quant.specs.presets import PRESETS, preset
from pt2e_quant.tuning.widths import PROBED_BITS, Costs, costs_of

# The presets of 4 bits, and those of other widths that go with each.
_FAMILIES = {"w4a8-dynamic": "w{}a8-dynamic", "lut4a8-dynamic": "w{}a8-dynamic", "w4": "w{}", "nf4": "w{}"}
_WIDTHS = range(2, 9)


@this_rank_only()
def allocate_bits(
    model: nn.Module | ExportedProgram,
    example_args: Batch,
    calibration: Iterable[Batch],
    *,
    bits: float,
    config: str = "w4a8-dynamic",
    backend: str | Backend = DEFAULT_BACKEND,
    dynamic_shapes: Any = None,
) -> Recipe:
    """Return a recipe in which the matrices that `config` gives 4 bits have a mean of at most `bits`.

    Each gets the width that removes most of the outputs' error for its bytes. Scales are not counted.
    """
    budget = Budget(bits, config, backend_named(backend))
    if calibration is None:
        raise QuantizationError("allocate_bits needs calibration data. Pass some typical batches.")
    prepared = prepare_pt2e(trace(model, example_args, dynamic_shapes), budget.quantizer)
    return budget.spent_on(costs_of(prepared, calibration, budget.specs))


class Budget:
    """A mean number of bits, and the presets that a backend has to spend them on."""

    def __init__(self, bits: float, config: str, backend: Backend) -> None:
        if not isinstance(config, str) or config not in _FAMILIES:
            raise QuantizationError(f"config names the preset of 4 bits. Use one of {', '.join(_FAMILIES)}.")
        self.quantizer = quantizer_for(backend, config)
        names = {width: _FAMILIES[config].format(width) for width in _WIDTHS} | {PROBED_BITS: config}
        self._presets = {
            width: name for width, name in names.items() if name in PRESETS and self.quantizer.supports(preset(name))
        }
        least, most = min(self._presets), max(self._presets)
        if isinstance(bits, bool) or not isinstance(bits, int | float) or not least <= bits <= most:
            raise QuantizationError(f"bits must be a number from {least} to {most} on this backend, but is {bits!r}.")
        self._bits = bits

    @property
    def specs(self) -> dict[int, QuantizationSpec]:
        return {width: spec for width, name in self._presets.items() if (spec := preset(name).weight)}

    def spent_on(self, costs: Sequence[Costs]) -> Recipe:
        if not any(len(each.errors) > 1 for each in costs):
            raise QuantizationError(
                "The model has no matrix of 4 bits that its outputs' gradient reaches, so there is no width to choose. "
                "Use a preset, or tune."
            )
        widths = [min(each.errors) for each in costs]
        left = sum((self._bits - width) * each.size for width, each in zip(widths, costs, strict=True))
        if left < 0:
            stuck = next(each.names[0] for each in costs if len(each.errors) == 1)
            raise QuantizationError(f"No gradient reaches '{stuck}', so it keeps 4 bits. Allow more bits.")

        def steps(index: int) -> list[tuple[float, int, int, int]]:
            (_, size, errors), now = costs[index], widths[index]
            wider = (width for width in errors if width > now and errors[width] < errors[now])
            return [((errors[width] - errors[now]) / ((width - now) * size), index, now, width) for width in wider]

        steepest = sorted(step for index in range(len(costs)) for step in steps(index))
        while steepest:
            _, index, start, end = heapq.heappop(steepest)
            if start == widths[index] and (price := (end - start) * costs[index].size) <= left:
                widths[index], left = end, left - price
                for step in steps(index):
                    heapq.heappush(steepest, step)
        others = ((each, width) for each, width in zip(costs, widths, strict=True) if width != PROBED_BITS)
        layers = {name: self._presets[width] for each, width in others for name in each.names}
        return Recipe(self._presets[PROBED_BITS], layers)
