"""The ops that run on AMX tiles, against plain references. test_instruction_sets.py runs this file on that ISA."""

import ctypes
import math
import mmap
import os
import subprocess

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import test_kv_cache
from pt2e_quant.base.compilers import compiler
from pt2e_quant.kernels.x86 import grouped, packing
from pt2e_quant.kernels.x86.ops import NO_EPILOGUE, x86
from pt2e_quant.lowering.x86.cache import CachedAttention
from pt2e_quant.numerics.affine import QParams
from pt2e_quant.numerics.formats import as_format
from support import ACTIVATIONS
from test_kernels import (
    assert_rounds_to_nearest,
    close,
    convolve,
    on_a_grid,
    per_token,
    seeds,
    threads,
    unit_channels,
    values,
    windows,
    zero_points,
)

channel_counts = st.sampled_from([1, 3, 16, 24, 27, 32, 48, 64, 96, 144]) | st.integers(1, 150)


def fenced(tensor):
    """A copy that ends where the readable memory does."""
    size = -(-tensor.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    pages = torch.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), dtype=torch.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(pages.data_ptr() + size), mmap.PAGESIZE, 0) == 0
    return pages[size - tensor.nbytes : size].view(tensor.dtype).view(tensor.shape).copy_(tensor)


def assert_convolution_is_exact(batch, sizes, window, groups, inputs, outputs, zero_point):
    channels = (groups * inputs, groups * outputs)
    x = fenced(values("uniform", (batch, *sizes, channels[0]), 0, 255))
    weight = values("uniform", (channels[1], inputs, *window[0]), -128, 127)
    packed = [fenced(each) for each in packing.pack(weight, groups)]

    def conv(scaling, epilogue):
        return x86.int8_conv(x, zero_point, *packed, *map(fenced, scaling), *channels, *window, None, *epilogue)

    sums = convolve(x.int() - zero_point, weight, window, groups)
    assert torch.equal(conv(unit_channels(channels[1], groups), NO_EPILOGUE), sums.float())
    assert_rounds_to_nearest(conv, sums, lambda each: packing.pad_channels(each, groups), zero_point % 2, True, 9)


@settings(max_examples=70)
@given(st.integers(1, 3), windows(), st.sampled_from([1, 1, 2]), channel_counts, channel_counts, zero_points, threads)
def test_convolutions(batch, shape, groups, inputs, outputs, zero_point, thread_count):
    torch.manual_seed(zero_point), torch.set_num_threads(thread_count)
    assert_convolution_is_exact(batch, *shape, groups, inputs, outputs, zero_point)


@pytest.mark.parametrize(
    ("batch", "sizes", "kernel", "stride", "padding", "dilation", "inputs", "outputs"),
    [
        (1, [75, 70], 7, 2, 3, 1, 3, 64),  # weights that start within a dword
        (1, [96, 64], 16, 16, 0, 1, 3, 200),
        (1, [130, 128], 3, 1, 1, 1, 16, 16),  # several blocks for each thread
        (1, [40, 64], 3, 1, 1, 1, 16, 2),  # several pixels to a row
        (3, [7, 7], 3, 1, 1, 1, 256, 330),  # threads split the columns
        (1, [20, 20], 3, 1, 12, 12, 64, 32),
        (1, [14, 14], 1, 2, 0, 1, 1024, 256),  # rows that would collide in the cache
        (2, [1100], 3, 2, 1, 1, 80, 70),  # blocks that start within a line
        (1, [700], 1, 1, 0, 1, 200, 520),
        (1, [75], 1, 1, 0, 1, 320, 1190),  # sweeps of several spans, of which the last is narrow
    ],
)
@pytest.mark.parametrize("thread_count", [2, 5])
def test_layers_of_real_sizes(batch, sizes, kernel, stride, padding, dilation, inputs, outputs, thread_count):
    torch.set_num_threads(thread_count)
    window = [[each] * len(sizes) for each in (kernel, stride, padding, dilation)]
    window[2] *= 2
    assert_convolution_is_exact(batch, sizes, window, 1, inputs, outputs, 100 + thread_count)


@given(st.integers(8, 100), st.integers(1, 300), channel_counts, zero_points, threads)
def test_rows_that_are_read_in_place(rows, inputs, outputs, zero_point, thread_count):
    torch.manual_seed(zero_point), torch.set_num_threads(thread_count)
    assert_convolution_is_exact(1, [rows], ([1], [1], [0, 0], [1]), 1, inputs, outputs, zero_point)


@given(windows(), st.integers(2, 40), channel_counts, seeds)
def test_each_image_is_padded_with_its_own_zero_point(shape, inputs, outputs, seed):
    torch.manual_seed(seed)
    sizes, window = shape
    x, weight = on_a_grid(3, math.prod(sizes) * inputs), values("uniform", (outputs, inputs, *window[0]), -128, 127)
    layer = (0, *packing.pack(weight), *unit_channels(outputs), inputs, outputs, *window, None, *NO_EPILOGUE)
    expected = convolve(per_token(x).view(3, *sizes, inputs), weight, window, 1)
    close(x86.int8_conv(x.view(3, *sizes, inputs), *layer), expected)


