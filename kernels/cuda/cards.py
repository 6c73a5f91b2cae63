"""What the kernels need to know of the GPU that they run on."""

import os
from functools import cache
from typing import NamedTuple

import torch

from pt2e_quant.base.errors import QuantizationError

_SHARED_KIB = {(8, 0): 163, (8, 7): 163, (9, 0): 227, (10, 0): 227, (10, 3): 227}


class Card(NamedTuple):
    name: str
    capability: tuple[int, int]
    multiprocessors: int

    @property
    def shared_bytes(self) -> int:
        """The most shared memory that one program may have."""
        return _SHARED_KIB.get(self.capability, 99) * 1024


H100 = Card("NVIDIA H100", (9, 0), 132)


def interpreted() -> bool:
    """Say whether Triton's interpreter stands in for a GPU."""
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


def card_for(device: torch.device, *, fp8: bool = False) -> Card:
    """Describe a device, or say why the kernels cannot run on it. The interpreter takes an H100's tiles."""
    card = _describe(device)
    least, what = ((8, 9), "fp8 products need") if fp8 else ((8, 0), "The CUDA kernels need")
    if card.capability < least:
        remedy = "Use 'w8a8-dynamic' or a weight-only preset." if card.capability >= (8, 0) else "Use backend='x86'."
        raise QuantizationError(
            f"{what} a GPU of compute capability {least[0]}.{least[1]} or later, but {card.name} has "
            f"{card.capability[0]}.{card.capability[1]}. {remedy}"
        )
    return card


def _describe(device: torch.device) -> Card:
    if device.type == "cuda":
        return _gpu(torch.cuda.current_device() if device.index is None else device.index)
    if device.type == "cpu" and interpreted():
        return H100
    remedy = (
        "Move the model and its inputs there with .cuda() first."
        if torch.cuda.is_available()
        else "torch finds no GPU here: use backend='x86', or start Python with TRITON_INTERPRET=1 to check results "
        "slowly on the CPU."
    )
    raise QuantizationError(f"The CUDA backend runs on an NVIDIA GPU, but got tensors on {device}. {remedy}")


@cache
def _gpu(index: int) -> Card:
    properties = torch.cuda.get_device_properties(index)
    return Card(properties.name, (properties.major, properties.minor), properties.multi_processor_count)
