"""Turns low-bit weights into floats by placing their bits, two codes at a time. packing.py describes the layout.

In the low bits of a 16-bit float, a code is a subnormal number, and so in proportion to its value. One mask and one
multiply-add then decode two weights.

Triton decodes straight into the tensor cores' registers only what is computed from loads and constants alone. A
shift by an index, for one, would send every weight through shared memory.
"""

import triton
import triton.language as tl


@triton.jit
def load_plane(lines, POSITION: tl.constexpr, WIDTH: tl.constexpr):
    # Returns [outputs, 16] words of 32 bits. The halves of a shorter word are moved apart.
    start = lines + 16 * POSITION
    column = tl.arange(0, 16)[None, :]
    if WIDTH == 4:
        words = tl.load(tl.multiple_of(start.to(tl.pointer_type(tl.uint32)), [16, 16]) + column)
    elif WIDTH == 2:
        words = tl.load(tl.multiple_of(start.to(tl.pointer_type(tl.uint16)), [16, 16]) + column).to(tl.uint32)
        words |= words << 8
    else:
        words = tl.load(start + column).to(tl.uint32)
        words |= words << 12
    return words


@triton.jit
def plane_bits(lines, RUN: tl.constexpr, POSITION: tl.constexpr, WIDTH: tl.constexpr, TO: tl.constexpr):
    # The compiler merges the four runs' loads of a plane into one.
    words, MASK = load_plane(lines, POSITION, WIDTH), (((1 << WIDTH) - 1) * 0x10001) << TO
    if RUN * WIDTH >= TO:
        words >>= RUN * WIDTH - TO
    else:
        words <<= TO - RUN * WIDTH
    return words & MASK


@triton.jit
def code_pairs(lines, RUN: tl.constexpr, BITS: tl.constexpr, TO: tl.constexpr):
    # Returns two codes to a word, each from bit TO of its half.
    FIRST: tl.constexpr = 4 if BITS >= 4 else (2 if BITS >= 2 else 1)
    REST: tl.constexpr = BITS - FIRST
    pairs = plane_bits(lines, RUN, 0, FIRST, TO)
    if REST == 3:
        pairs |= plane_bits(lines, RUN, FIRST, 2, TO + FIRST) | plane_bits(lines, RUN, FIRST + 2, 1, TO + FIRST + 2)
    elif REST > 0:
        pairs |= plane_bits(lines, RUN, FIRST, REST, TO + FIRST)
    return pairs


@triton.jit
def as_halves(pairs, HALF: tl.constexpr):
    return tl.interleave(pairs.to(tl.uint16), (pairs >> 16).to(tl.uint16)).to(HALF, bitcast=True)


@triton.jit
def side_by_side(left, right):
    # Each thread already holds the same places of both, so this only renames registers.
    return tl.reshape(tl.permute(tl.join(left, right), (0, 2, 1)), (left.shape[0], 2 * left.shape[1]))


