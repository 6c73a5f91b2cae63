"""Products of int8 or fp8 activations and weights. Both have their inputs innermost, as the tensor cores want."""

import triton
import triton.language as tl

from pt2e_quant.kernels.cuda.device.epilogue import finish, tile_of_program


@triton.jit
def scaled_linear_kernel(
    x, x_scale, x_zero, weight, weight_scale, weight_sums, out, bias, residual, requantize, M,
    N: tl.constexpr, K: tl.constexpr, FP8: tl.constexpr,
    PER_ROW: tl.constexpr, OUTPUTS_PER_SCALE: tl.constexpr, X_GROUPS: tl.constexpr, WEIGHT_GROUPS: tl.constexpr,
    ACTIVATION: tl.constexpr, SLOPE: tl.constexpr, LOW: tl.constexpr, HIGH: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    tile_m, tile_n = tile_of_program(M, N, BLOCK_M, BLOCK_N)
    m = tile_m * BLOCK_M + tl.arange(0, BLOCK_M)
    n = tile_n * BLOCK_N + tl.arange(0, BLOCK_N)
    k = tl.arange(0, BLOCK_K)
    # Rows and outputs past the end repeat the last one, so that the loop needs no mask for them.
    row = tl.minimum(m, M - 1)
    output = n if N % BLOCK_N == 0 else tl.minimum(n, N - 1)
    x_tile = x + row[:, None] * K + k[None, :]
    weight_tile = weight + output.to(tl.int64)[None, :] * K + k[:, None]
    scale_row = row[:, None] if PER_ROW else 0
    if OUTPUTS_PER_SCALE % BLOCK_N == 0:
        scale_output = tile_n * BLOCK_N // OUTPUTS_PER_SCALE
    else:
        scale_output = output[None, :] // OUTPUTS_PER_SCALE
    x_scale += scale_row * X_GROUPS
    weight_scale += scale_output * WEIGHT_GROUPS

    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32 if FP8 else tl.int32)
    for step in range((K + BLOCK_K - 1) // BLOCK_K):
        if K % BLOCK_K == 0:
            a = tl.load(x_tile)
            b = tl.load(weight_tile)
        else:
            a = tl.load(x_tile, k[None, :] < K - step * BLOCK_K, 0.0)
            b = tl.load(weight_tile, k[:, None] < K - step * BLOCK_K, 0.0)
        if X_GROUPS > 1 or WEIGHT_GROUPS > 1:
            total += tl.dot(a, b) * (tl.load(x_scale + step % X_GROUPS) * tl.load(weight_scale + step % WEIGHT_GROUPS))
        elif FP8:
            # Hopper sums fp8 products with fewer bits than float32, so each step's sum is added outside of it.
            total = tl.dot(a, b, total, max_num_imprecise_acc=BLOCK_K)
        else:
            total = tl.dot(a, b, total, out_dtype=tl.int32)
        x_tile += BLOCK_K
        weight_tile += BLOCK_K

    if x_zero is not None:
        total -= tl.load(x_zero + scale_row) * tl.load(weight_sums + output)[None, :]
    y = total.to(tl.float32)
    if X_GROUPS == 1 and WEIGHT_GROUPS == 1:
        y = y * tl.load(x_scale) * tl.load(weight_scale)
    finish(
        y, m[:, None], n[None, :], m[:, None] < M, n[None, :] < N, out, bias, residual, requantize,
        N, ACTIVATION, SLOPE, LOW, HIGH,
    )  # fmt: skip
