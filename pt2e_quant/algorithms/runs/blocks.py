"""Cuts a graph into blocks, and takes all batches through them in turn."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from pt2e_quant.algorithms.algorithm import Algorithm
from pt2e_quant.algorithms.fitting.block import Block
from pt2e_quant.algorithms.fitting.layer import Layer, apply_changes, changes, row_weights
from pt2e_quant.algorithms.runs.checkpoint import Checkpoint, Tensors
from pt2e_quant.algorithms.runs.sweep import Float, fittable_weights
from pt2e_quant.algorithms.statistics.data import Data
from pt2e_quant.algorithms.statistics.noise import Weighting
from pt2e_quant.algorithms.statistics.store import Store
from pt2e_quant.base import ranks
from pt2e_quant.base.torch_internals import pytree
from pt2e_quant.flow.batches import copied, progress
from pt2e_quant.flow.simulation import Rounding, Simulation, is_constant, observer_at
from pt2e_quant.graph.nodes import is_float, value
from pt2e_quant.observers import Observer
from pt2e_quant.observers.base import is_ordinary

_FEWEST_WEIGHTS = 5  # more than attention alone has


class Blocks:
    """Aims at the model as it is now, whatever happens to its weights before `fit`."""

    def __init__(self, model: GraphModule, data: Data) -> None:
        self._model, self._data = model, data
        self._float, self._weights = Float(model), fittable_weights(model)

    def fit(self, methods: Sequence[Algorithm], checkpoint: Checkpoint) -> None:
        placeholders = self._model.graph.find_nodes(op="placeholder")
        with closing(Store(share=0.625)) as self._values:  # for each batch, the float and the quantized model's
            for both in zip(self._data.in_float(), self._data, strict=True):
                self._values.append([dict(zip(placeholders, inputs, strict=True)) for inputs in both])
            for nodes in progress(list(_cut(self._model, self._weights)), "Fitting", "block"):
                weights = [weight for weight in self._weights if set(weight.users) <= set(nodes)]
                self._advance(0, self._float, nodes)
                found = checkpoint.step(partial(self._fitted, methods, nodes, weights))
                for place, weight in enumerate(weights):
                    own = {name: each for name, each in found.items() if name.startswith(f"{place} ")}
                    apply_changes(weight, {name.partition(" ")[2]: each for name, each in own.items()})
                self._advance(1, Rounding(self._model), nodes)

    def _advance(self, side: int, simulation: Simulation, nodes: list[Node]) -> None:
        for index, both in enumerate(self._values):
            simulation.run(nodes, both[side])
            simulation.detach(both[side])
            self._values[index] = both

    def _fitted(self, methods: Sequence[Algorithm], nodes: list[Node], weights: list[Node]) -> Tensors:
        layers = {Layer(weight, None): weight for weight in weights}
        simulation, gradients = _Trial(self._model), self._data.gradients()
        is_last = nodes[-1].op == "output"
        ends = pytree.tree_leaves(nodes[-1].args) if is_last else nodes[-1:]
        weighting = Weighting(self._data) if is_last else None

        def error(tried: Mapping[Layer, Tensor], batch: int) -> Tensor:
            if not len(self._values):
                return torch.zeros(())
            wanted, values = self._values[batch := batch % len(self._values)]
            values = copied(values)
            simulation.constants.update(
                {layers[layer]: each.to(value(layers[layer]).dtype) for layer, each in tried.items()}
            )
            simulation.run(nodes, values)
            pairs = [(values[end], wanted[end]) if is_float(end) and end in wanted else None for end in ends]
            if weighting and gradients[batch] is not None:
                errors = weighting([pair and pair[0] - pair[1] for pair in pairs], gradients[batch])
            else:
                errors = [_tamed_error(*pair) for pair in pairs if pair and pair[0].shape == pair[1].shape]
            return sum((each.square().sum() for each in errors), torch.zeros(()))

        block = Block(list(layers), max(ranks.gathered(len(self._values))), error)
        for method in methods if layers else ():
            method.fit_block(block)
        return {f"{place} {name}": each for place, layer in enumerate(layers) for name, each in changes(layer).items()}


class _Trial(Rounding):
    """Lets gradients pass the rounding of activations."""

    def observe(self, node: Node, observer: Observer, x: Tensor) -> Tensor:
        rounded = super().observe(node, observer, x.detach())
        return rounded + (x - x.detach()) if x.requires_grad else rounded


def _tamed_error(actual: Tensor, wanted: Tensor) -> Tensor:
    ordinary = is_ordinary(wanted)
    errors, rows = (
        torch.atleast_2d(each.float().where(ordinary, 0)).flatten(0, -2) for each in (actual - wanted, wanted)
    )
    return errors * row_weights(rows) if errors.numel() else errors


def _cut(model: GraphModule, weights: list[Node]) -> Iterator[list[Node]]:
    """A block ends at the last place before a layer where just one tensor depends on the weights so far."""
    nodes = [node for node in model.graph.nodes if node.op != "placeholder" and not is_constant(node)]
    layers = {user for weight in weights for user in weight.users}
    live: set[Node] = set()
    start = end = count = counted = 0
    for place, node in enumerate(nodes):
        if node in layers and counted >= _FEWEST_WEIGHTS:
            yield nodes[start:end]
            start, count, counted = end, count - counted, 0
        count += node in layers
        if node in layers or (is_float(node) and not live.isdisjoint(node.all_input_nodes)):
            live.add(node)
        live = {each for each in live if each.users and max(each.users) > node}
        if live == {node} and is_float(node) and not observer_at(node):
            end, counted = place + 1, count
    yield nodes[start:]
