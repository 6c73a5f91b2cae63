"""Products of int8 or fp8 activations and weights. Both have their inputs innermost, as the tensor cores want.

x has `scale_rows` rows of scales: one, or M. An operand that is scaled BY_STEP has a column for each 128 inputs.
"""

import triton
import triton.language as tl

from pt2e_quant.kernels.cuda.device.epilogue import add_bias_and_residual, finish, tile_of_program
from pt2e_quant.kernels.cuda.device.overlap import prefetch, wait_for_inputs


@triton.jit
def scales_of_step(scales, row, step, K, BY_STEP: tl.constexpr):
    return tl.load(scales + (row * tl.cdiv(K, 128) + step if BY_STEP else row))


@triton.jit
def sums_of_zeros(x_zero, weight_sums, scale_row, output):
    # What the input's zero point adds to the sums.
    return 0 if x_zero is None else tl.load(x_zero + scale_row) * tl.load(weight_sums + output)


@triton.jit
def scale_sums(y, x_scale, weight_scale, scale_row, scale_output, BY_STEP: tl.constexpr):
    # A row's scale may be near either end of float's range, so it comes last.
    return y if BY_STEP else y * tl.load(weight_scale + scale_output) * tl.load(x_scale + scale_row)


@triton.jit
def scaled_sliced_kernel(
    x, x_scale, x_zero, weight, weight_scale, weight_sums, out, bias, residual, requantize, M, scale_rows,
    N: tl.constexpr, K: tl.constexpr, FP8: tl.constexpr,
    OUTPUTS_PER_SCALE: tl.constexpr, X_BY_STEP: tl.constexpr, WEIGHT_BY_STEP: tl.constexpr,
    ACTIVATION: tl.constexpr, SLOPE: tl.constexpr, LOW: tl.constexpr, HIGH: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, SLICES: tl.constexpr, STAGES: tl.constexpr,
    AHEAD: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    # For a few rows. Each warp sums a slice of the steps, so narrow tiles fill the card, and int8 sums stay exact.
    tile_m, tile_n = tile_of_program(M, N, BLOCK_M, BLOCK_N)
    m = tile_m * BLOCK_M + tl.arange(0, BLOCK_M)[None, :]
    n = tile_n * BLOCK_N + tl.arange(0, BLOCK_N)[:, None]
    row, output = tl.minimum(m, M - 1), tl.minimum(n, N - 1)
    scale_row, scale_output = tl.minimum(row, scale_rows - 1), output // OUTPUTS_PER_SCALE
    if AHEAD:
        prefetch(weight, tile_n * BLOCK_N, N, K, BLOCK_N, min(AHEAD * 128, K))
    wait_for_inputs(OVERLAP)
    weight += output.to(tl.int64) * K
    # After the loop, nothing would hide the wait for these.
    zeros = sums_of_zeros(x_zero, weight_sums, scale_row, output)
    factors = scale_sums(1.0, x_scale, weight_scale, scale_row, scale_output, X_BY_STEP or WEIGHT_BY_STEP)
    addends = add_bias_and_residual(tl.zeros((BLOCK_N, BLOCK_M), tl.float32), m, n, m < M, n < N, bias, residual, N)

    total = tl.zeros((SLICES, BLOCK_N, BLOCK_M), tl.float32 if FP8 else tl.int32)
    for done in tl.range(0, (K + 127) // 128, SLICES, num_stages=STAGES):
        step = done + tl.arange(0, SLICES)[:, None, None]
        along, down = step * 128 + tl.arange(0, 128)[None, None, :], step * 128 + tl.arange(0, 128)[None, :, None]
        a = tl.load(weight[None, :, :] + along, along < K, 0.0)
        b = tl.load(x + row[None, :, :] * K + down, down < K, 0.0)
        if X_BY_STEP or WEIGHT_BY_STEP:
            step = tl.minimum(step, (K - 1) // 128)
            scales = scales_of_step(x_scale, scale_row[None, :, :], step, K, X_BY_STEP)
            scales *= scales_of_step(weight_scale, scale_output[None, :, :], step, K, WEIGHT_BY_STEP)
            total += tl.dot(a.to(tl.float16), b.to(tl.float16)) * scales
        elif FP8:  # Hopper multiplies fp8 as it is only in tiles of 64 outputs
            total = tl.dot(a.to(tl.float16), b.to(tl.float16), total)
        else:
            total = tl.dot(a, b, total, out_dtype=tl.int32)

    y = (tl.sum(total, 0) - zeros).to(tl.float32) * factors + addends
    finish(y, m, n, m < M, n < N, out, None, None, requantize, N, ACTIVATION, SLOPE, LOW, HIGH)


@triton.jit
def scaled_matrix_kernel(
    x, x_scale, x_zero, weight, weight_scale, weight_sums, out, bias, residual, requantize, M, scale_rows, K,
    N: tl.constexpr, FP8: tl.constexpr,
    OUTPUTS_PER_SCALE: tl.constexpr, X_BY_STEP: tl.constexpr, WEIGHT_BY_STEP: tl.constexpr,
    ACTIVATION: tl.constexpr, SLOPE: tl.constexpr, LOW: tl.constexpr, HIGH: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, WHOLE_STEPS: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    # K is no constant, because a weight's gradient sums over tokens, whose number changes.
    wait_for_inputs(OVERLAP)
    tile_m, tile_n = tile_of_program(M, N, BLOCK_M, BLOCK_N)
    m = tile_m * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    n = tile_n * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    k = tl.arange(0, BLOCK_K)
    # Rows and outputs past the end repeat the last one, so that the loop needs no mask for them.
    row, output = tl.minimum(m, M - 1), n if N % BLOCK_N == 0 else tl.minimum(n, N - 1)
    x_tile = x + row * K + k[None, :]
    weight_tile = weight + output.to(tl.int64) * K + k[:, None]
    scale_row = tl.minimum(row, scale_rows - 1)
    scale_output = (tile_n * BLOCK_N if OUTPUTS_PER_SCALE % BLOCK_N == 0 else output) // OUTPUTS_PER_SCALE

    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32 if FP8 else tl.int32)
    for step in range(tl.cdiv(K, BLOCK_K)):
        if WHOLE_STEPS:
            a = tl.load(x_tile)
            b = tl.load(weight_tile)
        else:
            a = tl.load(x_tile, k[None, :] < K - step * BLOCK_K, 0.0)
            b = tl.load(weight_tile, k[:, None] < K - step * BLOCK_K, 0.0)
        if X_BY_STEP or WEIGHT_BY_STEP:
            scales = scales_of_step(x_scale, scale_row, step, K, X_BY_STEP)
            total += tl.dot(a, b) * (scales * scales_of_step(weight_scale, scale_output, step, K, WEIGHT_BY_STEP))
        elif FP8:
            # Hopper sums fp8 products with fewer bits than float32, so each step's sum is added outside of it.
            total = tl.dot(a, b, total, max_num_imprecise_acc=BLOCK_K)
        else:
            total = tl.dot(a, b, total, out_dtype=tl.int32)
        x_tile += BLOCK_K
        weight_tile += BLOCK_K

    y = (total - sums_of_zeros(x_zero, weight_sums, scale_row, output)).to(tl.float32)
    y = scale_sums(y, x_scale, weight_scale, scale_row, scale_output, X_BY_STEP or WEIGHT_BY_STEP)
    finish(y, m, n, m < M, n < N, out, bias, residual, requantize, N, ACTIVATION, SLOPE, LOW, HIGH)
