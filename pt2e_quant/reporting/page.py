"""A report as one HTML page, with no scripts and nothing to fetch."""

import math
from collections.abc import Mapping, Sequence
from importlib.resources import files
from typing import Any, NamedTuple, TypeGuard

import jinja2

from pt2e_quant.layers.records import Layer
from pt2e_quant.reporting import table
from pt2e_quant.reporting.advice import advice_for
from pt2e_quant.reporting.histograms import Histogram

_WORST = 5
_GRID = 10  # dB between lines


class _Row(NamedTuple):
    number: int
    layer: Layer
    runs_on: str
    milliseconds: float | None
    inputs: Histogram | None
    advice: list[str]


def render(
    layers: Sequence[Layer],
    summary: str,
    seconds: Mapping[str, float],
    histograms: Mapping[str | None, Histogram | None],
) -> str:
    rows = [
        _Row(
            number,
            layer,
            table.runs_on(layer),
            1e3 * seconds[layer.origin] if layer.origin and layer.origin in seconds else None,
            inputs := histograms.get(layer.detail.origin),
            advice_for(layer, inputs),
        )
        for number, layer in enumerate(layers, 1)
    ]
    noisy = [row for row in rows if row.layer.reason is None and _own_sqnr(row) < math.inf]
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.tests["finite"] = _is_finite
    environment.filters["log"] = math.log1p
    template = environment.from_string(files(__package__).joinpath("page.html").read_text(encoding="utf-8"))
    return template.render(
        rows=rows, summary=summary, worst=sorted(noisy, key=_own_sqnr)[:_WORST], grid=_grid(noisy or rows)
    )


def _own_sqnr(row: _Row) -> float:
    return math.inf if row.layer.own_sqnr is None else row.layer.own_sqnr


def _grid(rows: list[_Row]) -> list[int]:
    """Return the decibels of the chart's lines, or none if no error was measured."""
    values = [each for row in rows for each in (row.layer.own_sqnr, row.layer.accumulated_sqnr) if _is_finite(each)]
    if not values:
        return []
    return list(range(math.floor(min(values) / _GRID) * _GRID, (math.floor(max(values) / _GRID) + 2) * _GRID, _GRID))


def _is_finite(value: Any) -> TypeGuard[float]:
    return value is not None and math.isfinite(value)
