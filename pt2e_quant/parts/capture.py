"""Runs a copy of a model, and keeps what its submodules are called with."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial, update_wrapper
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pt2e_quant.algorithms.statistics.store import Store
from pt2e_quant.base.errors import PartError
from pt2e_quant.flow.batches import copied
from pt2e_quant.parts.entry import Entry
from pt2e_quant.parts.interface import Arguments, Interface
from pt2e_quant.parts.structure import flatten
from pt2e_quant.parts.weights import Watched, copy_with, own_modules, owner_of, weights_of


class Recorded(NamedTuple):
    arguments: Arguments  # with meta tensors
    place: int  # of their values, in the store
    is_typical: bool  # or else it only shows which calls there are


class Read(NamedTuple):
    """An op that read a weight's values."""

    op: str
    within: tuple[str, ...]  # the watched submodules that were running
    writes: bool


class Capture:
    """Of submodules within each other, the outermost is recorded that a graph could stand in for.

    `read` gives a tensor as the model is to compute with it. Weights are read anew for each op, and never kept.
    """

    def __init__(
        self, model: nn.Module, interfaces: Mapping[str, Interface], read: Callable[[Tensor], Tensor] = Tensor.detach
    ) -> None:
        self.calls: dict[str, list[Recorded]] = defaultdict(list)
        self.refusals: dict[str, PartError] = {}
        self.reads: dict[Tensor, set[Read]] = defaultdict(set)
        self.elements: Counter[str] = Counter()  # of each submodule's first input, over all its calls in the first run
        self.work: Counter[Tensor] = Counter()  # the multiply-adds of each layer's weight in the first run
        self._runs = 0
        self._store, self._read = Store(share=0.25), read
        self._running: list[str] = []
        self._written: dict[Tensor, Tensor] = {}
        self._is_typical = self._is_recording = False
        weights = set(weights_of(model).values())
        self._model = copy_with(model, lambda each: self._watched(each) if each in weights else read(each).clone())
        for path, weight in weights_of(model).items():
            owner_of(self._model, path)[0].register_forward_hook(partial(self._count, weight))
        for name, interface in interfaces.items():
            module = self._model.get_submodule(name)
            recording = partial(self._forward, name, interface, module.forward, _Attributes(module))
            module.forward = update_wrapper(recording, module.forward)  # the caller may look at its signature

    @contextmanager
    def running(self, *, is_typical: bool) -> Iterator[nn.Module]:
        """Yield the model to call. If it fails, its calls are forgotten."""
        self._is_typical, first = is_typical, len(self._store)
        try:
            with torch.no_grad(), torch.random.fork_rng(devices=[]):
                yield self._model
        except Exception:
            for calls in self.calls.values():
                calls[:] = [call for call in calls if call.place < first]
            if not self._runs:
                self.elements.clear()
                self.work.clear()
            raise
        self._runs += 1

    def arguments(self, call: Recorded) -> Arguments:
        return flatten(call.arguments)[0].filled(copied(self._store[call.place]))

    def keep(self, name: str, arguments: Arguments, *, is_typical: bool = False) -> None:
        structure, tensors = flatten(arguments)
        if any(each.is_nested or each.layout != torch.strided for each in tensors):
            raise PartError("it takes a sparse or a nested tensor")
        self.elements[name] += tensors[0].numel() if tensors and not self._runs else 0
        shapes = [torch.empty(each.shape, dtype=each.dtype, device="meta") for each in tensors]
        if is_typical or _outline(arguments) not in (_outline(call.arguments) for call in self.calls[name]):
            self.calls[name].append(Recorded(structure.filled(shapes), len(self._store), is_typical))
            self._store.append(copied(tensors))

    def batches(self, entries: Mapping[str, Sequence[Entry]]) -> Iterator[tuple[Tensor, ...]]:
        """Yield the inputs of the graph that has these entries. One with fewer calls than another repeats them."""
        served = sorted(
            (pair for name, own in entries.items() for pair in self._served(name, own).items()),
            key=lambda pair: pair[0].inputs.start,
        )
        for index in range(max(len(calls) for _, calls in served) if all(calls for _, calls in served) else 0):
            given = (entry.inputs_for(self.arguments(calls[index % len(calls)])) for entry, calls in served)
            yield tuple(tensor for inputs in given for tensor in inputs or ())

    def close(self) -> None:
        self._store.close()

    def _served(self, name: str, entries: Sequence[Entry]) -> dict[Entry, list[Recorded]]:
        """Return each entry's typical calls, or the others if it has none."""
        found: dict[Entry, list[Recorded]] = {entry: [] for entry in entries}
        for call in self.calls[name]:
            entry = next((each for each in entries if each.inputs_for(call.arguments) is not None), None)
            if entry and all(each.numel() for each in flatten(call.arguments)[1]):
                found[entry].append(call)
        return {entry: [call for call in calls if call.is_typical] or calls for entry, calls in found.items()}

    def _forward(
        self, name: str, interface: Interface, forward: Any, attributes: "_Attributes", /, *args: Any, **kwargs: Any
    ) -> Any:
        records = not self._is_recording and name not in self.refusals
        if records:
            with self._noting_refusal(name):
                arguments = interface.arguments(args, kwargs)
                self.keep(name, arguments, is_typical=self._is_typical)
                before, self._is_recording = _identities(arguments), True
            records = self._is_recording
        self._running.append(name)
        try:
            result = forward(*args, **kwargs)
        finally:
            self._running.pop()
            self._is_recording &= not records
        if records:
            with self._noting_refusal(name):
                flatten(result)
                attributes.require_unchanged()
                if _identities(arguments) != before:
                    raise PartError("it changes a list or a dict that it is given")
        return result

    def _count(self, weight: Tensor, layer: nn.Module, _: Any, output: Any) -> None:
        if (
            not self._runs
            and isinstance(output, Tensor)
            and weight.shape == getattr(getattr(layer, "weight", 0), "shape", 0)
        ):
            is_transposed = weight.dim() == 2 and output.shape[-1:] != weight.shape[:1]
            self.work[weight] += output.numel() * weight.numel() // max(weight.shape[is_transposed], 1)

    @contextmanager
    def _noting_refusal(self, name: str) -> Iterator[None]:
        try:
            yield
        except PartError as refusal:
            self.refusals[name] = refusal.with_traceback(None)

    def _watched(self, weight: Tensor) -> Tensor:
        def load(op: str, writes: bool) -> Tensor:
            self.reads[weight].add(Read(op, tuple(self._running), writes))
            if writes and weight not in self._written:
                self._written[weight] = self._read(weight).clone()
            return self._written[weight] if weight in self._written else self._read(weight)

        like = self._read(weight.new_empty(0))
        return Watched(weight.shape, like.dtype, like.device, load)


class _Attributes:
    """The tensors that a submodule holds beside its weights. A graph would not update them for other code to see."""

    def __init__(self, module: nn.Module) -> None:
        self._modules = dict(own_modules(module))
        self._tensors = self._now()

    def require_unchanged(self) -> None:
        for (path, name), tensor in self._now().items():
            is_derived_inside = path and name == "weight"  # by a hook, such as weight_norm's, which is traced too
            if self._tensors.get((path, name)) is not tensor and not is_derived_inside:
                raise PartError(f"it keeps a tensor in its attribute '{name}' from call to call")

    def _now(self) -> dict[tuple[str, str], Tensor]:
        return {
            (path, name): each
            for path, module in self._modules.items()
            for name, each in (*vars(module).items(), *module.named_buffers(recurse=False))
            if isinstance(each, Tensor)
        }


def _outline(arguments: Arguments) -> Any:
    structure, tensors = flatten(arguments)
    return structure, [(each.dtype, each.shape) for each in tensors]


def _identities(arguments: Arguments) -> Any:
    structure, tensors = flatten(arguments)
    return structure, list(map(id, tensors))
