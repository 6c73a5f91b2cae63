"""Runs a lowered model on one new token of each sequence, from a recorded list of calls."""

import threading
import weakref
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from pt2e_quant.base.torch_internals import TORCH_GUARD
from pt2e_quant.decoding.cache import KVCache, with_cache
from pt2e_quant.decoding.islands import is_random
from pt2e_quant.graph import aliasing
from pt2e_quant.graph.constants import ancestors
from pt2e_quant.graph.guard import GUARD
from pt2e_quant.graph.nodes import op_of
from pt2e_quant.lowering.x86.replay import SIZE_OPS, Replay, can_record

_MOST_STEPS = 8  # that are kept while no thread runs them
_LEAST_BIAS = 512  # keys. A step is recorded again each time that a bias outgrows its buffer.
_MOST_KNOWN_BYTES, _ENTRY_BYTES = 16 << 20, 4 << 10  # of what early nodes gave, and of Python's objects for one size
_BIAS = {"attend": 7, "attend_to_source": 4}  # where each method of attention takes it
_lock = threading.Lock()


class Steps:
    """Is called as `with_cache(model)` is, and keeps a step for each batch size. The cache must not be empty."""

    def __init__(self, model: GraphModule) -> None:
        self._model, self._cached = model, with_cache(model)
        self._plan = _Plan(self._cached.step)
        self._idle: list[_Step] = []  # a step has one set of buffers, so it serves one thread at a time
        self._replays = self._plan.can_record

    def __call__(self, cache: KVCache, *inputs: Tensor) -> Any:
        if not self._replays:
            return self._cached(cache, *inputs)
        key, given = self._plan.prepare(inputs)
        with _lock:
            step = next((each for each in reversed(self._idle) if each.key == key), None)
            if step:
                self._idle.remove(step)
        if step is None:
            step = _Step(self._plan, key, self._cached.new_attention(), cache, given)
        # A new step runs too. Recording it used torch's ops, whose last bits would set the first text apart.
        if not step.run(cache, given):
            outputs = self._cached(cache, *inputs)  # it raises whatever made a kernel fail
            self._replays, self._idle = False, []  # so the graph's course depends on its data
            return outputs
        outputs = [each.clone() for each in step.replay.outputs]
        with _lock:
            self._idle = [*self._idle, step][-_MOST_STEPS:]
        return outputs

    def __reduce__(self) -> tuple[Any, ...]:
        return Steps, (self._model,)  # a copy records its own steps


class _Plan:
    """Splits a graph. What follows from the past and the source alone may change its size, so it runs in Python."""

    def __init__(self, model: GraphModule) -> None:
        self.attention, *self._inputs = model.graph.find_nodes(op="placeholder")
        tokens, _, self.kept, *growing = self._inputs
        late, early = {self.attention, tokens}, {*growing}
        for node in model.graph.nodes:
            if node.op == "call_module" and node.target in (GUARD, TORCH_GUARD):
                early.add(node)
            elif node.op == "output" or (op_of(node) not in SIZE_OPS and not late.isdisjoint(node.all_input_nodes)):
                late.add(node)
            elif not early.isdisjoint(node.all_input_nodes):
                early.add(node)
        self.nodes = [node for node in model.graph.nodes if node not in early and node.op != "placeholder"]
        self.written = aliasing.written(model.graph)
        self.sources = [*self._inputs[:3], *(node for node in sorted(early) if not early.issuperset(node.users))]
        self.biases = {node for node in self.sources if node in early and _is_bias(node, node.users.keys() - early)}
        before = ancestors(node for node in early if node.op != "placeholder")
        self._prepare = _part(model, before, self.sources)
        self.can_record = can_record(self.nodes, self.written) and self.written.isdisjoint(before)
        self._probes = list(model.buffers())[:1]
        self._passed = [(index, node) for index, node in enumerate(self._inputs) if node in self.sources]
        ends = {node for node in early if node.op == "call_function" and (node in self.sources or not node.users)}
        self._follows_sizes = _values_from(model.graph, self._inputs).isdisjoint(ends)
        self._known: dict[Hashable, tuple[Hashable, dict[Node, Any]]] = {}
        self._known_bytes = 0

    def prepare(self, inputs: Sequence[Tensor]) -> tuple[Hashable, dict[Node, Any]]:
        """Return the name of the step that serves these inputs, and its sources."""
        sizes = tuple((each.shape, each.dtype) for each in inputs)
        shapes, derived = self._known.get(sizes) or self._derive(sizes, inputs)
        given = derived | {node: inputs[index] for index, node in self._passed}
        # `share_memory` moves all weights, so one of them tells.
        return (shapes, *given[self.kept].tolist(), *map(Tensor.data_ptr, self._probes)), given

    def _derive(self, sizes: Hashable, inputs: Sequence[Tensor]) -> tuple[Hashable, dict[Node, Any]]:
        """Check the inputs and run the early nodes. If those read only sizes, the next text can reuse the results."""
        given = dict(zip(self.sources, self._prepare(None, *inputs), strict=True))
        shapes = *(given[node].shape for node in self._inputs[:2]), *(_widened(given[node]) for node in self.biases)
        derived = {node: each for node, each in given.items() if node.op != "placeholder"}
        if self._follows_sizes:
            if self._known_bytes > _MOST_KNOWN_BYTES:
                self._known, self._known_bytes = {}, 0
            self._known[sizes] = shapes, derived
            self._known_bytes += _ENTRY_BYTES + sum(getattr(each, "nbytes", 0) for each in derived.values())
        return shapes, derived