@pytest.mark.parametrize("inputs", [32_752, 32_768])
@pytest.mark.parametrize("code", [-128, 127])
def test_the_largest_sums_of_weights(inputs, code):
    x, weight = values("uniform", (16, inputs), 250, 255), torch.full((16, inputs), code, dtype=torch.int8)
    result = x86.int8_linear(x, 255, *packing.pack(weight), *unit_channels(16), inputs, 16, *NO_EPILOGUE)
    assert torch.equal(result, ((x.double() - 255) @ weight.double().T).float())


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("residual_kind", [None, "bytes", "floats"])
@pytest.mark.parametrize("quantizes", [False, True])
@pytest.mark.parametrize("dynamic", [False, True])
def test_epilogues(activation, residual_kind, quantizes, dynamic):
    rows, inputs, outputs = 41, 130, 64 + 7 * (1 + list(ACTIVATIONS).index(activation))
    x = on_a_grid(rows, inputs) if dynamic else values("uniform", (rows, inputs), 0, 255)
    weight, codes = values("typical", (outputs, inputs), -127, 127), values("uniform", (rows, outputs), 0, 255)
    scales, bias, added = torch.rand(outputs) * 1e-4, torch.randn(outputs), (codes.float() - 100) * 0.02
    residual = {None: (None, []), "bytes": (fenced(codes), [0.02, 100]), "floats": (fenced(added), [])}[residual_kind]
    layer = (77, *packing.pack(weight), packing.pad_channels(scales), packing.pad_channels(bias), inputs, outputs)
    result = x86.int8_linear(x, *layer, *residual, activation, 0.25, [-1, 6], [0.05, 31] if quantizes else [])
    expected = (per_token(x) if dynamic else x.int() - 77).double() @ weight.double().T * scales + bias
    expected = ACTIVATIONS[activation](expected + added if residual_kind else expected).clamp(-1, 6)
    if quantizes:
        assert (result - (expected / 0.05 + 31)).abs().max() <= 0.501
    else:
        close(result, expected)


@settings(max_examples=25)
@given(
    st.integers(1, 7), st.integers(12, 150), st.integers(2, 1500), channel_counts, st.sampled_from([32, 96, -1]), seeds
)
def test_low_bit_weights(bits, rows, inputs, outputs, group, seed):
    torch.manual_seed(seed), torch.set_num_threads(1 + seed % 3)
    format, size = as_format(f"int{bits}"), group if group > 0 else inputs
    x, codes = on_a_grid(rows, inputs), values("uniform", (outputs, inputs), int(format.min), int(format.max))
    scale = (torch.rand(outputs, math.ceil(inputs / size)) + 0.1).to([torch.bfloat16, torch.float32][seed % 2]).float()
    packed = grouped.pack(codes, QParams(scale, torch.zeros_like(scale, dtype=torch.int32)), format, (1, group))
    weight = codes * scale.repeat_interleave(size, 1)[:, :inputs]
    error = x86.grouped_linear(x, True, inputs, *packed, *NO_EPILOGUE) - per_token(x).double() @ weight.double().T
    assert error.abs().max() <= 1e-6 * x.abs().max() * weight.abs().sum(1).max()


@pytest.mark.parametrize(("widths", "window"), [((64, 64), 0), ((80, 24), 100), ((48, 48), 20)])
def test_long_prompts_in_a_16_bit_cache(widths, window):
    check = test_kv_cache.test_causal_attention.hypothesis.inner_test
    check((CachedAttention, torch.float16), (2, 3), widths, [90, 255, 50], 1, window, {"padding"}, None, 2)


@pytest.mark.skipif("PQ_EMULATE" in os.environ.get("PT2E_QUANT_CXXFLAGS", ""), reason="it needs real tiles")
def test_another_library_keeps_its_shapes_of_tiles(tmp_path):
    source = """extern "C" void shape(char* bytes) { asm volatile("ldtilecfg (%0)" : : "r"(bytes) : "memory"); }
    extern "C" void shapes(char* bytes) { asm volatile("sttilecfg (%0)" : : "r"(bytes) : "memory"); }"""
    command = [*compiler(), "-shared", "-xc++", "-", "-o", tmp_path / "other.so"]
    subprocess.run(command, input=source, text=True, check=True)
    other, found = ctypes.CDLL(tmp_path / "other.so"), ctypes.create_string_buffer(64)
    shapes = bytes({0: 1, 16: 32, 48: 5}.get(place, 0) for place in range(64))  # one tile, of 5 rows of 32 bytes
    torch.set_num_threads(1), other.shape(shapes)
    layer = (*packing.pack(torch.ones(64, 256, dtype=torch.int8)), *unit_channels(64), 256, 64)
    x86.int8_linear(torch.ones(64, 256, dtype=torch.uint8), 0, *layer, *NO_EPILOGUE)
    other.shapes(found), other.shape(bytes(64))
    assert found.raw == shapes
