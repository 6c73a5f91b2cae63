"""Copies of values that come from buffers, for a backward pass that runs after those buffers have changed."""

import torch
from torch import Tensor


def snapshot(tensor: Tensor) -> Tensor:
    """Inductor would drop a plain clone, and compute the values again from the changed buffers."""
    return _opaque_clone(tensor) if torch.compiler.is_compiling() else tensor.clone()


@torch.library.custom_op("pt2e_quant::opaque_clone", mutates_args=())
def _opaque_clone(tensor: Tensor) -> Tensor:
    return tensor.clone()


_opaque_clone.register_fake(lambda tensor: tensor.clone())
