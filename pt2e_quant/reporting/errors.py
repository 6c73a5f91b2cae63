"""Measures each layer's error against the float model, one batch at a time.

The quantized model runs twice. As it is, it gives the accumulated errors. With each layer's output replaced by
the float model's, so that every layer starts afresh, it gives their own.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Node

from pt2e_quant.algorithms.statistics.noise import Noise, float_pairs
from pt2e_quant.algorithms.transforms.rotations import rotated, rotation
from pt2e_quant.base.errors import QuantizationError
from pt2e_quant.flow.batches import Batch, Call, calls, given_as, peek
from pt2e_quant.flow.normalize import IS_NORMAL, normalize
from pt2e_quant.graph.builder import Builder
from pt2e_quant.graph.guard import export_like
from pt2e_quant.graph.modules import Program, editable_copy, finish
from pt2e_quant.graph.nodes import all_nodes, notes, op_name
from pt2e_quant.layers.records import Detail, Layer
from pt2e_quant.reporting.histograms import Counts, Histogram

Visit = Callable[[str, Tensor], Tensor]  # takes a layer's origin and output, and returns the output to go on with


def output_sqnr(model: Callable[..., Any], reference: Callable[..., Any], batches: Sequence[Call]) -> float:
    """Compare the float outputs, in dB."""
    noise = Noise()
    for call in batches:
        for actual, exact in float_pairs(call.on(model), call.on(reference)):
            if actual.shape != exact.shape:
                raise QuantizationError(f"An output has shape {list(actual.shape)}, but {list(exact.shape)} in float.")
            noise.add(actual.cpu(), exact.cpu())
    return noise.sqnr


class _Probe(nn.Module):
    """Shows a node's value to `visit` as the float model has it: dequantized, and with the same axes."""

    def __init__(
        self,
        visit: Visit,
        origin: str,
        axes: list[int] | None = None,
        qparams: list[Any] | None = None,
        widths: list[int] | None = None,
    ) -> None:
        super().__init__()
        self.visit, self.origin, self.axes, self.qparams = visit, origin, axes, qparams
        if qparams and widths:  # runs of outputs have scales of their own
            self.qparams = list(torch.tensor(qparams).repeat_interleave(torch.tensor(widths), 1))

    def forward(self, result: Any) -> Any:
        if not isinstance(result, Tensor):  # a recurrent layer's sequence comes first
            return (self.forward(result[0]), *result[1:])
        view = result.permute(self.axes) if self.axes else result
        scale, zero_point = self.qparams or (1, 0)
        values = (view.float() - zero_point) * scale
        wanted = self.visit(self.origin, values)
        if wanted is not values and wanted.shape == values.shape:
            if self.qparams:
                limits = torch.iinfo(view.dtype)
                wanted = ((wanted / scale).round() + zero_point).clamp(limits.min, limits.max)
            view.copy_(wanted)
        return result


class _InputCounter(nn.Module):
    def __init__(self, counts: Counts, factors: Any) -> None:
        super().__init__()
        self.counts, self.factors = counts, torch.tensor(factors)

    def forward(self, x: Tensor) -> Tensor:
        self.counts.add(x / self.factors.to(x))
        return x


class Measurements(NamedTuple):
    """SQNRs by the origins of the layers' outputs, and histograms by those of the layers."""

    own: dict[str | None, float]
    accumulated: dict[str | None, float]
    overall: float
    inputs: dict[str | None, Histogram | None]
    last_call: Call


