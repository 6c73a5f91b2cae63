"""A converter may fix a dynamic size without a word, as by unrolling a loop. Only other sizes show that."""

import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from pt2e_quant.base.errors import QuantizationError
from pt2e_quant.graph.guard import DynamicSize, Input

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class OtherSizesError(QuantizationError):
    """A file is right for the example's sizes, and wrong for others that it claims to take."""

    def __init__(self, problem: str) -> None:
        super().__init__(problem)
        self.problem = problem

    def __str__(self) -> str:
        return (
            f"The file was not written, because {self.problem}\nThe likely cause is an op that is converted for the "
            "example's sizes alone, as a recurrent layer may be for its length. Leave that size out of "
            "dynamic_shapes. To write the file as it is, pass check=False, or --no-check on the command line."
        )


def neighbours(described: Sequence[Input], inputs: Sequence[Any], *, may_grow: bool) -> Iterator[list[Any]]:
    """Yield the inputs with all their dynamic sizes changed by one, and then with each alone.

    Without `may_grow`, a size that has no upper bound stays within the one that it was exported with.
    """
    pairs = list(zip(described, inputs, strict=True))
    sizes = {}
    for each, x in pairs:
        for size, length in zip(each.shape, x.shape, strict=True) if isinstance(x, Tensor) else ():
            if isinstance(size, DynamicSize) and length > max(size.low, 2):
                sizes[size.symbol] = length - 1
            elif isinstance(size, DynamicSize) and 0 < length < (size.high or size.example + may_grow):
                sizes[size.symbol] = length + 1
    for changed in (sizes, *({symbol: size} for symbol, size in sizes.items())) if sizes else ():
        yield [_resized(x, each, changed) for each, x in pairs]


def _resized(x: Any, described: Input, sizes: dict[str, int]) -> Any:
    if not isinstance(x, Tensor):
        return x
    result = x
    for axis, size in enumerate(described.shape):
        if isinstance(size, DynamicSize) and size.symbol in sizes:
            result = result.index_select(axis, torch.arange(sizes[size.symbol], device=x.device) % x.shape[axis])
    is_channels_last = x.is_contiguous(memory_format=torch.channels_last) and not x.is_contiguous()
    return result.contiguous(memory_format=torch.channels_last) if is_channels_last else result


def fixing_sizes_if_need_be(export: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Sizes that the caller asked for are honoured or refused. Those that the model only remembers may be given up."""

    @functools.wraps(export)
    def exporter(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        try:
            return export(*args, **kwargs)
        except OtherSizesError as error:
            if kwargs.get("dynamic_shapes") is not None:
                raise
            problem = error.problem
        warnings.warn(
            f"The file takes only the example's sizes, because {problem}\nTo keep some of the model's dynamic sizes, "
            "name them in dynamic_shapes.",
            stacklevel=2,
        )
        kwargs["dynamic_shapes"] = False
        return export(*args, **kwargs)

    return exporter
