"""What "fast" runs: a mild AWQ without a search, and GPTQ on one pass of the float model."""

from dataclasses import dataclass

from torch import Tensor

from pt2e_quant.algorithms.gptq import GPTQ
from pt2e_quant.algorithms.statistics.data import Sight
from pt2e_quant.algorithms.transforms.channels import Channels, tamed

_POWER = 0.25  # half of what suits plain rounding, since GPTQ spares the strong channels too


@dataclass(frozen=True)
class Fast(GPTQ):
    correct: bool = False
    sight = Sight.INPUTS

    def rescale(self, channels: Channels) -> Tensor | None:
        return tamed(channels.activation_sizes**_POWER) if channels.is_absorbed and channels.is_low_bit else None
