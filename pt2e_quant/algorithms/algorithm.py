"""The interface of a recovery method."""

from typing import Any, ClassVar

from torch import Tensor

from pt2e_quant.algorithms.fitting.layer import Layer
from pt2e_quant.algorithms.transforms.channels import Channels
from pt2e_quant.base.errors import QuantizationError


class Algorithm:
    """A recovery method implements `rescale`, `fit`, or both.

    All rescaling comes first. Then each layer in turn is fitted by all methods, in the order of their list.
    """

    needs_data: ClassVar[bool] = True
    rounds: int = 1  # the most times that `rescale` goes over the model; it stops once nothing changes

    def rescale(self, channels: Channels) -> Tensor | None:
        """Return a positive factor for each channel, to move from the activations into the weights that read them."""
        return None

    def fit(self, layer: Layer) -> None:
        """Change a layer's `weight`, `qparams` or `bias`."""

    def _require(self, option: str, low: float, high: float, kind: Any = int | float) -> None:
        given = getattr(self, option)
        if isinstance(given, bool) or not isinstance(given, kind) or not low <= given <= high:
            number = "an integer" if kind is int else "a number"
            raise QuantizationError(
                f"{type(self).__name__}'s {option} must be {number} from {low} to {high}, but is {given!r}."
            )
