"""The KV cache, and the pass that gives a graph one."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node, map_arg

from pt2e_quant.base.errors import QuantizationError
from pt2e_quant.decoding import attention
from pt2e_quant.graph.nodes import all_nodes

_LEAST_CAPACITY = 64


class KVCache:
    """Each layer's keys and values, as contiguous [batch, heads, capacity, width]. The first `length` are filled."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.length = 0
        self.tensors: list[Tensor] = []  # the keys of the first layer, its values, and so on
        self.unpadded = torch.ones(0, 0, dtype=torch.bool)  # [batch, capacity]
        self._has_mask = False
        self._masks: dict[int, Tensor | None] = {}  # of the tokens being appended, by window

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
            self.tensors, self.unpadded = [], tokens.new_ones(batch, 0, dtype=torch.bool)
        if batch != len(self.unpadded):
            raise QuantizationError(
                f"The cache holds {len(self.unpadded)} sequences, but the input has {batch}. Start a new cache."
            )
        if length > self.capacity:
            self._grow(max(1 << (length - 1).bit_length(), _LEAST_CAPACITY))
        if unpadded is not None:
            self.unpadded[:, :length] = unpadded
        if self._has_mask and unpadded is None:
            self.unpadded.fill_(True)
        self._has_mask = unpadded is not None
        try:
            yield
        finally:
            self._masks.clear()
        self.length = length

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int) -> Tensor:
        """Append a layer's new keys and values, and attend to the filled part."""
        length = self.length + query.shape[2]
        if len(self.tensors) == 2 * layer:
            self.tensors += [new.new_empty(*new.shape[:2], self.capacity, new.shape[3]) for new in (key, value)]
        keys, values = (tensor[:, :, :length] for tensor in self.tensors[2 * layer : 2 * layer + 2])
        keys[:, :, self.length :], values[:, :, self.length :] = key, value
        if window not in self._masks:
            unpadded = self.unpadded if self._has_mask and not self.unpadded[:, :length].all() else None
            self._masks[window] = attention.visible(self.length, query.shape[2], window, unpadded, query.device)
        return attention.attend(query, keys, values, scale, self._masks[window])

    def select(self, sequences: Tensor) -> None:
        """Keep the sequences with these indices, as beam search does."""
        sequences = sequences.to(self.unpadded.device)
        if self.length:
            self.unpadded = self.unpadded[sequences]
            for index, old in enumerate(self.tensors):
                if len(old) != len(self.unpadded):
                    self.tensors[index] = old.new_empty(len(self.unpadded), *old.shape[1:])
                self.tensors[index][:, :, : self.length] = old[sequences, :, : self.length]

    def _grow(self, capacity: int) -> None:
        """Move one tensor at a time, so that the old and the new cache are never both whole."""
        for index, old in enumerate(self.tensors):
            self.tensors[index] = old.new_empty(*old.shape[:2], capacity, old.shape[3])
            self.tensors[index][:, :, : self.length] = old[:, :, : self.length]
        self.unpadded = self.unpadded.new_ones(len(self.unpadded), capacity)


def with_cache(model: GraphModule) -> GraphModule:
    """Return a module that takes a cache and then a model's flat inputs, and calls the cache's `attend`."""
    graph, copies, layers = Graph(), dict[Node, Node](), 0
    cache = graph.placeholder("cache")
    for node in model.graph.nodes:
        if node.target is attention.CAUSAL_ATTENTION:
            copies[node] = graph.call_method("attend", (cache, layers, *map_arg(node.args, copies.__getitem__)))
            layers += 1
        else:
            copies[node] = graph.node_copy(node, copies.__getitem__)
    if layers != sum(node.target is attention.CAUSAL_ATTENTION for node in all_nodes(model)):
        raise QuantizationError("The model attends inside a branch or a loop, where it cannot have a KV cache.")
    return GraphModule(model, graph)
