"""Linear layers."""

import torch

from pt2e_quant.graph.nodes import value
from pt2e_quant.layers.kind import Affine


class Linear(Affine, ops=[torch.ops.aten.linear]):
    description = "a linear layer"
    module_type = torch.nn.Linear

    @property
    def channel_axis(self) -> int:
        return value(self.node).dim() - 1
