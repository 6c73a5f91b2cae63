"""SmoothQuant: moves the outliers of an activation's channels into the weights that read them."""

from dataclasses import dataclass

from torch import Tensor

from pt2e_quant.algorithms.algorithm import Algorithm
from pt2e_quant.algorithms.fitting import search
from pt2e_quant.algorithms.fitting.layer import Layer
from pt2e_quant.algorithms.transforms.channels import Channels, tamed

_ALPHAS = (0.2, 0.35, 0.5, 0.65, 0.8, 0.9, 1.0)


@dataclass(frozen=True)
class SmoothQuant(Algorithm):
    """`strength` is the paper's alpha. At 1 all channels get the same peak, and at 0 all weights do.

    None searches it for each layer.
    """

    strength: float | None = None

    def __post_init__(self) -> None:
        if self.strength is not None:
            self._require("strength", 0, 1)

    def rescale(self, channels: Channels) -> Tensor | None:
        candidates = self.candidates(channels)
        return channels.least_error(candidates) if self.strength is None else tamed(candidates[0])

    def fit(self, layer: Layer) -> None:
        search.clip_by_activations(layer)

    def candidates(self, channels: Channels) -> list[Tensor]:
        alphas = _ALPHAS if self.strength is None else (self.strength,)
        return [channels.activation_peaks**alpha / channels.weight_peaks ** (1 - alpha) for alpha in alphas]
