"""Cross-layer equalization: gives a channel's weights the same range in the layers that write it and that read it."""

from dataclasses import dataclass

from torch import Tensor

from pt2e_quant.algorithms.algorithm import Algorithm
from pt2e_quant.algorithms.transforms.channels import Channels

_SETTLED = 0.02  # as the logarithm of a factor
_DEAD = 1e-6  # a range, as a share of the largest


@dataclass(frozen=True)
class Equalize(Algorithm):
    """Evens out weights that share one scale. A chain of layers takes several `rounds` to settle."""

    rounds: int = 20
    needs_data = False

    def __post_init__(self) -> None:
        self._require("rounds", 1, 1000, int)

    def rescale(self, channels: Channels) -> Tensor | None:
        writing, reading = channels.producer_peaks, channels.weight_peaks
        if writing is None:
            return None
        alive = (writing > _DEAD * writing.max()) & (reading > _DEAD * reading.max())
        factors = (writing / reading).sqrt().where(alive, 1)
        return factors if factors.log().abs().max() > _SETTLED else None