class _Step:
    """A recording, with buffers for its inputs."""

    def __init__(self, plan: _Plan, key: Hashable, attention: Any, cache: KVCache, given: dict[Node, Any]) -> None:
        self.key, self._attention, self._biases = key, attention, plan.biases
        self._numbers = {node: each for node, each in given.items() if not isinstance(each, Tensor)}
        self._buffers = {
            node: each.new_zeros(_widened(each) if node in plan.biases else each.shape)
            for node, each in given.items()
            if isinstance(each, Tensor) and node is not plan.kept
        }
        self._load(cache, given)
        constants = self._numbers | {plan.kept: given[plan.kept].clone()}
        self.replay = Replay(plan.nodes, plan.written, constants, self._buffers | {plan.attention: attention})

    def run(self, cache: KVCache, given: dict[Node, Any]) -> bool:
        return self._load(cache, given) and self.replay()

    def _load(self, cache: KVCache, given: dict[Node, Any]) -> bool:
        self._attention.load(weakref.proxy(cache))  # an idle step must not keep a cache alive
        for node, buffer in self._buffers.items():
            new = given[node]
            place = buffer.narrow(-1, 0, new.shape[-1]) if node in self._biases else buffer
            if (place.shape, place.dtype) != (new.shape, new.dtype):
                return False
            place.copy_(new)
        return all(given[node] == number for node, number in self._numbers.items())


def _values_from(graph: Graph, inputs: Sequence[Node]) -> set[Node]:
    """Return the nodes whose results may differ between inputs of the same sizes."""
    found = {*inputs, *aliasing.written(graph)}
    for node in graph.nodes:
        if is_random(node) or (op_of(node) not in SIZE_OPS and not found.isdisjoint(node.all_input_nodes)):
            found.add(node)
    return found


def _is_bias(node: Node, users: set[Node]) -> bool:
    """Attention takes a bias that is wider than its keys."""
    return all(user.op == "call_method" and user.args.index(node) == _BIAS[str(user.target)] for user in users)


def _widened(bias: Tensor) -> torch.Size:
    return torch.Size([*bias.shape[:-1], max(1 << (bias.shape[-1] - 1).bit_length(), _LEAST_BIAS)])


def _part(model: GraphModule, nodes: set[Node], outputs: list[Node]) -> Any:
    """Return a function of a model's inputs that runs some of its nodes."""
    graph, copies = Graph(), dict[Node, Node]()
    for node in model.graph.nodes:
        if node in nodes or node.op == "placeholder":
            copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output([copies[node] for node in outputs])
    return GraphModule(model, graph).forward
