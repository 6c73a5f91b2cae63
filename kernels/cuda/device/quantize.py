"""Quantizes activations to int8 or fp8 e4m3."""

import triton
import triton.language as tl

from pt2e_quant.kernels.cuda.device.epilogue import round_to_even, to_int8
from pt2e_quant.kernels.cuda.device.overlap import wait_for_inputs
from pt2e_quant.kernels.cuda.device.prologue import inverse_rms, load_inputs


@triton.jit
def to_fp8(x):
    # Rounding first makes the cast exact. The interpreter's own cast rounds wrongly, and this way both agree.
    x = tl.minimum(tl.maximum(x, -448.0), 448.0)
    binade = tl.maximum(x.to(tl.int32, bitcast=True) & 0x7F800000, 121 << 23)
    magic = (binade + (20 << 23) + (1 << 22)).to(tl.float32, bitcast=True)
    return ((x + magic) - magic).to(tl.float8e4nv)


@triton.jit
def nearest_int8(x):
    # Added to 1.5 * 2^23, a value is rounded, and its code is the sum's low byte. A conversion is several times slower.
    return (tl.minimum(tl.maximum(x, -128.0), 127.0) + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8)


@triton.jit
def quantize_static_kernel(x, rounding, codes, count, FP8: tl.constexpr, BLOCK: tl.constexpr):
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + offsets, offsets < count, 0.0).to(tl.float32)
    if FP8:
        tl.store(codes + offsets, to_fp8(values * tl.load(rounding)), offsets < count)
    else:
        tl.store(codes + offsets, to_int8(values, rounding), offsets < count)


@triton.jit
def extremes(values):
    # Returns the [rows, 1] ends of ranges that hold zero. A maximum would drop a NaN, which so becomes infinite.
    high = tl.max(tl.where(values == values, values, float("inf")), 1, keep_dims=True)
    return tl.minimum(tl.min(values, 1, keep_dims=True), 0.0), tl.maximum(high, 0.0)


@triton.jit
def choose_qparams(low, high, FP8: tl.constexpr, SYMMETRIC: tl.constexpr):
    SMALLEST_SCALE: tl.constexpr = 2.0**-126
    if SYMMETRIC:  # as numerics.affine.choose_qparams
        scale = tl.div_rn(tl.maximum(-low, high), 448.0 if FP8 else 127.0)
        scale = tl.where(scale == 0, 1.0, tl.maximum(scale, SMALLEST_SCALE))
        zero = tl.zeros(scale.shape, tl.float32)
    else:  # as quantized_decomposed.choose_qparams_per_token_asymmetric, but over all of float's range
        scale = tl.div_rn(high * 0.5 - low * 0.5, 127.5)
        scale = tl.where(scale == 0, 2.0**-23, tl.maximum(scale, SMALLEST_SCALE))
        below = tl.div_rn(low, scale)
        above = tl.div_rn(high, scale)
        zero = tl.where((below - 128) + (above + 127) > 0, -128 - below, 127 - above)
        zero = round_to_even(tl.minimum(tl.maximum(zero, -128.0), 127.0))
    return scale, zero


@triton.jit
def ranges_kernel(x, ranges, K, x_stride, PARTS: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr):
    # A row too long for one program, such as an image, is shared by PARTS. `ranges` is [rows, 2, PARTS].
    wait_for_inputs(OVERLAP)
    row, part = tl.program_id(0).to(tl.int64) // PARTS, tl.program_id(0) % PARTS
    low, high = tl.zeros((1, 1), tl.float32), tl.zeros((1, 1), tl.float32)
    for done in range(part.to(tl.int64) * BLOCK, K, PARTS * BLOCK):
        k = done + tl.arange(0, BLOCK)[None, :]
        least, most = extremes(tl.load(x + row * x_stride + k, k < K, 0.0).to(tl.float32))
        low, high = tl.minimum(low, least), tl.maximum(high, most)
    tl.store(ranges + 2 * row * PARTS + part + tl.arange(0, 2)[None, :] * PARTS, tl.interleave(low, high))


@triton.jit
def quantize_dynamic_kernel(
    x, factor, ranges, codes, scales, zeros, M, K, x_stride, factor_stride,
    GROUP: tl.constexpr, FP8: tl.constexpr, SYMMETRIC: tl.constexpr, PROLOGUE: tl.constexpr, EPSILON: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, PARTS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    # A program holds BLOCK values of ROWS rows: whole rows or whole groups, unless it is given their ranges.
    wait_for_inputs(OVERLAP)
    blocks = tl.cdiv(K, BLOCK)
    block = tl.program_id(0) % blocks
    m = (tl.program_id(0) // blocks).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    row, k = tl.minimum(m, M - 1), block * BLOCK + tl.arange(0, BLOCK)[None, :]
    inverse = inverse_rms(x + row * x_stride, K, PROLOGUE, EPSILON, BLOCK)
    values = load_inputs(x, factor, inverse, row, k, K, x_stride, factor_stride, PROLOGUE).to(tl.float32)

    SPAN: tl.constexpr = GROUP if GROUP else BLOCK
    values = values.reshape(ROWS * BLOCK // SPAN, SPAN)
    low, high = extremes(
        values if ranges is None else tl.load(ranges + row * 2 * PARTS + tl.arange(0, 2 * PARTS)[None, :])
    )
    scale, zero = choose_qparams(low, high, FP8, SYMMETRIC)
    groups = tl.cdiv(K, GROUP) if GROUP else 1
    group = block * (BLOCK // SPAN) + tl.arange(0, BLOCK // SPAN)[None, :]
    tl.store(scales + m * groups + group, scale.reshape(ROWS, BLOCK // SPAN), (m < M) & (group < groups))
    tl.store(zeros + m * groups + group, zero.to(tl.int32).reshape(ROWS, BLOCK // SPAN), (m < M) & (group < groups))

    steps = values * tl.div_rn(1.0, scale)
    rounded = to_fp8(steps) if FP8 else nearest_int8(steps if SYMMETRIC else steps + zero)
    tl.store(codes + m * K + k, rounded.reshape(ROWS, BLOCK), (m < M) & (k < K))
