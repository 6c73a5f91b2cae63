"""Runs a float graph forward and backward, to learn how its outputs depend on the values within it."""

from collections.abc import Sequence
from contextlib import closing, suppress
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from pt2e_quant.algorithms.statistics.store import Store
from pt2e_quant.base.torch_internals import pytree
from pt2e_quant.flow.simulation import Simulation, Values
from pt2e_quant.graph import regions
from pt2e_quant.graph.nodes import attribute


class Differentiating(Simulation):
    """Takes the gradient of a random projection of the outputs. Subclasses `watch` the tensors that they care for.

    No gradient reaches the bodies of control flow, or passes through them.
    """

    def __init__(self, model: GraphModule) -> None:
        super().__init__(model)
        self.generator = torch.Generator().manual_seed(0)
        stored = (attribute(node) for node in model.graph.find_nodes(op="get_attr"))
        self._weights = {each.untyped_storage().data_ptr() for each in stored if isinstance(each, Tensor)}

    def differentiate(self, inputs: list[Any], given: Sequence[Tensor | None] | None = None) -> list[Tensor]:
        """Run one batch, with what the backward pass needs in a store. Return the outputs that have a gradient.

        The outputs' gradients may be `given`, in place of random ones.
        """
        self._anchor, outputs = torch.zeros((), requires_grad=True), []
        saving = torch.autograd.graph.saved_tensors_hooks(self.save, self.load)
        # Some ops have no gradient. An error of any other kind also shows when the model runs without one.
        with closing(Store(share=0.625)) as self._saved, saving, torch.enable_grad(), suppress(RuntimeError):
            results = dict(enumerate(pytree.tree_leaves(self(inputs))))
            results = {place: y for place, y in results.items() if isinstance(y, Tensor) and y.requires_grad}
            outputs = list(results.values())
            seeds = [self.gradient_for(y) if given is None else given[place] for place, y in results.items()]
            seeds = [
                torch.zeros_like(y) if seed is None else seed.to(y) for y, seed in zip(outputs, seeds, strict=True)
            ]
            torch.autograd.grad(outputs, self._anchor, seeds)
        self.constants.clear()
        self.state = {name: buffer.detach() for name, buffer in self.state.items()}
        return [y.detach() for y in outputs]

    def gradient_for(self, output: Tensor) -> Tensor:
        return torch.randn(output.shape, generator=self.generator).sign_()

    def compute(self, node: Node, args: Any, kwargs: Any) -> Any:
        with torch.set_grad_enabled(torch.is_grad_enabled() and not regions.bodies(node)):
            return super().compute(node, args, kwargs)

    def read(self, values: Values, node: Node) -> Any:
        found = super().read(values, node)
        return found.clone() if isinstance(found, Tensor) and found.is_inference() else found  # or it has no gradient

    def watch(self, x: Tensor, receive: Any) -> Tensor:
        """Return a tensor to go on with in place of `x`. `receive` is called with its gradient, if it gets one."""
        if not torch.is_grad_enabled():
            return x
        watched = x.view_as(x) if x.requires_grad else x + self._anchor
        watched.register_hook(lambda gradient: None if gradient is None else receive(gradient))
        return watched

    def save(self, tensor: Tensor) -> Tensor | int:
        if tensor.untyped_storage().data_ptr() in self._weights:
            return tensor
        self._saved.append(tensor.detach())
        return len(self._saved) - 1

    def load(self, saved: Tensor | int) -> Tensor:
        return saved if isinstance(saved, Tensor) else self._saved[saved]
