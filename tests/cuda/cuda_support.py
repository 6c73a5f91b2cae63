"""The same tests run on a GPU and, with TRITON_INTERPRET=1, on the CPU."""

import importlib
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

import pt2e_quant as pq
from pt2e_quant.kernels.cuda import cards, packing
from pt2e_quant.numerics.affine import QParams

INTERPRETED = cards.interpreted()
ON_GPU = torch.cuda.is_available() and not INTERPRETED
DEVICE = torch.device("cuda" if ON_GPU else "cpu")

runs_kernels = pytest.mark.skipif(not (ON_GPU or INTERPRETED), reason="no GPU: test_cuda_backend.py runs this")
needs_gpu = pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
needs_fp8 = pytest.mark.skipif(ON_GPU and torch.cuda.get_device_capability() < (8, 9), reason="the GPU has no fp8")

BF16 = torch.bfloat16
# The least SQNR that rounding to each dtype explains. Tensor cores round float32 to 11 bits.
DECIBELS = {torch.float32: 55 if ON_GPU else 100, torch.float16: 58, torch.bfloat16: 40}


def benchmark(name):
    with mock.patch.object(sys, "path", [str(Path(__file__).parents[2] / "benchmarks"), *sys.path]):
        return importlib.import_module(name)


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape).to(DEVICE, dtype)


def random_bytes(*shape):
    return torch.randint(-128, 128, shape, dtype=torch.int8).to(DEVICE)


def low_bit_weights(weight, format, block, **options):
    """Return narrow_linear's arguments for a weight, and the float64 values that they stand for."""
    q = pq.quantize_tensor(weight, format, block, **options)
    packed = packing.pack_low_bit(q.int_repr(), QParams(q.q_scale(), q.q_zero_point()), q.format, q.block)
    return (weight.shape[1], *packed), q.dequantize().double()


def decibels(actual, expected):
    assert actual.shape == expected.shape
    error = (actual.double() - expected.double()).norm()
    return float(20 * (expected.double().norm() / error).log10()) if error != 0 else torch.inf
