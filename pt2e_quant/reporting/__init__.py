"""What was quantized, what was not and why, and what it costs in accuracy."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from torch import nn

from pt2e_quant.base import files
from pt2e_quant.base.errors import QuantizationError
from pt2e_quant.flow.batches import Batch
from pt2e_quant.flow.prepare import observer_nodes
from pt2e_quant.graph.modules import Program, opened
from pt2e_quant.graph.nodes import graphs
from pt2e_quant.layers.records import LOWERED, Layer, describe_layers, one_for_each_weight
from pt2e_quant.reporting import eager, page, table
from pt2e_quant.reporting.errors import measure_errors
from pt2e_quant.reporting.histograms import Histogram
from pt2e_quant.reporting.layer_times import layer_seconds


@dataclass(frozen=True, repr=False)
class Report:
    """Prints as a table. Errors are signal-to-noise ratios in dB: higher is better, and 6 dB is one bit."""

    layers: tuple[Layer, ...]
    sqnr: float | None = None  # of the model's outputs
    _seconds: Mapping[str, float] = field(default_factory=dict, compare=False)
    _inputs: Mapping[str | None, Histogram | None] = field(default_factory=dict, compare=False)

    @property
    def integer_share(self) -> float:
        """The share of multiply-adds whose factors are both integers."""
        total = sum(layer.multiply_adds for layer in self.layers)
        return sum(layer.multiply_adds for layer in self.layers if layer.in_integers) / max(total, 1)

    def to_html(self, path: files.PathLike) -> None:
        """Write one self-contained page: errors, histograms, time and size by layer, and what to try."""
        summary = table.summary(self.layers, self.integer_share, self.sqnr)
        with files.writing(path) as temporary:
            text = page.render(self.layers, summary, self._seconds, self._inputs)
            temporary.write_text(text, encoding="utf-8", errors="xmlcharrefreplace")

    def __repr__(self) -> str:
        return table.render(self.layers, self.integer_share, self.sqnr)


def report(model: Program, reference: Program | None = None, batches: Iterable[Batch] | None = None) -> Report:
    """Describe each layer of a converted or lowered model, or of the result of `quantize_weights`.

    Given the float model and batches, measure its error too.
    """
    if (reference is None) != (batches is None):
        raise QuantizationError("Measuring errors needs both the float model and batches. Pass both, or neither.")
    if graphs_to_report := getattr(model, "graphs_to_report", None):  # the result of hf.quantize holds a graph
        model, reference, batches = graphs_to_report(reference, batches)
    if eager.has_quantized_weights(model):
        assert isinstance(model, nn.Module)
        return Report(*eager.describe(model, reference, batches))
    module = opened(model)
    if any(map(observer_nodes, graphs(module))):
        raise QuantizationError(
            "report takes a converted or lowered model, but this one has observers. Call convert_pt2e first."
        )
    calls = module.meta[LOWERED] if LOWERED in module.meta else describe_layers(module)
    if reference is None or batches is None:
        return Report(_rows(calls, {})[0])
    errors = measure_errors(module, reference, batches, calls)
    measured = [
        replace(each, own_sqnr=errors.own.get(each.origin), accumulated_sqnr=errors.accumulated.get(each.origin))
        for each in calls
    ]
    rows, seconds = _rows(measured, layer_seconds(module, errors.last_call) if LOWERED in module.meta else {})
    return Report(rows, errors.overall, seconds, errors.inputs)


def _rows(calls: Sequence[Layer], seconds: Mapping[str, float]) -> tuple[tuple[Layer, ...], dict[str, float]]:
    """A layer that is called several times has one row, with the work of all calls and the errors of the worst."""
    rows: list[Layer] = []
    totals: dict[str, float] = {}
    for group in one_for_each_weight(sorted(calls, key=lambda call: call.position)):
        worst = min(group, key=lambda call: (not call.multiply_adds, call.own_sqnr is None, call.own_sqnr or 0))
        size, work = sum(call.bytes for call in group), sum(call.multiply_adds for call in group)
        rows.append(replace(worst, bytes=size, multiply_adds=work))
        if worst.origin and worst.origin in seconds:
            totals[worst.origin] = sum(seconds.get(call.origin or "", 0.0) for call in group)
    return tuple(rows), totals
