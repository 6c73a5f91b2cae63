"""Measures how much noise each layer's quantization puts into a model's outputs."""

import math
from collections import defaultdict
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node, map_arg

from pt2e_quant.algorithms.statistics.data import Data
from pt2e_quant.algorithms.statistics.gradients import Differentiating
from pt2e_quant.algorithms.statistics.noise import Noise, energy
from pt2e_quant.base.torch_internals import pytree
from pt2e_quant.flow.batches import progress
from pt2e_quant.flow.simulation import Rounding, is_constant, observer_at
from pt2e_quant.graph.nodes import all_nodes, layer_name
from pt2e_quant.layers import is_layer


def sensitivities(prepared: GraphModule, data: Data) -> dict[str, float]:
    """Return the noise of each quantized layer by its name, as a share of the outputs' energy.

    It is the layer's error, given the float model's input, times the outputs' gradient. Where no gradient arrives,
    the error is taken to reach the outputs as it is.
    """
    probe, signal = _Probe(prepared), 0.0
    for inputs in progress(data, "Ranking layers", "batch"):
        signal += sum(energy(y.nan_to_num(0, 0, 0)) for y in probe.differentiate(inputs))
    return {
        name: probe.projected[name] / signal if signal and name in probe.projected else probe.own[name] / len(data)
        for name in dict.fromkeys(layer_name(node) for node in all_nodes(prepared) if _is_quantized(node))
    }


def _is_quantized(node: Node) -> bool:
    return is_layer(node) and any(map(observer_at, node.all_input_nodes))


class _Probe(Differentiating):
    def __init__(self, model: GraphModule) -> None:
        super().__init__(model)
        self._rounding = Rounding(model)
        self.projected: dict[str, float] = defaultdict(float)
        self.own: dict[str, float] = defaultdict(float)

    def compute(self, node: Node, args: Any, kwargs: Any) -> Any:
        result = super().compute(node, args, kwargs)
        if not _is_quantized(node):
            return result
        (exact, *others), structure = pytree.tree_flatten(result)  # a recurrent layer's sequence comes first
        with torch.no_grad():
            sources, values = (pytree.tree_leaves(each) for each in ((node.args, node.kwargs), (args, kwargs)))
            rounded = map_arg((node.args, node.kwargs), partial(self._rounded, dict(zip(sources, values, strict=True))))
            actual = pytree.tree_leaves(super().compute(node, *rounded))[0]
            error, share = (actual.float() - exact.float()).nan_to_num(0, 0, 0), Noise().add(actual, exact).share
            self.own[layer_name(node)] += share if math.isfinite(share) else 0.0
        watched = self.watch(exact, partial(self._project, layer_name(node), self.save(error)))
        return pytree.tree_unflatten([watched, *others], structure)

    def _rounded(self, values: dict[Any, Any], source: Node) -> Any:
        if (observer := observer_at(source)) is None:
            return values[source]
        if is_constant(source):
            return self._rounding.read({}, source)
        return self._rounding.observe(source, observer, values[source])

    def _project(self, name: str, error: Tensor | int, gradient: Tensor) -> None:
        self.projected[name] += float((gradient.float() * self.load(error)).sum().nan_to_num(0, 0, 0)) ** 2
