"""Calls a lowered model without Python between its kernels, once it has seen inputs of the same shapes before."""

import logging
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.fx import Graph, GraphModule, Node, map_arg

from pt2e_quant.base.torch_internals import call_signature, pytree, slot_of, version_of
from pt2e_quant.flow.batches import flattener
from pt2e_quant.graph.guard import GUARD
from pt2e_quant.graph.nodes import attribute
from pt2e_quant.kernels.x86.tape import Tape, new_memory
from pt2e_quant.kernels.x86.watch import Watch
from pt2e_quant.lowering.x86.course import OWN_COURSE, Course, copy_of, shortest_course
from pt2e_quant.lowering.x86.recorder import has_no_state, is_plain, record

Made = TypeVar("Made")

_MOST_TAPES, _MOST_COUNTED = 64, 1024
_CALLS_TO_RECORD, _CALLS_TO_DISPLACE = 2, 16  # recording costs a few calls, which a rare shape would not earn back
_LARGEST_IDLE_ARENA = 256 << 20
_NUMBERS = (int, float, bool, str, type(None))
_logger = logging.getLogger(__name__)


class Runner:
    """Must not keep its model alive, so each call brings it."""

    def __init__(self, model: GraphModule) -> None:
        signature = call_signature(model.graph)
        assert signature is not None
        _, inputs, self._outputs = signature
        self._count = inputs.num_leaves if inputs == pytree.tree_structure(((0,) * inputs.num_leaves, {})) else None
        self._has_one_output = self._outputs.is_leaf()
        self._flatten = flattener(model).forward
        stored = {node.target: attribute(node) for node in model.graph.find_nodes(op="get_attr")}
        self._slots = [slot_of(model, str(name)) for name, each in stored.items() if isinstance(each, Tensor)]
        self._parameters = [
            (holder, name) for holder, name in self._slots if isinstance(holder.get(name), nn.Parameter)
        ]
        self._may_record = hasattr(model, GUARD) and has_no_state(model)
        self._course: Course | None = None
        self._watch: Watch | None = None
        self._replays: dict[Hashable, _Replay | None] = {}  # the one used last comes last
        self._calls = Counter[Hashable]()
        self._arenas: list[tuple[int, Tensor]] = []  # one for each thread that runs at a time, whatever the shapes
        self._lock = threading.Lock()

    def __call__(self, model: GraphModule, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        inputs = args if len(args) == self._count and not kwargs else self._flatten(*args, **kwargs)
        if not self._may_record or (key := self._key(inputs)) is None:
            return model.forward(*args, **kwargs)
        if not ((watch := self._watch) and watch.is_unchanged()) and not self._start_afresh():
            return model.forward(*args, **kwargs)
        with self._lock:
            replays = self._replays
            if is_known := key in replays:
                replays[key] = replay = replays.pop(key)
        if is_known and replay and replay.is_current() and (outputs := self._replay(replay, inputs)) is not None:
            return outputs[0] if self._has_one_output else pytree.tree_unflatten(outputs, self._outputs)
        if (course := self._course) is None:
            getattr(model, GUARD)(*inputs)
            course = _if_possible(lambda: shortest_course(model, inputs)) or OWN_COURSE
        result = course.forward(model, *args, **kwargs)  # it raises whatever made a kernel fail
        self._course = course  # only now, since bad inputs may have been in the way of a shorter one
        if is_known and replay:
            with self._lock:
                replays[key] = None  # so a size depends on the data
                if not replay.is_current():
                    del replays[key]
        elif not is_known and self._is_due(key):
            replay = _if_possible(lambda: _Replay(model, course, inputs))
            with self._lock:
                replays[key] = replay
                if len(replays) > _MOST_TAPES:
                    del replays[next(iter(replays))]
        return result

    def _start_afresh(self) -> bool:
        """Forget all recordings, and say whether the model's present tensors allow new ones."""
        holders = list({id(holder): holder for holder, _ in self._slots}.values())
        tensors = [each for holder in holders for each in holder.values() if isinstance(each, Tensor)]
        is_recordable = all(name in holder for holder, name in self._slots) and all(map(is_plain, tensors))
        with self._lock:
            self._replays, self._calls = {}, Counter()
            self._watch = Watch(holders) if is_recordable else None
        return is_recordable

    def _key(self, inputs: Sequence[Any]) -> Hashable:
        """Return what a recording takes for granted, or None if none can serve."""
        key: list[Hashable] = []
        needs_gradients = torch.is_grad_enabled()
        for each in inputs:
            if type(each) in _NUMBERS:
                key.append(repr(each))
            elif type(each) is Tensor and is_plain(each) and not (needs_gradients and each.requires_grad):
                key.append((each.dtype, each.shape, each.stride()))
            else:
                return None
        trained = (getattr(holder.get(name), "requires_grad", False) for holder, name in self._parameters)
        return None if needs_gradients and any(trained) else tuple(key)

    def _is_due(self, key: Hashable) -> bool:
        """Count a call, and say whether it is time to record such calls."""
        with self._lock:
            if len(self._calls) > _MOST_COUNTED:
                self._calls.clear()
            self._calls[key] += 1
            least = _CALLS_TO_RECORD if len(self._replays) < _MOST_TAPES else _CALLS_TO_DISPLACE
            return self._calls[key] >= least and bool(self._calls.pop(key))

    def _replay(self, replay: "_Replay", inputs: Sequence[Any]) -> list[Any] | None:
        try:
            size, arena = self._arenas.pop()
        except IndexError:
            size = -1
        if size < replay.tape.arena_bytes:
            arena = new_memory(size := replay.tape.arena_bytes)
        tensors = replay.tape([each for each in inputs if type(each) is Tensor], arena)
        if size <= _LARGEST_IDLE_ARENA:
            self._arenas.append((size, arena))
        return None if tensors is None else replay.finish(*tensors)


class _Replay:
    """A tape, and the end of the graph that it could not take."""

    def __init__(self, model: GraphModule, course: Course, inputs: Sequence[Any]) -> None:
        model = copy_of(model, course.graph or model.graph)
        recording, values, rest, self._folded, _ = record(model, inputs)
        self.tape = Tape(recording)
        self._versions = list(map(version_of, self._folded))
        graph = Graph()
        copies: dict[Node, Any] = {
            node: pytree.tree_map_only(Tensor, lambda _: graph.placeholder(f"result_{len(graph.nodes)}"), _listed(each))
            for node, each in values.items()
        }

        def copy(node: Node) -> Any:
            return copies[node] if node in copies else copies.setdefault(node, graph.node_copy(node, copy))

        for node in rest[:-1]:
            copy(node)
        graph.output(list(map_arg(pytree.tree_leaves(rest[-1].args[0]), copy)))
        self.finish: Callable[..., list[Any]] = GraphModule(model, graph).forward

    def is_current(self) -> bool:
        return not self._folded or list(map(version_of, self._folded)) == self._versions


def _if_possible(make: Callable[[], Made]) -> Made | None:
    """A graph may hold anything, and running it op by op is always right."""
    try:
        return make()
    except Exception:
        _logger.info("A lowered model runs op by op.", exc_info=True)
        return None


def _listed(value: Any) -> Any:
    return list(value) if isinstance(value, list | tuple) else value
