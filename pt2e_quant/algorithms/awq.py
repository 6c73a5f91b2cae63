"""AWQ: enlarges the weights that read strong channels, so that they are rounded more finely."""

from dataclasses import dataclass

import torch
from torch import Tensor

from pt2e_quant.algorithms.algorithm import Algorithm
from pt2e_quant.algorithms.fitting import search
from pt2e_quant.algorithms.fitting.layer import Layer
from pt2e_quant.algorithms.transforms.channels import Channels


@dataclass(frozen=True)
class AWQ(Algorithm):
    """Tries `steps` powers of the channels' sizes for each layer, with and without evening out its weights."""

    steps: int = 8

    def __post_init__(self) -> None:
        self._require("steps", 1, 100, int)

    def rescale(self, channels: Channels) -> Tensor | None:
        return channels.least_error(self.candidates(channels))

    def fit(self, layer: Layer) -> None:
        search.clip_by_activations(layer)

    def candidates(self, channels: Channels) -> list[Tensor]:
        powers = ((torch.arange(self.steps) + 0.5) / self.steps).tolist()
        sizes, peaks = channels.activation_sizes, channels.weight_peaks
        return [sizes**power / peaks**evening for power in powers for evening in (0, 0.5)]
