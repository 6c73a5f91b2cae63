"""Bias correction: removes the mean error of each output channel."""

from dataclasses import dataclass

from torch import Tensor

from pt2e_quant.algorithms.engine.algorithm import Algorithm
from pt2e_quant.algorithms.engine.layer import Layer, Rows


@dataclass(frozen=True)
class BiasCorrection(Algorithm):
    """Gives each output of the quantized layer the float model's mean. A layer without a bias gets one."""

    def fit(self, layer: Layer) -> None:
        if not layer.takes_bias or not (sums := layer.total(_sums)) or not sums["rows"]:
            return
        rounding = layer.as_matrices(layer.rounded() - layer.float_weight)
        shift = (sums["errors"] - (rounding @ sums["inputs"][..., None])[..., 0]).flatten() / float(sums["rows"])
        layer.bias = shift if layer.float_bias is None else layer.float_bias + shift


def _sums(rows: Rows) -> dict[str, Tensor | float]:
    return {"rows": rows.weights.sum(), "inputs": rows.weights @ rows.inputs, "errors": rows.weights @ rows.errors}
