"""Where the kernels can run. A model that is elsewhere fails at lowering, and not at its first call."""

import torch
from torch.fx import GraphModule, Node

from pt2e_quant import layers
from pt2e_quant.base.errors import QuantizationError
from pt2e_quant.graph.nodes import describe, value
from pt2e_quant.kernels.cuda import cards, load


def default_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() and not cards.interpreted() else "cpu")


def require_kernels(device: torch.device) -> None:
    load()
    cards.card_for(device)


def require_one_gpu(model: GraphModule) -> None:
    first_on: dict[torch.device, Node] = {}
    for node in model.graph.nodes:
        if (weights := layers.weights_of(node)) and layers.is_quantized(node):
            first_on.setdefault(value(weights[0]).device, node)
    if len(first_on) > 1:
        places = " and ".join(f"{describe(node)} is on {device}" for device, node in first_on.items())
        raise QuantizationError(
            f"The model is split across devices: {places}. Move it to one GPU, or quantize each part by itself."
        )
    for device in first_on:
        cards.card_for(device)
    load()
