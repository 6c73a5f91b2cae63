"""LSTMs, GRUs and plain recurrent layers."""

import math

import torch
from torch.fx import Node

from pt2e_quant.graph.nodes import arguments, elements, shape, value
from pt2e_quant.layers.kind import Kind

aten = torch.ops.aten


class Recurrent(Kind, ops=[aten.lstm, aten.gru, aten.rnn_tanh, aten.rnn_relu]):
    description = "a recurrent layer"
    multiplies_codes = False  # its hidden state is never quantized

    @property
    def parameters(self) -> list[Node]:
        return list(arguments(self.node)["params"])

    @property
    def weights(self) -> list[Node]:
        return [parameter for parameter in self.parameters if value(parameter).dim() == 2]

    @property
    def multiply_adds(self) -> int:
        return math.prod(shape(self.inputs[0])[:-1]) * sum(map(elements, self.weights))
