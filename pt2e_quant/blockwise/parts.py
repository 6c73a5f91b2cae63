"""Quantizes submodules in place, for models that do not export whole."""

import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from pt2e_quant import api
from pt2e_quant.algorithms.runs.recovery import Algorithms
from pt2e_quant.base.errors import ExportError, PartError, QuantizationError
from pt2e_quant.base.torch_internals import drop_own_hooks
from pt2e_quant.blockwise.entries import Traced, Tracer
from pt2e_quant.blockwise.settings import Settings
from pt2e_quant.flow.batches import Batch, Call, copied, feed, given_as, progress
from pt2e_quant.flow.lower import Backend
from pt2e_quant.flow.tracing import failures
from pt2e_quant.graph.modules import held_as
from pt2e_quant.graph.sketch import tensors_of
from pt2e_quant.layers import Reason
from pt2e_quant.layers.records import LOWERED, require_none_in_float
from pt2e_quant.parts import serving, weights
from pt2e_quant.parts.capture import Capture
from pt2e_quant.parts.entry import Member
from pt2e_quant.parts.interface import Interface
from pt2e_quant.parts.weights import is_within, joined, own_modules, weights_of
from pt2e_quant.reporting import report
from pt2e_quant.specs.selection import nearest

_ADDS = {"add", "cat"}
_SPREADS = {"expand", "repeat", "slice", "select"}  # a table whose first axis is 1 meets a batch this way


def quantize_submodules(
    model: nn.Module,
    names: str | Iterable[str],
    example_args: Batch,
    calibration: Iterable[Batch] | None = None,
    *,
    backend: str | Backend = api.DEFAULT_BACKEND,
    config: Any = api.DEFAULT_CONFIG,
    dynamic_shapes: bool = True,
    algorithms: Algorithms = None,
    strict: bool = False,
) -> nn.Module:
    """Return a copy of a model in which the named submodules are quantized. All other code of it goes on running.

    `names` are as in `named_modules()`, or globs. `example_args` and `calibration` are inputs of the whole model.
    With `dynamic_shapes`, a submodule takes all sizes that its code allows. The rest is as for `quantize`.
    """
    if not isinstance(dynamic_shapes, bool):
        raise QuantizationError("Each submodule has inputs of its own, so dynamic_shapes must be True or False.")
    interfaces = {name: Interface.of(model.get_submodule(name)) for name in _named(model, names)}
    device = next(model.get_submodule(next(iter(interfaces))).parameters()).device
    settings = Settings.of(backend, config, algorithms, strict, device)
    settings.require_selectors(model)
    parts = InPlace(model, settings, is_calibrated=calibration is not None, dynamic=dynamic_shapes)
    with closing(parts.capture(interfaces)) as capture:
        with capture.running(is_typical=False) as copy:
            run_example(copy, example_args, "The model does not run on the example")
        if calibration is not None:
            with capture.running(is_typical=True) as copy:
                feed(copy, calibration, "Capturing", partial(run_example, copy))
        for name, refusal in capture.refusals.items():
            raise _unfit(name, refusal)
        for group in progress(parts.groups(_called(interfaces, capture)), "Quantizing", "submodule"):
            try:
                parts.quantize({name: interfaces[name] for name in group}, capture)
            except PartError as refusal:
                raise _unfit("' and '".join(group), refusal) from refusal.__cause__
    result = parts.finish()
    run_example(
        weights.copy_with(result, _unshared), example_args, "The model needs more of its submodules than forward"
    )
    return result


