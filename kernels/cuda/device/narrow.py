"""Products of float activations and narrow weights.

The products are transposed: Hopper takes only the left factor from registers, where weights are decoded, and only the
right one may be as narrow as a few rows are.

With SPLITS above 1, programs share each sum, and write float32 parts of it to `out`, as [splits, M, N]. A second
kernel adds them in a fixed order, so results repeat bit for bit, which atomic adds would not give.
"""

import triton
import triton.language as tl

from pt2e_quant.kernels.cuda.device.decoding import decode_step
from pt2e_quant.kernels.cuda.device.epilogue import finish, tile_of_program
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
def prefetch_weights(
    weight, first, last, M, N: tl.constexpr, PADDED_N: tl.constexpr, BITS: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, AHEAD: tl.constexpr,
):  # fmt: skip
    if AHEAD:
        _, tile_n = tile_of_program(M, N, BLOCK_M, BLOCK_N)
        step = tl.minimum(first + tl.arange(0, AHEAD)[:, None], last - 1).to(tl.int64)
        within = tl.arange(0, triton.next_power_of_2((BLOCK_N * BITS + 7) // 8))[None, :] * 128
        prefetch(weight + (step * PADDED_N + tile_n * BLOCK_N) * (16 * BITS) + within % (BLOCK_N * 16 * BITS), True)


@triton.jit
def lines_of(n, expert, N: tl.constexpr, EXPERTS: tl.constexpr, BLOCK_N: tl.constexpr):
    # Returns where outputs lie in the stack. Only its end is padded, and a row may name an expert that is not there.
    if EXPERTS:
        n = tl.minimum(tl.maximum(expert, 0), EXPERTS - 1).to(tl.int32) * N + (
            n if N % BLOCK_N == 0 else tl.minimum(n, N - 1)
        )
    return n


@triton.jit
def scale_channels(
    total, channel_scales, n, expert, N: tl.constexpr, EXPERTS: tl.constexpr, BLOCK_N: tl.constexpr
):  # fmt: skip
    total *= tl.load(channel_scales + lines_of(n, expert, N, EXPERTS, BLOCK_N), n < N, 0.0)
    if EXPERTS:
        total = tl.where((expert >= 0) & (expert < EXPERTS), total, 0.0)
    return total


@triton.jit
def narrow_sliced_kernel(
    x, weight, channel_scales, group_scales, group_zeros, experts, order, factor, out, bias, residual, requantize,
    M, x_stride, factor_stride, N: tl.constexpr, PADDED_N: tl.constexpr, K: tl.constexpr, EXPERTS: tl.constexpr,
    GROUP: tl.constexpr, SCALE_BITS: tl.constexpr,
    BITS: tl.constexpr, MANTISSA: tl.constexpr, ZERO: tl.constexpr, FRACTION: tl.constexpr,
    PROLOGUE: tl.constexpr, EPSILON: tl.constexpr,
    ACTIVATION: tl.constexpr, SLOPE: tl.constexpr, LOW: tl.constexpr, HIGH: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, SLICES: tl.constexpr, SPLITS: tl.constexpr,
    AHEAD: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    # For a few rows. Each warp sums a slice of the steps, so narrow tiles fill the card without a second kernel.
    DTYPE: tl.constexpr = x.dtype.element_ty
    SCALE_LATER: tl.constexpr = (MANTISSA < 0) & (GROUP % 128 == 0)  # there are fewer sums than weights
    first, last = steps_of_program(K, SPLITS, SLICES)
    prefetch_weights(weight, first, last, M, N, PADDED_N, BITS, BLOCK_M, BLOCK_N, AHEAD)
    wait_for_inputs(OVERLAP)
    m, count, expert, tile_n = route(experts, order, M, N, EXPERTS, BLOCK_M, BLOCK_N)
    lane = tl.arange(0, SLICES * BLOCK_N)[:, None]
    lines = lines_of(tile_n * BLOCK_N + lane % BLOCK_N, expert, N, EXPERTS, BLOCK_N)
    inverse = inverse_rms(x + m.T * x_stride, K, PROLOGUE, EPSILON, 512 * SLICES).T[None, :, :]
    k = tl.arange(0, SLICES)[:, None, None] * 128 + tl.arange(0, 128)[None, :, None]

    total = tl.zeros((SLICES, BLOCK_N, BLOCK_M), tl.float32)
    for done in range(first, last if order is None else tl.where(count > 0, last, first), SLICES):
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

    n = tile_n * BLOCK_N + tl.arange(0, BLOCK_N)[:, None]
    y = scale_channels(tl.sum(total, 0), channel_scales, n, expert, N, EXPERTS, BLOCK_N)
    row, has_m = tl.program_id(1).to(tl.int64) * M + m, tl.arange(0, BLOCK_M)[None, :] < count
    finish(y, row, n, has_m, n < N, out, bias, residual, requantize, N, ACTIVATION, SLOPE, LOW, HIGH)


@triton.jit
def narrow_matrix_kernel(
    x, weight, channel_scales, group_scales, group_zeros, experts, order, out, bias, residual, requantize,
    M, N: tl.constexpr, PADDED_N: tl.constexpr, K: tl.constexpr, EXPERTS: tl.constexpr,
    GROUP: tl.constexpr, SCALE_BITS: tl.constexpr,
    BITS: tl.constexpr, MANTISSA: tl.constexpr, ZERO: tl.constexpr, FRACTION: tl.constexpr,
    ACTIVATION: tl.constexpr, SLOPE: tl.constexpr, LOW: tl.constexpr, HIGH: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, SPLITS: tl.constexpr, AHEAD: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    DTYPE: tl.constexpr = x.dtype.element_ty
    first, last = steps_of_program(K, SPLITS, 1)
    prefetch_weights(weight, first, last, M, N, PADDED_N, BITS, BLOCK_M, BLOCK_N, AHEAD)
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

    y = scale_channels(total, channel_scales, n, expert, N, EXPERTS, BLOCK_N)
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
