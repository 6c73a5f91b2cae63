"""Recovery methods, which win back accuracy that plain rounding loses, and the interface for writing one."""

from pt2e_quant.algorithms.adaround import AdaRound
from pt2e_quant.algorithms.algorithm import Algorithm
from pt2e_quant.algorithms.autoround import AutoRound
from pt2e_quant.algorithms.awq import AWQ
from pt2e_quant.algorithms.bias_correction import BiasCorrection
from pt2e_quant.algorithms.clipping import Clip
from pt2e_quant.algorithms.equalize import Equalize
from pt2e_quant.algorithms.fitting.block import Block
from pt2e_quant.algorithms.fitting.layer import Layer
from pt2e_quant.algorithms.gptq import GPTQ
from pt2e_quant.algorithms.hqq import HQQ
from pt2e_quant.algorithms.rotate import Rotate
from pt2e_quant.algorithms.smoothquant import SmoothQuant
from pt2e_quant.algorithms.transforms.channels import Channels
from pt2e_quant.algorithms.yaqa import YAQA

__all__ = [
    "AWQ",
    "GPTQ",
    "HQQ",
    "YAQA",
    "AdaRound",
    "Algorithm",
    "AutoRound",
    "BiasCorrection",
    "Block",
    "Channels",
    "Clip",
    "Equalize",
    "Layer",
    "Rotate",
    "SmoothQuant",
]
