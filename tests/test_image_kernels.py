"""The x86 ops between layers against torch. test_instruction_sets.py runs this file at every other level too."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given, settings
from hypothesis import strategies as st

from pt2e_quant.kernels.x86 import packing
from pt2e_quant.kernels.x86.ops import NO_EPILOGUE, x86
from support import ACTIVATIONS
from test_kernels import (
    _restore_threads,  # noqa: F401
    assert_rounds_to_nearest,
    close,
    convolve,
    kinds,
    on_a_grid,
    per_token,
    seeds,
    threads,
    unit_channels,
    values,
    zero_points,
)

sides = st.integers(1, 20)


def pixels(shape, as_bytes):
    """Return an op's input and its qparams, and the floats that they stand for."""
    codes = values("uniform", shape, 0, 255)
    floats = (codes.float() - 100) / 32
    return ((codes, [1 / 32, 100]) if as_bytes else (floats, [])), floats


def assert_finishes(op, expected, adds, quantizes):
    residual, added = pixels(expected.shape, as_bytes=quantizes) if adds else ((None, []), 0)
    result = op(*residual, "none", 0.0, [-1, 9] * adds, [0.03, 90] * quantizes)
    expected = (expected + added).clamp(-1, 9) if adds else expected
    if quantizes:
        assert ((result - (expected / 0.03 + 90).clamp(0, 255)).abs() <= 0.501).all()
    else:
        close(result, expected, 2e-5)


@settings(max_examples=25)
@given(
    st.sampled_from([1, 3, 8, 16, 32]),
    st.sampled_from([1, 2, 5, 8, 16, 20]),
    st.tuples(st.integers(1, 3), st.integers(1, 5), st.integers(1, 2)),
    st.sampled_from([48, 47]),
    kinds,
    zero_points,
    threads,
    seeds,
)
@example(16, 16, (3, 3, 1), 48, "uniform", 7, 2, 0)
@example(3, 16, (3, 3, 2), 48, "uniform", 7, 2, 0)
def test_few_channels_of_large_images(inputs, outputs, shape, width, kind, zero_point, thread_count, seed):
    torch.manual_seed(seed), torch.set_num_threads(thread_count)
    (*kernel, stride), padding = shape, torch.randint(3, (4,)).tolist()
    sizes = (22 + kernel[0], (width - 1) * stride + kernel[1] - padding[1] - padding[3])
    x, weight = values(kind, (2, *sizes, inputs), 0, 255), values("uniform", (outputs, inputs, *kernel), -128, 127)
    window = (kernel, [1, stride], padding, [1, 1])

    def conv(channels, epilogue):
        return x86.int8_conv(x, zero_point, *packing.pack(weight), *channels, inputs, outputs, *window, None, *epilogue)

    sums = convolve(x.int() - zero_point, weight, window, 1)
    assert torch.equal(conv(unit_channels(outputs), NO_EPILOGUE).double(), sums)
    assert_rounds_to_nearest(conv, sums, packing.pad_channels, seed % 2 == 0, False, 128)


@settings(max_examples=20)
@given(st.sampled_from([4, 16, 24, 64]), st.integers(5, 32), st.integers(12, 90) | st.just(300), threads, seeds)
def test_few_outputs_of_3x3_windows(inputs, outputs, width, thread_count, seed):
    torch.manual_seed(seed), torch.set_num_threads(thread_count)
    window = ([3, 3], [1, 1], torch.randint(4, (4,)).tolist(), [1, 1])
    x, weight = values("uniform", (2, 5, width, inputs), 0, 255), values("uniform", (outputs, inputs, 3, 3), -128, 127)
    packed = *packing.pack(weight), *unit_channels(outputs), inputs, outputs, *window, None, *NO_EPILOGUE
    assert torch.equal(
        x86.int8_conv(x, seed % 256, *packed).double(), convolve(x.int() - seed % 256, weight, window, 1)
    )
    images = on_a_grid(2, x[0].numel())  # each has a scale and a padding of its own
    close(x86.int8_conv(images.view_as(x), 0, *packed), convolve(per_token(images).view_as(x), weight, window, 1))


