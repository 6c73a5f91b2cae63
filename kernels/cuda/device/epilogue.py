"""What every product does with a tile of results."""

import triton
import triton.language as tl


@triton.jit
def round_to_even(x):
    # Adding 1.5 * 2^23 pushes the fraction out of a float32. Larger values are clamped afterwards anyway.
    return (tl.minimum(tl.maximum(x, -4194304.0), 4194304.0) + 12582912.0) - 12582912.0


@triton.jit
def to_int8(x, rounding):
    codes = round_to_even(x * tl.load(rounding)) + tl.load(rounding + 1)
    return tl.minimum(tl.maximum(codes, tl.load(rounding + 2)), tl.load(rounding + 3)).to(tl.int8)


@triton.jit
def sigmoid(x):
    # A third of the instructions of tl.sigmoid, whose exponential and division both look after subnormal numbers.
    root = tl.rsqrt(1 + tl.exp2(x * -1.4426950408889634))
    return root * root


@triton.jit
def activate(y, ACTIVATION: tl.constexpr, SLOPE: tl.constexpr):
    if ACTIVATION == "gelu":
        y = 0.5 * y * (1 + tl.erf(y * 0.7071067811865476))
    elif ACTIVATION == "gelu_tanh":
        y = y * sigmoid(1.5957691216057308 * (y + 0.044715 * y * y * y))
    elif ACTIVATION == "silu":
        y = y * sigmoid(y)
    elif ACTIVATION == "sigmoid":
        y = sigmoid(y)
    elif ACTIVATION == "tanh":
        # Near zero the difference would cancel, and the series is exact enough.
        y = tl.where(tl.abs(y) < 0.04, y - y * y * y * (1 / 3), 2 * sigmoid(2 * y) - 1)
    elif ACTIVATION == "hardswish":
        y = y * clamp(y * (1 / 6) + 0.5, 0.0, 1.0)
    elif ACTIVATION == "hardsigmoid":
        y = clamp(y * (1 / 6) + 0.5, 0.0, 1.0)
    elif ACTIVATION == "leaky_relu":
        y = tl.where(y < 0, y * SLOPE, y)
    else:
        tl.static_assert(ACTIVATION == "none", "unknown activation")
    return y


@triton.jit
def clamp(y, LOW: tl.constexpr, HIGH: tl.constexpr):
    # Unlike minimum and maximum, comparisons keep a NaN.
    if LOW is not None:
        y = tl.where(y < LOW, LOW, y)
    if HIGH is not None:
        y = tl.where(y > HIGH, HIGH, y)
    return y


@triton.jit
def add_bias_and_residual(y, m, n, has_m, has_n, bias, residual, N: tl.constexpr):
    if bias is not None:
        y += tl.load(bias + n, has_n, 0.0).to(tl.float32)
    if residual is not None:
        y += tl.load(residual + (m.to(tl.int64) * N + n), has_m & has_n, 0.0).to(tl.float32)
    return y


@triton.jit
def finish(
    y, m, n, has_m, has_n, out, bias, residual, requantize,
    N: tl.constexpr, ACTIVATION: tl.constexpr, SLOPE: tl.constexpr, LOW: tl.constexpr, HIGH: tl.constexpr,
):  # fmt: skip
    # m, n and their masks broadcast to the tile, which may lie either way round.
    offsets = m.to(tl.int64) * N + n
    y = add_bias_and_residual(y, m, n, has_m, has_n, bias, residual, N)
    y = clamp(activate(y, ACTIVATION, SLOPE), LOW, HIGH)
    if requantize is not None:
        tl.store(out + offsets, to_int8(y, requantize), has_m & has_n)
    else:
        tl.store(out + offsets, y.to(out.dtype.element_ty), has_m & has_n)


@triton.jit
def tile_of_program(M, N: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr):
    # Programs go through bands of 8 tiles of rows, so that those running together share operands in the L2 cache.
    per_band: tl.constexpr = 8 * ((N + BLOCK_N - 1) // BLOCK_N)
    first = tl.program_id(0) // per_band * 8
    height = tl.minimum(tl.cdiv(M, BLOCK_M) - first, 8)
    within = tl.program_id(0) % per_band
    return (first + within % height).to(tl.int64), (within // height).to(tl.int32)
