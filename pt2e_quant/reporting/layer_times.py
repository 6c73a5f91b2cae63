"""How long each layer of a model takes, with whatever is fused into it."""

import math
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from pt2e_quant.algorithms.engine.data import copied, flattener
from pt2e_quant.algorithms.engine.simulation import Simulation
from pt2e_quant.batches import Call
from pt2e_quant.graph.nodes import all_nodes, notes
from pt2e_quant.records import is_layer
from pt2e_quant.torch_internals import pytree

_RUNS = 4


def seconds_of(function: Callable[[], Any]) -> tuple[float, Any]:
    """Time a call, until an accelerator has finished its results."""
    start = time.perf_counter()
    result = function()
    for device in {leaf.device for leaf in pytree.tree_leaves(result) if isinstance(leaf, Tensor) and leaf.is_cuda}:
        torch.cuda.synchronize(device)
    return time.perf_counter() - start, result


@torch.no_grad()
def layer_seconds(opened: GraphModule, call: Call) -> dict[str, float]:
    """Return the shortest time of each layer of a lowered or a normalized model, by its origin."""
    stopwatch = _Stopwatch(opened)
    for _ in range(_RUNS):
        stopwatch(copied(call.on(flattener(opened))))
    users: dict[Node, list[Node]] = defaultdict(list)  # merged layers share a kernel
    for node in all_nodes(opened):
        if node in stopwatch.seconds and (notes(node).get("tap") or is_layer(node)):
            users[_kernel_before(node)].append(node)
    return {
        (notes(node).get("tap") or notes(node)).get("origin", ""): stopwatch.seconds[kernel]
        * stopwatch.sizes[node]
        / sum(stopwatch.sizes[each] for each in nodes)
        for kernel, nodes in users.items()
        for node in nodes
    }


def _kernel_before(output: Node) -> Node:
    """Look through the ATen ops that slice or rearrange a kernel's result."""
    node = output
    while not is_layer(node) and getattr(node.target, "namespace", "aten") == "aten":
        sources = [source for source in node.all_input_nodes if source.op == "call_function"]
        if not sources or notes(sources[0]).get("tap"):
            return output
        node = sources[0]
    return node


class _Stopwatch(Simulation):
    def __init__(self, model: GraphModule) -> None:
        super().__init__(model)
        self.seconds: dict[Node, float] = {}
        self.sizes: dict[Node, int] = {}

    def compute(self, node: Node, args: Any, kwargs: Any) -> Any:
        if not callable(node.target):
            return super().compute(node, args, kwargs)
        seconds, result = seconds_of(partial(node.target, *args, **kwargs))
        self.seconds[node] = min(seconds, self.seconds.get(node, math.inf))
        self.sizes[node] = max(result.numel(), 1) if isinstance(result, Tensor) else 1
        return result