@settings(max_examples=25)
@given(st.sampled_from(list(ACTIVATIONS)), st.integers(1, 90), st.booleans(), st.sampled_from([1e-3, 1, 1e3]), seeds)
@example("silu", 16, False, 1e3, 0)
@example("silu", 70, True, 1, 0)
@example("hardswish", 32, False, 1, 0)
def test_activations_are_rounded_to_within_a_thirtieth_of_a_step(activation, channels, depthwise, size, seed):
    torch.manual_seed(seed)
    x, window = values("uniform", (1, 7, 9, channels), 0, 255), ([3, 3], [1, 1], [1] * 4, [1, 1])
    weight = values("uniform", (channels, 1 if depthwise else channels, 3, 3), -127, 127)
    sums = convolve(x.int() - 120, weight, window, channels if depthwise else 1)
    scales, bias = torch.rand(channels) * 12 * size / sums.abs().max().float(), torch.randn(channels) * size
    expected = ACTIVATIONS[activation](sums * scales + bias)
    step = float(expected.abs().max()) / 250
    epilogue = (None, [], activation, 0.25, [], [step, 20])
    if depthwise:
        packed = *packing.pack_depthwise(weight), *map(packing.pad_depthwise_channels, (scales, bias))
        result = x86.int8_depthwise_conv(x, 120, *packed, channels, *window, *epilogue)
    else:
        packed = *packing.pack(weight), *map(packing.pad_channels, (scales, bias))
        result = x86.int8_conv(x, 120, *packed, channels, channels, *window, None, *epilogue)
    assert (result - (expected / step + 20).clamp(0, 255)).abs().max() <= 0.534


@given(
    st.lists(st.integers(0, 40), min_size=1, max_size=3),
    st.lists(st.sampled_from([1, 2, 5, 19, 36]), min_size=0, max_size=3),
    st.sampled_from([torch.uint8, torch.float32]),
    threads,
    st.randoms(use_true_random=False),
)
def test_parts_of_any_strides_are_joined(lengths, others, dtype, thread_count, random):
    torch.set_num_threads(thread_count)
    others = others if math.prod(others) < 2000 else others[1:]
    axis = random.randint(0, len(others))

    def part(length):
        shape = [*others[:axis], length, *others[axis:]]
        order = random.sample(range(len(shape)), len(shape))
        steps = [random.choice([1, 1, 1, 2, 0]) for _ in shape]
        whole = torch.randint(256, [shape[i] * steps[i] + 3 for i in order]).to(dtype)
        strides = [whole.stride(order.index(i)) * step for i, step in enumerate(steps)]
        return whole.as_strided(shape, strides, 1)

    parts = list(map(part, lengths))
    assert torch.equal(x86.int8_cat(parts, axis), torch.cat(parts, axis))


