"""The interface of a recovery method."""

from collections.abc import Iterable
from typing import Any, ClassVar

from torch import Tensor
from torch.fx import GraphModule

from pt2e_quant.algorithms.fitting.block import Block
from pt2e_quant.algorithms.fitting.layer import Layer
from pt2e_quant.algorithms.statistics.data import Sight
from pt2e_quant.algorithms.transforms.channels import Channels
from pt2e_quant.base.errors import QuantizationError


class Algorithm:
    """A recovery method implements some of four hooks. They run in this order, each for all methods of a list."""

    needs_data: ClassVar[bool] = True
    sight: ClassVar[Sight] = Sight.ERRORS
    rounds: int = 1  # the most times that `rescale` goes over the model; it stops once nothing changes

    def rescale(self, channels: Channels) -> Tensor | None:
        """Return a positive factor for each channel, to move from the activations into the weights that read them."""
        return None

    def transform(self, model: GraphModule) -> None:
        """Edit a prepared model in a way that leaves its float result as it is."""

    def fit(self, layer: Layer) -> None:
        """Change a layer's `weight`, `qparams` or `bias`."""

    def fit_block(self, block: Block) -> None:
        """Do the same to all of a block's `layers` together."""

    def _require(self, option: str, low: float, high: float, kind: Any = int | float) -> None:
        given = getattr(self, option)
        if isinstance(given, bool) or not isinstance(given, kind) or not low <= given <= high:
            number = "an integer" if kind is int else "a number"
            raise QuantizationError(
                f"{type(self).__name__}'s {option} must be {number} from {low} to {high}, but is {given!r}."
            )


def having(hook: str, methods: Iterable[Algorithm]) -> list[Algorithm]:
    return [method for method in methods if getattr(type(method), hook) is not getattr(Algorithm, hook)]


def sight_of(methods: Iterable[Algorithm]) -> Sight:
    return max(
        (method.sight for method in methods if having("fit", [method]) or having("fit_block", [method])),
        default=Sight.INPUTS,
    )
