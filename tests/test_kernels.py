"""The x86 ops against plain references. test_instruction_sets.py runs this file again at every other level."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given, settings
from hypothesis import strategies as st

from pt2e_quant.kernels.x86 import grouped, packing
from pt2e_quant.kernels.x86.ops import NO_EPILOGUE, x86
from pt2e_quant.numerics.affine import QParams
from pt2e_quant.numerics.formats import as_format
from support import ACTIVATIONS, sqnr

seeds, zero_points, threads = st.integers(0, 2**31), st.integers(0, 255), st.integers(1, 3)
kinds = st.sampled_from(["small", "typical", "uniform", "extreme", "highest"])
row_counts = st.integers(0, 2) | st.integers(3, 150)  # one or two rows have kernels of their own


@pytest.fixture(autouse=True)
def _restore_threads():
    count = torch.get_num_threads()
    yield
    torch.set_num_threads(count)


def values(kind, shape, low, high):
    """Between them, the kinds reach every way of summing, and its limits."""
    if kind in ("small", "typical"):
        drawn = torch.randn(shape) * (high - low) * (0.03 if kind == "small" else 0.15)
    else:
        drawn = {
            "uniform": torch.randint(low, high + 1, shape),
            "extreme": torch.randn(shape) * 1e6,
            "highest": torch.full(shape, high),
        }[kind]
    return drawn.clamp(low, high).to(torch.int8 if low < 0 else torch.uint8)


def per_token(x):
    ops = torch.ops.quantized_decomposed
    parameters = (*ops.choose_qparams_per_token_asymmetric(x, torch.int8), -128, 127, torch.int8)
    return ops.dequantize_per_token(ops.quantize_per_token(x, *parameters), *parameters, torch.float32)


def on_a_grid(rows, size):
    """Rows whose own quantization has no ties, so that it does not depend on the precision of a division."""
    codes = torch.randint(256, (rows, size)).float()
    codes[:, 0], codes[:, -1] = 0, 255
    return (
        codes - torch.randint(256, (rows, 1)) + (torch.rand(rows, size) - 0.5) * 0.2 * (codes % 255 > 0)
    ) * torch.rand(rows, 1).add(0.1)


def unit_channels(outputs, groups=1):
    ones = packing.pad_channels(torch.ones(outputs), groups)
    return ones, ones * 0


def close(actual, expected, tolerance=1e-5):
    torch.testing.assert_close(
        actual,
        expected.float(),
        rtol=0,
        atol=tolerance * max(float(expected.abs().max()), 1e-30) if expected.numel() else 0,
    )


@given(row_counts, st.integers(1, 300), st.integers(1, 150), kinds, kinds, zero_points, threads, seeds)
def test_linear_sums_are_exact(rows, inputs, outputs, input_kind, weight_kind, zero_point, thread_count, seed):
    torch.manual_seed(seed), torch.set_num_threads(thread_count)
    x, weight = values(input_kind, (rows, inputs), 0, 255), values(weight_kind, (outputs, inputs), -128, 127)
    result = x86.int8_linear(
        x, zero_point, *packing.pack(weight), *unit_channels(outputs), inputs, outputs, *NO_EPILOGUE
    )
    assert torch.equal(result.long(), (x.long() - zero_point) @ weight.long().T)


@pytest.mark.parametrize("weight", [-128, -127, -65, -33, -17, 16, 17, 32, 33, 64, 65, 127])
@pytest.mark.parametrize("signs", [[1], [1, -1], [1, 1, -1, -1, -1, -1, 1, 1]])
@pytest.mark.parametrize(("floor", "zero_point"), [(0, 0), (0, 128), (45, 128)])
def test_no_activation_saturates_at_any_peak(weight, signs, floor, zero_point):
    """Each tile of rows has another peak. Its rows reach that in no column, in all, and in those of one sign."""
    torch.set_num_threads(1)
    pattern = torch.tensor(signs).repeat(32 // len(signs))
    rows = torch.stack([pattern == 0, pattern != 0, pattern > 0, pattern < 0]).repeat(16, 1)
    x = (torch.arange(256 - floor)[:, None, None] * rows + floor).flatten(0, 1).byte()
    codes = (weight * pattern).clamp(max=127).char().repeat(40, 1)
    x[1::2, 0], codes[:, 0] = 255, 0  # in the first chunk, only each column's own peak can prove anything
    result = x86.int8_linear(x, zero_point, *packing.pack(codes), *unit_channels(40), 32, 40, *NO_EPILOGUE)
    assert torch.equal(result.double(), (x.double() - zero_point) @ codes.double().T)


@given(st.integers(3, 150), st.integers(1, 200), kinds, st.integers(16, 255), st.integers(1, 50), seeds)
def test_sums_around_a_high_zero_point_are_exact(rows, inputs, weight_kind, zero_point, spread, seed):
    torch.manual_seed(seed)
    x = (
        ((torch.randn(rows, inputs) * torch.rand(inputs) + torch.randn(inputs)) * spread + zero_point)
        .clamp(0, 255)
        .byte()
    )
    weight = values(weight_kind, (100, inputs), -128, 127)
    result = x86.int8_linear(x, zero_point, *packing.pack(weight), *unit_channels(100), inputs, 100, *NO_EPILOGUE)
    assert torch.equal(result.long(), (x.long() - zero_point) @ weight.long().T)


def assert_rounds_to_nearest(op, sums, pad, adds, clamps, zero_point):
    """`op` takes the scales, the bias and an epilogue. `sums` are its exact ones."""
    scales, bias = torch.rand(sums.shape[-1]) * 4 / sums.abs().max().clamp(min=1), torch.randn(sums.shape[-1])
    codes = values("uniform", sums.shape, 0, 255)
    expected = sums * scales + bias + adds * (codes.double() - 77) * 0.02
    epilogue = (*((codes, [0.02, 77]) if adds else (None, [])), "none", 0.0, [0, 3] * clamps, [0.025, zero_point])
    expected = (expected.clamp(0, 3) if clamps else expected) / 0.025 + zero_point
    assert (op((pad(scales), pad(bias)), epilogue) - expected.clamp(0, 255)).abs().max() <= 0.501


@given(st.integers(1, 40) | st.just(2100), st.integers(1, 90), st.booleans(), st.booleans(), zero_points, seeds)
def test_requantized_sums_are_rounded_to_nearest(rows, outputs, adds, clamps, zero_point, seed):
    torch.manual_seed(seed)
    x, weight = values("uniform", (rows, 20), 0, 255), values("typical", (outputs, 20), -127, 127)

    def linear(channels, epilogue):
        return x86.int8_linear(x, 99, *packing.pack(weight), *channels, 20, outputs, *epilogue)

    sums = (x.double() - 99) @ weight.double().T
    assert_rounds_to_nearest(linear, sums, packing.pad_channels, adds, clamps, zero_point)


@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"), [(600, 1024, 40), (49, 4608, 200), (3, 512, 1000), (300, 64, 700)]
)
@pytest.mark.parametrize("thread_count", [1, 2, 5])
def test_every_tiling_covers_the_output(rows, inputs, outputs, thread_count):
    torch.set_num_threads(thread_count)
    x, weight = values("typical", (rows, inputs), 0, 255), values("typical", (outputs, inputs), -127, 127)
    result = x86.int8_linear(x, 9, *packing.pack(weight), *unit_channels(outputs), inputs, outputs, *NO_EPILOGUE)
    assert torch.equal(result.double(), (x.double() - 9) @ weight.double().T)


@st.composite
def windows(draw):
    count = draw(st.integers(1, 3))
    kernel, stride, dilation = (
        draw(st.lists(st.integers(1, most), min_size=count, max_size=count)) for most in (3, 3, 2)
    )
    padding = draw(st.lists(st.integers(0, 3), min_size=2 * count, max_size=2 * count))
    sizes = [(k - 1) * d + draw(st.integers(1, 40 // count**2 + 1)) for k, d in zip(kernel, dilation, strict=True)]
    return sizes, (kernel, stride, padding, dilation)


@st.composite
def square_windows(draw):
    size, stride = draw(st.sampled_from([3, 5, 7])), draw(st.sampled_from([[1, 1], [2, 2], [1, 2]]))
    padding = draw(st.lists(st.integers(0, 3), min_size=4, max_size=4))
    dilation = draw(st.sampled_from([1, 1, 2, 3]))
    sizes = [(size - 1) * dilation + draw(st.integers(1, most)) for most in (12, 70)]
    return sizes, ([size, size], stride, padding, [dilation] * 2)


def convolve(x, weight, window, groups):
    kernel, stride, padding, dilation = window
    padded = F.pad(
        x.movedim(-1, 1).double(),
        [side for axis in reversed(range(len(kernel))) for side in padding[axis :: len(kernel)]],
    )
    return getattr(F, f"conv{len(kernel)}d")(padded, weight.double(), None, stride, 0, dilation, groups).movedim(1, -1)


@given(
    windows(),
    st.integers(1, 3),
    st.sampled_from([1, 3, 16]),
    st.integers(1, 36),
    kinds,
    kinds,
    zero_points,
    threads,
    seeds,
)
def test_convolution_sums_are_exact(
    shape, groups, inputs, outputs, input_kind, weight_kind, zero_point, thread_count, seed
):
    torch.manual_seed(seed), torch.set_num_threads(thread_count)
    (sizes, window), channels = shape, (groups * inputs, groups * outputs)
    x, weight = (
        values(input_kind, (2, *sizes, channels[0]), 0, 255),
        values(weight_kind, (channels[1], inputs, *window[0]), -128, 127),
    )
    merged, fewer = packing.merge_groups(weight, groups)
    result = x86.int8_conv(
        x,
        zero_point,
        *packing.pack(merged, fewer),
        *unit_channels(channels[1], fewer),
        *channels,
        *window,
        None,
        *NO_EPILOGUE,
    )
    assert torch.equal(result.double(), convolve(x.int() - zero_point, weight, window, groups))


@given(
    st.integers(14, 23),
    st.integers(14, 23),
    st.sampled_from([32, 96]),
    st.integers(1, 80),
    kinds,
    kinds,
    zero_points,
    threads,
    seeds,
)
def test_winograd_sums_are_exact(
    height, width, inputs, outputs, input_kind, weight_kind, zero_point, thread_count, seed
):
    torch.manual_seed(seed), torch.set_num_threads(thread_count)
    x, weight = (
        values(input_kind, (2, height, width, inputs), 0, 255),
        values(weight_kind, (outputs, inputs, 3, 3), -128, 127),
    )
    window, packed = (
        ([3, 3], [1, 1], torch.randint(3, (4,)).tolist(), [1, 1]),
        (*packing.pack(weight), *unit_channels(outputs)),
    )
    result = x86.int8_conv(x, zero_point, *packed, inputs, outputs, *window, packing.winograd_key(weight), *NO_EPILOGUE)
    assert torch.equal(result, convolve(x.int() - zero_point, weight, window, 1).float())


@settings(max_examples=12)
@given(st.integers(1, 2), st.integers(3, 9), st.integers(1, 2), st.integers(0, 1), st.booleans(), threads, seeds)
@example(1, 7, 1, 0, False, 1, 0)
def test_wide_layers_on_small_padded_images(batch, size, stride, zero_point, adds, thread_count, seed):
    """Padding that is all zeros is skipped, with the pixels in another order."""
    torch.manual_seed(seed), torch.set_num_threads(thread_count)
    x, weight = values("uniform", (batch, 7, size, 128), 0, 255), values("typical", (130, 128, 3, 3), -128, 127)
    window = ([3, 3], [stride] * 2, torch.randint(1, 3, (4,)).tolist(), [1, 1])

    def conv(channels, epilogue):
        return x86.int8_conv(x, zero_point, *packing.pack(weight), *channels, 128, 130, *window, None, *epilogue)

    sums = convolve(x.int() - zero_point, weight, window, 1)
    assert torch.equal(conv(unit_channels(130), NO_EPILOGUE).double(), sums)
    assert_rounds_to_nearest(conv, sums, packing.pad_channels, adds, False, 128)


def test_winograd_is_not_offered_where_it_would_overflow():
    assert packing.winograd_key(torch.full((1, 96, 3, 3), -128, dtype=torch.int8)) is not None
    assert packing.winograd_key(torch.full((1, 128, 3, 3), -128, dtype=torch.int8)) is None


@given(windows() | square_windows(), st.integers(1, 100), kinds, kinds, zero_points, threads, seeds)
@example(([9, 9], ([7, 7], [1, 1], [3] * 4, [1, 1])), 70, "highest", "highest", 0, 1, 0)
def test_depthwise_sums_are_exact(shape, channels, input_kind, weight_kind, zero_point, thread_count, seed):
    torch.manual_seed(seed), torch.set_num_threads(thread_count)
    sizes, window = shape
    x, weight = (
        values(input_kind, (2, *sizes, channels), 0, 255),
        values(weight_kind, (channels, 1, *window[0]), -128, 127),
    )
    ones = packing.pad_depthwise_channels(torch.ones(channels))

    def conv(scaling, epilogue):
        return x86.int8_depthwise_conv(
            x, zero_point, *packing.pack_depthwise(weight), *scaling, channels, *window, *epilogue
        )

    sums = convolve(x.int() - zero_point, weight, window, channels)
    assert torch.equal(conv((ones, ones * 0), NO_EPILOGUE).double(), sums)
    assert_rounds_to_nearest(conv, sums, packing.pad_depthwise_channels, seed % 3 == 0, seed % 2, seed % 256)


@given(st.integers(1, 40), st.integers(2, 200), st.integers(1, 70), kinds, seeds)
def test_dynamic_linear_quantizes_each_token(rows, inputs, outputs, weight_kind, seed):
    torch.manual_seed(seed)
    x, weight = on_a_grid(rows, inputs), values(weight_kind, (outputs, inputs), -128, 127)
    result = x86.int8_linear(x, 0, *packing.pack(weight), *unit_channels(outputs), inputs, outputs, *NO_EPILOGUE)
    close(result, per_token(x).double() @ weight.double().T)


@given(
    st.integers(1, 7),
    st.integers(1, 40),
    st.integers(2, 200),
    st.integers(1, 70),
    st.sampled_from([32, 64, -1]),
    kinds,
    threads,
    seeds,
)
@example(4, 137, 700, 150, 64, "uniform", 2, 1)  # several blocks of rows, slabs and spans
@example(7, 77, 330, 20, -1, "uniform", 3, 0)
@example(4, 3, 100, 2100, 32, "uniform", 1, 0)  # streamed rows, over several spans
def test_narrow_weights_times_int8(bits, rows, inputs, outputs, group, weight_kind, thread_count, seed):
    torch.manual_seed(seed), torch.set_num_threads(thread_count)
    format = as_format(f"int{bits}")
    codes = values(weight_kind, (outputs, inputs), int(format.min), int(format.max))
    scale = (
        (torch.rand(outputs, math.ceil(inputs / group) if group > 0 else 1) + 0.1)
        .to(torch.bfloat16 if seed % 2 else torch.float32)
        .float()
    )
    packed = grouped.pack(codes, QParams(scale, torch.zeros_like(scale, dtype=torch.int32)), format, (1, group))
    weight = codes * scale.repeat_interleave(group if group > 0 else inputs, 1)[:, :inputs]
    for x in (
        on_a_grid(rows, inputs),
        on_a_grid(1 + seed % 2, inputs),
        F.pad(torch.zeros(4, inputs - 1), (0, 1), value=255),
        F.pad(torch.ones(4, inputs - 1), (0, 1)),
    ):
        error = x86.grouped_linear(x, True, inputs, *packed, *NO_EPILOGUE) - per_token(x).double() @ weight.double().T
        assert error.abs().max() <= 1e-6 * x.abs().max() * weight.abs().sum(1).max()


@given(
    row_counts,
    st.integers(1, 100),
    st.sampled_from(["layer_norm", "rms_norm", "scale", "silu", "gelu"]),
    threads,
    seeds,
)
def test_prologue(rows, inputs, kind, thread_count, seed):
    torch.manual_seed(seed), torch.set_num_threads(thread_count)
    both = torch.randn(2, rows, 2 * inputs) + 1
    x, other = (both if seed % 2 else both.transpose(0, 1)).chunk(2, dim=-1)
    weight, bias = (torch.randn(inputs) if seed % n else None for n in (3, 5))
    if kind in ACTIVATIONS:
        prologue, expected = (kind, other), ACTIVATIONS[kind](x) * other
    elif kind == "scale":
        prologue, expected = (kind, factor := torch.randn(inputs)), x * factor
    else:
        affine = (weight, bias) if kind == "layer_norm" else (weight,)
        prologue, expected = (kind, *(*affine, None)[:2], 0.01), getattr(F, kind)(x, [inputs], *affine, 0.01)
    torch.testing.assert_close(x86.prologue(x, *prologue), expected)
    identity, ones = torch.eye(inputs, dtype=torch.int8), torch.ones(inputs, 1)
    packed = grouped.pack(identity, QParams(ones, ones.int() * 0), as_format("int4"), (1, -1))
    torch.testing.assert_close(x86.grouped_linear(x, False, inputs, *packed, *NO_EPILOGUE, *prologue), expected)
    layer = (0, *packing.pack(identity), *unit_channels(inputs), inputs, inputs, *NO_EPILOGUE)
    close(x86.int8_linear(x, *layer, *prologue), expected, 1 / 250)


@given(st.integers(0, 70), st.integers(1, 100), st.booleans(), threads, seeds)
def test_prologue_moves_rows(rows, size, normalizes, thread_count, seed):
    torch.manual_seed(seed), torch.set_num_threads(thread_count)
    x, sources = torch.randn(3, 7, size), torch.randint(-1, 21, (2, rows), dtype=torch.int32)
    prologue = ("layer_norm" if normalizes else "none", None, None, 0.01)
    expected = F.pad((F.layer_norm(x, [size], eps=0.01) if normalizes else x).flatten(0, 1), [0, 0, 0, 1])[sources]
    torch.testing.assert_close(x86.prologue(x, *prologue, [], sources), expected)
    codes = x86.prologue(x, *prologue, [0.02, 99], sources)
    assert ((codes - (expected / 0.02 + 99).clamp(0, 255)).abs() <= 0.501).all()
    codes = values("uniform", (21, size), 0, 255)
    moved = x86.prologue(codes, "none", None, None, 0.0, [0.02, 99], sources)
    assert torch.equal(moved, F.pad(codes, [0, 0, 0, 1], value=99)[sources])


@pytest.mark.parametrize("row", [-2, 3])
def test_prologue_refuses_rows_that_its_input_lacks(row):
    with pytest.raises(RuntimeError, match="sources must be from -1 to 2"):
        x86.prologue(torch.ones(3, 4), "none", None, None, 0.0, [], torch.tensor([0, row], dtype=torch.int32))


@pytest.mark.parametrize(("rows", "thread_count"), [(1, 2), (50, 2), (333, 1), (700, 3)])
def test_an_mlp_is_its_two_layers(rows, thread_count):
    torch.manual_seed(0), torch.set_num_threads(thread_count)
    x, residual = torch.randn(rows, 24), torch.randn(rows, 20)
    first, second = (
        (*packing.pack(values("typical", shape, -127, 127)), *map(packing.pad_channels, torch.rand(2, shape[0]) / 99))
        for shape in ((70, 24), (20, 70))
    )
    norm, between, last = ("layer_norm", None, None, 0.01), ("gelu", 0.0, [-0.1, 1.0]), (residual, *NO_EPILOGUE[1:])
    hidden = x86.int8_linear(x, 0, *first, 24, 70, None, [], *between, [], *norm)
    expected = x86.int8_linear(hidden, 0, *second, 70, 20, *last)
    assert torch.equal(x86.int8_mlp(x, *first, 24, *between, *second, 70, 20, *last, *norm), expected)


@given(windows() | square_windows(), st.sampled_from([1, 24]), st.integers(0, 65535), st.booleans(), threads, seeds)
@example(([150, 100], ([3, 3], [1, 1], [1] * 4, [1, 1])), 24, 30000, True, 2, 0)  # these run in bands
@example(([301, 99], ([3, 2], [2, 1], [3, 0, 0, 1], [2, 1])), 24, 300, False, 1, 0)
@example(([70, 99], ([1, 1], [1, 1], [0] * 4, [1, 1])), 24, 65000, True, 3, 0)
def test_convolution_of_16_bit_codes(shape, outputs, zero_point, quantizes, thread_count, seed):
    torch.manual_seed(seed), torch.set_num_threads(thread_count)
    sizes, window = shape
    codes, weight = torch.randint(-99, 65600, (2, *sizes, 3)), values("typical", (outputs, 3, *window[0]), -127, 127)
    sums = convolve(codes.clamp(1, 65535) - zero_point, weight, window, 1) / 2**22
    residual, bias = torch.randn(sums.shape), torch.randn(outputs)
    channels = packing.pad_channels(torch.full([outputs], 2.0**-22)), packing.pad_channels(bias)
    epilogue = residual, [], "none", 0.0, [-1, 9], [0.05, 30] * quantizes
    layer = 0, *packing.pack(weight), *channels, 3, outputs, *window, None, *epilogue
    result = x86.int8_conv((codes - zero_point) / 4, *layer, [0.25, zero_point, 1, 65535])
    expected = (sums + bias + residual).clamp(-1, 9)
    assert (result - (expected / 0.05 + 30 if quantizes else expected)).abs().max() <= (0.501 if quantizes else 1e-5)


@given(
    st.sampled_from([(1, 5), (1, 600), (1, 1100), (2, 16)]),
    st.sampled_from([1, 3]),
    st.integers(1, 70),
    st.sampled_from([16, 80]),
    st.sampled_from([0, 9, 32768, 65535]),
    kinds,
    threads,
    seeds,
)
@example((1, 1100), 1, 13, 16, 0, "extreme", 2, 0)
def test_long_sums_of_16_bit_codes(inputs, kernel, pixels, outputs, zero_point, kind, thread_count, seed):
    torch.manual_seed(seed), torch.set_num_threads(thread_count)
    (groups, depth), window = inputs, ([kernel], [1], [kernel // 2] * 2, [1])
    x = (values(kind, (2, pixels, groups * depth), 0, 255).long() * 257 - zero_point).float()
    weight = values(kind, (groups * outputs, depth, kernel), -128, 127)
    channels = torch.ones(len(weight)), torch.zeros(len(weight))
    layer = 0, *packing.pack(weight, groups), *channels, groups * depth, len(weight), *window, None, *NO_EPILOGUE
    close(x86.int8_conv(x, *layer, [1.0, zero_point, 0, 65535]), convolve(x, weight, window, groups), 1e-6)


@pytest.mark.parametrize(("words", "decibels"), [([], 35), ([0, 32768, 1, 65535], 80)])
def test_each_large_image_gets_its_own_scale(words, decibels):
    torch.manual_seed(0), torch.set_num_threads(2)
    x = torch.randn(4, 211, 211, 3) * torch.tensor([1e-6, 1e6, 1, 0]).view(4, 1, 1, 1)
    x[0, -1, -1, -1], x[2, 100, 7, 0] = -6e-6, torch.inf
    weight, window = values("typical", (8, 3, 2, 2), -127, 127), ([2, 2], [2, 2], [1, 1, 0, 0], [1, 1])
    result = x86.int8_conv(x, 0, *packing.pack(weight), *unit_channels(8), 3, 8, *window, None, *NO_EPILOGUE, words)
    expected = convolve(x, weight, window, 1).float()
    assert sqnr([*result[:2], result[3]], [*expected[:2], expected[3]]) > decibels
    assert sqnr(result[0, -1, -1], expected[0, -1, -1]) > decibels - 10
    assert result[2].isnan().all()


@given(row_counts, st.integers(1, 5), st.integers(2, 70), st.integers(1, 40), threads, seeds)
def test_experts(rows, count, inputs, outputs, thread_count, seed):
    torch.manual_seed(seed), torch.set_num_threads(thread_count)
    codes, scale = values("uniform", (count * outputs, inputs), -8, 7), torch.rand(count * outputs, 1) + 0.1
    x, experts = (
        on_a_grid(rows, inputs),
        torch.randint(-1, count + 1, (rows,), dtype=[torch.int32, torch.int64][seed % 2]),
    )
    matrices = F.pad((codes * scale).view(count, outputs, inputs), (0, 0, 0, 0, 0, 1))[experts]  # the last is zero
    packed = grouped.pack(codes, QParams(scale, scale.int() * 0), as_format("int4"), (1, -1))
    scales = packing.pad_channels(scale.flatten())
    for result, seen in [
        (x86.grouped_experts(x, False, inputs, *packed, experts, count), x),
        (x86.grouped_experts(x, True, inputs, *packed, experts, count), per_token(x) if rows else x),
        (
            x86.int8_experts(x, *packing.pack(codes), scales, scales * 0, inputs, len(codes), experts, count),
            per_token(x) if rows else x,
        ),
    ]:
        close(result, (matrices.double() @ seen.double()[..., None]).squeeze(2), 1e-4)


@given(st.sampled_from([0, 1, 3, 20, 200]), st.integers(1, 5), st.integers(2, 70), st.integers(1, 40), threads, seeds)
def test_batches_of_matrices(rows, count, inputs, outputs, thread_count, seed):
    torch.manual_seed(seed), torch.set_num_threads(thread_count)
    codes, scale = values("uniform", (count * outputs, inputs), -8, 7), torch.rand(count * outputs, 1) + 0.1
    x, matrices = on_a_grid(rows * count, inputs), (codes * scale).view(count, outputs, inputs).double()
    x, rounded = (each.view(rows, count, inputs) for each in (x, per_token(x) if rows else x))
    packed = grouped.pack(codes, QParams(scale, scale.int() * 0), as_format("int4"), (1, -1))
    scales = packing.pad_channels(scale.flatten())
    for result, seen in [
        (x86.grouped_batched(x, False, inputs, *packed), x),
        (x86.grouped_batched(x, True, inputs, *packed), rounded),
        (x86.int8_batched(x, *packing.pack(codes), scales, scales * 0, inputs, len(codes)), rounded),
    ]:
        close(result, torch.einsum("rci,coi->rco", seen.double(), matrices), 1e-4)


@given(row_counts, st.integers(1, 40), st.integers(1, 70), st.integers(2, 8), threads, seeds)
def test_lookups(count, rows, inputs, bits, thread_count, seed):
    torch.manual_seed(seed), torch.set_num_threads(thread_count)
    format, indices = (
        as_format(f"int{bits}"),
        torch.randint(rows, (2, count), dtype=[torch.int32, torch.int64][seed % 2]),
    )
    codes, scale = values("uniform", (rows, inputs), int(format.min), int(format.max)), torch.rand(rows, 3) + 0.1
    scale, zero = (each[:, : math.ceil(inputs / 32)] for each in (scale, torch.randint(-1, 2, scale.shape)))
    packed, first = grouped.pack(codes, QParams(scale, zero), format, (1, 32)), scale[:, 0].contiguous()
    scale, zero = (each.repeat_interleave(32, 1)[:, :inputs] for each in (scale, zero))
    for look_up, table in [
        (lambda at: x86.grouped_lookup(at, inputs, *packed), (codes - zero) * scale),
        (lambda at: x86.int8_lookup(at, codes, first, inputs), codes * first[:, None]),
        (lambda at: x86.int8_lookup(at, packing.pack(codes).weight, first, inputs), codes * first[:, None]),
    ]:
        assert torch.equal(look_up(indices), table[indices])
        with pytest.raises(IndexError, match=f"table of {rows} rows"):
            look_up(torch.tensor([0, -1 if seed % 3 else rows]))


def test_a_token_that_is_not_finite_stays_so_and_spares_the_others():
    x = torch.randn(3, 20)
    x[0, 19], x[1, 0] = torch.nan, torch.inf
    result = x86.int8_linear(
        x, 0, *packing.pack(values("typical", (4, 20), -127, 127)), *unit_channels(4), 20, 4, *NO_EPILOGUE
    )
    assert result.isnan().all(1).tolist() == [True, True, False]


@given(
    st.sampled_from(list(ACTIVATIONS)),
    st.integers(0, 20000),
    st.sampled_from([None, "bytes", "floats"]),
    st.booleans(),
    st.booleans(),
    seeds,
)
def test_epilogue(activation, size, residual_kind, clamps, quantizes, seed):
    torch.manual_seed(seed)
    x, codes = torch.randn(size) * torch.logspace(-3, 2, size), values("uniform", (size,), 0, 255)
    added = (codes.float() - 100) * 0.02
    residual = {None: (None, []), "bytes": (codes, [0.02, 100]), "floats": (added, [])}[residual_kind]
    expected = ACTIVATIONS[activation]((x + added if residual_kind else x).double()).clamp(
        *((-1, 6) if clamps else (-math.inf, math.inf))
    )
    result = x86.int8_pointwise(
        x, [], *residual, activation, 0.25, [-1, 6] if clamps else [], [0.05, 31] if quantizes else []
    )
    if quantizes:
        assert ((result - (expected / 0.05 + 31).clamp(0, 255)).abs() <= 0.501).all()
    else:
        torch.testing.assert_close(result, expected.float(), rtol=2e-6, atol=1e-6)


@given(st.integers(0, 2), st.integers(1, 4), st.integers(1, 70), st.integers(1, 70), threads, seeds)
def test_images_become_channels_last_bytes(batch, channels, height, width, thread_count, seed):
    torch.manual_seed(seed), torch.set_num_threads(thread_count)
    x = torch.randn(batch, channels, height, width)
    expected = ((x * 64).round() + 100).clamp(0, 255).byte().permute(0, 2, 3, 1)
    assert torch.equal(x86.int8_image(x, *NO_EPILOGUE[:-1], [1 / 64, 100]), expected)


@given(row_counts, st.lists(st.integers(0, 150), min_size=1, max_size=4), threads, seeds)
def test_joined_channels_are_scaled_and_shifted(rows, widths, thread_count, seed):
    torch.manual_seed(seed), torch.set_num_threads(thread_count)
    parts, (factors, shifts) = [torch.randn(2, rows, width) for width in widths], torch.randn(2, sum(widths) + 16)
    expected = torch.cat(parts, -1).double() * factors[:-16] + shifts[:-16]
    close(x86.int8_affine(parts, factors, shifts, *NO_EPILOGUE), expected)


@given(row_counts, st.integers(0, 300) | st.just(5000), st.sampled_from([0, -1e9, -math.inf]), threads, seeds)
def test_softmax(rows, size, hidden, thread_count, seed):
    torch.manual_seed(seed), torch.set_num_threads(thread_count)
    scores = (torch.randn(rows, size) * 5).where(torch.rand(rows, size) < 0.7, hidden)
    torch.testing.assert_close(x86.softmax(scores, *NO_EPILOGUE), scores.double().softmax(-1).float(), equal_nan=True)


@given(windows(), st.integers(1, 100), st.booleans(), st.booleans(), seeds)
def test_pooling(shape, channels, ceil_mode, count_padding, seed):
    torch.manual_seed(seed)
    sizes, (kernel, stride, padding, dilation) = shape
    padding = [min(pad, size // 2) for pad, size in zip(padding, kernel, strict=False)]
    codes = values("uniform", (2, *sizes, channels), 0, 255)
    x = (codes.movedim(-1, 1).double() - 7) * 0.5

    def reference(name, *arguments):
        return getattr(F, f"{name}{len(sizes)}d")(x, *arguments).movedim(1, -1)

    floats, window = (codes.float() - 7) * 0.5, (kernel, stride, padding * 2)
    largest = reference("max_pool", kernel, stride, padding, dilation, ceil_mode)
    assert torch.equal((x86.int8_max_pool(codes, *window, dilation, ceil_mode).double() - 7) / 2, largest.clamp(-3.5))
    assert torch.equal(x86.int8_max_pool(floats, *window, dilation, ceil_mode).double(), largest)
    options = (ceil_mode, count_padding)
    for image in ((codes, [0.5, 7]), (floats, [])):
        averages = x86.int8_avg_pool(*image, *window, *options, *NO_EPILOGUE)
        close(averages, reference("avg_pool", kernel, stride, padding, *options))
        close(x86.int8_adaptive_avg_pool(*image, stride, *NO_EPILOGUE), reference("adaptive_avg_pool", stride))


@given(st.integers(1, 40), st.integers(0, 100), st.integers(1, 90), kinds, kinds, zero_points, zero_points, seeds)
def test_matmul_sums_are_exact(rows, depth, columns, a_kind, b_kind, a_zero, b_zero, seed):
    torch.manual_seed(seed)
    a, b = values(a_kind, (3, rows, depth), 0, 255), values(b_kind, (3, depth, columns), 0, 255)
    assert torch.equal(
        x86.int8_matmul(a, [1, a_zero], b, [1, b_zero], *NO_EPILOGUE).long(), (a.long() - a_zero) @ (b.long() - b_zero)
    )


@given(
    st.tuples(
        st.integers(1, 3), st.sampled_from([1, 1, 2, 13, 50]), st.integers(1, 300), st.sampled_from([5, 16, 64, 80])
    ),
    st.sampled_from([None, "causal", "bool", "float", "biased", "filled part"]),
    st.booleans(),
    threads,
    seeds,
)
def test_attention(sizes, masking, quantized, thread_count, seed):
    torch.manual_seed(seed), torch.set_num_threads(thread_count)
    group, queries, keys, features = sizes
    codes = [
        values("uniform", (2, tokens, heads, features), 0, 255).transpose(1, 2)
        for tokens, heads in ((queries, 2 * group), (keys, 2), (keys, 2))
    ]
    floats = [(each.float() - 120) / 64 for each in codes]
    mask = {
        "bool": torch.rand(2, 1, queries, keys) > 0.5,
        "float": torch.randn(1, 2 * group, 1, keys),
        "biased": torch.randn(2, 1, queries, keys),
        "filled part": (torch.arange(keys) <= torch.arange(queries)[:, None] + keys // 3)[None, None],
    }.get(masking)
    inputs = [
        argument for each in (codes if quantized else floats) for argument in (each, [1 / 64, 120] if quantized else [])
    ]
    bias = torch.randn(1, 2 * group, queries if seed % 2 else 1, keys) if masking == "biased" else None
    result = x86.attention(*inputs, mask, masking == "causal", True, 0.2, *NO_EPILOGUE, False, bias)
    mask = mask if bias is None else mask + bias
    expected = F.scaled_dot_product_attention(*floats, mask, is_causal=masking == "causal", scale=0.2, enable_gqa=True)
    close(result, expected.transpose(1, 2), 1e-3 if quantized else 1e-5)


def rounded_attention(floats, mask=None, causal=False, scale=0.2):
    inputs = [argument for each in floats for argument in (each, [])]
    return x86.attention(*inputs, mask, causal, False, scale, *NO_EPILOGUE, True).transpose(1, 2)


@given(
    st.tuples(st.sampled_from([9, 49, 70]), st.integers(2, 600), st.sampled_from([5, 32, 40, 64])),
    st.sampled_from([None, "padding", "bias"]),
    st.sampled_from([0.2, -0.2]),
    threads,
    seeds,
)
def test_attention_may_round_to_16_bits(sizes, masking, scale, thread_count, seed):
    torch.manual_seed(seed), torch.set_num_threads(thread_count)
    queries, keys, features = sizes
    floats = [torch.randn(2, *size, features).transpose(1, 2) for size in ((queries, 4), (keys, 2), (keys, 2))]
    for each, factor in zip(floats, (1e-3, 1e3, 1e3), strict=True):
        each[..., 1] *= factor  # the others keep their precision beside an outlier
    padding = (torch.arange(keys) >= torch.tensor([0, keys // 2]).view(2, 1, 1, 1)).repeat(1, 1, queries, 1)
    mask = {"padding": padding, "bias": torch.randn(1, 4, queries, keys)}.get(masking)
    expected = F.scaled_dot_product_attention(*floats, mask, scale=scale, enable_gqa=True)
    assert 58 < sqnr(rounded_attention(floats, mask, scale=scale)[..., 2:], expected[..., 2:]) < 110


@pytest.mark.parametrize("masking", ["padding", "causal", "causal mask"])
def test_hidden_keys_do_not_change_rounded_attention(masking):
    torch.manual_seed(0)
    floats = [torch.randn(1, 2, 300, 32) for _ in range(3)]
    masks = {"padding": torch.arange(300) < 200, "causal mask": torch.ones(300, 300, dtype=torch.bool).tril()}
    mask = masks[masking].expand(1, 1, 300, 300) if masking in masks else None
    before = rounded_attention(floats, mask, mask is None)
    assert sqnr(before, F.scaled_dot_product_attention(*floats, mask, is_causal=mask is None, scale=0.2)) > 58
    for each in floats:
        each[:, :, 200:] *= 1000
    assert torch.equal(rounded_attention(floats, mask, mask is None)[:, :, :200], before[:, :, :200])


@pytest.mark.parametrize("size", [1e-12, 1.0, 1e6])
def test_rounded_attention_does_not_overflow(size):
    """Equal keys have the largest products, and then all get the largest weight."""
    floats = [torch.full((1, 1, 600, 64), size)] * 3
    assert sqnr(rounded_attention(floats) / size, floats[2] / size) > 45


@pytest.mark.parametrize("spoiled", range(3))
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_rounded_attention_passes_on_what_is_not_finite(spoiled, bad):
    floats = [torch.ones(1, 2, 20, 8) for _ in range(3)]
    floats[spoiled][0, 0, 4, 5] = bad
    result = rounded_attention(floats)
    assert not result[0, 0, 4, 5].isfinite()
    assert result[0, 1].isfinite().all()


@pytest.mark.parametrize(
    ("position", "change", "message"),
    [
        (0, lambda x: x[:, :16].contiguous(), "must end in 32 features"),
        (0, lambda x: x.T.contiguous().T, "must be contiguous"),
        (0, lambda x: x.to(torch.int16), "must have dtype"),
        (1, lambda _: 256, "from 0 to 255"),
        (2, lambda weight: weight[:, :, :1].contiguous(), "must have shape"),
        (3, lambda limits: limits[..., :2].contiguous(), "limits must have shape"),
        (5, lambda scales: scales[:8], "scales must have shape"),
        (8, lambda _: 17, "must have shape"),
        (9, lambda _: torch.zeros(4, 15), "residual must have shape"),
        (11, lambda _: "swish", "no activation 'swish'"),
        (14, lambda _: [0.0, 0.0], "positive scale"),
    ],
)
def test_arguments_are_checked_before_memory_is_touched(position, change, message):
    packed = packing.pack(torch.ones(16, 32, dtype=torch.int8))
    arguments = [torch.ones(4, 32, dtype=torch.uint8), 0, *packed, *unit_channels(16), 32, 16, *NO_EPILOGUE]
    arguments[position] = change(arguments[position])
    with pytest.raises(RuntimeError, match=message):
        x86.int8_linear(*arguments)


@given(st.integers(1, 40), st.integers(2, 800), st.integers(1, 80), st.sampled_from([32, 96]), seeds)
def test_lut4_takes_a_scale_for_each_block_of_its_input(rows, inputs, outputs, group, seed):
    torch.manual_seed(seed)
    table = torch.tensor([-32, -26, -21, -16, -12, -9, -6, -3, 0, 3, 6, 9, 13, 17, 22, 28])
    codes, padded = values("uniform", (outputs, inputs), 0, 15), -(-inputs // 32) * 32
    steps = 2.0 ** torch.randint(-6, 6, (rows, padded // 32, 1))
    x = torch.randint(-127, 128, (rows, padded // 32, 32)).index_fill(2, torch.tensor(0), 127) * steps
    x = x.flatten(1)[:, :inputs].contiguous()
    scale = torch.randn(outputs, math.ceil(inputs / group)).bfloat16().float()  # of either sign
    qparams = QParams(scale, torch.zeros_like(scale, dtype=torch.int32))
    packed = grouped.pack(codes, qparams, as_format("lut4"), (1, group))
    weight = table[codes.long()] * scale.repeat_interleave(group, 1)[:, :inputs]
    for in_integers in (True, False):
        error = x86.grouped_linear(x, in_integers, inputs, *packed, *NO_EPILOGUE) - x.double() @ weight.double().T
        assert error.abs().max() <= 1e-6 * x.abs().max() * weight.abs().sum(1).max()
