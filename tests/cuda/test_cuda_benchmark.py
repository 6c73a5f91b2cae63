"""The benchmark on a tiny model. Without a GPU, a fixed time stands in for the CUDA graph's."""

import importlib
from functools import partial
from pathlib import Path

import pytest
import torch
from cuda_support import DEVICE, INTERPRETED, needs_fp8, runs_kernels

from pt2e_quant.qtensor import gpu

pytestmark = runs_kernels


@pytest.fixture
def benchmark_module(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    module = importlib.import_module("cuda_kernels")
    monkeypatch.setattr(module, "ROWS", {"int4": (1,), "int8": (32,), "fp8": (32,)})
    monkeypatch.setattr(module.cuda_timing, "_MOST_COPIES", 1)
    if INTERPRETED:
        monkeypatch.setattr(module.cuda_timing, "seconds_in_graph", lambda work: [work(), 1e-6][1])
        monkeypatch.setattr(module, "_compiled", partial(torch.compile, fullgraph=True, backend="aot_eager"))
        monkeypatch.setattr(gpu, "serves", lambda device: True)
    return module


def tiny(module):
    return module.Shape(width=128, hidden=128, heads=2, cached_heads=1, layers=1, vocabulary=64, context=8)


@pytest.mark.parametrize(("kind", "peers"), [("int4", 2), ("int8", 2), pytest.param("fp8", 1, marks=needs_fp8)])
def test_each_kernel_agrees_with_its_peers_and_is_printed_beside_them(benchmark_module, kind, peers):
    limits = benchmark_module.cuda_timing.limits_of("NVIDIA H100 80GB HBM3")
    lines = list(benchmark_module.kernel_lines(kind, tiny(benchmark_module), DEVICE, limits))
    assert [(line.count(" | "), "% of memory" in line) for line in lines] == [(peers, True)] * 4


def test_decoding(benchmark_module):
    dtype = torch.float16 if INTERPRETED else torch.bfloat16
    line = benchmark_module.decode_line(tiny(benchmark_module), DEVICE, dtype, None)
    assert "tokens/s" in line
    assert "GB/s | compiled bf16" in line
