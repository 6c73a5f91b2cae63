"""Products of float activations and narrow weights.

With SPLITS above 1, programs share each sum, and write float32 parts of it to `out`, as [splits, M, N]. A second
kernel adds them in a fixed order, so results repeat bit for bit, which atomic adds would not give.
"""

import triton
import triton.language as tl

from pt2e_quant.kernels.cuda.device.decoding import decode_run, group_of, load_scales, side_by_side
from pt2e_quant.kernels.cuda.device.epilogue import finish, tile_of_program


@triton.jit
def steps_of_program(K: tl.constexpr, SPLITS: tl.constexpr):
    STEPS: tl.constexpr = (K + 127) // 128
    EACH: tl.constexpr = (STEPS + SPLITS - 1) // SPLITS
    first = tl.program_id(1) * EACH
    return first, tl.minimum(first + EACH, STEPS)


@triton.jit
def narrow_vector_kernel(
    x, weight, channel_scales, group_scales, group_zeros, out, bias, residual, requantize, M,
    N: tl.constexpr, PADDED_N: tl.constexpr, K: tl.constexpr, GROUP: tl.constexpr,
    BITS: tl.constexpr, MANTISSA: tl.constexpr, ZERO: tl.constexpr, FRACTION: tl.constexpr,
    ACTIVATION: tl.constexpr, SLOPE: tl.constexpr, LOW: tl.constexpr, HIGH: tl.constexpr,
    BLOCK_N: tl.constexpr, SPLITS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    # One row. Each thread keeps sums of its own, and threads meet only after the loop.
    m, tile_n = tile_of_program(M, N, 1, BLOCK_N)
    n = tile_n * BLOCK_N + tl.arange(0, BLOCK_N)[:, None]
    first, last = steps_of_program(K, SPLITS)
    lines = weight + (first.to(tl.int64) * PADDED_N + n) * (16 * BITS)

    totals = tl.zeros((BLOCK_N, 32), tl.float32)
    for step in tl.range(first, last, num_stages=STAGES):
        part = tl.zeros((BLOCK_N, 32), tl.float32)
        for run in tl.static_range(4):
            k = step * 128 + run * 32 + tl.arange(0, 32)[None, :]
            zero_index = group_of(step, run, K, GROUP) * PADDED_N + n
            values = decode_run(lines, group_zeros, zero_index, run, BITS, MANTISSA, ZERO, FRACTION, tl.float32)
            part += values * tl.load(x + m * K + k, k < K, 0.0).to(tl.float32)
            if group_scales is not None and (run == 3 or GROUP % 128 != 0):
                totals += part * load_scales(group_scales, step, n, run, K, GROUP, PADDED_N)
                part = tl.zeros((BLOCK_N, 32), tl.float32)
        if group_scales is None:
            totals += part
        lines += PADDED_N * 16 * BITS

    y = tl.sum(totals, 1, keep_dims=True) * tl.load(channel_scales + n, n < N, 0.0)
    row = tl.program_id(1).to(tl.int64) * M + m
    finish(y, row, n, m < M, n < N, out, bias, residual, requantize, N, ACTIVATION, SLOPE, LOW, HIGH)


@triton.jit
def narrow_matrix_kernel(
    x, weight, channel_scales, group_scales, group_zeros, out, bias, residual, requantize, M,
    N: tl.constexpr, PADDED_N: tl.constexpr, K: tl.constexpr, GROUP: tl.constexpr,
    BITS: tl.constexpr, MANTISSA: tl.constexpr, ZERO: tl.constexpr, FRACTION: tl.constexpr,
    ACTIVATION: tl.constexpr, SLOPE: tl.constexpr, LOW: tl.constexpr, HIGH: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, SPLITS: tl.constexpr,
):  # fmt: skip
    # The product is transposed: Hopper takes only the left factor from registers, where weights are decoded, and
    # only the right one may be as narrow as a few rows are.
    DTYPE: tl.constexpr = x.dtype.element_ty
    tile_m, tile_n = tile_of_program(M, N, BLOCK_M, BLOCK_N)
    m = tile_m * BLOCK_M + tl.arange(0, BLOCK_M)[None, :]
    n = tile_n * BLOCK_N + tl.arange(0, BLOCK_N)[:, None]
    first, last = steps_of_program(K, SPLITS)
    lines = weight + (first.to(tl.int64) * PADDED_N + n) * (16 * BITS)
    # Offsets within the tile take half the registers that pointers would.
    k = tl.arange(0, 128)[:, None]
    rows = tl.minimum(tl.arange(0, BLOCK_M)[None, :], tl.minimum(M - tile_m * BLOCK_M, BLOCK_M).to(tl.int32) - 1)
    x += tile_m * BLOCK_M * K

    total = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    for step in range(first, last):
        runs = ()
        for run in tl.static_range(4):
            zero_index = group_of(step, run, K, GROUP) * PADDED_N + n
            values = decode_run(lines, group_zeros, zero_index, run, BITS, MANTISSA, ZERO, FRACTION, DTYPE)
            if group_scales is not None:
                values *= load_scales(group_scales, step, n, run, K, GROUP, PADDED_N).to(DTYPE)
            runs = runs + (values,)  # noqa: RUF005 - Triton has no starred expressions
        weights = side_by_side(side_by_side(runs[0], runs[1]), side_by_side(runs[2], runs[3]))
        x_tile = x + step * 128 + (rows * K + k)
        inputs = tl.load(x_tile) if K % 128 == 0 else tl.load(x_tile, k < K - step * 128, 0.0)
        total = tl.dot(weights, inputs, total)
        lines += PADDED_N * 16 * BITS

    y = total * tl.load(channel_scales + n, n < N, 0.0)
    row = tl.program_id(1).to(tl.int64) * M + m
    finish(y, row, n, m < M, n < N, out, bias, residual, requantize, N, ACTIVATION, SLOPE, LOW, HIGH)


@triton.jit
def add_splits_kernel(
    parts, out, bias, residual, requantize, M, N: tl.constexpr,
    ACTIVATION: tl.constexpr, SLOPE: tl.constexpr, LOW: tl.constexpr, HIGH: tl.constexpr,
    BLOCK_N: tl.constexpr, SPLITS: tl.constexpr,
):  # fmt: skip
    m, tile_n = tile_of_program(M, N, 1, BLOCK_N)
    n = tile_n * BLOCK_N + tl.arange(0, BLOCK_N)
    y = tl.zeros((BLOCK_N,), tl.float32)
    row = m
    for _ in tl.static_range(SPLITS):
        y += tl.load(parts + row * N + n, n < N, 0.0)
        row += M
    finish(y, m, n, m < M, n < N, out, bias, residual, requantize, N, ACTIVATION, SLOPE, LOW, HIGH)
