"""Draws calibration samples, and puts them into batches."""

import random
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from pt2e_quant.cli.models import Model
from pt2e_quant.flow.batches import Call

Item = TypeVar("Item")
Sample = tuple[Tensor, ...]  # a tensor for each input, without the batch axis


def draw(items: Sequence[Item], most: int) -> list[Item]:
    """Draw from all the items, and always the same. People sort their data by class, so its start is no fair sample."""
    return random.Random(0).sample(items, min(most, len(items)))


def in_batches(model: Model, samples: Iterable[Sample]) -> Iterator[Call]:
    """Stack samples of one shape into batches of the example's size. The first samples fill the last batch."""
    by_shape = defaultdict(list)
    for sample in samples:
        by_shape[tuple(tensor.shape for tensor in sample)].append(sample)
    examples = [example for _, example in model.inputs]
    for alike in by_shape.values():
        for start in range(0, len(alike), size := len(examples[0])):
            columns = zip(*(alike[index % len(alike)] for index in range(start, start + size)), strict=True)
            yield model.call_with(
                torch.stack(column).to(example).contiguous() for column, example in zip(columns, examples, strict=True)
            )