class InPlace:
    """Gathers graphs for a model's submodules, and then makes the copy that has them.

    The model is the submodule `prefix` of the one that names the layers. `read` gives a tensor to compute with.
    """

    def __init__(
        self,
        model: nn.Module,
        settings: Settings,
        *,
        is_calibrated: bool,
        dynamic: bool = True,
        prefix: str = "",
        read: Callable[[Tensor], Tensor] = Tensor.detach,
    ) -> None:
        self.model, self.settings, self.prefix = model, settings, prefix
        self.forwards: dict[str, serving.Forward] = {}
        self._is_calibrated, self._read, self._tracer = is_calibrated, read, Tracer(dynamic=dynamic)
        self.first: Capture  # it watches all submodules, so it knows who reads each weight
        self._in_graphs: set[Tensor] = set()
        self._reasons: dict[Tensor, str] = {}

    def capture(self, interfaces: Mapping[str, Interface]) -> Capture:
        capture = Capture(self.model, interfaces, self._read)
        vars(self).setdefault("first", capture)
        return capture

    def weights_of(self, name: str) -> dict[str, Tensor]:
        return weights_of(self.model.get_submodule(name))

    def groups(self, names: Iterable[str]) -> list[list[str]]:
        """Put the submodules together that share weights."""
        groups: list[tuple[list[str], set[Tensor]]] = []
        for name in names:
            members, held = [name], set(self.weights_of(name).values())
            for tied in [group for group in groups if group[1] & held]:
                groups = [group for group in groups if group is not tied]
                members, held = tied[0] + members, tied[1] | held
            groups.append((members, held))
        return [members for members, _ in groups]

    def quantize(self, group: Mapping[str, Interface], capture: Capture, *, has_data: bool = True) -> None:
        """Send submodules through the pipeline as one graph. If no graph can serve them, raise a PartError."""
        own = {joined(self.prefix, name, path): each for name in group for path, each in self.weights_of(name).items()}
        if written := [path for path, weight in own.items() if self._is_written(weight)]:
            raise PartError(f"the model writes to '{written[0]}'")
        twins: Any = weights.copy_with(nn.ModuleList(map(self.model.get_submodule, group)), self._shared)
        traced = {
            name: [*self.trace(Member(joined(self.prefix, name), twin, group[name]), capture, name)][::-1]
            for name, twin in zip(group, map(drop_own_hooks, twins), strict=True)
        }
        names = [name for name in group for _ in traced[name]]
        entries = self._tracer.join(parts := [each for name in group for each in traced[name]])
        by_name = {name: [each for owner, each in zip(names, entries, strict=True) if owner == name] for name in group}
        settings = replace(self.settings, strict=False, algorithms=self.settings.algorithms if has_data else None)
        graph = settings.quantize(
            entries[0].graph, capture.batches(by_name) if self._is_calibrated and has_data else None
        )
        if all(layer.reason for layer in graph.meta[LOWERED]):
            for name in group:
                self.leave(name, next((layer.reason for layer in graph.meta[LOWERED]), Reason.NOT_A_LAYER.value))
            return
        self._in_graphs |= {own[path] for path in tensors_of(entries[0].graph) if path in own}
        # The records count the traced call, but a report is about all calls on the example.
        share = sum(capture.elements[name] for name in group) / sum(each.example[0].numel() or 1 for each in parts)
        graph.meta[LOWERED] = [
            replace(layer, multiply_adds=round(layer.multiply_adds * (share or 1))) for layer in graph.meta[LOWERED]
        ]
        for name, interface in group.items():
            served = [replace(entry, graph=graph) for entry in by_name[name]]
            self.forwards[name] = serving.Forward(joined(self.prefix, name), interface, served)

    def trace(self, member: Member, capture: Capture, name: str) -> Iterator[Traced]:
        return self._tracer.trace(member, capture.calls[name], capture.arguments)

    def leave(self, name: str, reason: str) -> None:
        """Note why a submodule's weights stay in float, unless they are quantized after all."""
        self._reasons |= dict.fromkeys(self.weights_of(name).values(), reason)

    def finish(self) -> nn.Module:
        paths = weights_of(self.model)
        replaced = {self.model.get_submodule(name) for name in self.forwards}
        inside = [name for name, module in own_modules(self.model) if module in replaced]
        outside = {weight for path, weight in paths.items() if not is_within(path, inside)}
        reasons = {weight: self._reason_for(weight, weight in outside) for weight in paths.values()}
        absent: dict[Tensor, Any] = {}
        for path, weight in paths.items():
            if reasons[weight] is None:
                like = self._read(weight.new_empty(0))
                absent.setdefault(
                    weight, weights.Absent(weight.shape, like.dtype, like.device, joined(self.prefix, path))
                )
        result = weights.copy_with(self.model, lambda each: absent[each] if each in absent else self._own(each))
        held = set()
        for name, forward in self.forwards.items():
            serving.serve(result.get_submodule(name), forward)
            if (graph := forward.entries[0].graph) not in held:
                held.add(graph)
                serving.hold(result.get_submodule(name), graph)
        for path, weight in paths.items():
            if (reason := reasons[weight]) is None:
                weights.remove(result, path, absent[weight])
            else:
                weights.note_in_float(result, path, weights.InFloat(reason, self.first.work.get(weight)))
        layers = report(result).layers if self.forwards else ()
        self.settings.require_any_quantized(layers)
        if self.settings.strict:
            require_none_in_float(layers)
        return result

    def _reason_for(self, weight: Tensor, is_outside: bool) -> str | None:
        """Return None for a weight that only graphs read."""
        ops = {read.op for read in self.first.reads[weight] if not self.forwards.keys() & set(read.within)}
        if ops and ops <= (_ADDS | _SPREADS if len(weight) == 1 else _ADDS):
            return Reason.ADDED.value
        if is_outside:
            return self._reasons.get(weight, Reason.OUTSIDE.value)
        return Reason.READ_DIRECTLY.value if ops else None if weight in self._in_graphs else Reason.NOT_CALLED.value

    def _is_written(self, weight: Tensor) -> bool:
        return any(read.writes for read in self.first.reads.get(weight, ()))

    def _shared(self, tensor: Tensor) -> Tensor:
        return held_as(tensor, self._read(tensor))

    def _own(self, tensor: Tensor) -> Tensor:
        """Weights share their memory with the float model's, unless they are written to."""
        is_parameter = isinstance(tensor, nn.Parameter)
        shares = is_parameter and tensor.dim() > 1 and not self._is_written(tensor)
        values = self._read(tensor) if shares else self._read(tensor).clone()
        return nn.Parameter(values, tensor.requires_grad) if is_parameter else values


