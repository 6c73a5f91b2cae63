"""The KV cache, attention to it in plain torch, and the pass that gives a graph one."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node, map_arg

from pt2e_quant.base.errors import QuantizationError
from pt2e_quant.decoding.attention import CAUSAL_ATTENTION, CROSS_ATTENTION, attend, causal_mask, rotated
from pt2e_quant.graph import aliasing
from pt2e_quant.graph.direct import direct
from pt2e_quant.graph.nodes import all_nodes, arguments

RUN = 16  # tokens, which a backend may interleave in memory
_LEAST_CAPACITY = 64
_DTYPES = (torch.float32, torch.float16, torch.int8)
_OPS = (CAUSAL_ATTENTION, CROSS_ATTENTION)
_FIRST_SOURCE = 4  # among a graph's inputs, after the tokens, their positions, those to keep, and the past


class KVCache:
    """Tensors of [batch, heads, capacity, ...], of which the first `length` tokens are filled.

    Whoever attends makes them, in a layout of its own within each run of tokens, and chooses a `dtype` that is None.
    """

    def __init__(self, dtype: torch.dtype | None = None) -> None:
        if dtype is not None and dtype not in _DTYPES:
            raise QuantizationError(f"A KV cache cannot be {dtype!r}. Choose from {', '.join(map(str, _DTYPES))}.")
        self.dtype = dtype
        self.reset()

    def reset(self) -> None:
        self.length = 0
        self.tensors: list[Tensor] = []  # those of the first layer, and so on
        self.unpadded = torch.ones(0, 0, dtype=torch.bool)  # [batch, capacity]
        self.has_mask = False
        self.is_converted = False  # whether the tensors are anything but the keys and values as the model gave them
        self.source_tensors: list[Tensor] = []  # the same for cross-attention
        self.source_length = 0
        self.source_widths: list[int] = []  # of each layer's values, which a layout may pad
        self.source_unpadded: Tensor | None = None  # [batch, source length]
        self._sources: list[int] = []  # a number for each sequence. Equal numbers have equal sources.

    @property
    def capacity(self) -> int:
        return self.unpadded.shape[1]

    @contextmanager
    def appending(self, tokens: Tensor, unpadded: Tensor | None) -> Iterator[None]:
        """Make room for [batch, count] tokens, which count as filled if the block succeeds.

        `unpadded` covers the old and the new tokens, and is 0 for padding.
        """
        batch, length = len(tokens), self.length + tokens.shape[1]
        if self.length == 0:
            self.tensors, self.source_tensors, self.source_widths = [], [], []
            self.unpadded = tokens.new_ones(batch, 0, dtype=torch.bool)
        if batch != len(self.unpadded):
            raise QuantizationError(
                f"The cache holds {len(self.unpadded)} sequences, but the input has {batch}. Start a new cache."
            )
        if length > self.capacity:
            self._grow(max(1 << (length - 1).bit_length(), _LEAST_CAPACITY))
        if unpadded is not None:
            self.unpadded[:, :length] = unpadded
        if self.has_mask and unpadded is None:
            self.unpadded.fill_(True)
        self.has_mask = unpadded is not None
        yield
        self.length = length

    def note_sources(self, sources: Sequence[Tensor]) -> None:
        """Note which neighbours have the same source, as the beams of one text do, so that `select` need not copy."""
        self._sources = [0]
        for row in range(1, len(self.unpadded)):
            is_same = bool(sources) and all(torch.equal(each[row], each[row - 1]) for each in sources)
            self._sources.append(self._sources[-1] if is_same else row)

    def select(self, sequences: Tensor) -> None:
        """Keep the sequences with these indices, as beam search does."""
        sequences = sequences.to(self.unpadded.device)
        if self.source_unpadded is not None:
            self.source_unpadded = self.source_unpadded[sequences.to(self.source_unpadded.device)]
        if not self.length:
            return
        self.unpadded = self.unpadded[sequences]
        for index, old in enumerate(self.tensors):
            if len(old) != len(self.unpadded):
                self.tensors[index] = old.new_empty(len(self.unpadded), *old.shape[1:])
            self._filled(self.tensors[index]).copy_(self._filled(old)[sequences])
        if self.source_tensors and (sources := torch.tensor(self._sources)[sequences.cpu()].tolist()) != self._sources:
            self.source_tensors, self._sources = [each[sequences] for each in self.source_tensors], sources

    def _filled(self, tensor: Tensor) -> Tensor:
        return tensor[:, :, : -(-self.length // RUN) * RUN]

    def _grow(self, capacity: int) -> None:
        """Move one tensor at a time, so that the old and the new cache are never both whole."""
        for index, old in enumerate(self.tensors):
            self.tensors[index] = old.new_empty(*old.shape[:2], capacity, *old.shape[3:])
            self._filled(self.tensors[index]).copy_(self._filled(old))
        self.unpadded = self.unpadded.new_ones(len(self.unpadded), capacity)


class PlainAttention:
    """Attends to the cache that it loaded last, in torch's ops. A backend's stand-in has the same methods."""

    def __init__(self, layers: int) -> None:
        self._masks: dict[int, Tensor | None] = {}  # of the tokens being appended, by window

    def load(self, cache: KVCache) -> None:
        if cache.dtype == torch.int8:
            raise QuantizationError(
                "An int8 KV cache needs a model that runs on the x86 kernels. Use torch.float16, or the default."
            )
        self._cache = cache
        self._masks.clear()

    def attend(
        self,
        layer: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        window: int,
        bias: Tensor | None,
        softcap: float,
        sinks: Tensor | None,
        cos: Tensor | None,
        sin: Tensor | None,
    ) -> Tensor:
        """Append a layer's new keys and values, and attend to the filled part."""
        cache, query = self._cache, rotated(query, cos, sin)
        key, value, length = self._stored(rotated(key, cos, sin)), self._stored(value), cache.length + query.shape[2]
        if len(cache.tensors) == 2 * layer:
            cache.tensors += [new.new_empty(*new.shape[:2], cache.capacity, new.shape[3]) for new in (key, value)]
            cache.is_converted = key.dtype != query.dtype
        keys, values = (tensor[:, :, :length] for tensor in cache.tensors[2 * layer : 2 * layer + 2])
        keys[:, :, cache.length :], values[:, :, cache.length :] = key, value
        if window not in self._masks:
            unpadded = cache.unpadded if cache.has_mask and not cache.unpadded[:, :length].all() else None
            self._masks[window] = causal_mask(cache.length, query.shape[2], window, unpadded, query.device)
        keys, values = keys.to(query.dtype), values.to(query.dtype)
        return attend(query, keys, values, scale, self._masks[window], bias, softcap, sinks, causal=True)

    def keep_source(self, layer: int, key: Tensor, value: Tensor) -> None:
        self._cache.source_tensors += [self._stored(each).contiguous() for each in (key, value)]

    def attend_to_source(self, layer: int, query: Tensor, scale: float, bias: Tensor | None) -> Tensor:
        keys, values = (each.to(query.dtype) for each in self._cache.source_tensors[2 * layer : 2 * layer + 2])
        mask = None if self._cache.source_unpadded is None else self._cache.source_unpadded[:, None, None].bool()
        return attend(query, keys, values, scale, mask, bias, causal=False)

    def _stored(self, tensor: Tensor) -> Tensor:
        stored = tensor.to(self._cache.dtype or tensor.dtype)
        if stored is not tensor and stored.isinf().any():
            raise QuantizationError(f"A key or a value is too large for a KV cache of {stored.dtype}. Use float32.")
        return stored


