"""Latency and error of whole models."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from pt2e_quant.batches import Call
from pt2e_quant.errors import QuantizationError
from pt2e_quant.reporting.errors import Noise
from pt2e_quant.reporting.layer_times import seconds_of
from pt2e_quant.torch_internals import pytree

_ROUNDS, _SECONDS, _PAUSE = 5, 0.2, 0.1


def latencies(runners: Mapping[str, Callable[..., Any]], call: Call, seconds: float | None = None) -> dict[str, float]:
    """Return median milliseconds. The runners take turns, so that whatever else loads the machine slows them all."""
    taken: dict[str, list[float]] = {name: [] for name in runners}
    for _ in range(_ROUNDS):
        for name, run in runners.items():
            time.sleep(_PAUSE)  # lets the threads of the runtime before stop spinning
            call.on(run)
            end = time.perf_counter() + (seconds or _SECONDS)
            while time.perf_counter() < end:
                taken[name].append(seconds_of(partial(call.on, run))[0])
    return {name: 1e3 * statistics.median(each) for name, each in taken.items()}


def sqnr(model: Callable[..., Any], reference: Callable[..., Any], batches: Sequence[Call]) -> float:
    """Compare the float outputs, in dB."""
    noise = Noise()
    for call in batches:
        for actual, exact in zip(*(pytree.tree_leaves(call.on(each)) for each in (model, reference)), strict=True):
            if isinstance(exact, Tensor) and exact.is_floating_point():
                if actual.shape != exact.shape:
                    raise QuantizationError(
                        f"An output has shape {list(actual.shape)}, but {list(exact.shape)} in float."
                    )
                noise.add(actual.cpu(), exact.cpu())
    return noise.sqnr
