"""Picks methods for a model and its config, and keeps each only if held-out batches confirm it."""

import logging
import math
from dataclasses import dataclass

from torch import Tensor
from torch.fx import GraphModule

from pt2e_quant.algorithms.awq import AWQ
from pt2e_quant.algorithms.bias_correction import BiasCorrection
from pt2e_quant.algorithms.clipping import Clip
from pt2e_quant.algorithms.engine import stages
from pt2e_quant.algorithms.engine.algorithm import Algorithm
from pt2e_quant.algorithms.engine.channels import Channels
from pt2e_quant.algorithms.engine.checkpoint import Checkpoint
from pt2e_quant.algorithms.engine.data import Data
from pt2e_quant.algorithms.engine.noise import output_noise
from pt2e_quant.algorithms.engine.simulation import Simulation
from pt2e_quant.algorithms.engine.sweep import fittable_weights
from pt2e_quant.algorithms.equalize import Equalize
from pt2e_quant.algorithms.gptq import GPTQ
from pt2e_quant.algorithms.smoothquant import SmoothQuant
from pt2e_quant.convert import convert_opened
from pt2e_quant.graph.modules import editable_copy
from pt2e_quant.graph.nodes import attribute, graphs

_HELD_OUT = 8  # one batch in so many
_LEFT_BY_GPTQ = 0.3  # about this share of the weights' error

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Balance(Algorithm):
    """Takes whichever of SmoothQuant's and AWQ's factors suit a layer best, and none that would slow the model."""

    def rescale(self, channels: Channels) -> Tensor | None:
        if channels.splits_kernel:
            return None
        candidates = SmoothQuant().candidates(channels) + AWQ(steps=4).candidates(channels)
        return channels.least_error(candidates, weight_share=_LEFT_BY_GPTQ)


def rescaling_for(model: GraphModule) -> Algorithm:
    """Moving an activation's outliers into a layer's outputs is free only if each has a scale of its own."""
    encodings = (attribute(weight).encoding for module in graphs(model) for weight in fittable_weights(module))
    return Equalize() if any(encoding.block is None for encoding in encodings) else _Balance()


def best_of(prepared: GraphModule, data: Data, checkpoint: Checkpoint) -> GraphModule:
    """Return a calibrated copy of a model."""
    if not len(data):
        model = editable_copy(prepared)
        stages.fit(model, [Clip()], data, checkpoint)
        return model
    fitting, held_out = data.holding_out(_HELD_OUT)
    winner, least = prepared, math.inf

    def wins(candidate: GraphModule, name: str) -> bool:
        nonlocal winner, least
        # Each verdict is a step, so that a resumed run takes the same turns.
        verdict = checkpoint.step(lambda: {"noise": output_noise(Simulation(prepared), _converted(candidate), held_out)})
        noise = float(verdict["noise"])
        _log.info("%s: %.1f dB on %d held-out batches", name, -10 * math.log10(noise or 1e-30), len(held_out))
        if won := noise < least or winner is prepared:
            winner, least = candidate, noise
        return won

    plain = editable_copy(prepared)
    stages.observe(plain, data)
    wins(plain, "plain rounding")
    rescaled = editable_copy(prepared)
    if stages.rescale(rescaled, [rescaling_for(prepared)], fitting, checkpoint):
        stages.observe(rescaled, data)
        wins(rescaled, "rescaled")
    del rescaled
    for method in (GPTQ(), BiasCorrection()):
        fitted = editable_copy(winner)
        stages.fit(fitted, [method], fitting, checkpoint)
        if wins(fitted, type(method).__name__):
            break
    return winner


def _converted(model: GraphModule) -> Simulation:
    return Simulation(convert_opened(model))
