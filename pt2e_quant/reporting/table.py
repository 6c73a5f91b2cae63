"""A report as text."""

import io
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from pt2e_quant.layers.records import Layer

if TYPE_CHECKING:
    from pt2e_quant.reporting.result import Report


def render(report: "Report") -> str:
    text: dict[str, Callable[[Layer], str]] = {
        "layer": lambda layer: layer.name,
        "op": lambda layer: layer.op,
        "weights": lambda layer: layer.weights,
        "activations": lambda layer: layer.activations,
    }
    numbers: dict[str, Callable[[Layer], str]] = {
        "bytes": lambda layer: f"{layer.bytes:,}",
        "multiply-adds": lambda layer: f"{layer.multiply_adds:,}",
    }
    if report.sqnr is not None:
        numbers["own dB"] = lambda layer: _decibels(layer.own_sqnr)
        numbers["accumulated dB"] = lambda layer: _decibels(layer.accumulated_sqnr)
    columns = text | numbers | {"runs on": runs_on}
    return f"{render_columns(report.layers, columns, numeric=numbers)}\n\n{summary(report)}"


def summary(report: "Report") -> str:
    layers = report.layers
    text = (
        f"{sum(layer.reason is None for layer in layers)} of {len(layers)} layers are quantized, with "
        f"{sum(layer.bytes for layer in layers):,} bytes of weights. "
        f"{report.integer_share:.1%} of multiply-adds run in integers."
    )
    if report.sqnr is not None:
        text += f" The outputs have {report.sqnr:.1f} dB."
    if report.perplexity is not None:
        text += (
            f"\nThe perplexity is {report.perplexity:.2f}, and {report.float_perplexity:.2f} in float. "
            f"The KL divergence is {report.kl_divergence:.4f} a token, "
            f"and {report.top_token_agreement:.1%} of the top tokens agree."
        )
    return text


def render_columns(
    rows: Sequence[Any], columns: Mapping[str, Callable[[Any], str]], *, numeric: Collection[str]
) -> str:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for name in columns:
        table.add_column(name, justify="right" if name in numeric else "left", no_wrap=True)
    for row in rows:
        table.add_row(*(Text(cell(row)) for cell in columns.values()))  # Text keeps brackets from being markup
    output = io.StringIO()
    Console(file=output, width=10_000, color_system=None, force_jupyter=False).print(table)
    return "\n".join(line.rstrip() for line in output.getvalue().splitlines())


def runs_on(layer: Layer) -> str:
    if layer.reason is None:
        return ", ".join(filter(None, (layer.kernel or "quantize/dequantize", layer.remark)))
    return f"{layer.kernel + ', ' if layer.kernel else ''}in float: {layer.reason}"


def _decibels(value: float | None) -> str:
    return "" if value is None else f"{value:.1f}"