@given(st.integers(1, 70), st.integers(1, 700), threads)
def test_floats_are_transposed(channels, size, thread_count):
    torch.set_num_threads(thread_count)
    x = torch.randn(2, size, channels).mT
    assert torch.equal(x86.int8_cat([x, x[..., : size // 2]], 2), torch.cat([x, x[..., : size // 2]], 2))


@given(
    st.sampled_from(["nearest", "nearest_exact", "bilinear", "bilinear_at_corners"]),
    st.tuples(st.integers(0, 2), sides, sides, st.sampled_from([1, 3, 16, 37])),
    st.tuples(sides, st.integers(1, 70)) | st.tuples(*[st.sampled_from([1.0, 1.5, 2.0, 2.7, 4.0])] * 2),
    st.tuples(st.booleans(), st.booleans(), st.booleans()),
    threads,
    seeds,
)
def test_resizing(mode, shape, target, options, thread_count, seed):
    torch.manual_seed(seed), torch.set_num_threads(thread_count)
    (as_bytes, adds, quantizes), by_size = options, isinstance(target[0], int)
    x, floats = pixels(shape, as_bytes)
    expected = F.interpolate(
        floats.movedim(-1, 1),
        *((target, None) if by_size else (None, target)),
        mode=mode.removesuffix("_at_corners").replace("_", "-"),
        align_corners="corners" in mode or None,
    ).movedim(1, -1)

    def resize(*epilogue):
        return x86.resize(*x, mode, *((target, []) if by_size else ([], target)), *epilogue)

    if "bilinear" in mode:
        assert_finishes(resize, expected, adds, quantizes)
    else:
        assert torch.equal(resize(*NO_EPILOGUE[:-1], x[1]).float(), expected * 32 + 100 if as_bytes else expected)


@given(
    st.tuples(st.integers(0, 2), sides, st.integers(1, 9), st.integers(1, 150)),
    st.tuples(*[st.booleans()] * 4),
    threads,
    seeds,
)
def test_gates(shape, options, thread_count, seed):
    torch.manual_seed(seed), torch.set_num_threads(thread_count)
    by_channel, as_bytes, adds, quantizes = options
    x, floats = pixels(shape, as_bytes)
    factors = torch.randn((shape[0], 1, 1, shape[3]) if by_channel else (*shape[:3], 1))
    assert_finishes(lambda *epilogue: x86.gate(*x, factors, *epilogue), floats * factors, adds, quantizes)


@given(st.integers(0, 2), st.integers(2, 600), st.integers(1, 5), st.integers(1, 20), st.integers(0, 7), threads)
def test_group_norms(batch, size, groups, channels, options, thread_count):
    torch.manual_seed(size), torch.set_num_threads(thread_count)
    x = torch.randn(batch, size + 3, groups * channels) + torch.linspace(5, 8, size + 3)[:, None]
    affine = torch.randn(2, groups * channels) if options & 1 else (None, None)
    expected = F.group_norm(x.mT, groups, *affine, 1e-3).mT
    norm = partial(x86.group_norm, x, groups, *affine, 1e-3)
    assert_finishes(norm, expected, bool(options & 2), bool(options & 4))


@settings(max_examples=6)
@given(st.integers(3, 9), st.sampled_from([0, 11, 200]), threads, seeds)
def test_dilated_windows_that_are_mostly_padding(dilation, zero_point, thread_count, seed):
    torch.manual_seed(seed), torch.set_num_threads(thread_count)
    x, weight = values("uniform", (1, 8, 10, 144), 0, 255), values("uniform", (120, 144, 3, 3), -128, 127)
    window = ([3, 3], [1, 1], [dilation] * 4, [dilation] * 2)
    packed = *packing.pack(weight), *unit_channels(120), 144, 120, *window, None, *NO_EPILOGUE
    assert torch.equal(
        x86.int8_conv(x, zero_point, *packed).double(), convolve(x.int() - zero_point, weight, window, 1)
    )


@given(st.integers(1, 3), st.integers(1, 40), st.integers(1, 150), kinds, threads, seeds)
def test_whole_images_are_averaged(batch, height, channels, kind, thread_count, seed):
    torch.manual_seed(seed), torch.set_num_threads(thread_count)
    x = values(kind, (batch, height, 23, channels), 0, 255)
    result = x86.int8_adaptive_avg_pool(x, [0.5, 9], [1, 1], *NO_EPILOGUE)
    close(result, (x.double() - 9).mean((1, 2), keepdim=True) / 2)


@given(st.integers(0, 2), st.integers(1, 30), st.integers(1, 200), st.sampled_from([0, -1e9, -math.inf]), seeds)
def test_softmax_along_an_inner_axis(batch, rows, columns, hidden, seed):
    torch.manual_seed(seed)
    scores = (torch.randn(batch, rows, columns) * 5).where(torch.rand(batch, rows, columns) < 0.7, hidden)
    torch.testing.assert_close(x86.inner_softmax(scores, 1), scores.softmax(1), rtol=1e-5, atol=1e-7, equal_nan=True)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: x86.resize(x, [], "cubic", [2, 2], [], *NO_EPILOGUE), "no mode 'cubic'"),
        (lambda x: x86.resize(x, [], "bilinear", [], [0.1, 1], *NO_EPILOGUE), "sides must be from 1"),
        (lambda x: x86.resize(x, [], "bilinear", [2], [2, 2], *NO_EPILOGUE), "need two values"),
        (lambda x: x86.resize(x, [], "nearest", [2, 2], [], *NO_EPILOGUE[:-1], [1, 0]), "only copied"),
        (lambda x: x86.gate(x, [], x[:, :2].clone(), *NO_EPILOGUE), "factors must have shape"),
        (lambda x: x86.int8_cat([x, x.byte()], 0), "must have dtype float32"),
        (lambda x: x86.inner_softmax(x, 4), "no axis 4"),
    ],
)
def test_bad_arguments_are_refused(call, message):
    with pytest.raises(RuntimeError, match=message):
        call(torch.zeros(1, 3, 4, 5))


OPERATIONS = {
    **{name: getattr(torch, name) for name in ("add", "sub", "mul", "div", "maximum", "minimum")},
    "abs": lambda x, _: x.abs(),
    "sqrt": lambda x, _: x.double().sqrt().float(),
}


def strided(shape, generator):
    """Return floats that broadcast to a shape, with their axes in any order and maybe gaps."""
    sizes = [size if generator.random() < 0.75 else 1 for size in shape][generator.randrange(2) :]
    order, step = generator.sample(range(len(sizes)), len(sizes)), generator.choice([1, 1, 2])
    order = order if generator.random() < 0.3 else sorted(order)
    x = torch.randn([*(sizes[axis] for axis in order), step])[..., 0].movedim(list(range(len(order))), order)
    return x.masked_fill_(x > 2.5, generator.choice([math.nan, math.inf, 0]))


@given(
    st.lists(st.sampled_from([1, 2, 3, 17]), max_size=3),
    st.sampled_from([0, 1, 5, 32, 100, 512, 513, 1500]),
    st.lists(st.sampled_from([*OPERATIONS, "where"]), min_size=1, max_size=6),
    st.randoms(use_true_random=False),
    threads,
    seeds,
)
def test_formulas_round_as_torch_does(leading, width, names, generator, thread_count, seed):
    torch.manual_seed(seed), torch.set_num_threads(thread_count)
    shape = [*leading[-2 if width > 100 else 0 :], width]
    tensors = [strided(shape, generator) > 0, *(strided(shape, generator) for _ in range(3))]
    results, operands = [tensors[0].float(), *tensors[1:], torch.tensor(0.3)], []
    for name in names:
        a, b = generator.randrange(len(results)), len(results) - 1
        operands += [0, a, b] if name == "where" else [a, b, 0]
        pair = results[a], results[b]
        results.append(torch.where(tensors[0], *pair) if name == "where" else OPERATIONS[name](*pair))
    actual = x86.elementwise(tensors, [0.3], " ".join(names), operands, *NO_EPILOGUE)
    expected = results[-1].expand(torch.broadcast_shapes(*(each.shape for each in tensors)))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@given(st.sampled_from(list(ACTIVATIONS)), sides, st.integers(1, 700), st.booleans(), st.booleans(), seeds)
def test_a_formula_activates_and_finishes(activation, rows, columns, adds, quantizes, seed):
    torch.manual_seed(seed)
    x, factors = torch.randn(rows, columns), torch.randn(columns)
    formula = partial(x86.elementwise, [x, factors], [0.25], f"mul {activation} sub", [0, 1, 0, 3, 2, 0, 4, 0, 0])
    assert_finishes(formula, ACTIVATIONS[activation](x * factors) - x, adds, quantizes)


def test_a_formula_that_makes_no_sense_is_refused():
    x = torch.ones(2, 3)
    for tensors, names, operands, message in [
        ([x, x.T], "add", [0, 1, 0], "does not broadcast"),
        ([x.double()], "abs", [0, 0, 0], "float32"),
        ([x], "abs abs", [0, 0, 0], "three operands"),
        ([x], "add", [0, 1, 0], "must come before"),
        ([x], "add", [0, -1, 0], "must come before"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            x86.elementwise(tensors, [], names, operands, *NO_EPILOGUE)


@given(
    st.integers(0, 5), st.sampled_from([0, 1, 7, 65, 2049, 5000]), st.sampled_from([1, 1, 3, 16, 75]), threads, seeds
)
def test_sums_means_and_norms(matrices, rows, columns, thread_count, seed):
    torch.manual_seed(seed), torch.set_num_threads(thread_count)
    x = torch.rand(matrices, rows, 1, columns)
    for name, reference in {"sum": torch.sum, "mean": torch.mean, "norm": torch.linalg.vector_norm}.items():
        expected = reference(x.double(), dim=(1, 2), keepdim=True).float()
        torch.testing.assert_close(x86.reduce(x, name, 1, 3), expected, rtol=2e-6, atol=0, equal_nan=True)


@given(sides, sides, st.integers(1, 40), st.integers(0, 300), st.booleans(), st.booleans(), threads, seeds)
def test_grid_sample(height, width, channels, points, at_corners, in_planes, thread_count, seed):
    torch.manual_seed(seed), torch.set_num_threads(thread_count)
    x, grid = torch.randn(2, height, width, channels + 3)[..., 3:].movedim(3, 1), torch.randn(2, 3, points, 2)
    grid[0, 0, :3, 0] = torch.tensor([math.nan, 1e30, -1])[:points]
    actual = x86.grid_sample((x.contiguous() if in_planes else x).movedim(1, 3), grid, at_corners)
    expected = F.grid_sample(x, grid, align_corners=at_corners).movedim(1, 3)
    torch.testing.assert_close(actual, expected, rtol=0, atol=5e-5, equal_nan=True)


@given(st.lists(sides, max_size=2), st.integers(1, 40), st.integers(0, 300), st.booleans(), threads, seeds)
def test_gather(leading, columns, width, transposes, thread_count, seed):
    torch.manual_seed(seed), torch.set_num_threads(thread_count)
    larger = [size + 1 for size in leading]
    x = torch.randn(columns, *larger).movedim(0, -1) if transposes else torch.randn(*larger, columns)
    index = torch.randint(columns, (*leading[1:], 2 * width))[..., ::2].expand(*leading, width)
    assert torch.equal(x86.gather(x, index), x.gather(-1, index))
    with pytest.raises(RuntimeError, match="out of bounds"):
        x86.gather(x, torch.full((*leading, 300), -1 if transposes else columns))
