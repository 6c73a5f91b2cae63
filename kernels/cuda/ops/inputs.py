"""An op's input as rows that kernels read in place, with what they do to it first."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import next_power_of_2

from pt2e_quant.base.errors import QuantizationError
from pt2e_quant.base.torch_internals import is_fake
from pt2e_quant.kernels.cuda.bands import Band
from pt2e_quant.kernels.cuda.cards import Card
from pt2e_quant.kernels.cuda.device.prologue import prologue_kernel
from pt2e_quant.kernels.cuda.launching import example, overlap, rows_of, wrap_triton
from pt2e_quant.kernels.cuda.library import Prologue

_BLOCK = 4096  # values to a program


class Inputs(NamedTuple):
    """The fields are the kernels' arguments of the same names."""

    x: Tensor
    x_stride: Any
    factor: Tensor | None = None
    factor_stride: Any = 0
    PROLOGUE: str = "none"
    EPSILON: float = 0.0


def inputs_of(x: Tensor, prologue: Prologue) -> Inputs:
    name, factor, epsilon = prologue
    if x.dtype not in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
        raise QuantizationError(f"The kernels take floats, but got {x.dtype}. Convert the input first.")
    if factor is None:
        return Inputs(*_rows(x), None, 0, name, epsilon)
    is_vector = name in ("rms_norm", "scale")
    if [example(size) for size in factor.shape] != [example(size) for size in x.shape[-1 if is_vector else 0 :]]:
        raise QuantizationError(f"A factor of {list(factor.shape)} does not fit {name!r} on {list(x.shape)}.")
    factor, stride = (factor.contiguous(), 0) if is_vector else _rows(factor)
    return Inputs(*_rows(x), factor, stride, name, epsilon)


def apply_prologue(inputs: Inputs, band: Band, card: Card) -> Inputs:
    """Run the prologue, if any, in a kernel of its own, and return contiguous rows."""
    x, width = inputs.x, inputs.x.shape[1]
    if inputs.PROLOGUE == "none":
        return Inputs(x.contiguous(), width)
    out, block = x.new_empty(band.most, width), min(next_power_of_2(example(width)), _BLOCK)
    wrap_triton(prologue_kernel)[(band.rows, (width + block - 1) // block)](
        **inputs._asdict(), out=out, K=width, BLOCK=block, **overlap(x, card), num_warps=8
    )
    return Inputs(out, width)


def _rows(x: Tensor) -> tuple[Tensor, Any]:
    rows = x.reshape(rows_of(x), x.shape[-1])
    # Inductor keeps only the order of a kernel's strides, so a traced kernel cannot be told a slice's.
    return (rows.contiguous(), x.shape[-1]) if is_fake(x) or rows.stride(1) != 1 else (rows, rows.stride(0))
