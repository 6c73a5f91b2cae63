"""Measures what each width of each layer's weights would cost a model's outputs."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from pt2e_quant.algorithms.runs.sweep import fittable_weights
from pt2e_quant.algorithms.statistics.data import stored
from pt2e_quant.algorithms.statistics.gradients import Differentiating
from pt2e_quant.flow.batches import Batch, progress
from pt2e_quant.flow.simulation import qparams_for
from pt2e_quant.graph.nodes import attribute, layer_name, operand
from pt2e_quant.layers.kind import Gemm
from pt2e_quant.numerics import affine, blocks
from pt2e_quant.observers import MinMaxObserver, Observer
from pt2e_quant.specs import QuantizationSpec

PROBED_BITS = 4
Seed = Callable[[Tensor, int], Tensor]  # takes an output and a batch's number, and returns a gradient for that output


class Costs(NamedTuple):
    """Of one weight."""

    names: tuple[str, ...]  # of the layers that read it
    size: int
    errors: Mapping[int, float]  # by the number of bits


def costs_of(
    prepared: GraphModule,
    batches: Iterable[Batch],
    specs: Mapping[int, QuantizationSpec],
    seed: Seed | None = None,
) -> list[Costs]:
    """Weigh each 4-bit matrix's squared rounding errors by its squared gradients: the Fisher information's diagonal.

    A matrix that no gradient reaches cannot be judged, and so keeps its width.
    """
    weights = [
        node
        for node in fittable_weights(prepared)
        if attribute(node).encoding.format.bits == PROBED_BITS and all(map(Gemm.of, node.users))
    ]
    if not weights:
        return []
    fisher = _Fisher(prepared, weights, seed)
    with torch.inference_mode(False), torch.no_grad(), stored(prepared, batches) as data:
        for inputs, given in zip(progress(data, "Taking gradients", "batch"), data.gradients(), strict=True):
            if given is not None or seed or data.excerpts is None:
                fisher.differentiate(inputs, given)
        return [_costs(node, fisher.squares.pop(node, None), specs) for node in weights]


def _costs(node: Node, squares: Tensor | None, specs: Mapping[int, QuantizationSpec]) -> Costs:
    weight, errors = attribute(operand(node)).float(), {PROBED_BITS: 0.0}
    if squares is not None and squares.any():
        # A layer sees its weights as matrices whose rows are summed, however it stores them.
        weight, squares = (
            Gemm.at(next(iter(node.users))).as_matrices(each).flatten(0, 1) for each in (weight, squares)
        )
        errors = {
            bits: float((_rounding_error(weight, spec).square_() * squares).sum()) for bits, spec in specs.items()
        }
    return Costs(tuple(dict.fromkeys(map(layer_name, node.users))), weight.numel(), errors)


def _rounding_error(weight: Tensor, spec: QuantizationSpec) -> Tensor:
    qparams = qparams_for((spec.observer or MinMaxObserver)(spec.encoding), weight)
    arguments = qparams, spec.format, blocks.resolve(spec.block, weight.dim(), weight=True)
    return affine.dequantize(affine.quantize(weight, *arguments), *arguments) - weight


class _Fisher(Differentiating):
    def __init__(self, model: GraphModule, weights: Sequence[Node], seed: Seed | None) -> None:
        super().__init__(model)
        self._watched, self._seed, self._batches = set(weights), seed, 0
        self.squares: dict[Node, Tensor] = {}

    def observe(self, node: Node, observer: Observer, x: Tensor) -> Tensor:
        return self.watch(x, partial(self._add, node)) if node in self._watched else x

    def gradient_for(self, output: Tensor) -> Tensor:
        self._batches += 1
        return self._seed(output.detach(), self._batches) if self._seed else super().gradient_for(output)

    def _add(self, node: Node, gradient: Tensor) -> None:
        self.squares[node] = gradient.float().square().nan_to_num_(0, 0, 0).add_(self.squares.get(node, 0))
