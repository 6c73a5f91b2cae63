"""The convolutions whose inputs lose too much when a whole image has one 8-bit scale."""

from collections.abc import Sequence

from pt2e_quant.graph.nodes import op_of, value
from pt2e_quant.layers.kinds.convolution import Convolution
from pt2e_quant.patterns import Match

_PICTURE_CHANNELS = 4  # at most


def has_uneven_input(layer: Match) -> bool:
    """Sound has quiet stretches, and a grouped layer has outputs that read nothing but quiet channels."""
    return bool(value(layer.weight).dim() == 3 or layer.arguments["groups"] > 1)


def is_patch_embedding(layer: Match) -> bool:
    """Rounding a picture costs a transformer up to half of its error, in a layer that does next to none of its work."""
    shape, given = value(layer.weight).shape, layer.arguments
    return op_of(layer.node) in Convolution.ops and embeds_patches(shape, given["stride"], given["groups"])


def embeds_patches(weight_shape: Sequence[int], stride: Sequence[int], groups: int) -> bool:
    _, channels, *kernel = weight_shape
    return groups == 1 and channels <= _PICTURE_CHANNELS and min(kernel) > 1 and kernel == list(stride)
