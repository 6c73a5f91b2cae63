"""A QTensor's dynamic activations, for where no kernel rounds them."""

from torch import Tensor

from pt2e_quant.kernels.x86 import grouped
from pt2e_quant.numerics import affine, blocks
from pt2e_quant.numerics.formats import as_format
from pt2e_quant.qtensor.layouts import Description
from pt2e_quant.specs import Encoding
from pt2e_quant.specs.presets import GROUPED_INPUTS


def input_encoding(description: Description) -> Encoding | None:
    if description.activations is None:
        return None
    if description.activations == "int8" and grouped.scales_blocks(description.format):
        return GROUPED_INPUTS.encoding
    format = as_format(description.activations)
    return Encoding(format, (1, -1), symmetric=not format.is_integer, dynamic=True)


def rounded(rows: Tensor, encoding: Encoding | None) -> Tensor:
    if encoding is None:
        return rows
    format, block = encoding.format, blocks.resolve(encoding.block, rows.dim())
    qparams = affine.choose_dynamic_qparams(rows, block, format, symmetric=encoding.symmetric)
    return affine.dequantize(affine.quantize(rows, qparams, format, block), qparams, format, block)
