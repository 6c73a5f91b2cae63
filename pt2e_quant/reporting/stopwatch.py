"""Times whole models, and each op of a graph."""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from pt2e_quant.base.torch_internals import pytree
from pt2e_quant.flow.batches import Call, copied, flattener
from pt2e_quant.flow.simulation import Simulation

_ROUNDS = 5


def latencies(
    runners: Mapping[str, Callable[..., Any]], call: Call, seconds: float = 0.2, pause: float = 0.1
) -> dict[str, float]:
    """Return median milliseconds. The runners take turns, so that whatever else loads the machine slows them all.

    A turn lasts `seconds`, after a `pause` in which the threads of another runtime stop spinning.
    """
    taken: dict[str, list[float]] = defaultdict(list)
    for _ in range(_ROUNDS):
        for name, run in runners.items():
            time.sleep(pause)
            (own := copied(call)).on(run)  # a model may write to its inputs
            end = time.perf_counter() + seconds
            taken[name].append(_timed(partial(own.on, run))[0])
            while time.perf_counter() < end:
                taken[name].append(_timed(partial(own.on, run))[0])
    return {name: 1e3 * statistics.median(each) for name, each in taken.items()}


class Stopwatch(Simulation):
    """Runs a graph once to warm up, and then `runs` times. Its buffers stay as they are."""

    def __init__(self, model: GraphModule, call: Call, runs: int) -> None:
        super().__init__(model)
        self._taken: dict[Node, list[float]] = defaultdict(list)
        self.sizes: dict[Node, int] = {}
        inputs = call.on(flattener(model))
        with torch.no_grad():
            for _ in range(runs + 1):
                self(copied(inputs))
        self.seconds = {node: statistics.median(taken[1:] or taken) for node, taken in self._taken.items()}

    def compute(self, node: Node, args: Any, kwargs: Any) -> Any:
        if not callable(node.target):
            return super().compute(node, args, kwargs)
        seconds, result = _timed(partial(node.target, *args, **kwargs))
        self._taken[node].append(seconds)
        self.sizes[node] = max(result.numel(), 1) if isinstance(result, Tensor) else 1
        return result


def _timed(function: Callable[[], Any]) -> tuple[float, Any]:
    """Time a call, until an accelerator has finished its results."""
    start = time.perf_counter()
    result = function()
    seconds = time.perf_counter() - start
    for device in {leaf.device for leaf in pytree.tree_leaves(result) if isinstance(leaf, Tensor) and not leaf.is_cpu}:
        torch.get_device_module(device).synchronize(device)
        seconds = time.perf_counter() - start
    return seconds, result