# The backends' stand-ins for PlainAttention, by the namespace of their ops.
ATTENTION_KERNELS: dict[str, Callable[[int], Any]] = {}


class Cached:
    """Is called with a cache and then a model's flat inputs.

    The graph `step` takes what `new_attention` returns in place of the cache. It leaves out what only the keys and
    values of cross-attention need, which are computed when the cache is empty.
    """

    def __init__(self, model: GraphModule) -> None:
        causal, cross = ([each for each in model.graph.nodes if each.target is op] for op in _OPS)
        if len(causal) + len(cross) != sum(node.target in _OPS for node in all_nodes(model)):
            raise QuantizationError("The model attends inside a branch or a loop, where it cannot have a KV cache.")
        namespaces = {getattr(node.target, "namespace", None) for node in model.graph.nodes}
        self._attention = next((each for name, each in ATTENTION_KERNELS.items() if name in namespaces), PlainAttention)
        self._model, self._layers = model, max(len(causal), len(cross))
        self.step = _step(model, causal, cross)
        self._run_step = direct(self.step)
        self._keep_source = _keep_source(model, cross) if cross else None

    def new_attention(self) -> Any:
        return self._attention(self._layers)

    def forward(self, cache: KVCache, *inputs: Tensor) -> Any:
        attention = self.new_attention()
        attention.load(cache)
        if self._keep_source and cache.length == 0:
            cache.note_sources(inputs[_FIRST_SOURCE:])
            self._keep_source.forward(attention, *inputs)
        return self._run_step(attention, *inputs)

    __call__ = forward

    def __reduce__(self) -> tuple[Any, ...]:
        return Cached, (self._model,)  # torch.fx would trace its graphs again, which fails for some ops


