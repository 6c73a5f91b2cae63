"""Stacks of experts, and the op that a normalized graph has for one.

`expert_linear(input [pairs, inputs], weight [count × outputs, inputs], experts [pairs], count)` multiplies each row
by its own expert's matrix, and gives zeros for a number outside [0, count). The stack is one matrix, so every spec,
observer and packing of a linear layer's weight serves it.

The op is a composite. Autograd sees through it, and a runtime that does not know it gets ATen ops in its place.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from pt2e_quant.base.torch_internals import is_fake
from pt2e_quant.graph.nodes import arguments, operand
from pt2e_quant.layers.kind import Gemm


def can_read(experts: Tensor) -> bool:
    """Say whether the host may look at the numbers, which it may not while a graph is traced or captured."""
    return not (is_fake(experts) or experts.is_meta or (experts.is_cuda and torch.cuda.is_current_stream_capturing()))


def by_expert(
    x: Tensor, experts: Tensor, count: int, outputs: int, multiply: Callable[[Tensor, int], Tensor]
) -> Tensor:
    """Call `multiply(rows, expert)` once for each expert that has rows."""
    numbers, order = experts.sort()
    chosen, lengths = (each.tolist() for each in numbers.unique_consecutive(return_counts=True))
    parts = [
        multiply(rows, expert) if 0 <= expert < count else x.new_zeros(len(rows), outputs)
        for expert, rows in zip(chosen, x[order].split(lengths) if lengths else (), strict=True)
    ]
    return torch.cat(parts)[order.argsort()] if parts else x.new_zeros(0, outputs)


def own_outputs(of_all: Tensor, experts: Tensor, count: int) -> Tensor:
    """Pick each row's expert from [pairs, count × outputs]."""
    each = of_all.unflatten(1, (count, -1))
    index = experts.clamp(0, count - 1).long()[:, None, None].expand(-1, 1, each.shape[2])
    return _zero_if_unknown(each.gather(1, index).squeeze(1), experts, count)


def _zero_if_unknown(y: Tensor, experts: Tensor, count: int) -> Tensor:
    return y.masked_fill(((experts < 0) | (experts >= count))[:, None], 0)


def _expert_linear(input: Tensor, weight: Tensor, experts: Tensor, count: int) -> Tensor:
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    stack = weight.unflatten(0, (count, -1))
    if can_read(experts):
        matrices = stack.unbind()
        return by_expert(input, experts, count, stack.shape[1], lambda rows, expert: F.linear(rows, matrices[expert]))
    if statically_known_true(input.shape[0] <= count):  # copying the chosen matrices costs less than reading all
        chosen = stack.index_select(0, experts.clamp(0, count - 1))
        return _zero_if_unknown(torch.bmm(chosen, input[..., None]).squeeze(2), experts, count)
    return own_outputs(F.linear(input, weight), experts, count)


torch.library.define("pt2e_quant::expert_linear", "(Tensor input, Tensor weight, Tensor experts, int count) -> Tensor")
torch.library.impl("pt2e_quant::expert_linear", "CompositeImplicitAutograd", _expert_linear)
expert_linear = torch.ops.pt2e_quant.expert_linear


class Experts(Gemm, ops=[expert_linear]):
    description = "a stack of experts"

    @property
    def groups(self) -> int:
        return int(arguments(self.node)["count"])

    @property
    def routes(self) -> Node:
        return operand(self.node, 2)
