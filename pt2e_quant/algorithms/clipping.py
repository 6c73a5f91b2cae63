"""Clipping by least error: gives up a block's largest weights where finer steps gain more."""

from dataclasses import dataclass

from pt2e_quant.algorithms.algorithm import Algorithm
from pt2e_quant.algorithms.fitting import search
from pt2e_quant.algorithms.fitting.layer import Layer


@dataclass(frozen=True)
class Clip(Algorithm):
    """Tries `candidates` scales for each block of weights, and keeps the one with the least squared error."""

    candidates: int = 40
    needs_data = False

    def __post_init__(self) -> None:
        self._require("candidates", 2, 1000, int)

    def fit(self, layer: Layer) -> None:
        layer.qparams = search.least_error_scales(layer, candidates=self.candidates)