def with_cache(model: GraphModule) -> Cached:
    return Cached(model)


def _step(model: GraphModule, causal: list[Node], cross: list[Node]) -> GraphModule:
    calls = {node: ("attend", layer, *arguments(node).values()) for layer, node in enumerate(causal)}
    for layer, node in enumerate(cross):
        calls[node] = ("attend_to_source", layer, *map(arguments(node).get, ("query", "scale", "bias")))
    left_out = _ancestors(_keys_and_values(cross), {})
    others = [node for node in model.graph.nodes if node not in left_out and not _is_check_of(node, left_out)]
    return _copy(model, _ancestors(others, calls), calls)


def _keep_source(model: GraphModule, cross: list[Node]) -> GraphModule:
    calls = {node: ("keep_source", layer, *_keys_and_values([node])) for layer, node in enumerate(cross)}
    needed = _ancestors(cross, calls)
    if needed.intersection(
        [*model.graph.find_nodes(op="call_function", target=CAUSAL_ATTENTION), *aliasing.written(model.graph)]
    ):
        raise QuantizationError("The keys of the model's cross-attention change as it runs, so no cache can keep them.")
    return _copy(model, needed, calls)


def _keys_and_values(cross: list[Node]) -> list[Node]:
    return [arguments(node)[name] for node in cross for name in ("key", "value")]


def _is_check_of(node: Node, nodes: set[Node]) -> bool:
    return node.target is torch.ops.aten._assert_tensor_metadata.default and node.args[0] in nodes


def _ancestors(nodes: Iterable[Node], calls: dict[Node, tuple[Any, ...]]) -> set[Node]:
    """Return nodes with all that they read, once some have become `calls`."""
    found, waiting = set[Node](), list(nodes)
    while waiting:
        if (node := waiting.pop()) not in found:
            found.add(node)
            waiting += [each for each in calls.get(node, node.all_input_nodes) if isinstance(each, Node)]
    return found


def _copy(model: GraphModule, nodes: set[Node], calls: dict[Node, tuple[Any, ...]]) -> GraphModule:
    """Copy all inputs and some nodes. Each of `calls` names a method of a new first input, and its arguments."""
    graph, copies = Graph(), dict[Node, Node]()
    attention = graph.placeholder("attention")
    for node in model.graph.nodes:
        if node in calls:
            method, *given = calls[node]
            copies[node] = graph.call_method(method, (attention, *map_arg(given, copies.__getitem__)))
        elif node in nodes or node.op == "placeholder":
            copies[node] = graph.node_copy(node, copies.__getitem__)
    if model.graph.output_node() not in nodes:
        graph.output(None)
    return GraphModule(model, graph)
