"""Runs a lowered model on one new token of each sequence, as one CUDA graph."""

import gc
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from pt2e_quant.base.errors import QuantizationError
from pt2e_quant.decoding import islands
from pt2e_quant.decoding.attention import CAUSAL_ATTENTION, CROSS_ATTENTION, rotated
from pt2e_quant.decoding.cache import KVCache, with_cache
from pt2e_quant.graph.nodes import arguments

_MOST_STEPS = 8  # batch sizes that keep their graph
_lock = threading.Lock()  # a step has one set of buffers, and one graph is captured at a time


def steps_for(model: GraphModule) -> "Steps | None":
    return Steps(model) if islands.has_fixed_course(model) and not any(map(_lacks_kernel, model.graph.nodes)) else None


def _lacks_kernel(node: Node) -> bool:
    if node.target is CAUSAL_ATTENTION:
        return any(map(arguments(node).get, ("bias", "softcap", "sinks")))
    return node.target is CROSS_ATTENTION


class Steps:
    """Is called as `with_cache(model)` is, and keeps a step for each batch size. The cache must not be empty."""

    def __init__(self, model: GraphModule) -> None:
        self._model, self._cached = model, with_cache(model)
        self.by_batch: dict[int, Step] = {}

    def __call__(self, cache: KVCache, *inputs: Tensor) -> list[Tensor]:
        if cache.is_converted:  # the kernel keeps keys and values in the dtype of the query
            return list(self._cached(cache, *inputs))
        batch = len(cache.unpadded)
        with _lock:
            step = self.by_batch.pop(batch) if batch in self.by_batch else Step(self._cached.step, cache, inputs)
            self.by_batch[batch] = step
            if len(self.by_batch) > _MOST_STEPS:
                del self.by_batch[next(iter(self.by_batch))]
            step.load(cache, inputs)
            return [output.clone() for output in step.replay()]

    def __reduce__(self) -> tuple[Any, ...]:
        return Steps, (self._model,)  # a copy captures its own graphs


class Step:
    """A graph with buffers for its inputs. It stands in for the cache, whose addresses are one more input.

    `replay` runs on what was loaded last, whose cache must still be alive, and overwrites its last outputs. Running
    twice writes the same keys and values again, so warming up needs no cache of its own.
    """

    def __init__(self, model: GraphModule, cache: KVCache, inputs: Sequence[Tensor]) -> None:
        from pt2e_quant.kernels.cuda.ops import attention  # it imports Triton

        device = cache.unpadded.device
        self._kernels = attention
        self._inputs = [torch.empty(each.shape, dtype=each.dtype, device=device) for each in inputs]
        self._position = torch.empty((), dtype=torch.int64, device=device)
        self._addresses = self._position.new_empty(len(attention.addresses_of(cache.unpadded, cache.tensors)))
        self._loaded: list[int] = []
        self.load(cache, inputs)
        backend = "inductor" if device.type == "cuda" else "aot_eager"  # Triton's interpreter only checks results
        compile = partial(torch.compile, fullgraph=True, dynamic=False, backend=backend)
        self.fused = islands.fused(model, (self, *self._inputs), compile)
        self.replay = _captured(self._run, device) if device.type == "cuda" else self._run

    def load(self, cache: KVCache, inputs: Sequence[Tensor]) -> None:
        for buffer, given in zip(self._inputs, inputs, strict=True):
            buffer.copy_(given)
        self._position.fill_(cache.length)
        if (addresses := self._kernels.addresses_of(cache.unpadded, cache.tensors)) != self._loaded:
            if any(each.shape[::2] != cache.unpadded.shape for each in cache.tensors):  # the kernel checks no bounds
                raise QuantizationError("An earlier error left this cache half resized. Start a new cache.")
            self._addresses.copy_(torch.tensor(addresses))
            self._loaded = addresses

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, *options: Any) -> Tensor:
        scale, window, *_, cos, sin = options
        if cos is not None and cos.shape[3] != query.shape[3]:  # the kernel rotates only whole heads
            query, key, cos, sin = rotated(query, cos, sin), rotated(key, cos, sin), None, None
        state = self._position, self._addresses
        return self._kernels.append_and_attend(query, key, value, *state, layer, scale, window, cos, sin)

    def _run(self) -> list[Tensor]:
        return list(self.fused(self, *self._inputs))


def _captured(run: Callable[[], list[Tensor]], device: torch.device) -> Callable[[], list[Tensor]]:
    with torch.cuda.device(device):
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            run()  # compiles, tunes and makes this stream's workspaces, none of which a capture may do
        gc.collect()  # freeing another model's graph during the capture would spoil it
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):  # it synchronizes first
            outputs = run()

    def replay() -> list[Tensor]:
        graph.replay()
        return outputs

    return replay
