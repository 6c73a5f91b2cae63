"""Picks methods for a model and its config, and keeps each only if held-out batches confirm it."""

import logging
import math
from contextlib import closing
from dataclasses import dataclass

from torch import Tensor
from torch.fx import GraphModule

from pt2e_quant.algorithms.algorithm import Algorithm
from pt2e_quant.algorithms.awq import AWQ
from pt2e_quant.algorithms.bias_correction import BiasCorrection
from pt2e_quant.algorithms.clipping import Clip
from pt2e_quant.algorithms.equalize import Equalize
from pt2e_quant.algorithms.fast import Fast
from pt2e_quant.algorithms.fitting.layer import Layer
from pt2e_quant.algorithms.gptq import GPTQ
from pt2e_quant.algorithms.ranges import widen_ranges
from pt2e_quant.algorithms.rotate import Rotate
from pt2e_quant.algorithms.runs import stages
from pt2e_quant.algorithms.runs.checkpoint import Checkpoint
from pt2e_quant.algorithms.runs.sweep import fittable_weights
from pt2e_quant.algorithms.smoothquant import SmoothQuant
from pt2e_quant.algorithms.statistics.data import Data
from pt2e_quant.algorithms.statistics.influence import Influence
from pt2e_quant.algorithms.statistics.noise import Weighting, output_noise
from pt2e_quant.algorithms.transforms.channels import Channels
from pt2e_quant.algorithms.yaqa import YAQA
from pt2e_quant.flow.convert import convert_opened
from pt2e_quant.flow.prepare import needs_calibration
from pt2e_quant.flow.simulation import Simulation
from pt2e_quant.graph.modules import editable_copy
from pt2e_quant.graph.nodes import attribute, graphs
from pt2e_quant.graph.state import IS_PIECE
from pt2e_quant.specs import Encoding

_HELD_OUT = 8  # one batch in so many
_BATCHES_TO_RESCALE = 64
_DOUBT, _SLIGHT_DOUBT = 2, 1.25  # ratios of errors that may be chance
_LEFT_BY_GPTQ = 0.3  # about this share of the weights' error

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Balance(Algorithm):
    """Takes whichever of SmoothQuant's and AWQ's factors suit a layer best, and none that would slow the model."""

    def rescale(self, channels: Channels) -> Tensor | None:
        if not channels.is_cheap:
            return None
        if channels.is_low_bit and not channels.shares_scales:
            return Fast().rescale(channels)
        candidates = SmoothQuant().candidates(channels) + AWQ(steps=4).candidates(channels)
        return channels.least_error(candidates, weight_share=_LEFT_BY_GPTQ)


class _ClipLowBit(Clip):
    """With no data to judge by, 8 bits are better left unclipped."""

    def fit(self, layer: Layer) -> None:
        if layer.encoding.format.bits < 8:
            super().fit(layer)


def rescaling_for(model: GraphModule) -> Algorithm:
    """Moving an activation's outliers into a layer's outputs is free only if each has a scale of its own."""
    return Equalize() if any(encoding.block is None for encoding in _weight_encodings(model)) else _Balance()


def _weight_encodings(model: GraphModule) -> list[Encoding]:
    return [attribute(weight).encoding for module in graphs(model) for weight in fittable_weights(module)]


def best_of(prepared: GraphModule, data: Data, checkpoint: Checkpoint) -> GraphModule:
    """Return a calibrated copy of a model."""
    plain = editable_copy(prepared)
    if not len(data):
        stages.fit(plain, [_ClipLowBit()], data, checkpoint, Influence(plain, data))
        return plain
    if not _weight_encodings(prepared) and not needs_calibration(prepared):
        return plain
    fitting, held_out = data.holding_out(_HELD_OUT)
    stages.observe(plain, data)
    contest = _Contest(plain, held_out, Weighting(data), checkpoint)

    model = editable_copy(prepared)
    # Language models have outliers that no static range can hold otherwise. Others would only run more slowly.
    rotates = IS_PIECE in prepared.meta and needs_calibration(prepared)
    preparing = [Rotate() if rotates else rescaling_for(prepared)]
    if stages.rescale(model, preparing, fitting.at_most(_BATCHES_TO_RESCALE), checkpoint) or rotates:
        stages.transform(model, preparing)
        stages.observe(model, data)
    else:
        model = editable_copy(plain)
    with closing(Influence(model, fitting, with_exposures=True, sight=YAQA.sight)) as influence:
        widen_ranges(model, influence)
        # Rescaled low-bit weights cannot be judged until they have scales that suit them.
        if is_wide := all(encoding.format.bits >= 8 for encoding in _weight_encodings(model)):
            contest.enter(model, "rescaling and ranges")
        model = editable_copy(model)
        stages.fit(model, [YAQA()], fitting, checkpoint, influence)
        # Where rescaling and regressing on earlier errors gain little, they mostly fit chance.
        if not contest.enter(model, "GPTQ") or (is_wide and not contest.has_clear_gain()):
            model = editable_copy(plain)
            stages.fit(model, [GPTQ(correct=False), BiasCorrection()], fitting, checkpoint, influence)
            contest.enter(model, "GPTQ on each layer's own error, and bias correction", _SLIGHT_DOUBT)
    return contest.winner


class _Contest:
    """Judges candidates on held-out batches, as converted models.

    A few batches judge roughly, so a later stage gets the benefit of the doubt over an earlier one. It never gets
    that over plain rounding.
    """

    def __init__(self, plain: GraphModule, held_out: Data, weighting: Weighting, checkpoint: Checkpoint) -> None:
        self._plain, self._held_out, self._weighting, self._checkpoint = plain, held_out, weighting, checkpoint
        self.winner = plain
        self._plain_noise = self._least = self._noise(plain, "plain rounding")

    def enter(self, candidate: GraphModule, name: str, doubt: float = _DOUBT) -> bool:
        """Return whether the candidate is now the winner."""
        noise = self._noise(candidate, name)
        if noise < min(doubt * self._least, self._plain_noise):
            self.winner, self._least = candidate, min(noise, self._least)
        return self.winner is candidate

    def has_clear_gain(self) -> bool:
        return _DOUBT * self._least < self._plain_noise

    def _noise(self, model: GraphModule, name: str) -> float:
        def measure() -> dict[str, Tensor]:
            return {
                "noise": output_noise(
                    Simulation(self._plain), Simulation(convert_opened(model)), self._held_out, self._weighting
                )
            }

        noise = float(self._checkpoint.step(measure)["noise"])  # a resumed run has to take the same turns
        _log.info("%s: %.1f dB on %d held-out batches", name, -10 * math.log10(noise or 1e-30), len(self._held_out))
        return noise
