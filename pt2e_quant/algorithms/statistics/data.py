"""Calibration data that can be gone through many times."""

import zlib
from collections import ChainMap
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from pt2e_quant.algorithms.statistics.store import Store
from pt2e_quant.base import ranks
from pt2e_quant.flow.batches import Batch, copied, feed, flattener
from pt2e_quant.graph.guard import GUARD


@dataclass(frozen=True)
class Data:
    """Some batches, each as the values of a graph's placeholders. It counts all ranks', and yields this one's."""

    store: Store
    places: dict[int, int]  # in the store, of the batches that this rank has
    checksums: dict[int, int]  # of all batches
    indices: Sequence[int]

    def __len__(self) -> int:
        return len(self.indices)

    def __iter__(self) -> Iterator[list[Any]]:
        own = (self.places[index] for index in self.indices if index in self.places)
        return (copied(self.store[place]) for place in own)  # a model may write to its inputs

    @property
    def numbers(self) -> list[int]:
        """Number this rank's batches by content, so that seeds and halves do not depend on who has which."""
        numbers = {index: number for number, index in enumerate(sorted(self.indices, key=self.checksums.__getitem__))}
        return [numbers[index] for index in self.indices if index in self.places]

    def holding_out(self, one_in: int) -> tuple["Data", "Data"]:
        """Split into batches to fit and batches to check. A single batch has to serve as both."""
        held = self.indices[::-one_in][::-1]
        return replace(self, indices=sorted(set(self.indices) - set(held)) or held), replace(self, indices=held)

    def at_most(self, count: int) -> "Data":
        return replace(self, indices=self.indices[:: max(1, -(-len(self) // count))])


@contextmanager
def stored(model: GraphModule, batches: Iterable[Batch] | None) -> Iterator[Data]:
    """Go through batches once, check them against a model, and keep them."""
    flatten, guard = flattener(model), getattr(model, GUARD)
    with closing(Store(share=0.25)) as store:

        def keep(inputs: list[Any]) -> None:
            guard(*inputs)
            store.append(copied(inputs))  # a loader may reuse its tensors

        if batches is not None:
            feed(model, batches, "Reading", lambda call: keep(call.on(flatten)))
        own, total = ranks.dealt(len(store))
        checksums = ranks.gathered({index: _checksum(store[place]) for place, index in enumerate(own)})
        yield Data(store, {index: place for place, index in enumerate(own)}, dict(ChainMap(*checksums)), range(total))


def _checksum(inputs: list[Any]) -> int:
    tensors = (each.cpu().contiguous().view(-1) for each in inputs if isinstance(each, Tensor) and each.numel())
    return sum(zlib.crc32(tensor.view(torch.uint8).numpy().data) for tensor in tensors)
