"""Attention to a KV cache in the x86 kernel. drivers.h has the cache's layout, and cached_attention.h its state's."""

import torch
from torch import Tensor

from pt2e_quant.base.errors import QuantizationError
from pt2e_quant.decoding.cache import KVCache
from pt2e_quant.kernels.x86.ops import x86
from pt2e_quant.kernels.x86.packing import PANEL

# Integers with a scale for each token and head. Those of 16 bits multiply twice as fast as floats, and cannot overflow.
_STORED = {None: torch.int16, torch.float16: torch.int16, torch.int8: torch.int8, torch.float32: torch.float32}
_HEADER = _LAYER = 6  # numbers in a state
_TENSORS = 3  # of a layer: keys, values and scales


class CachedAttention:
    """Stands in for `PlainAttention`. Once a cache is filled, attending to it is one call of the kernel.

    All that depends on the cache is in two tensors that `load` refreshes, so such calls can be recorded.
    """

    def __init__(self, layers: int) -> None:
        self._own, self._source = _State(layers), _State(layers)

    def load(self, cache: KVCache) -> None:
        """The cache must stay alive and unchanged for as long as it is attended to."""
        self._cache, unpadded = cache, cache.unpadded if cache.has_mask else None
        self._own.describe(cache, cache.tensors, cache.length, cache.capacity, unpadded)
        if cache.source_tensors:
            self._describe_source(cache.source_length)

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
        if len(self._cache.tensors) == _TENSORS * layer:
            self._own.add_layer(self._cache.tensors, key, value)
        options = scale, window, bias, softcap, sinks, cos, sin
        return _kernel(query, key, value, self._own.tensor, layer, value.shape[3], *options)

    def keep_source(self, layer: int, key: Tensor, value: Tensor) -> None:
        cache = self._cache
        cache.source_length = key.shape[2]
        cache.source_widths.append(value.shape[3])
        self._describe_source(0)
        self._source.add_layer(cache.source_tensors, key, value)
        _kernel(key[:, :, :0], key, value, self._source.tensor, layer, value.shape[3], 1.0)
        self._describe_source(cache.source_length)

    def attend_to_source(self, layer: int, query: Tensor, scale: float, bias: Tensor | None) -> Tensor:
        return _kernel(query, None, None, self._source.tensor, layer, self._cache.source_widths[layer], scale, 0, bias)

    def _describe_source(self, filled: int) -> None:
        cache, shape = self._cache, (len(self._cache.unpadded), self._cache.source_length)
        if cache.source_unpadded is not None:
            if cache.source_unpadded.shape != shape:
                raise QuantizationError(f"The source's attention mask must have the shape {list(shape)}.")
            cache.source_unpadded = cache.source_unpadded.to("cpu", torch.bool).contiguous()
        self._source.describe(cache, cache.source_tensors, filled, _padded(cache.source_length), cache.source_unpadded)


class _State:
    """Describes a list of tensors to the kernel, which checks its other arguments against that."""

    def __init__(self, layers: int) -> None:
        self._numbers = torch.zeros(_HEADER + _LAYER * layers, dtype=torch.int64).numpy()  # quicker to write to
        self.tensor = torch.from_numpy(self._numbers)
        self._described: list[object] = []

    def describe(
        self, cache: KVCache, tensors: list[Tensor], past: int, capacity: int, unpadded: Tensor | None
    ) -> None:
        self._dtype, self._batch, self._capacity = _STORED[cache.dtype], len(cache.unpadded), capacity
        mask = (0, 0) if unpadded is None else (unpadded.data_ptr(), unpadded.stride(0))
        self._numbers[:_HEADER] = self._dtype.itemsize, past, self._batch, capacity, *mask
        if (described := [self._dtype, self._batch, capacity, *map(Tensor.data_ptr, tensors)]) != self._described:
            self._numbers[_HEADER:], self._described = 0, []
            for first in range(0, len(tensors), _TENSORS):
                self._describe_layer(first // _TENSORS, *tensors[first : first + _TENSORS])
            self._described = described

    def add_layer(self, tensors: list[Tensor], key: Tensor, value: Tensor) -> None:
        heads = key.shape[1]
        sizes = [(self._batch, heads, self._capacity, _padded(each.shape[3])) for each in (key, value)]
        tensors += [key.new_empty(size, dtype=self._dtype) for size in sizes]
        tensors.append(key.new_empty(self._batch, 2 * heads, self._capacity, dtype=torch.float32))
        self._describe_layer(len(tensors) // _TENSORS - 1, *tensors[-_TENSORS:])
        self._described += map(Tensor.data_ptr, tensors[-_TENSORS:])

    def _describe_layer(self, layer: int, keys: Tensor, values: Tensor, scales: Tensor) -> None:
        tensors, start = (keys, values, scales), _HEADER + _LAYER * layer
        if keys.dtype != self._dtype or any(each.shape[::2] != (self._batch, self._capacity) for each in tensors):
            raise QuantizationError("An earlier error left this cache half resized. Start a new cache.")
        sizes = keys.shape[1], keys.shape[3], values.shape[3]
        self._numbers[start : start + _LAYER] = *map(Tensor.data_ptr, tensors), *sizes


def _kernel(query: Tensor, *others: object) -> Tensor:
    """Call the kernel, which takes float32."""
    given = (each.float() if isinstance(each, Tensor) and each.is_floating_point() else each for each in others)
    return x86.cached_attention.default(query.float(), *given).to(query.dtype)


def _padded(size: int) -> int:
    return -(-size // PANEL) * PANEL