@torch.no_grad()
def measure_errors(
    model: GraphModule,
    reference: Program,
    batches: Iterable[Batch],
    layers: Sequence[Layer],
    drifted: Iterable[Batch] = (),
) -> Measurements:
    """If the model is a part of a larger one, `drifted` has each batch with the errors of the parts before it."""
    origins = {layer.origin: torch.tensor(layer.detail.output_factors) for layer in layers}
    rotations = {layer.origin: rotation(width) for layer in layers if (width := layer.detail.output_rotation)}
    expected: dict[str, list[Tensor]] = defaultdict(list)
    own: dict[str, Noise] = defaultdict(Noise)
    accumulated: dict[str, Noise] = defaultdict(Noise)
    seen: dict[str, int] = defaultdict(int)  # a layer in a loop runs several times

    def keep(origin: str, output: Tensor) -> Tensor:
        expected[origin].append(output)
        return output

    def comparing(noises: dict[str, Noise], *, restart: bool) -> Visit:
        def visit(origin: str, output: Tensor) -> Tensor:
            seen[origin] += 1
            if seen[origin] > len(expected[origin]):
                return output
            factors, matrix = origins[origin].to(output.device), rotations.get(origin)
            upright, wanted = (
                output if matrix is None else rotated(output, matrix.T),
                expected[origin][seen[origin] - 1],
            )
            noises[origin].add(upright * factors, wanted)
            if not restart:
                return output
            return wanted / factors if matrix is None else rotated(wanted / factors, matrix)

        return visit

    first, batches = peek(batches)
    floats = _normalized(reference, model, first)
    if missing := set(origins) - {None} - {notes(node).get("origin") for node in all_nodes(floats)}:
        raise QuantizationError(
            f"The reference has no {min(map(str, missing))}. Pass the float model that was quantized."
        )
    ops = {notes(node).get("origin"): op_name(node) for node in all_nodes(floats)}
    respelled = {layer.detail.origin for layer in layers if _is_respelled(layer, ops)}
    counted = (layer.detail for layer in layers if layer.activations and layer.detail.origin not in respelled)
    details = {detail.origin: detail for detail in counted if detail.origin and not detail.rotated_input}
    counts = _counting_inputs(floats, details)
    floats = _probed(floats, origins, keep)
    restarting = _probed(editable_copy(model), origins, comparing(own, restart=True))
    running = _probed(editable_copy(model), origins, comparing(accumulated, restart=False))
    overall, drifted = Noise(), iter(drifted)
    for call in calls(batches, "Measuring"):
        expected.clear()
        wanted = call.on(floats)
        for quantized, given in ((restarting, call), (running, Call.of(next(drifted, call)))):
            seen.clear()
            outputs = given.on(quantized)
        overall.add_outputs(outputs, wanted)
    return Measurements(
        {k: noise.sqnr for k, noise in own.items()},
        {k: noise.sqnr for k, noise in accumulated.items()},
        overall.sqnr,
        {origin: each.histogram(details[origin].input_range) for origin, each in counts.items()},
        call,
    )


def _is_respelled(layer: Layer, reference_ops: Mapping[Any, str]) -> bool:
    """An attention that the model writes out ends, in the reference, in a product whose input is no query."""
    return layer.op == "scaled_dot_product_attention" and reference_ops.get(layer.detail.origin) != layer.op


def _normalized(reference: Program, model: GraphModule, batch: Any) -> GraphModule:
    if isinstance(reference, GraphModule) and IS_NORMAL in reference.meta:
        return editable_copy(reference)
    with given_as(reference, batch):
        program = reference if isinstance(reference, torch.export.ExportedProgram) else export_like(reference, model)
    return normalize(program)


def _counting_inputs(model: GraphModule, details: Mapping[str, Detail]) -> dict[str, Counts]:
    counts: dict[str, Counts] = defaultdict(Counts)
    for node in list(all_nodes(model)):
        if (origin := notes(node).get("origin", "")) in details:
            counter = Builder(node).attach(_InputCounter(counts[origin], details[origin].input_factors), "counter")
            with node.graph.inserting_before(node):
                node.update_arg(0, node.graph.call_module(counter, node.args[:1]))
    return counts


def _probed(model: GraphModule, origins: Collection[str | None], visit: Visit) -> GraphModule:
    for node in list(all_nodes(model)):
        tap = notes(node).get("tap") or {"origin": notes(node).get("origin")}
        if tap["origin"] is not None and tap["origin"] in origins:
            _insert_after(node, _Probe(visit, **tap))
    return finish(model)


def _insert_after(node: Node, probe: _Probe) -> None:
    with node.graph.inserting_after(node):
        probed = node.graph.call_module(Builder(node).attach(probe, "probe"), (node,))
    node.replace_all_uses_with(probed, lambda user: user is not probed)
