"""int8 convolutions of [images, depth, height, width, channels]. Padding reads as the input's zero point.

S, P, D and K in a name are an axis's stride, padding, dilation and kernel size. A row of the product is an output
pixel, and its inputs are the taps with their channels innermost.
"""

import triton
import triton.language as tl

from pt2e_quant.kernels.cuda.device.epilogue import finish, tile_of_program


@triton.jit
def pixel_of(row, OUT_D, OUT_H, OUT_W):
    line = row // OUT_W
    plane = line // OUT_H
    return plane // OUT_D, (plane % OUT_D).to(tl.int32), (line % OUT_H).to(tl.int32), (row % OUT_W).to(tl.int32)


@triton.jit
def int8_conv_kernel(
    x, x_scale, x_zero, weight, weight_scale, weight_sums, out, bias, residual, requantize,
    M, scale_rows, IN_D, IN_H, IN_W, OUT_D, OUT_H, OUT_W,
    N: tl.constexpr, C: tl.constexpr, GROUPS: tl.constexpr,
    KD: tl.constexpr, KH: tl.constexpr, KW: tl.constexpr, SD: tl.constexpr, SH: tl.constexpr, SW: tl.constexpr,
    PD: tl.constexpr, PH: tl.constexpr, PW: tl.constexpr, DD: tl.constexpr, DH: tl.constexpr, DW: tl.constexpr,
    ACTIVATION: tl.constexpr, SLOPE: tl.constexpr, LOW: tl.constexpr, HIGH: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    GROUP_N: tl.constexpr = N // GROUPS
    GROUP_C: tl.constexpr = C // GROUPS
    K: tl.constexpr = KD * KH * KW * GROUP_C
    group = tl.program_id(1)
    tile_m, tile_n = tile_of_program(M, GROUP_N, BLOCK_M, BLOCK_N)
    m = tile_m * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    in_group = tile_n * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    has_n = in_group < GROUP_N
    n = group * GROUP_N + in_group
    image, d, h, w = pixel_of(tl.minimum(m, M - 1), OUT_D, OUT_H, OUT_W)
    d, h, w = d * SD - PD, h * SH - PH, w * SW - PW
    corner = x + (((image * IN_D + d) * IN_H + h) * IN_W + w) * C + group * GROUP_C
    filters = weight + n.to(tl.int64) * K
    scale_row = tl.minimum(image, scale_rows - 1)
    zero = tl.load(x_zero + scale_row)

    total = tl.zeros((BLOCK_M, BLOCK_N), tl.int32)
    for done in range(0, K, BLOCK_K):
        k = done + tl.arange(0, BLOCK_K)
        tap = k[None, :] // GROUP_C
        down, across, along = tap // (KH * KW) * DD, tap // KW % KH * DH, tap % KW * DW
        inside = (k[None, :] < K) & (d + down >= 0) & (d + down < IN_D)
        inside &= (h + across >= 0) & (h + across < IN_H) & (w + along >= 0) & (w + along < IN_W)
        offsets = ((down.to(tl.int64) * IN_H + across) * IN_W + along) * C + k[None, :] % GROUP_C
        a = tl.where(inside, tl.load(corner + offsets, inside, 0), zero.to(tl.int8))
        b = tl.load(filters + k[:, None], has_n & (k[:, None] < K), 0)
        total = tl.dot(a, b, total, out_dtype=tl.int32)

    total -= zero * tl.load(weight_sums + n, has_n, 0)
    y = total.to(tl.float32) * tl.load(weight_scale + n, has_n, 0.0) * tl.load(x_scale + scale_row)
    finish(y, m, n, m < M, has_n, out, bias, residual, requantize, N, ACTIVATION, SLOPE, LOW, HIGH)


@triton.jit
def int8_depthwise_kernel(
    x, x_scale, x_zero, weight, weight_scale, out, bias, residual, requantize,
    M, scale_rows, IN_D, IN_H, IN_W, OUT_D, OUT_H, OUT_W,
    N: tl.constexpr,
    KD: tl.constexpr, KH: tl.constexpr, KW: tl.constexpr, SD: tl.constexpr, SH: tl.constexpr, SW: tl.constexpr,
    PD: tl.constexpr, PH: tl.constexpr, PW: tl.constexpr, DD: tl.constexpr, DH: tl.constexpr, DW: tl.constexpr,
    ACTIVATION: tl.constexpr, SLOPE: tl.constexpr, LOW: tl.constexpr, HIGH: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    # No sum runs over channels, so the tensor cores have nothing to do.
    TAPS: tl.constexpr = KD * KH * KW
    m = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    image, d, h, w = pixel_of(tl.minimum(m, M - 1), OUT_D, OUT_H, OUT_W)
    scale_row = tl.minimum(image, scale_rows - 1)
    zero = tl.load(x_zero + scale_row)

    total = tl.zeros((BLOCK_M, BLOCK_N), tl.int32)
    for tap in range(TAPS):
        down = d * SD - PD + tap // (KH * KW) * DD
        across = h * SH - PH + tap // KW % KH * DH
        along = w * SW - PW + tap % KW * DW
        inside = (down >= 0) & (down < IN_D) & (across >= 0) & (across < IN_H) & (along >= 0) & (along < IN_W)
        a = tl.load(x + (((image * IN_D + down) * IN_H + across) * IN_W + along) * N + n, inside & (n < N), 0)
        total += tl.where(inside, a.to(tl.int32) - zero, 0) * tl.load(weight + n * TAPS + tap, n < N, 0).to(tl.int32)

    y = total.to(tl.float32) * tl.load(weight_scale + n, n < N, 0.0) * tl.load(x_scale + scale_row)
    finish(y, m, n, m < M, n < N, out, bias, residual, requantize, N, ACTIVATION, SLOPE, LOW, HIGH)
