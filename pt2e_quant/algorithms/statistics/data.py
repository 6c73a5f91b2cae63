"""Calibration data that can be gone through many times."""

import zlib
from collections import ChainMap
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from pt2e_quant.algorithms.statistics.store import Store
from pt2e_quant.base import ranks
from pt2e_quant.flow.batches import Batch, copied, feed, flattener
from pt2e_quant.graph.guard import GUARD


class Sight(IntEnum):
    """How much a method has to see of the data. Each level takes longer to measure than the one before."""

    INPUTS = 0  # of each layer, in float
    ERRORS = 1  # also those of the layers before it, and the influence of each row
    GRADIENTS = 2  # also how the outputs of the whole model depend on each direction


@dataclass(frozen=True)
class Excerpts:
    """The batches of a graph that is a piece of a larger model, with what the rest of that model says about each."""

    inputs: Sequence[Sequence[Tensor]]  # from the quantized pieces before it
    float_inputs: Sequence[Sequence[Tensor]]
    gradients: Sequence[Sequence[Tensor | None] | None]  # of the float model's loss, for each of the graph's outputs

    def __iter__(self) -> Iterator[Sequence[Tensor]]:
        return iter(self.inputs)


@dataclass(frozen=True)
class Data:
    """Some batches, each as the values of a graph's placeholders. It counts all ranks', and yields this one's."""

    store: Store
    places: dict[int, int]  # in the store, of the batches that this rank has
    checksums: dict[int, int]  # of all batches
    indices: Sequence[int]
    excerpts: Excerpts | None = None

    def __len__(self) -> int:
        return len(self.indices)

    def __iter__(self) -> Iterator[list[Any]]:
        return (copied(self.store[place]) for place in self._own)  # a model may write to its inputs

    def in_float(self) -> Iterator[list[Any]]:
        """Yield each batch as it is where nothing before the graph is quantized."""
        if (excerpts := self.excerpts) is None:
            return iter(self)
        return (copied(list(excerpts.float_inputs[place])) for place in self._own)

    def gradients(self) -> list[Sequence[Tensor | None] | None]:
        return [self.excerpts.gradients[place] if self.excerpts else None for place in self._own]

    @property
    def _own(self) -> list[int]:
        return [self.places[index] for index in self.indices if index in self.places]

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
        places, excerpts = (
            {index: place for place, index in enumerate(own)},
            batches if isinstance(batches, Excerpts) else None,
        )
        yield Data(store, places, dict(ChainMap(*checksums)), range(total), excerpts)


def _checksum(inputs: list[Any]) -> int:
    tensors = (each.cpu().contiguous().view(-1) for each in inputs if isinstance(each, Tensor) and each.numel())
    return sum(zlib.crc32(tensor.view(torch.uint8).numpy().data) for tensor in tensors)