@triton.jit
def load_group(table, step, n, AT: tl.constexpr, K: tl.constexpr, GROUP: tl.constexpr, PADDED_N: tl.constexpr):
    # Returns the word for input AT of a step. Inputs that share a word share its load.
    if GROUP == 0:
        group = 0
    elif GROUP % 128 == 0:
        group = step // (GROUP // 128)
    elif 128 % GROUP == 0:
        group = step * (128 // GROUP) + AT // GROUP
    else:
        group = (step * 128 + AT) // GROUP
    if GROUP > 0 and K % 128 != 0:
        group = tl.minimum(group, (K - 1) // GROUP)
    return tl.load(table + group * PADDED_N + n)


@triton.jit
def load_scales(
    group_scales, step, n, AT: tl.constexpr,
    K: tl.constexpr, GROUP: tl.constexpr, PADDED_N: tl.constexpr, SCALE_BITS: tl.constexpr,
):  # fmt: skip
    EACH: tl.constexpr = 32 // SCALE_BITS
    words = load_group(group_scales, step, n, AT, K, EACH * GROUP, PADDED_N)
    if SCALE_BITS == 8:  # e4m3 / 256
        scales = (((words >> (AT // GROUP % 4 * 8)) & 0x7F) << 20).to(tl.float32, bitcast=True) * 2.0**112
    elif SCALE_BITS == 16:
        scales = (words & -0x10000 if AT // GROUP % 2 else words << 16).to(tl.float32, bitcast=True)
    else:
        scales = words
    return scales


@triton.jit
def over_run(first, second, GROUP: tl.constexpr):
    # Spreads the [outputs, 1] parameters of a run's halves over its inputs.
    if GROUP % 32 != 0:
        first = side_by_side(first.broadcast_to(first.shape[0], 16), second.broadcast_to(first.shape[0], 16))
    return first


@triton.jit
def multiply_add(values, factor, addend):
    ones = tl.full((1, 1), 1.0, tl.float32)
    factor, addend = (ones * factor).to(values.dtype), (ones * addend).to(values.dtype)
    if values.dtype != tl.bfloat16:
        values = values * factor + addend
    else:  # left to itself, the compiler takes pairs of bfloat16 apart
        operands = [values, factor, addend]
        values = tl.inline_asm_elementwise("fma.rn.bf16x2 $0, $1, $2, $3;", "=r,r,r,r", operands, tl.bfloat16, True, 2)
    return values


@triton.jit
def integer_run(
    lines, group_zeros, step, n, RUN: tl.constexpr, K: tl.constexpr, GROUP: tl.constexpr, PADDED_N: tl.constexpr,
    BITS: tl.constexpr, ZERO: tl.constexpr, FRACTION: tl.constexpr, HALF: tl.constexpr, UNIT: tl.constexpr,
    DTYPE: tl.constexpr,
):  # fmt: skip
    # Returns (code - zero) × UNIT for [outputs, 32] weights. ZERO + FRACTION is the zero if no tensor holds it.
    TO: tl.constexpr = RUN * BITS % 8 if 4 % BITS == 0 else 0  # a code within a low byte needs no shift
    LIFT: tl.constexpr = (2.0**127 if tl.bfloat16 == HALF else 2.0**15) / (1 << TO)
    codes = as_halves(code_pairs(lines, RUN, BITS, TO), HALF)
    if group_zeros is None:
        values = multiply_add(codes, LIFT, -ZERO * UNIT).to(DTYPE)
        if FRACTION != 0:
            values = multiply_add(values, 1.0, -FRACTION * UNIT)
    else:
        first = load_group(group_zeros, step, n, 32 * RUN, K, GROUP, PADDED_N)
        zeros = over_run(first, load_group(group_zeros, step, n, 32 * RUN + 16, K, GROUP, PADDED_N), GROUP)
        if zeros.dtype == tl.int32:
            values = multiply_add(codes, LIFT, zeros * -UNIT).to(DTYPE)
        else:
            # An offset is rounded to DTYPE. Counted from the middle code, it is small and loses little.
            MIDDLE: tl.constexpr = 1 << (BITS - 1)
            values = multiply_add(multiply_add(codes, LIFT, -MIDDLE * UNIT).to(DTYPE), 1.0, (MIDDLE - zeros) * UNIT)
    return values


@triton.jit
def float_run(lines, RUN: tl.constexpr, BITS: tl.constexpr, MANTISSA: tl.constexpr, HALF: tl.constexpr):
    # With its fields in HALF's places, a small float is off only by the difference of the exponents' biases.
    TO: tl.constexpr = (7 if tl.bfloat16 == HALF else 10) - MANTISSA
    signs = code_pairs(lines, RUN, BITS, 16 - BITS) & 0x80008000
    sizes = code_pairs(lines, RUN, BITS, TO) & ((((1 << (BITS - 1)) - 1) * 0x10001) << TO)
    return as_halves(signs | sizes, HALF)


@triton.jit
def decode_step(
    weight, group_scales, group_zeros, step, n,
    K: tl.constexpr, GROUP: tl.constexpr, PADDED_N: tl.constexpr, SCALE_BITS: tl.constexpr,
    BITS: tl.constexpr, MANTISSA: tl.constexpr, ZERO: tl.constexpr, FRACTION: tl.constexpr,
    DTYPE: tl.constexpr, SCALE_LATER: tl.constexpr,
):  # fmt: skip
    # Returns [outputs, 128] weights, and their scales. If SCALE_LATER, a step's integers have one, not yet applied.
    HALF: tl.constexpr = tl.bfloat16 if tl.bfloat16 == DTYPE else tl.float16
    UNIT: tl.constexpr = 2.0**-6 if tl.bfloat16 == HALF else 2.0**-9
    BIAS: tl.constexpr = 127 if tl.bfloat16 == HALF else 15
    GAIN: tl.constexpr = 1 / UNIT if MANTISSA < 0 else 2.0 ** (BIAS + 1 - (1 << (BITS - 2 - MANTISSA)))
    lines = weight + (step.to(tl.int64) * PADDED_N + n) * (16 * BITS)

    runs = ()
    for run in tl.static_range(4):
        if MANTISSA < 0:
            values = integer_run(
                lines, group_zeros, step, n, run, K, GROUP, PADDED_N, BITS, ZERO, FRACTION, HALF, UNIT, DTYPE
            )
        else:
            values = float_run(lines, run, BITS, MANTISSA, HALF).to(DTYPE)
        if group_scales is None:
            scales = tl.full((n.shape[0], 1), GAIN, tl.float32)
        else:
            first = load_scales(group_scales, step, n, 32 * run, K, GROUP, PADDED_N, SCALE_BITS)
            second = load_scales(group_scales, step, n, 32 * run + 16, K, GROUP, PADDED_N, SCALE_BITS)
            scales = over_run(first, second, GROUP) * GAIN
        if not SCALE_LATER:
            values = multiply_add(values, scales, 0.0)
        runs = runs + (values,)  # noqa: RUF005 - Triton has no starred expressions
    return side_by_side(side_by_side(runs[0], runs[1]), side_by_side(runs[2], runs[3])), scales
