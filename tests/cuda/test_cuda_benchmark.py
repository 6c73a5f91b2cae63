"""The benchmarks on a tiny model. Without a GPU, a fixed time stands in for the CUDA graph's."""

import sys
from functools import partial

import pytest
import torch
from cuda_support import DEVICE, INTERPRETED, benchmark, needs_fp8, runs_kernels

from pt2e_quant.qtensor import gpu

pytestmark = runs_kernels
TINY = benchmark("cuda_decoder").Shape(128, 128, heads=2, cached_heads=1, layers=1, vocabulary=64, context=8)


@pytest.fixture(autouse=True)
def timing(monkeypatch):
    module = benchmark("cuda_timing")
    rows = {"int4": (1,), "int8": (32,), "fp8": (32,), "nvfp4": (1,), "mxfp4": (1,)}
    monkeypatch.setattr(benchmark("cuda_kernels"), "ROWS", rows)
    monkeypatch.setattr(module, "_MOST_COPIES", 1)
    if INTERPRETED:
        for name in ("seconds_in_graph", "seconds_of_replay"):
            monkeypatch.setattr(module, name, lambda work: [work(), 1e-6][1])
        monkeypatch.setattr(module, "compiled", partial(torch.compile, fullgraph=True, backend="aot_eager"))
        monkeypatch.setattr(gpu, "serves", lambda device: True)
    return module


@pytest.mark.parametrize(
    ("kind", "peers"), [("int4", 2), ("int8", 2), pytest.param("fp8", 1, marks=needs_fp8), ("nvfp4", 1), ("mxfp4", 1)]
)
def test_each_kernel_agrees_with_its_peers_and_is_printed_beside_them(timing, kind, peers):
    lines = list(benchmark("cuda_kernels").kernel_lines(kind, TINY, DEVICE, timing.limits_of("NVIDIA H100 80GB HBM3")))
    assert [(line.count(" | "), "% of memory" in line) for line in lines] == [(peers, True)] * 4


def test_decoding():
    pytest.importorskip("transformers")
    dtype = torch.float16 if INTERPRETED else torch.bfloat16
    lines = list(benchmark("cuda_decoding").decoding_lines(TINY, DEVICE, dtype, None))
    assert [line.split()[0] for line in lines] == ["hf.quantize", "quantize_weights"]
    assert all("tokens/s" in line and "GB/s | compiled bf16" in line for line in lines)


def test_tuning_keeps_its_winners_for_autotuning(monkeypatch, tmp_path):
    monkeypatch.setenv("PT2E_QUANT_CACHE", str(tmp_path))
    lines = list(benchmark("cuda_tiles").tuning_lines("int4", TINY, DEVICE))
    assert len(lines) == 4
    assert len(list((tmp_path / "cuda_tiles").glob("*.json"))) == len(set(TINY.matrices.values()))


def test_the_first_run_keeps_each_result_and_goes_on_after_a_failure(tmp_path):
    first_run = benchmark("cuda_first_run")
    steps = {
        name: first_run.Step([sys.executable, "-c", code], seconds)
        for name, code, seconds in [
            ("hangs", "import time; print('one'); time.sleep(60)", 3),
            ("fails", "print('two'); exit(1)", 60),
            ("passes", "print('three')", 60),
        ]
    }
    assert not first_run.run(steps, tmp_path)
    assert [(tmp_path / f"{name}.txt").read_text().split()[0] for name in steps] == ["one", "two", "three"]
    summary = (tmp_path / "summary.txt").read_text().splitlines()
    assert [line.split()[1] for line in summary] == ["stopped", "failed", "passed"]
