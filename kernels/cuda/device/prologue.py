"""What a kernel does to its inputs as it reads them: a norm, a gate or a scaling. library.Prologue describes them."""

import triton
import triton.language as tl

from pt2e_quant.kernels.cuda.device.epilogue import activate
from pt2e_quant.kernels.cuda.device.overlap import wait_for_inputs


@triton.jit
def inverse_rms(rows, K, PROLOGUE: tl.constexpr, EPSILON: tl.constexpr, BLOCK: tl.constexpr):
    # Takes [rows, 1] pointers, and returns [rows, 1] factors.
    inverse = tl.full(rows.shape, 1.0, tl.float32)
    if PROLOGUE == "rms_norm":
        squares = tl.zeros((rows.shape[0], BLOCK), tl.float32)
        for done in range(0, K, BLOCK):
            k = done + tl.arange(0, BLOCK)[None, :]
            values = tl.load(rows + k, k < K, 0.0).to(tl.float32)
            squares += values * values
        inverse = tl.rsqrt(tl.sum(squares, 1, keep_dims=True) / K + EPSILON)
    return inverse


@triton.jit
def load_inputs(x, factor, inverse, row, k, K, x_stride, factor_stride, PROLOGUE: tl.constexpr):
    # Returns values of x's dtype, and zeros past the end of a row.
    values = tl.load(x + row * x_stride + k, k < K, 0.0)
    if PROLOGUE != "none":
        y = values.to(tl.float32)
        if PROLOGUE == "rms_norm":
            y *= inverse
        elif PROLOGUE != "scale":
            y = activate(y, PROLOGUE, 0.0)
        if factor is not None:
            y *= tl.load(factor + row * factor_stride + k, k < K, 0.0).to(tl.float32)
        # The compiler does not look past a choice by index, and so computes each value in only one thread.
        values = tl.where(k < K, y, 0.0).to(values.dtype)
    return values


@triton.jit
def prologue_kernel(
    x, factor, out, K, x_stride, factor_stride,
    PROLOGUE: tl.constexpr, EPSILON: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    # For products of several rows, each of whose programs would otherwise do all of this again.
    wait_for_inputs(OVERLAP)
    row = tl.program_id(0).to(tl.int64) + tl.zeros((1, 1), tl.int64)
    k = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    inverse = inverse_rms(x + row * x_stride, K, PROLOGUE, EPSILON, BLOCK)
    tl.store(out + row * K + k, load_inputs(x, factor, inverse, row, k, K, x_stride, factor_stride, PROLOGUE), k < K)
