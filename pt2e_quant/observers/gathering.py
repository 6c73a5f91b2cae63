"""Brings together what the observers of all ranks see during one calibration."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain

import torch
from torch import Tensor, nn

from pt2e_quant.base import ranks
from pt2e_quant.observers.base import Observer

_State = dict[str, Tensor]


@contextmanager
def gathering(model: nn.Module) -> Iterator[None]:
    """Run batches in here. The model is in eval mode meanwhile, and ends with the statistics of all ranks' batches."""
    with ExitStack() as stack:
        stack.callback(model.train, model.training)
        model.eval()
        observers = [stack.enter_context(each.calibrating()) for each in model.modules() if isinstance(each, Observer)]
        if ranks.count() > 1:
            stack.enter_context(_across_ranks(observers, next(chain(model.parameters(), model.buffers())).device))
        yield


@contextmanager
def _across_ranks(observers: list[Observer], device: torch.device) -> Iterator[None]:
    """What the ranks already have in common, as after an earlier calibration, must be counted only once."""
    for observer in observers:
        copy.deepcopy(observer).merge(observer)  # refuses, before any work is done, if it cannot merge
    earlier = [_state(observer) for observer in observers]
    for observer in observers:
        observer.reset()
    try:
        yield
    except BaseException:
        for observer, state in zip(observers, earlier, strict=True):
            _merge(observer, [state], device)
        raise
    for observer, state in zip(observers, earlier, strict=True):
        before, seen = zip(*ranks.gathered((state, _state(observer))), strict=True)
        distinct = [each for rank, each in enumerate(before) if not any(_equal(each, b) for b in before[:rank])]
        observer.reset()
        _merge(observer, [*distinct, *seen], device)  # in the same order everywhere, so that sums round alike


def _state(observer: Observer) -> _State:
    return {name: tensor.to("cpu", copy=True) for name, tensor in observer.state_dict().items()}


def _equal(a: _State, b: _State) -> bool:
    return all(torch.equal(a[name], b[name]) for name in a)


def _merge(observer: Observer, states: list[_State], device: torch.device) -> None:
    other = copy.deepcopy(observer.cpu())
    for state in states:
        other.load_state_dict(state)
        observer.merge(other)
    observer.to(device)
