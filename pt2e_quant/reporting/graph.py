"""The report on one graph."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from torch.fx import GraphModule

from pt2e_quant.base.errors import QuantizationError
from pt2e_quant.flow.batches import Batch
from pt2e_quant.flow.prepare import observer_nodes
from pt2e_quant.graph.modules import Program, opened
from pt2e_quant.graph.nodes import graphs
from pt2e_quant.layers.records import LOWERED, Layer, describe_layers, one_for_each_weight
from pt2e_quant.reporting.errors import measure_errors
from pt2e_quant.reporting.layer_times import layer_seconds
from pt2e_quant.reporting.result import Report


def describe(
    model: Program,
    reference: Program | None = None,
    batches: Iterable[Batch] | None = None,
    drifted: Iterable[Batch] = (),
) -> Report:
    if batches is None and isinstance(model, GraphModule) and LOWERED in model.meta:
        return Report(_rows(model.meta[LOWERED], {})[0])  # opening a loaded graph would trace it
    module = opened(model)
    if any(map(observer_nodes, graphs(module))):
        raise QuantizationError(
            "report takes a converted or lowered model, but this one has observers. Call convert_pt2e first."
        )
    calls = module.meta[LOWERED] if LOWERED in module.meta else describe_layers(module)
    if reference is None or batches is None:
        return Report(_rows(calls, {})[0])
    errors = measure_errors(module, reference, batches, calls, drifted)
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
