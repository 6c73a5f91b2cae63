"""Compiles what the ops would launch, for GPUs that need not be there, and inspects the result."""

import math
import re
from types import SimpleNamespace

import pytest
import torch
from cuda_support import INTERPRETED, benchmark

import pt2e_quant as pq
from pt2e_quant.kernels.cuda import Epilogue, Prologue, cards, load, packing
from pt2e_quant.training import fp8

triton = pytest.importorskip("triton")
pytestmark = [pytest.mark.offline, pytest.mark.skipif(INTERPRETED, reason="the interpreter compiles nothing")]
compiling = benchmark("cuda_compiling")

FP8, BF16, FP16, FP32, INT8 = torch.float8_e4m3fn, torch.bfloat16, torch.float16, torch.float32, torch.int8
FP8_WGMMA = r"wgmma\.mma_async\S*\.f32\.e4m3\.e4m3"
on_hopper = pytest.mark.parametrize("target", [cards.H100], ids=["sm_90"], indirect=True)


@pytest.fixture(params=[compiling.A100, cards.H100], ids=["sm_80", "sm_90"])
def target(request):
    with compiling.compiling_for(request.param) as launches:
        yield SimpleNamespace(ops=load(), card=request.param, launches=launches, hopper=request.param is cards.H100)


def empty(*shape, dtype=FP32):
    return torch.empty(shape, dtype=dtype)


def checked_ptx(target, index=0):
    """Check that each kernel fits in shared memory and registers and repeats bit for bit, and return one's PTX."""
    for kernel, _, _ in target.launches:
        assert kernel.metadata.shared <= target.card.shared_bytes
        usage = compiling.dump(kernel, "--dump-resource-usage")
        assert re.search(r"STACK:(\d+) .*LOCAL:(\d+)", usage).groups() == ("0", "0"), f"{kernel.name} spills: {usage}"
        assert "atom." not in kernel.asm["ptx"]
        # A kernel that starts early and does not wait would read its inputs before they are written.
        assert kernel.metadata.launch_pdl == ("griddepcontrol.wait" in kernel.asm["ptx"])
    return target.launches[index].kernel.asm["ptx"]


