"""Quantizing activations to int8 or fp8 e4m3."""

import torch
from torch import Tensor
from triton import next_power_of_2

from pt2e_quant.errors import QuantizationError
from pt2e_quant.kernels.cuda.device.quantize import quantize_dynamic_kernel, quantize_static_kernel
from pt2e_quant.kernels.cuda.launching import define, example, running_on, wrap_triton

_BLOCK = 2048  # values to a program at a time


def quantize_static(x: Tensor, rounding: Tensor, dtype: torch.dtype) -> Tensor:
    """`rounding` is from `packing.rounding`."""
    codes, fp8 = _codes(x, rounding, dtype), _is_fp8(dtype)
    with running_on(x, rounding, fp8=fp8):
        if example(x.numel()):
            grid = ((x.numel() + _BLOCK - 1) // _BLOCK,)
            wrap_triton(quantize_static_kernel)[grid](x.contiguous(), rounding, codes, x.numel(), fp8, _BLOCK)
    return codes


def quantize_dynamic(x: Tensor, dtype: torch.dtype, symmetric: bool, group: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return codes, and [..., groups] scales and zero points. `group` is a power of two, or 0 for whole rows."""
    (codes, scales, zeros), fp8 = _codes_and_qparams(x, dtype, symmetric, group), _is_fp8(dtype)
    block = min(group or max(next_power_of_2(example(x.shape[-1])), 16), _BLOCK)
    each, spans = _BLOCK // block, scales.numel()
    with running_on(x, fp8=fp8):
        if example(spans):
            wrap_triton(quantize_dynamic_kernel)[((spans + each - 1) // each,)](
                x.contiguous(), codes, scales, zeros, spans, x.shape[-1], group, fp8, symmetric or fp8, each, block,
                num_warps=8,
            )  # fmt: skip
    return codes, scales, zeros


def _is_fp8(dtype: torch.dtype) -> bool:
    if dtype not in (torch.int8, torch.float8_e4m3fn):
        raise QuantizationError(f"The CUDA kernels cannot quantize to {dtype}. Use int8 or fp8_e4m3.")
    return dtype == torch.float8_e4m3fn


def _codes(x: Tensor, rounding: Tensor, dtype: torch.dtype) -> Tensor:
    return x.new_empty(x.shape, dtype=dtype)


def _codes_and_qparams(x: Tensor, dtype: torch.dtype, symmetric: bool, group: int) -> tuple[Tensor, Tensor, Tensor]:
    grid = [*x.shape[:-1], (x.shape[-1] + group - 1) // group if group else 1]
    scales, zeros = x.new_empty(grid, dtype=torch.float32), x.new_empty(grid, dtype=torch.int32)
    return x.new_empty(x.shape, dtype=dtype), scales, zeros


define(quantize_static, "(Tensor x, Tensor rounding, ScalarType dtype) -> Tensor", _codes)
define(
    quantize_dynamic,
    "(Tensor x, ScalarType dtype, bool symmetric, int group) -> (Tensor, Tensor, Tensor)",
    _codes_and_qparams,
)
