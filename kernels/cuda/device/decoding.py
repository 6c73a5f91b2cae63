"""Turns narrow weights into floats by placing their bits, two codes at a time. packing.py describes the layout.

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
def plane_bits(lines, RUN: tl.constexpr, POSITION: tl.constexpr, WIDTH: tl.constexpr):
    # The compiler merges the four runs' loads of a plane into one.
    return ((load_plane(lines, POSITION, WIDTH) >> (RUN * WIDTH)) & (((1 << WIDTH) - 1) * 0x10001)) << POSITION


@triton.jit
def code_pairs(lines, RUN: tl.constexpr, BITS: tl.constexpr):
    FIRST: tl.constexpr = 4 if BITS >= 4 else (2 if BITS >= 2 else 1)
    REST: tl.constexpr = BITS - FIRST
    pairs = plane_bits(lines, RUN, 0, FIRST)
    if REST == 3:
        pairs |= plane_bits(lines, RUN, FIRST, 2) | plane_bits(lines, RUN, FIRST + 2, 1)
    elif REST > 0:
        pairs |= plane_bits(lines, RUN, FIRST, REST)
    return pairs


@triton.jit
def as_halves(pairs, HALF: tl.constexpr):
    return tl.interleave(pairs.to(tl.uint16), (pairs >> 16).to(tl.uint16)).to(HALF, bitcast=True)


@triton.jit
def decode_run(
    lines, group_zeros, zero_index, RUN: tl.constexpr, BITS: tl.constexpr, MANTISSA: tl.constexpr,
    ZERO: tl.constexpr, FRACTION: tl.constexpr, DTYPE: tl.constexpr,
):  # fmt: skip
    # Returns code - zero for [outputs, 32] weights. ZERO + FRACTION is the zero if no tensor holds it.
    pairs = code_pairs(lines, RUN, BITS)
    if MANTISSA >= 0:
        # With its fields in fp16's places, a small float is off only by the difference of the exponents' biases.
        signs = (pairs << (16 - BITS)) & 0x80008000
        sizes = (pairs & (((1 << (BITS - 1)) - 1) * 0x10001)) << (10 - MANTISSA)
        values = as_halves(signs | sizes, tl.float16) * (1 << (16 - (1 << (BITS - 2 - MANTISSA))))
    else:
        # As the mantissa of 1024 in fp16, or of 128 in bf16, a code adds itself to that number.
        IN_BF16: tl.constexpr = (tl.bfloat16 == DTYPE) & (BITS < 8)
        HALF: tl.constexpr = tl.bfloat16 if IN_BF16 else tl.float16
        BASE: tl.constexpr = 128 if IN_BF16 else 1024
        BASE_BITS: tl.constexpr = 0x4300 if IN_BF16 else 0x6400
        values = as_halves(pairs | (BASE_BITS * 0x10001), HALF)
        if group_zeros is None:
            values -= BASE + ZERO
            if FRACTION != 0:
                values = values.to(DTYPE) - FRACTION
        elif group_zeros.dtype.element_ty == tl.int32:
            values -= (tl.load(group_zeros + zero_index) | BASE_BITS).to(tl.uint16).to(HALF, bitcast=True)
        else:
            # An offset is rounded to DTYPE. Counted from the middle code, it is small and loses little.
            MIDDLE: tl.constexpr = 1 << (BITS - 1)
            values = (values - (BASE + MIDDLE)).to(DTYPE) - (tl.load(group_zeros + zero_index) - MIDDLE).to(DTYPE)
    return values.to(DTYPE)


@triton.jit
def group_of(step, RUN: tl.constexpr, K: tl.constexpr, GROUP: tl.constexpr):
    if GROUP == 0:
        group = 0
    elif GROUP % 128 == 0:  # the same for all runs, which then share one load
        group = step // (GROUP // 128)
    else:
        group = (step * 4 + RUN) // (GROUP // 32)
    if GROUP > 0:
        group = tl.minimum(group, (K - 1) // GROUP)
    return group


@triton.jit
def load_scales(group_scales, step, n, RUN: tl.constexpr, K: tl.constexpr, GROUP: tl.constexpr, PADDED_N: tl.constexpr):
    if group_scales.dtype.element_ty == tl.int32:
        words = tl.load(group_scales + group_of(step, RUN // 2 * 2, K, 2 * GROUP) * PADDED_N + n)
        scales = (words & -0x10000 if RUN * 32 // GROUP % 2 else words << 16).to(tl.float32, bitcast=True)
    else:
        scales = tl.load(group_scales + group_of(step, RUN, K, GROUP) * PADDED_N + n)
    return scales


@triton.jit
def side_by_side(left, right):
    # Each thread already holds the same places of both, so this only renames registers.
    return tl.reshape(tl.permute(tl.join(left, right), (0, 2, 1)), (left.shape[0], 2 * left.shape[1]))
