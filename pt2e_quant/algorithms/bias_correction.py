"""Bias correction: removes the mean error of each output channel."""

from dataclasses import dataclass

from pt2e_quant.algorithms.algorithm import Algorithm
from pt2e_quant.algorithms.fitting.layer import Layer, match_means


@dataclass(frozen=True)
class BiasCorrection(Algorithm):
    """Gives each output the float model's mean, after its ReLU if it has one. A layer without a bias gets one."""

    def fit(self, layer: Layer) -> None:
        match_means(layer)
