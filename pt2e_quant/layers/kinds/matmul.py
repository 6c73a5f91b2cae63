"""Products of activations, alone or within attention. They have no weights."""

import math

from torch.fx import Node

from pt2e_quant.graph import ops
from pt2e_quant.graph.nodes import elements, operand, shape
from pt2e_quant.layers.kind import Kind


class MatMul(Kind, ops=ops.MATMUL):
    description = "a product of two activations"

    @property
    def inputs(self) -> list[Node]:
        return [operand(self.node), operand(self.node, 1)]

    @property
    def weights(self) -> list[Node]:
        return []

    @property
    def multiply_adds(self) -> int:
        return elements(self.node) * shape(self.inputs[0])[-1]


class Attention(MatMul, ops=ops.ATTENTION):
    @property
    def multiply_adds(self) -> int:
        query, key, values = map(shape, self.node.args[:3])
        return math.prod(query[:-1]) * key[-2] * (key[-1] + values[-1])
