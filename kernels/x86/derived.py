"""Ties the weights that a convolution derives at its first call to the life of the models that have that layer."""

import weakref
from typing import Any

from pt2e_quant.kernels.x86 import library

Key = tuple[int, ...]  # a layer's `winograd_key`


class DerivedWeights:
    """There is one for each key. When the last model that holds it is gone, the kernels free what they derived."""

    def __init__(self, key: Key) -> None:
        self._key = key
        weakref.finalize(self, library.free_derived_weights, key).atexit = False

    def __reduce__(self) -> tuple[Any, ...]:
        return derived_weights, (self._key,)


_alive = weakref.WeakValueDictionary[Key, DerivedWeights]()


def derived_weights(key: Key) -> DerivedWeights:
    return _alive.get(key) or _alive.setdefault(key, DerivedWeights(key))
