"""The report on a model that holds several graphs, and has code and weights of its own around them."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule

from pt2e_quant.algorithms.statistics.noise import Noise
from pt2e_quant.base.errors import PartError, QuantizationError
from pt2e_quant.base.torch_internals import call_signature, drop_own_hooks, pytree
from pt2e_quant.flow.batches import Batch, Call, calls, copied
from pt2e_quant.graph.modules import held_as
from pt2e_quant.layers.records import Detail, Layer
from pt2e_quant.parts import weights
from pt2e_quant.parts.capture import Capture
from pt2e_quant.parts.entry import Member, SideBySide
from pt2e_quant.parts.serving import Forward, parts_of
from pt2e_quant.parts.structure import flatten
from pt2e_quant.qtensor import QTensor
from pt2e_quant.reporting import eager, graph, language
from pt2e_quant.reporting.result import Report


def holds_graphs(model: object) -> bool:
    return isinstance(model, nn.Module) and not isinstance(model, GraphModule) and any(map(_is_graph, model.modules()))


def describe(model: nn.Module, reference: Any, batches: Iterable[Batch] | None) -> Report:
    """A model that generates has a graph with inputs of its own, which it makes in `graphs_to_report`."""
    if not (graphs_to_report := getattr(model, "graphs_to_report", None)):
        return _in_order(model, reference, batches)
    batches = list(batches) if isinstance(batches, Iterator) else batches
    decoder, floats, decoder_calls = graphs_to_report(reference, batches)
    is_scored = decoder_calls is not None and language.is_decoder(reference)
    decoder_calls = list(decoder_calls) if is_scored else decoder_calls
    described = graph.describe(decoder, floats, decoder_calls)
    others = _in_order(model, reference, batches if parts_of(model) else None, without=model.graph)
    report = _joined([others, described], described.sqnr)
    return language.scored(report, decoder, floats, decoder_calls) if is_scored else report


def _in_order(model: nn.Module, reference: Any, batches: Iterable[Batch] | None, without: Any = None) -> Report:
    """List the layers in the order of the modules. `without` is a graph to leave out."""
    forwards = parts_of(model)
    measured, sqnr = ({}, None) if batches is None else _measure(model, forwards, reference, batches)
    served = {forward.entries[0].graph for forward in forwards.values()}
    floats, seen, reports = dict(_outside(model)), {without}, []
    for path, module in weights.own_modules(model):
        reports.append(Report(tuple(floats[weights.joined(path, name)] for name in weights.own_weights(module))))
        for name, child in module.named_children():
            if _is_graph(child) and child not in seen:
                seen.add(child)
                described = measured.get(child) or graph.describe(child)
                reports.append(described if child in served else _within(weights.joined(path, name), described))
    return _joined(reports, sqnr)


def _joined(reports: Sequence[Report], sqnr: float | None) -> Report:
    """Each graph names its nodes on its own, so their names get its number."""
    layers: list[Layer] = []
    seconds, inputs = dict[str, float](), dict[str | None, Any]()
    for number, each in enumerate(reports):
        for layer in each.layers:
            own, last = (origin and f"{number}:{origin}" for origin in (layer.detail.origin, layer.origin))
            layers.append(replace(layer, origin=last, detail=layer.detail._replace(origin=own)))
        seconds |= {f"{number}:{origin}": time for origin, time in each._seconds.items()}
        inputs |= {f"{number}:{origin}": histogram for origin, histogram in each._inputs.items()}
    return Report(tuple(layers), sqnr, seconds, inputs)


def _is_graph(module: nn.Module) -> bool:
    return isinstance(module, GraphModule) and call_signature(module.graph) is not None


def _within(path: str, report: Report) -> Report:
    """A graph that the user put there knows nothing of the model around it."""
    return replace(report, layers=tuple(replace(layer, name=f"{path}.{layer.name}") for layer in report.layers))


def _outside(model: nn.Module) -> Iterator[tuple[str, Layer]]:
    owners: dict[Tensor, str] = {}
    rows = eager.describe(model, None, None)[0] if eager.has_quantized_weights(model) else ()
    for path, weight in weights.weights_of(model).items():
        name, module, note = (
            path.removesuffix(".weight"),
            weights.owner_of(model, path)[0],
            weights.in_float(model, path),
        )
        is_table, dtype = isinstance(module, nn.Embedding | nn.EmbeddingBag), str(weight.dtype).removeprefix("torch.")
        op = "embedding" if is_table else "linear" if isinstance(module, nn.Linear) else type(module).__name__
        work = 0 if is_table else weight.numel() if note.multiply_adds is None else note.multiply_adds
        layer = Layer(name, op, dtype, "" if is_table else dtype, weight.nbytes, work, False, reason=note.reason)
        layer = replace(layer, detail=Detail(tensors=(len(owners),)))
        if isinstance(weight, QTensor):
            layer = next((row for row in rows if row.name == name), layer)
        owner = owners.setdefault(weight, name)
        yield path, layer if owner == name else replace(layer, bytes=0, remark=f"tied to {owner}")


def _measure(
    model: nn.Module, forwards: Mapping[str, Forward], reference: Any, batches: Iterable[Batch]
) -> tuple[dict[Any, Report], float | None]:
    """Run both models, and then measure each graph on the inputs that its submodules got."""
    modules = dict(weights.own_modules(reference)) if isinstance(reference, nn.Module) else {}
    if (
        not modules
        or parts_of(reference)
        or any(type(modules.get(f.name)) is not f.interface.kind for f in forwards.values())
    ):
        raise QuantizationError("The reference has other submodules. Pass the float model that was quantized.")
    if calls_to_report := getattr(model, "calls_to_report", None):  # it may take texts
        batches = calls_to_report(batches)
    read, overall = _in_dtype_of(model), Noise()
    exact = Capture(reference, {forward.name: forward.interface for forward in forwards.values()}, read)
    drifted = Capture(model, {path: forward.interface for path, forward in forwards.items()})
    with closing(exact), closing(drifted):
        for call in calls(batches, "Measuring"):
            with exact.running(is_typical=True) as floats, drifted.running(is_typical=True) as quantized:
                actual, expected = (_leaves(Call(*copied(tuple(call))).on(each)) for each in (quantized, floats))
            if len(actual) == len(expected):  # a detector may find more, or less
                overall.add_outputs(actual, expected)
        reports = {}
        for held in dict.fromkeys(forward.entries[0].graph for forward in forwards.values()):
            own = {path: forward for path, forward in forwards.items() if forward.entries[0].graph is held}
            inputs = exact.batches({forward.name: forward.entries for forward in own.values()})
            if (first := next(inputs, None)) is not None:
                are_alike = all(len(drifted.calls[path]) == len(exact.calls[each.name]) for path, each in own.items())
                others = drifted.batches({path: each.entries for path, each in own.items()}) if are_alike else ()
                floats = _side_by_side(reference, list(own.values()), read)
                reports[held] = graph.describe(held, floats, chain([first], inputs), others)
    return reports, overall.sqnr if overall.signal else None


def _side_by_side(reference: nn.Module, forwards: Sequence[Forward], read: Callable[[Tensor], Tensor]) -> nn.Module:
    originals = nn.ModuleList(reference.get_submodule(forward.name) for forward in forwards)
    twins: Any = weights.copy_with(originals, lambda tensor: held_as(tensor, read(tensor)))
    members = {
        entry.inputs.start: Member(forward.name, drop_own_hooks(twin), forward.interface, entry.takes)
        for forward, twin in zip(forwards, twins, strict=True)
        for entry in forward.entries
    }
    return SideBySide([members[start] for start in sorted(members)])


def _in_dtype_of(model: nn.Module) -> Callable[[Tensor], Tensor]:
    """A checkpoint's 16-bit floats may have been widened."""
    dtypes = {each.dtype for _, module in weights.own_modules(model) for each in module.parameters(recurse=False)}
    widens = dtypes and not dtypes & {torch.bfloat16, torch.float16}
    return lambda tensor: (
        tensor.detach().float() if widens and tensor.dtype in (torch.bfloat16, torch.float16) else tensor.detach()
    )


def _leaves(result: Any) -> list[Any]:
    try:
        return flatten(result)[1]
    except PartError:  # torch's pytrees pass over unknown objects, such as a cache
        return pytree.tree_leaves(result)
