"""Formats, scales, rounding and packing, through QTensor."""

import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import pt2e_quant as pq

INTEGERS = [f"{kind}{bits}" for kind in ("int", "uint") for bits in range(1, 9)]
MINIFLOATS = {"fp6_e3m2": (3, 2), "fp6_e2m3": (2, 3), "fp4_e2m1": (2, 1)}
seeds = st.integers(0, 2**31)


@st.composite
def tensors_and_blocks(draw):
    shape = draw(st.lists(st.integers(1, 9), min_size=0, max_size=4))
    block = tuple(draw(st.sampled_from([-1, 1, 2, 4, 5])) for _ in shape)
    torch.manual_seed(draw(seeds))
    return torch.randn(shape) * 10 ** draw(st.integers(-6, 6)) + draw(st.sampled_from([0, 0, 3])), block


def per_element(values, block, shape):
    for axis, size in enumerate(block):
        values = values.repeat_interleave(shape[axis] if size == -1 else size, axis).narrow(axis, 0, shape[axis])
    return values


@given(tensors_and_blocks(), st.sampled_from([*INTEGERS[1:8], *INTEGERS[9:], "int16", "int32"]), st.booleans())
def test_error_is_at_most_half_a_step_and_zero_is_exact(tensor_and_block, format, symmetric):
    x, block = tensor_and_block
    x = x * (torch.rand(x.shape) > 0.2)
    quantized = pq.quantize_tensor(x, format, block, symmetric=symmetric)
    scale, zero_point = (per_element(p, block, x.shape) for p in (quantized.q_scale(), quantized.q_zero_point()))
    restored = quantized.dequantize()
    torch.testing.assert_close(restored, ((quantized.int_repr().double() - zero_point) * scale).float())
    assert ((restored - x).abs() <= scale * 0.51 + x.abs().max() * 1e-6).all()
    assert (restored[x == 0] == 0).all()


@given(seeds, st.floats(1e-3, 2), st.integers(0, 255), st.booleans())
def test_bytes_agree_with_torch(seed, scale, zero_point, signed):
    torch.manual_seed(seed)
    x = torch.cat([torch.randn(7, 40) * scale * 90, (torch.arange(-20, 20)[None] + 0.5) * scale])
    format, dtype, zero_point = (
        ("int8", torch.qint8, zero_point - 128) if signed else ("uint8", torch.quint8, zero_point)
    )
    ours = pq.quantize_tensor(x, format, scale=scale, zero_point=zero_point)
    assert torch.equal(ours.int_repr(), torch.quantize_per_tensor(x, scale, zero_point, dtype).int_repr())
    scales, zero_points = scale * (0.5 + torch.rand(8)), torch.full((8,), zero_point)
    ours = pq.quantize_tensor(x, format, (1, -1), scale=scales, zero_point=zero_points)
    assert torch.equal(ours.int_repr(), torch.quantize_per_channel(x, scales, zero_points, 0, dtype).int_repr())


@pytest.mark.parametrize(("format", "dtype"), [("fp8_e4m3", torch.float8_e4m3fn), ("fp8_e5m2", torch.float8_e5m2)])
def test_fp8_agrees_with_torch_and_saturates(format, dtype):
    x = torch.randn(999) * torch.logspace(-4, 1.5, 999)
    assert torch.equal(pq.quantize_tensor(x, format, scale=1.0).dequantize(), x.to(dtype).float())
    assert pq.quantize_tensor(torch.tensor([1e9]), format, scale=1.0).dequantize() == torch.finfo(dtype).max


@pytest.mark.parametrize("format", MINIFLOATS)
def test_minifloats_round_to_the_nearest_value_with_ties_to_even(format):
    exponent_bits, mantissa_bits = MINIFLOATS[format]
    bias, steps = 2 ** (exponent_bits - 1) - 1, 2**mantissa_bits
    table = torch.tensor(
        [
            (bool(e) + m / steps) * 2.0 ** (max(e, 1) - bias)
            for e, m in itertools.product(range(2**exponent_bits), range(steps))
        ]
    )
    x = torch.rand(2000) * table[-1] * 1.2
    nearest = table[(x[:, None] - table).abs().argmin(1)]
    assert torch.equal(pq.quantize_tensor(-x, format, scale=1.0).dequantize(), -nearest)
    ties = pq.quantize_tensor((table[:-1] + table[1:]) / 2, format, scale=1.0).int_repr()
    assert ties.tolist() == [code + code % 2 for code in range(len(table) - 1)]


@given(st.sampled_from(INTEGERS), st.integers(0, 70), seeds)
def test_packing_is_a_little_endian_stream_of_bits(format, count, seed):
    torch.manual_seed(seed)
    bits, signed = int(format[-1]), format[0] == "i"
    lowest = -(2 ** (bits - 1)) * signed
    codes = torch.randint(lowest, lowest + 2**bits, (count,), dtype=torch.int8 if signed else torch.uint8)
    packed = pq.pack(codes, format)
    fields = [code % 256 if bits == 8 else code - lowest for code in codes.tolist()]
    stream = sum(field << index * bits for index, field in enumerate(fields))
    assert bytes(packed.tolist()) == stream.to_bytes(math.ceil(count * bits / 8), "little")
    assert torch.equal(pq.unpack(packed, format, (count,)), codes)


def test_a_float_offset_spends_no_codes_on_the_way_to_zero():
    x = torch.rand(4, 40) + 100
    with_offset = pq.quantize_tensor(x, "uint4", (1, 32), float_offset=True)
    assert (with_offset.dequantize() - x).abs().max() < 1 / 29
    assert (pq.quantize_tensor(x, "uint4", (1, 32)).dequantize() - x).abs().max() > 0.4


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: pq.quantize_tensor(x, "int9"), "no format 'int9'.*int8"),
        (lambda x: pq.quantize_tensor(x, "int8", (1, 0)), "positive sizes"),
        (lambda x: pq.quantize_tensor(x, "int8", (1, 2, 3)), "each of the tensor's 2 axes"),
        (lambda x: pq.quantize_tensor(x / 0, "int8"), "NaN or infinite"),
        (lambda x: pq.quantize_tensor(x.long(), "int8"), "float tensor"),
        (lambda x: pq.quantize_tensor(x, "int8", scale=0.0), "positive"),
        (lambda x: pq.quantize_tensor(x, "int4", scale=1.0, zero_point=9), "within int4"),
        (lambda x: pq.quantize_tensor(x, "int8", (1, -1), scale=torch.ones(3)), "3 values"),
        (lambda x: pq.pack(torch.tensor([8], dtype=torch.int8), "int4"), "outside int4"),
        (lambda x: pq.unpack(torch.zeros(3, dtype=torch.uint8), "int4", (2, 2)), "take 2 bytes"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(pq.QuantizationError, match=message):
        call(torch.randn(4, 6))
