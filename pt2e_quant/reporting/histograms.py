"""The distribution of each layer's input."""

from typing import NamedTuple

import torch
from torch import Tensor

from pt2e_quant.observers.base import is_ordinary

_BARS = 64
_VALUES = (torch.arange(2**16, dtype=torch.int32) << 16).view(torch.float32)  # every bfloat16, by its bits


class Histogram(NamedTuple):
    low: float
    high: float
    counts: tuple[int, ...]  # in bars of equal width
    clipped: float  # the share of values outside the quantized range


class Counts:
    """Counts values by their leading 16 bits, so that their range need not be known beforehand."""

    def __init__(self) -> None:
        self._counts = torch.zeros(len(_VALUES), dtype=torch.int64)

    def add(self, x: Tensor) -> None:
        bits = x[is_ordinary(x)].bfloat16().view(torch.int16).int() & 0xFFFF
        self._counts += torch.bincount(bits, minlength=len(_VALUES)).cpu()

    def histogram(self, limits: tuple[float, float] | None) -> Histogram | None:
        """Span the values and the limits of their quantized range."""
        values, counts = _VALUES[self._counts > 0].double(), self._counts[self._counts > 0]
        if not len(values):
            return None
        low, high = min(float(values.min()), *limits or (0,)), max(float(values.max()), *limits or (0,))
        bars = ((values - low) / (high - low or 1) * _BARS).long().clamp(max=_BARS - 1)
        slack = 1 + 2**-8  # of bfloat16's rounding
        clipped = counts[(values < limits[0] * slack) | (values > limits[1] * slack)].sum() if limits else 0
        totals = counts.new_zeros(_BARS).index_add_(0, bars, counts)
        return Histogram(low, high or float(not low), tuple(totals.tolist()), float(clipped / counts.sum()))
