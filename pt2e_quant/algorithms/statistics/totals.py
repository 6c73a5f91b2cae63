"""The one place where statistics are combined over batches."""

from collections.abc import Hashable

import torch
from torch import Tensor

from pt2e_quant.base import ranks


class Totals:
    """Named sums and maxima. Neither depends on the order of the batches, or on who has seen which."""

    def __init__(self) -> None:
        self._sums: dict[Hashable, Tensor] = {}
        self._maxima: dict[Hashable, Tensor] = {}

    def add(self, name: Hashable, part: Tensor | float) -> None:
        """Add to a sum. A tensor is used up."""
        part = part if isinstance(part, Tensor) else torch.tensor(part, dtype=torch.float64)
        self._sums[name] = self._sums[name].add_(part) if name in self._sums else part

    def raise_to(self, name: Hashable, part: Tensor) -> None:
        """Raise a maximum. The tensor is used up."""
        self._maxima[name] = self._maxima[name].clamp_(min=part) if name in self._maxima else part

    def result(self) -> dict[Hashable, Tensor]:
        """Combine the totals of all ranks, each of which has to call this, once."""
        return ranks.combined(self._sums) | ranks.combined(self._maxima, maxima=True)
