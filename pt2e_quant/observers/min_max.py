"""Observers that keep the extremes."""

import math

import torch
from torch import Tensor

from pt2e_quant.base.errors import QuantizationError
from pt2e_quant.numerics import blocks
from pt2e_quant.numerics.blocks import Block
from pt2e_quant.observers.base import Observer, is_ordinary, largest_ordinary
from pt2e_quant.specs import EncodedSpec, Encoding


class MinMaxObserver(Observer):
    """Represents everything from the lowest to the highest value of each block."""

    low: Tensor
    high: Tensor

    def __init__(self, spec: EncodedSpec | Encoding) -> None:
        super().__init__(spec)
        self.register_buffer("low", torch.tensor(math.inf))
        self.register_buffer("high", torch.tensor(-math.inf))

    def update(self, x: Tensor) -> None:
        self._include(*ordinary_extremes(x, self.encoding.block))

    def merge(self, other: Observer) -> None:
        assert isinstance(other, MinMaxObserver)
        self.calls = self.calls + other.calls
        self._include(other.low, other.high)

    def reset(self) -> None:
        super().reset()
        self.low, self.high = self.low.new_tensor(math.inf), self.high.new_tensor(-math.inf)

    def range(self) -> tuple[Tensor, Tensor]:
        return self.low, self.high

    def _include(self, low: Tensor, high: Tensor) -> None:
        if self.low.dim() and low.dim() and self.low.shape != low.shape:
            raise QuantizationError(
                f"A tensor quantized as {self.encoding} had {list(self.low.shape)} blocks and now has "
                f"{list(low.shape)}. Make the spec dynamic, or give it a block that spans the axes that vary."
            )
        self.low, self.high = torch.minimum(self.low, low), torch.maximum(self.high, high)


class PerChannelMinMaxObserver(MinMaxObserver):
    """A MinMaxObserver with a scale for each index of `ch_axis`, unless the spec has a block of its own."""

    def __init__(self, spec: EncodedSpec | Encoding, ch_axis: int = 0) -> None:
        super().__init__(spec)
        self.encoding = self.encoding._replace(block=self.encoding.block or blocks.per_channel(ch_axis))


def ordinary_extremes(x: Tensor, block: Block) -> tuple[Tensor, Tensor]:
    """Return each block's range, without mask constants and values that are not finite."""
    limit = largest_ordinary(x.dtype)
    if not torch.compiler.is_compiling():  # compiled code cannot branch on values, and fuses the mask anyway
        low, high = _extremes(x, x, block)
        if low.min() >= -limit and high.max() <= limit:
            return low, high
    ordinary = is_ordinary(x)
    return _extremes(x.where(ordinary, math.inf), x.where(ordinary, -math.inf), block)


def _extremes(for_low: Tensor, for_high: Tensor, block: Block) -> tuple[Tensor, Tensor]:
    if block is None:
        return for_low.amin().float(), for_high.amax().float()
    sizes, axes = blocks.resolve(block, for_low.dim()), blocks.inner_axes(for_low.dim())
    return blocks.split(for_low, sizes).amin(axes).float(), blocks.split(for_high, sizes).amax(axes).float()
