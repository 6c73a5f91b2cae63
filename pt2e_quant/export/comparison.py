"""Decides whether a file's results are the model's, as nearly as the model's own rounding allows."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter

from pt2e_quant.base.torch_internals import pytree
from pt2e_quant.export.rounding import Rerounding
from pt2e_quant.flow.batches import copied
from pt2e_quant.graph import devices
from pt2e_quant.graph.modules import editable_copy, written_buffers
from pt2e_quant.graph.nodes import graphs
from pt2e_quant.qdq.write import use_own_token_scales

Results = list[list[Tensor]]  # the outputs of each call

_TRIALS = 16  # at most: a good file needs none or one
_MARGIN = 1.25
_NEGLIGIBLE = 1e-3  # of an output's size
_MASK = 1e9  # values from here on would drown the others


class Distance(NamedTuple):
    """How far an output is from the model's."""

    rms: float  # both as a share of the output's own RMS
    peak: float
    unequal: int  # among integers, masks, and values that are not finite
    resized: int  # how many more or fewer elements there are, along all axes

    @classmethod
    def between(cls, actual: Tensor, expected: Tensor) -> "Distance":
        if actual.dim() != expected.dim():
            return cls(0, 0, 0, abs(actual.dim() - expected.dim()))
        resized = sum(abs(m - n) for m, n in zip(actual.shape, expected.shape, strict=True))
        common = tuple(slice(size) for size in map(min, actual.shape, expected.shape))
        actual, expected = actual[common], expected[common]
        if not expected.is_floating_point():
            return cls(0, 0, int((actual != expected).sum()), resized)
        actual, expected, largest = actual.double(), expected.double(), min(_MASK, torch.finfo(expected.dtype).max)
        ordinary = (expected.abs() < largest) & actual.isfinite()
        unequal = int((~actual[~ordinary].isclose(expected[~ordinary], rtol=0.01, equal_nan=True)).sum())
        error = (actual - expected)[ordinary].abs()
        if not error.any():
            return cls(0, 0, unequal, resized)
        size = float(expected[ordinary].square().mean().sqrt()) or 1.0
        return cls(float(error.square().mean().sqrt()) / size, float(error.max()) / size, unequal, resized)

    def excess_over(self, allowed: "Distance") -> str | None:
        rms, peak, unequal, resized = (own > _MARGIN * limit for own, limit in zip(self, allowed, strict=True))
        if resized:
            return "has another shape"
        if unequal:
            return f"has {self.unequal} wrong values, where rounding explains {allowed.unequal}"
        if rms:
            return f"has an SQNR of {_decibels(self.rms)}, where rounding explains {_decibels(allowed.rms)}"
        if peak:
            return f"has values that are off by {self.peak / allowed.peak:.1f} times what rounding explains"
        return None


class Difference(NamedTuple):
    call: int
    text: str


class Reference:
    """A model's results on some inputs. It runs on copies of the inputs and of its state."""

    def __init__(self, model: GraphModule, inputs: Sequence[Any]) -> None:
        self.model, self.inputs, self.calls = model, inputs, 1
        self._exact = editable_copy(model)
        for inner in graphs(self._exact):
            use_own_token_scales(inner)  # as the runtimes do
            inner.recompile()
        self.results = self._run(Interpreter)
        if written_buffers(model):  # only a second call shows that state is kept
            with suppress(RuntimeError, IndexError):  # a cache may have no room for it
                self.calls = 2
                self.results = self._run(Interpreter)
            self.calls = len(self.results)

    def results_of(self, run: Callable[..., Any]) -> Results:
        """Call something that takes flat inputs, as often as the model was called."""
        return [_tensors(run(*copied(self.inputs))) for _ in range(self.calls)]

    def difference(self, results: Results) -> Difference | None:
        """Describe the first output that is farther from the model's than a run with other roundings gets."""
        if len(results[0]) != len(self.results[0]):
            return Difference(0, f"it has {len(results[0])} outputs, and the model {len(self.results[0])}")
        found = self._distances(results)
        allowed = dict.fromkeys(found, Distance(_NEGLIGIBLE, _NEGLIGIBLE, 0, 0))
        for seed in range(_TRIALS + 1):
            excesses = {key: text for key in found if (text := found[key].excess_over(allowed[key]))}
            if not excesses:
                return None
            with suppress(RuntimeError, IndexError):  # other roundings may break what the model asserts
                for key, distance in self._distances(self._run(Rerounding, seed)).items() if seed < _TRIALS else ():
                    allowed[key] = Distance._make(map(max, allowed[key], distance))
        (call, output), text = next(iter(excesses.items()))
        return Difference(call, f"output {output}{' of a second call' * call} {text}")

    def _distances(self, results: Results) -> dict[tuple[int, int], Distance]:
        return {
            (call, output): Distance.between(actual, self.results[call][output])
            for call, outputs in enumerate(results)
            for output, actual in enumerate(outputs)
        }

    def _run(self, interpreter: Callable[[GraphModule], Interpreter], seed: int = 0) -> Results:
        device = devices.home_of(self.model)
        with torch.no_grad(), torch.random.fork_rng([device] if device.type == "cuda" else []):
            torch.default_generator.manual_seed(seed)
            running = interpreter(editable_copy(self._exact) if written_buffers(self.model) else self._exact)
            return self.results_of(lambda *inputs: running.run(*inputs, enable_io_processing=False))


def _tensors(outputs: Any) -> list[Tensor]:
    """Runtimes differ in whether a number comes back as a tensor, and in whether None comes back at all."""
    leaves = (each for each in pytree.tree_leaves(outputs) if isinstance(each, Tensor | int | float))
    tensors = (torch.as_tensor(each).detach().to("cpu", copy=True) for each in leaves)
    return [torch.view_as_real(each) if each.is_complex() else each for each in tensors]


def _decibels(share: float) -> str:
    return f"{-20 * math.log10(share):.0f} dB"
