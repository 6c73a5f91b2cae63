"""Feeding batches to a model."""

import inspect
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx import GraphModule
from tqdm.auto import tqdm

from pt2e_quant.errors import QuantizationError
from pt2e_quant.observers import Observer

Batch = Tensor | Sequence[Any] | Mapping[str, Any]


class Call(NamedTuple):
    """A batch as arguments."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @classmethod
    def of(cls, batch: Batch) -> "Call":
        if isinstance(batch, Mapping):
            return cls((), dict(batch))
        if isinstance(batch, Tensor | tuple | list):
            return cls((batch,) if isinstance(batch, Tensor) else tuple(batch), {})
        raise QuantizationError(
            f"A batch is a tensor, a tuple of arguments or a dict of keywords, not a {type(batch).__name__}."
        )

    def on(self, model: Any) -> Any:
        return model(*self.args, **self.kwargs)


def calibrate(prepared: GraphModule, batches: Iterable[Batch], *, algorithms: Any = None) -> GraphModule:
    """Run batches through a prepared model, so that its observers see real values. Returns the same model.

    A batch is a tensor, a tuple of arguments or a dict of keywords.
    """
    if not (isinstance(prepared, nn.Module) and any(isinstance(module, Observer) for module in prepared.modules())):
        raise QuantizationError("calibrate takes a model with observers. Pass it the result of prepare_pt2e.")
    if algorithms:
        raise QuantizationError(f"There is no recovery method {algorithms!r} in this version. Leave `algorithms` out.")
    with torch.no_grad():
        for index, call in enumerate(calls(batches, "Calibrating")):
            try:
                inspect.signature(prepared.forward).bind(*call.args, **call.kwargs)
            except TypeError as error:
                raise QuantizationError(
                    f"Batch {index} does not fit the model's arguments {inspect.signature(prepared.forward)}: {error}. "
                    "Pass only the model's inputs, without labels."
                ) from None
            try:
                call.on(prepared)
            except QuantizationError as error:
                raise QuantizationError(f"Batch {index}: {error}") from None
    return prepared


def calls(batches: Iterable[Batch], activity: str) -> Iterator[Call]:
    """Go through batches once, with a progress bar on a terminal."""
    if isinstance(batches, Tensor | Mapping) or (
        not hasattr(batches, "__iter__") and not hasattr(batches, "__getitem__")
    ):
        raise QuantizationError(
            f"Expected an iterable of batches, but got a {type(batches).__name__}. Put a single batch in a list."
        )
    empty = True
    for batch in tqdm(batches, desc=activity, unit="batch", disable=None, leave=False):
        empty = False
        yield Call.of(batch)
    if empty:
        raise QuantizationError(
            "The calibration data is empty. Pass at least one batch; an iterator can be used only once."
        )
