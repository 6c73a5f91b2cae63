"""Rotations, as in QuaRot: they spread the outliers of a few channels over all of them."""

from dataclasses import dataclass

from torch import Tensor
from torch.fx import GraphModule

from pt2e_quant.algorithms.algorithm import Algorithm
from pt2e_quant.algorithms.smoothquant import SmoothQuant
from pt2e_quant.algorithms.transforms.channels import Channels
from pt2e_quant.algorithms.transforms.rotations import fold_rotations, rotate_on_each_call
from pt2e_quant.graph.nodes import graphs

_SMOOTHING = SmoothQuant(0.65)


@dataclass(frozen=True)
class Rotate(Algorithm):
    """Rotates residual streams and the values of attention, and folds that into the weights.

    `online` gives the other quantized inputs of linear layers a Hadamard transform on each call. By default, only
    those with a static scale get one. They are smoothed first, because no rotation shrinks a token that is huge.
    """

    online: bool | None = None
    needs_data = False

    def rescale(self, channels: Channels) -> Tensor | None:
        return _SMOOTHING.rescale(channels) if channels.is_static else None

    def transform(self, model: GraphModule) -> None:
        for module in list(graphs(model)):
            fold_rotations(module)
            if self.online is not False:
                rotate_on_each_call(module, only_static=self.online is None)
