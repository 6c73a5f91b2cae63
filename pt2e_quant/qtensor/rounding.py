"""Dynamic activations for a kernel that takes only floats."""

from torch import Tensor

from pt2e_quant.numerics import affine
from pt2e_quant.numerics.formats import as_format


def rounded_per_token(rows: Tensor, format_name: str) -> Tensor:
    format, block = as_format(format_name), (*[1] * (rows.dim() - 1), -1)
    qparams = affine.choose_dynamic_qparams(rows, block, format, symmetric=False)
    return affine.dequantize(affine.quantize(rows, qparams, format, block), qparams, format, block)
