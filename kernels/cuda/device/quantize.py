"""Quantizes activations to int8 or fp8 e4m3."""

import triton
import triton.language as tl

from pt2e_quant.kernels.cuda.device.epilogue import round_to_even, to_int8


@triton.jit
def to_fp8(x):
    # Rounding first makes the cast exact. The interpreter's own cast rounds wrongly, and this way both agree.
    x = tl.minimum(tl.maximum(x, -448.0), 448.0)
    binade = tl.maximum(x.to(tl.int32, bitcast=True) & 0x7F800000, 121 << 23)
    magic = (binade + (20 << 23) + (1 << 22)).to(tl.float32, bitcast=True)
    return ((x + magic) - magic).to(tl.float8e4nv)


@triton.jit
def quantize_static_kernel(x, rounding, codes, count, FP8: tl.constexpr, BLOCK: tl.constexpr):
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + offsets, offsets < count, 0.0).to(tl.float32)
    if FP8:
        tl.store(codes + offsets, to_fp8(values * tl.load(rounding)), offsets < count)
    else:
        tl.store(codes + offsets, to_int8(values, rounding), offsets < count)


@triton.jit
def quantize_dynamic_kernel(
    x, codes, scales, zeros, spans, K,
    GROUP: tl.constexpr, FP8: tl.constexpr, SYMMETRIC: tl.constexpr, SPANS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    # A span is what shares a scale: a row, or a group of one. It is read twice, the second time from the cache.
    span = tl.program_id(0).to(tl.int64) * SPANS + tl.arange(0, SPANS)[:, None]
    if GROUP:
        first = span % tl.cdiv(K, GROUP) * GROUP
        start = span // tl.cdiv(K, GROUP) * K + first
        length = GROUP
    else:
        first = 0
        start = span * K
        length = K

    lows = tl.zeros((SPANS, BLOCK), tl.float32)
    highs = tl.zeros((SPANS, BLOCK), tl.float32)
    for done in range(0, length, BLOCK):
        k = done + tl.arange(0, BLOCK)[None, :]
        values = tl.load(x + start + k, (span < spans) & (first + k < K), 0.0).to(tl.float32)
        lows = tl.minimum(lows, values)
        highs = tl.maximum(highs, tl.where(values == values, values, float("inf")))  # a maximum would drop a NaN
    low = tl.min(lows, 1, keep_dims=True)
    high = tl.max(highs, 1, keep_dims=True)

    if SYMMETRIC:  # as numerics.affine.choose_qparams
        scale = tl.div_rn(tl.maximum(-low, high), 448.0 if FP8 else 127.0)
        scale = tl.where(scale == 0, 1.0, tl.maximum(scale, 7.888609052210118e-31))
        zero = tl.zeros((SPANS, 1), tl.float32)
    else:  # as quantized_decomposed.choose_qparams_per_token_asymmetric
        scale = tl.maximum(tl.div_rn(high - low, 255.0), 1.1920928955078125e-07)
        below = tl.div_rn(low, scale)
        above = tl.div_rn(high, scale)
        zero = tl.where((below - 128) + (above + 127) > 0, -128 - below, 127 - above)
        zero = round_to_even(tl.minimum(tl.maximum(zero, -128.0), 127.0))
    tl.store(scales + span, scale, span < spans)
    tl.store(zeros + span, zero.to(tl.int32), span < spans)

    inverse = tl.div_rn(1.0, scale)
    for done in range(0, length, BLOCK):
        k = done + tl.arange(0, BLOCK)[None, :]
        mask = (span < spans) & (first + k < K)
        steps = tl.load(x + start + k, mask, 0.0).to(tl.float32) * inverse
        if FP8:
            tl.store(codes + start + k, to_fp8(steps), mask)
        else:
            rounded = tl.minimum(tl.maximum(round_to_even(steps + zero), -128.0), 127.0)
            tl.store(codes + start + k, rounded.to(tl.int8), mask)
