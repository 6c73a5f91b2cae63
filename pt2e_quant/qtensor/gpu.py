"""QTensor weights on the CUDA kernels."""

import torch
import torch.nn.functional as F
from torch import Tensor

from pt2e_quant.kernels.cuda import Epilogue, load, packing
from pt2e_quant.numerics.affine import QParams
from pt2e_quant.qtensor import layouts
from pt2e_quant.qtensor.layouts import Description, Parts


def serves(device: torch.device) -> bool:
    return device.type == "cuda"


def layout_for(codes: Tensor, qparams: QParams, description: Description) -> str:
    """The layout of bytes holds whole bytes in the activations' format, and one scale for each row."""
    format, block = description.format, description.block
    can_hold = description.activations == format.name and format.bits == 8 and block == (1, -1)
    suits = can_hold and packing.suits_scaled_gemm(format, format, block, qparams, codes.shape[1])
    return layouts.CUDA_BYTES if suits else layouts.CUDA_LOW_BIT


def multiply(rows: Tensor, parts: Parts, description: Description) -> Tensor:
    ops, format = load(), description.format
    if description.layout == layouts.CUDA_LOW_BIT:
        packed = layouts.low_bit_arguments(parts, description)
        return ops.narrow_linear.default(rows, description.shape[1], *packed, *Epilogue())
    codes, scale, zero_point = ops.quantize_dynamic.default(rows, format.dtype, not format.is_integer, 0)
    inputs = (codes, scale, zero_point if format.is_integer else None)
    weights = (parts["weight"], parts["scales"], parts.get("weight_sums"))
    return ops.scaled_linear.default(*inputs, *weights, rows.dtype, *Epilogue())


def look_up(indices: Tensor, parts: Parts, description: Description) -> Tensor:
    if description.layout == layouts.CUDA_BYTES:
        return F.embedding(indices, parts["scales"]) * F.embedding(indices, parts["weight"]).float()
    packed = layouts.low_bit_arguments(parts, description)
    return packing.gather(packed, indices, description.shape[1], description.format)
