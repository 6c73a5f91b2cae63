"""Quantizing activations to int8 or fp8 e4m3."""

from typing import Any

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from pt2e_quant.base.errors import QuantizationError
from pt2e_quant.kernels.cuda.bands import Band
from pt2e_quant.kernels.cuda.device.quantize import quantize_dynamic_kernel, quantize_static_kernel, ranges_kernel
from pt2e_quant.kernels.cuda.launching import define, example, overlap, rows_of, running_on, wrap_triton
from pt2e_quant.kernels.cuda.library import PROLOGUE_SCHEMA, Prologue
from pt2e_quant.kernels.cuda.ops.inputs import apply_prologue, inputs_of

_BLOCK = 4096  # values to a program
_LONGEST_ROW = 16384  # that one program holds in registers
_MOST_PARTS = 256


def quantize_static(x: Tensor, rounding: Tensor, dtype: torch.dtype) -> Tensor:
    """`rounding` is from `packing.rounding`."""
    codes, fp8 = _codes(x, rounding, dtype), _is_fp8(dtype)
    with running_on(x, rounding, fp8=fp8):
        if example(x.numel()):
            grid = ((x.numel() + _BLOCK - 1) // _BLOCK,)
            wrap_triton(quantize_static_kernel)[grid](x.contiguous(), rounding, codes, x.numel(), fp8, _BLOCK)
    return codes


def quantize_dynamic(
    x: Tensor, dtype: torch.dtype, symmetric: bool, group: int, *prologue: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """Return codes, and [..., groups] scales and zero points. `group` is a power of two, or 0 for whole rows."""
    (codes, scales, zeros), fp8 = _codes_and_qparams(x, dtype, symmetric, group), _is_fp8(dtype)
    inputs, rows, width = inputs_of(x, Prologue(*prologue)), rows_of(x), x.shape[-1]
    fits = isinstance(width, int) and width <= _LONGEST_ROW
    block = max(next_power_of_2(width) if fits else _BLOCK, group, 16)
    each, ranges, parts = max(_BLOCK // block, 1), None, 0
    with running_on(x, *prologue, fp8=fp8) as card:
        if not example(codes.numel()):
            return codes, scales.fill_(1), zeros.zero_()
        if not fits and not group:
            inputs = apply_prologue(inputs, Band(rows, rows, example(rows)), card)
            parts = min(next_power_of_2(cdiv(example(width), _BLOCK)), _MOST_PARTS)
            ranges = x.new_empty(rows * 2 * parts, dtype=torch.float32)
            wrap_triton(ranges_kernel)[(rows * parts,)](
                inputs.x, ranges, width, inputs.x_stride, parts, _BLOCK, **overlap(x, card)
            )
        wrap_triton(quantize_dynamic_kernel)[((rows + each - 1) // each * ((width + block - 1) // block),)](
            **inputs._asdict(), ranges=ranges, codes=codes, scales=scales, zeros=zeros, M=rows, K=width,
            GROUP=group, FP8=fp8, SYMMETRIC=symmetric or fp8, ROWS=each, BLOCK=block, PARTS=parts,
            **overlap(x, card), num_warps=max(block // 1024, 4),
        )  # fmt: skip
    return codes, scales, zeros


def _is_fp8(dtype: torch.dtype) -> bool:
    if dtype not in (torch.int8, torch.float8_e4m3fn):
        raise QuantizationError(f"The CUDA kernels cannot quantize to {dtype}. Use int8 or fp8_e4m3.")
    return dtype == torch.float8_e4m3fn


def _codes(x: Tensor, rounding: Tensor, dtype: torch.dtype) -> Tensor:
    return x.new_empty(x.shape, dtype=dtype)


def _codes_and_qparams(
    x: Tensor, dtype: torch.dtype, symmetric: bool, group: int, *prologue: Any
) -> tuple[Tensor, Tensor, Tensor]:
    grid = [*x.shape[:-1], (x.shape[-1] + group - 1) // group if group else 1]
    scales, zeros = x.new_empty(grid, dtype=torch.float32), x.new_empty(grid, dtype=torch.int32)
    return x.new_empty(x.shape, dtype=dtype), scales, zeros


define(quantize_static, "(Tensor x, Tensor rounding, ScalarType dtype) -> Tensor", _codes)
define(
    quantize_dynamic,
    f"(Tensor x, ScalarType dtype, bool symmetric, int group, {PROLOGUE_SCHEMA}) -> (Tensor, Tensor, Tensor)",
    _codes_and_qparams,
)