def _named(model: nn.Module, names: str | Iterable[str]) -> list[str]:
    """Return the outermost submodules with weights that the names match. A list of modules stands for its items."""
    if not isinstance(model, nn.Module):
        raise QuantizationError(f"Expected a torch.nn.Module, but got a {type(model).__name__}.")
    globs = list(names) if isinstance(names, Iterable) and not isinstance(names, str | nn.Module) else [names]
    if not globs or not all(isinstance(glob, str) and glob for glob in globs):
        raise QuantizationError("names must be those of submodules, or globs, such as ['backbone', 'heads.*'].")
    modules = {name: module for name, module in own_modules(model) if name}
    matched: set[str] = set()
    for glob in map(str, globs):
        found = {name for name in modules if name == glob or fnmatchcase(name, glob)}
        if not found:
            raise QuantizationError(f"The model has no submodule {glob!r}. {nearest(glob, modules)}")
        if quantized := sorted(name for name in found if serving.parts_of(modules[name])):
            raise QuantizationError(f"'{quantized[0]}' is quantized already, or a part of it. Pass the float model.")
        if not any(weights_of(modules[name]) for name in found):
            raise QuantizationError(f"{glob!r} has no float weights to quantize. Leave it out.")
        matched |= found
    chosen: dict[nn.Module, str] = {}
    for name, module in modules.items():
        if type(module).forward is nn.Module.forward:
            matched |= {f"{name}.{child}" for child, _ in module.named_children() if name in matched}
        elif name in matched and weights_of(module) and not is_within(name, chosen.values()):
            chosen.setdefault(module, name)
    if not chosen:
        raise QuantizationError(f"{globs[0]!r} has no forward. Name the submodule that computes with its weights.")
    return list(chosen.values())


def _called(names: Collection[str], capture: Capture) -> list[str]:
    called = [name for name in names if capture.calls[name]]
    if others := ", ".join(repr(name) for name in names if name not in called):
        problem = (
            f"The model never calls {others} on these inputs. Pass some on which it does, or name other submodules."
        )
        if not called:
            raise QuantizationError(problem)
        warnings.warn(f"{problem} What is not called stays in float.", stacklevel=3)
    return called


def _unshared(tensor: Tensor) -> Tensor:
    return tensor if isinstance(tensor, nn.Parameter) else tensor.clone()


def run_example(model: nn.Module, example_args: Batch, problem: str = "The model does not run on it") -> None:
    call = Call(*copied(tuple(Call.of(example_args))))
    try:
        with given_as(model, example_args), torch.no_grad(), torch.random.fork_rng(devices=[]):
            call.on(model)
    except (QuantizationError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise ExportError(f"{problem}. {failures.gist(error, 1)}") from error


def _unfit(name: str, refusal: PartError) -> ExportError:
    return ExportError(f"No graph can stand in for '{name}': {refusal}. Name the submodules within it instead.")
