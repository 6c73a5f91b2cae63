"""Feeding batches to a model."""

import copy
import inspect
import itertools
from collections import UserDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.fx import Graph, GraphModule
from tqdm.auto import tqdm

from pt2e_quant.base import ranks
from pt2e_quant.base.errors import QuantizationError
from pt2e_quant.base.torch_internals import call_signature, pytree, set_call_signature

Item = TypeVar("Item")
Batch = Tensor | Sequence[Any] | Mapping[str, Any]

_EMPTY = "The calibration data is empty. Pass at least one batch; an iterator can be used only once."


class Call(NamedTuple):
    """A batch as arguments."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @classmethod
    def of(cls, batch: Batch) -> "Call":
        return batch if isinstance(batch, cls) else cls(*_with_plain_dicts(tuple(cls.as_given(batch))))

    @classmethod
    def as_given(cls, batch: Batch) -> "Call":
        if isinstance(batch, cls):
            return batch
        if isinstance(batch, Mapping):
            return cls((), dict(batch))
        if isinstance(batch, Tensor | tuple | list):
            return cls((batch,) if isinstance(batch, Tensor) else tuple(batch), {})
        raise QuantizationError(
            f"A batch is a tensor, a tuple of arguments or a dict of keywords, not a {type(batch).__name__}."
        )

    def on(self, model: Any) -> Any:
        return model(*self.args, **self.kwargs)


def _with_plain_dicts(values: Any) -> Any:
    """torch cannot see the tensors in a UserDict, such as a tokenizer returns."""
    return pytree.tree_map_only(UserDict, lambda mapping: _with_plain_dicts(dict(mapping)), values)


@contextmanager
def given_as(model: Any, batch: Batch) -> Iterator[None]:
    """While a model is called with a `Call`, let it get the UserDicts back that the batch had."""

    def like(given: Any, plain: Any) -> Any:
        if isinstance(given, UserDict):
            (given := copy.copy(given)).data = plain
            return given
        return plain

    def restore(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return pytree.tree_map(like, original, (args, kwargs))

    original = tuple(Call.as_given(batch))
    is_users = isinstance(model, nn.Module) and not isinstance(model, GraphModule)
    needs_hook = is_users and pytree.tree_any_only(UserDict, lambda _: True, original)
    with model.register_forward_pre_hook(restore, with_kwargs=True) if needs_hook else nullcontext():
        yield


@torch.no_grad()
def run_without_trace(model: nn.Module, call: Call) -> Any:
    """Call a model, and leave its buffers, its arguments and the random generator as they were."""
    buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
    with torch.random.fork_rng(devices=[]):
        return torch.func.functional_call(model, buffers, *copied(tuple(call)))


def calls(batches: Iterable[Batch], activity: str, *, may_be_empty: bool = False) -> Iterator[Call]:
    """Go through batches once."""
    _require_batches(batches)
    empty = True
    for batch in progress(batches, activity, "batch"):
        empty = False
        yield Call.of(batch)
    if empty and not may_be_empty:
        raise QuantizationError(_EMPTY)


def peek(batches: Iterable[Batch]) -> tuple[Batch, Iterable[Batch]]:
    """Return the first batch, and all of them."""
    _require_batches(batches)
    for first in (rest := iter(batches)):
        return first, itertools.chain([first], rest)
    raise QuantizationError(_EMPTY)


def _require_batches(batches: Any) -> None:
    is_iterable = hasattr(batches, "__iter__") or hasattr(batches, "__getitem__")
    if isinstance(batches, Tensor | Mapping) or not is_iterable:
        raise QuantizationError(
            f"Expected an iterable of batches, but got a {type(batches).__name__}. Put a single batch in a list."
        )


def feed(model: nn.Module, batches: Iterable[Batch], activity: str, consume: Callable[[Call], Any]) -> None:
    """Pass on each batch, and say which one it is that does not fit the model. Every rank has to call this."""
    with ranks.failing_together():
        fed = _feed(model, calls(batches, activity, may_be_empty=True), consume)
    if not any(ranks.gathered(fed)):
        raise QuantizationError(_EMPTY)


def _feed(model: nn.Module, own: Iterator[Call], consume: Callable[[Call], Any]) -> bool:
    signature, index = inspect.signature(model.forward), -1
    for index, call in enumerate(own):
        try:
            signature.bind(*call.args, **call.kwargs)
        except TypeError as error:
            raise QuantizationError(
                f"Batch {index} does not fit the model's arguments {signature}: {error}. "
                "Pass only the model's inputs, without labels."
            ) from None
        try:
            consume(call)
        except QuantizationError as error:
            raise QuantizationError(f"Batch {index}: {error}") from None
    return index >= 0


def progress(items: Iterable[Item], activity: str, unit: str, total: int | None = None) -> Iterable[Item]:
    """Show a progress bar, on a terminal."""
    return tqdm(items, desc=activity, unit=unit, total=total, disable=None, leave=False)


def copied(values: Any) -> Any:
    return pytree.tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), values)


def flattener(model: GraphModule) -> GraphModule:
    """Return a module that is called like `model`, and returns the values of its placeholders."""
    graph, signature = Graph(), call_signature(model.graph)
    assert signature is not None
    inputs = [graph.node_copy(node) for node in model.graph.find_nodes(op="placeholder")]
    graph.output(inputs)
    set_call_signature(graph, signature[0], signature[1], pytree.tree_structure([0] * len(inputs)))
    return GraphModule({}, graph)
