"""Products of float activations and low-bit weights.

The products are transposed: Hopper takes only the left factor from registers, where weights are decoded, and only the
right one may be as narrow as a few rows are.

With SPLITS above 1, programs share each sum, and write float32 parts of it to `out`, as [splits, M, N]. A second
kernel adds them in a fixed order, so results repeat bit for bit, which atomic adds would not give.
"""

import triton
import triton.language as tl

from pt2e_quant.kernels.cuda.device.decoding import decode_step
from pt2e_quant.kernels.cuda.device.epilogue import add_bias_and_residual, finish, tile_of_program
from pt2e_quant.kernels.cuda.device.overlap import prefetch, wait_for_inputs
from pt2e_quant.kernels.cuda.device.prologue import inverse_rms, load_inputs
from pt2e_quant.kernels.cuda.device.routing import route


@triton.jit
def steps_of_program(K: tl.constexpr, SPLITS: tl.constexpr, SLICES: tl.constexpr):
    STEPS: tl.constexpr = (K + 127) // 128
    EACH: tl.constexpr = (STEPS + SPLITS * SLICES - 1) // (SPLITS * SLICES) * SLICES
    first = tl.program_id(1) * EACH
    return first, tl.minimum(first + EACH, STEPS)


@triton.jit
def prefetch_groups(
    table, step, K: tl.constexpr, SPAN: tl.constexpr, PADDED_N: tl.constexpr, BLOCK_N: tl.constexpr, AHEAD: tl.constexpr
):  # fmt: skip
    # A word of the table is for SPAN inputs.
    prefetch(table, step * 128 // SPAN, tl.cdiv(K, SPAN), PADDED_N, (AHEAD * 128 + SPAN - 1) // SPAN, 4 * BLOCK_N)


@triton.jit
def prefetch_weights(
    weight, group_scales, group_zeros, first, last, M, N: tl.constexpr, PADDED_N: tl.constexpr, K: tl.constexpr,
    GROUP: tl.constexpr, SCALE_BITS: tl.constexpr, BITS: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, AHEAD: tl.constexpr,
):  # fmt: skip
    if AHEAD:
        n = tile_of_program(M, N, BLOCK_M, BLOCK_N)[1].to(tl.int64) * BLOCK_N
        prefetch(weight + n * (16 * BITS), first, last, PADDED_N * 16 * BITS, AHEAD, BLOCK_N * 16 * BITS)
        if group_scales is not None:
            prefetch_groups(group_scales + n, first, K, GROUP * 32 // SCALE_BITS, PADDED_N, BLOCK_N, AHEAD)
        if group_zeros is not None:
            prefetch_groups(group_zeros + n, first, K, GROUP if GROUP else K, PADDED_N, BLOCK_N, AHEAD)


@triton.jit
def lines_of(n, expert, N: tl.constexpr, EXPERTS: tl.constexpr, BLOCK_N: tl.constexpr):
    # Returns where outputs lie in the stack. Only its end is padded, and a row may name an expert that is not there.
    if EXPERTS:
        n = n if N % BLOCK_N == 0 else tl.minimum(n, N - 1)
        n += tl.minimum(tl.maximum(expert, 0), EXPERTS - 1).to(tl.int32) * N
    return n


@triton.jit
def scales_of_channels(channel_scales, n, expert, N: tl.constexpr, EXPERTS: tl.constexpr, BLOCK_N: tl.constexpr):
    is_there = (n < N) & (expert >= 0) & (expert < EXPERTS) if EXPERTS else n < N
    return tl.load(channel_scales + lines_of(n, expert, N, EXPERTS, BLOCK_N), is_there, 0.0)


@triton.jit
def low_bit_sliced_kernel(
    x, weight, channel_scales, group_scales, group_zeros, experts, factor, out, bias, residual, requantize,
    M, x_stride, factor_stride, N: tl.constexpr, PADDED_N: tl.constexpr, K: tl.constexpr, EXPERTS: tl.constexpr,
    GROUP: tl.constexpr, SCALE_BITS: tl.constexpr,
    BITS: tl.constexpr, MANTISSA: tl.constexpr, ZERO: tl.constexpr, FRACTION: tl.constexpr,
    PROLOGUE: tl.constexpr, EPSILON: tl.constexpr,
    ACTIVATION: tl.constexpr, SLOPE: tl.constexpr, LOW: tl.constexpr, HIGH: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, SLICES: tl.constexpr, SPLITS: tl.constexpr,
    STAGES: tl.constexpr, AHEAD: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    # For a few rows. Each warp sums a slice of the steps, so narrow tiles fill the card without a second kernel.
    DTYPE: tl.constexpr = x.dtype.element_ty
    SCALE_LATER: tl.constexpr = (MANTISSA < 0) & (GROUP % 128 == 0)  # there are fewer sums than weights
    first, last = steps_of_program(K, SPLITS, SLICES)
    prefetch_weights(
        weight, group_scales, group_zeros, first, last, M,
        N, PADDED_N, K, GROUP, SCALE_BITS, BITS, BLOCK_M, BLOCK_N, AHEAD,
    )  # fmt: skip
    wait_for_inputs(OVERLAP)
    m, count, expert, tile_n = route(experts, None, M, N, EXPERTS, BLOCK_M, BLOCK_N)
    n = tile_n * BLOCK_N + tl.arange(0, BLOCK_N)[:, None]
    has_m = tl.arange(0, BLOCK_M)[None, :] < count
    # After the loop, nothing would hide the wait for these.
    factors = scales_of_channels(channel_scales, n, expert, N, EXPERTS, BLOCK_N)
    addends = add_bias_and_residual(tl.zeros((BLOCK_N, BLOCK_M), tl.float32), m, n, has_m, n < N, bias, residual, N)
    lane = tl.arange(0, SLICES * BLOCK_N)[:, None]
    lines = lines_of(tile_n * BLOCK_N + lane % BLOCK_N, expert, N, EXPERTS, BLOCK_N)
    inverse = inverse_rms(x + m.T * x_stride, K, PROLOGUE, EPSILON, 512 * SLICES).T[None, :, :]
    k = tl.arange(0, SLICES)[:, None, None] * 128 + tl.arange(0, 128)[None, :, None]

    total = tl.zeros((SLICES, BLOCK_N, BLOCK_M), tl.float32)
    for done in tl.range(first, last, SLICES, num_stages=STAGES):
        step = done + lane // BLOCK_N
        if (K + 127) // 128 % SLICES != 0:  # steps past the end meet inputs of zero
            step = tl.minimum(step, last - 1)
        weights, scales = decode_step(
            weight, group_scales, group_zeros, step, lines,
            K, GROUP, PADDED_N, SCALE_BITS, BITS, MANTISSA, ZERO, FRACTION, DTYPE, SCALE_LATER,
        )  # fmt: skip
        inputs = load_inputs(x, factor, inverse, m[None, :, :], done * 128 + k, K, x_stride, factor_stride, PROLOGUE)
        weights = weights.reshape(SLICES, BLOCK_N, 128)
        if SCALE_LATER:
            total += tl.dot(weights, inputs, input_precision="tf32x3") * scales.reshape(SLICES, BLOCK_N, 1)
        else:
            total = tl.dot(weights, inputs, total, input_precision="tf32x3")

    y, row = tl.sum(total, 0) * factors + addends, tl.program_id(1).to(tl.int64) * M + m
    finish(y, row, n, has_m, n < N, out, None, None, requantize, N, ACTIVATION, SLOPE, LOW, HIGH)


@triton.jit
def low_bit_matrix_kernel(
    x, weight, channel_scales, group_scales, group_zeros, experts, order, out, bias, residual, requantize,
    M, N: tl.constexpr, PADDED_N: tl.constexpr, K: tl.constexpr, EXPERTS: tl.constexpr,
    GROUP: tl.constexpr, SCALE_BITS: tl.constexpr,
    BITS: tl.constexpr, MANTISSA: tl.constexpr, ZERO: tl.constexpr, FRACTION: tl.constexpr,
    ACTIVATION: tl.constexpr, SLOPE: tl.constexpr, LOW: tl.constexpr, HIGH: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, SPLITS: tl.constexpr, AHEAD: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    DTYPE: tl.constexpr = x.dtype.element_ty
    first, last = steps_of_program(K, SPLITS, 1)
    prefetch_weights(
        weight, group_scales, group_zeros, first, last, M,
        N, PADDED_N, K, GROUP, SCALE_BITS, BITS, BLOCK_M, BLOCK_N, AHEAD,
    )  # fmt: skip
    wait_for_inputs(OVERLAP)
    m, count, expert, tile_n = route(experts, order, M, N, EXPERTS, BLOCK_M, BLOCK_N)
    n = tile_n * BLOCK_N + tl.arange(0, BLOCK_N)[:, None]
    lines = lines_of(n, expert, N, EXPERTS, BLOCK_N)
    k = tl.arange(0, 128)[:, None]
    if order is None:  # offsets within the tile take half the registers that pointers would
        top = tile_of_program(M, N, BLOCK_M, BLOCK_N)[0] * BLOCK_M
        x += top * K
        offsets = (m - top).to(tl.int32) * K + k
    else:
        offsets = m * K + k

    total = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    for step in range(first, last if order is None else tl.where(count > 0, last, first)):
        weights, _ = decode_step(
            weight, group_scales, group_zeros, step + tl.zeros((), tl.int32), lines,
            K, GROUP, PADDED_N, SCALE_BITS, BITS, MANTISSA, ZERO, FRACTION, DTYPE, False,
        )  # fmt: skip
        x_tile = x + step * 128 + offsets
        inputs = tl.load(x_tile) if K % 128 == 0 else tl.load(x_tile, k < K - step * 128, 0.0)
        total = tl.dot(weights, inputs, total)

    y = total * scales_of_channels(channel_scales, n, expert, N, EXPERTS, BLOCK_N)
    row, has_m = tl.program_id(1).to(tl.int64) * M + m, tl.arange(0, BLOCK_M)[None, :] < count
    finish(y, row, n, has_m, n < N, out, bias, residual, requantize, N, ACTIVATION, SLOPE, LOW, HIGH)


@triton.jit
def add_splits_kernel(
    parts, out, bias, residual, requantize, M, N: tl.constexpr,
    ACTIVATION: tl.constexpr, SLOPE: tl.constexpr, LOW: tl.constexpr, HIGH: tl.constexpr,
    BLOCK_N: tl.constexpr, SPLITS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    wait_for_inputs(OVERLAP)
    m, tile_n = tile_of_program(M, N, 1, BLOCK_N)
    n = tile_n * BLOCK_N + tl.arange(0, BLOCK_N)
    y = tl.zeros((BLOCK_N,), tl.float32)
    row = m
    for _ in tl.static_range(SPLITS):
        y += tl.load(parts + row * N + n, n < N, 0.0)
        row += M
    finish(y, m, n, m < M, n < N, out, bias, residual, requantize, N, ACTIVATION, SLOPE, LOW, HIGH)
