"""Batches of constant matrices, and the op that a normalized graph has for a product with one.

`batched_linear(input [..., count, inputs], weight [count × outputs, inputs])` gives [..., count, outputs]. Like a stack
of experts, the batch is one matrix, and the op is a composite.
"""

import torch
from torch import Tensor

from pt2e_quant.graph.nodes import shape
from pt2e_quant.layers.kind import Gemm


def _batched_linear(input: Tensor, weight: Tensor) -> Tensor:
    return torch.einsum("...ci,coi->...co", input, weight.unflatten(0, (input.shape[-2], -1)))


torch.library.define("pt2e_quant::batched_linear", "(Tensor input, Tensor weight) -> Tensor")
torch.library.impl("pt2e_quant::batched_linear", "CompositeImplicitAutograd", _batched_linear)
batched_linear = torch.ops.pt2e_quant.batched_linear


class Batched(Gemm, ops=[batched_linear]):
    description = "a batch of matrices"

    @property
    def groups(self) -> int:
        return shape(self.node)[-2]

    def at_positions(self, x: Tensor) -> Tensor:
        return torch.atleast_2d(x.flatten(-2))