def low_bit_arguments(rows, dtype, bits=4, group=128, zeros=None, mantissa=-1, outputs=4096, inputs=4096, then="none"):
    padded, groups = -(-outputs // packing.PANEL) * packing.PANEL, -(-inputs // (group or inputs))
    scales = empty(-(-groups // 2), padded, dtype=torch.int32) if group == 32 else empty(groups, padded)
    weights = packing.LowBitWeights(
        empty(-(-inputs // packing.STEP), padded, 16 * bits, dtype=torch.uint8),
        empty(outputs),
        empty(groups // 4, padded, 4, dtype=torch.uint8) if group == 16 else scales if group else None,
        zeros and empty(groups, padded, dtype=zeros),
        group,
        mantissa,
        0.5 if bits == 1 else 2.0 ** (bits - 1),
    )
    return empty(rows, inputs, dtype=dtype), inputs, *weights, *Epilogue(empty(outputs), activation=then)


def scaled_arguments(rows, dtype, outputs=4096, inputs=4096, blocks=False, epilogue=None):
    groups, is_int8 = inputs // 128 if blocks else 1, dtype == INT8
    x = empty(rows, inputs, dtype=dtype), empty(rows, groups), empty(rows, 1, dtype=torch.int32) if is_int8 else None
    weight = empty(outputs, inputs, dtype=dtype), empty(outputs // 128 if blocks else outputs, groups)
    return *x, *weight, empty(outputs, dtype=torch.int32) if is_int8 else None, BF16, *(epilogue or Epilogue())


@pytest.mark.parametrize(
    ("rows", "dtype", "options"),
    [
        (1, BF16, {}),
        (1, FP16, {"bits": 6, "group": 32, "mantissa": 2, "outputs": 1000, "inputs": 1001}),
        (16, BF16, {"zeros": torch.int32}),
        (64, FP16, {"zeros": FP32}),
        (256, FP16, {}),
        (2048, FP16, {"then": "gelu", "zeros": torch.int32}),
        (2048, BF16, {}),
        (8, FP16, {"bits": 2, "group": 32}),
        (8, BF16, {"bits": 3, "group": 32}),
        (8, FP16, {"bits": 5, "outputs": 1000, "inputs": 1001}),
        (8, BF16, {"bits": 8, "group": 0}),
        (2048, FP16, {"bits": 6, "group": 32, "mantissa": 2}),
        (512, FP32, {"bits": 1, "group": 32}),
        (16, FP32, {"inputs": 14336}),
        (4, BF16, {"group": 16, "mantissa": 1}),
        (2048, BF16, {"group": 16, "mantissa": 1}),
        (2048, FP16, {"group": 48, "zeros": FP32}),
    ],
    ids=str,
)
def test_narrow_linear(target, rows, dtype, options):
    target.ops.narrow_linear(*low_bit_arguments(rows, dtype, **options))
    ptx, name = checked_ptx(target), {FP16: "f16", BF16: "bf16", FP32: "tf32"}[dtype]
    instruction = r"wgmma\.mma_async" if target.hopper and rows > 16 else r"mma\.sync"
    assert re.search(rf"{instruction}\S*\.f32\.{name}\.{name}", ptx)
    if "inputs" not in options:  # rows are aligned
        code = target.launches[0].kernel.asm["ttgir"]
        loop = code[code.index("scf.for") : code.rindex("scf.yield")]
        assert "tt.load" not in loop, "a load is not started ahead of its step"
        assert "local_alloc" not in loop or dtype == FP32, "decoded weights pass through shared memory"


@pytest.mark.parametrize("prologue", ["rms_norm", "silu"])
@pytest.mark.parametrize(("rows", "kernels"), [(1, 1), (4, 2), (2048, 2)])
def test_a_prologue_of_one_row_needs_no_kernel_of_its_own(target, rows, kernels, prologue):
    x, *rest = low_bit_arguments(rows, BF16)
    target.ops.narrow_linear(x, *rest, *Prologue(prologue, x[0] if prologue == "rms_norm" else x))
    checked_ptx(target)
    assert len(target.launches) == kernels


@pytest.mark.parametrize("rows", [2, 40, 4096])
def test_experts(target, rows):
    x, *weights = low_bit_arguments(rows, BF16, outputs=8 * 1024)[: 2 + len(packing.LowBitWeights._fields)]
    target.ops.narrow_experts(x, torch.zeros(rows, dtype=torch.int64), 8, *weights)
    assert "mma" in checked_ptx(target)


def test_one_row_of_int4_takes_at_most_four_instructions_a_weight():
    counting = benchmark("cuda_instructions")
    launch = counting.one_row(cards.H100, "int4, groups of 128", 4096, 14336, BF16, "silu")
    assert 1 < counting.instructions_per_weight(launch) <= 4


@on_hopper
@pytest.mark.parametrize("rows", [1, 8, 16])
@pytest.mark.parametrize(("outputs", "inputs"), [(1024, 4096), (4096, 14336)])
def test_a_few_rows_fill_the_card(target, rows, outputs, inputs):
    target.ops.narrow_linear(*low_bit_arguments(rows, BF16, outputs=outputs, inputs=inputs))
    for dtype in (INT8, FP8):
        target.ops.scaled_linear(*scaled_arguments(rows, dtype, outputs, inputs))
    checked_ptx(target)
    products = [launch for launch in target.launches if "sliced" in launch.kernel.name]
    assert [math.prod(launch.grid) >= 0.95 * target.card.multiprocessors for launch in products] == [True] * 3


@pytest.mark.parametrize(
    ("rows", "options"),
    [
        (8, {}),
        (512, {"epilogue": Epilogue(empty(4096), activation="gelu", low=0.0, requantize=empty(4))}),
        (2048, {"epilogue": Epilogue(empty(4096))}),
        (300, {"outputs": 1000, "inputs": 1001}),
    ],
    ids=["few rows", "requantizing", "many rows", "tails"],
)
def test_int8_linear(target, rows, options):
    target.ops.scaled_linear(*scaled_arguments(rows, INT8, **options))
    instruction = r"wgmma\.mma_async" if target.hopper and rows > 16 else r"mma\.sync"
    assert re.search(rf"{instruction}\S*\.s32\.s8\.s8", checked_ptx(target))


@on_hopper
@pytest.mark.parametrize(("rows", "blocks"), [(8, False), (2048, False), (2048, True)])
def test_fp8_linear(target, rows, blocks):
    codes, *_ = target.ops.quantize_dynamic(empty(rows, 4096, dtype=BF16), FP8, True, 128 * blocks)
    target.ops.quantize_static(empty(rows, 4096, dtype=BF16), empty(4), FP8)
    target.ops.scaled_linear(*scaled_arguments(rows, codes.dtype, blocks=blocks))
    assert "e4m3x2" in checked_ptx(target)
    assert re.search(FP8_WGMMA if rows > 16 else r"mma\.sync\S*\.f32\.f16\.f16", checked_ptx(target, -1))


@on_hopper
def test_fp8_training_keeps_wgmma_at_any_number_of_tokens(target, monkeypatch):
    monkeypatch.setattr(fp8, "_has_kernels", lambda on_gpu: True)
    layer = pq.prepare_fp8_training(torch.nn.Sequential(torch.nn.Linear(256, 512)))
    with torch.enable_grad():
        for tokens in (1001, 1037):
            layer(torch.randn(tokens, 256, requires_grad=True)).sum().backward()
    assert [bool(re.search(FP8_WGMMA, checked_ptx(target, index))) for index in range(6)] == [True] * 6
    assert len({launch.kernel.hash for launch in target.launches}) <= 3, "each number of tokens is compiled anew"


@pytest.mark.parametrize(("channels", "groups"), [(128, 1), (3, 1), (128, 128)])
def test_int8_convolution(target, channels, groups):
    x = empty(8, 56, 56, channels, dtype=INT8), empty(1), empty(1, dtype=torch.int32)
    weight = empty(128, 3, 3, channels // groups, dtype=INT8), empty(128), empty(128, dtype=torch.int32)
    epilogue = Epilogue(empty(128), low=0.0, requantize=empty(4))
    target.ops.int8_conv(*x, *weight, [1, 1], [1] * 4, [1, 1], groups, FP32, *epilogue)
    instruction = r"wgmma\.mma_async" if target.hopper else r"mma\.sync"
    assert bool(re.search(rf"{instruction}\S*\.s32\.s8\.s8", checked_ptx(target))) == (groups == 1)


def test_int8_quantization(target):
    x = empty(64, 4096, dtype=BF16)
    target.ops.quantize_dynamic(x, INT8, False, 0)
    target.ops.quantize_static(x, empty(4), INT8)
    assert "ld.global.v4" in checked_ptx(target)


def test_one_image_is_quantized_all_over_the_card(target):
    target.ops.quantize_dynamic(empty(1, 64 * 112 * 112), INT8, False, 0)
    checked_ptx(target)
    assert [launch.grid[0] >= target.card.multiprocessors for launch in target.launches] == [True, True]
