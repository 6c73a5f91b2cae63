"""Compiles what the ops would launch, for GPUs that need not be there, and inspects the result."""

import re
import subprocess
import symtable
from types import SimpleNamespace

import pytest
import torch
from cuda_support import INTERPRETED

from pt2e_quant.kernels.cuda import Epilogue, cards, load, packing

triton = pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(INTERPRETED, reason="the interpreter compiles nothing")

A100 = cards.Card("NVIDIA A100", (8, 0), 108)
FP8, BF16, FP16, FP32, INT8 = torch.float8_e4m3fn, torch.bfloat16, torch.float16, torch.float32, torch.int8


@pytest.fixture(params=[A100, cards.H100], ids=["sm_80", "sm_90"])
def target(request, monkeypatch):
    """Turn each launch into a compilation, with the specializations that Triton makes for its arguments."""
    from triton.backends.compiler import GPUTarget

    card, kernels, run = request.param, [], triton.JITFunction.run
    driver = SimpleNamespace(
        get_current_device=lambda: card.name,  # Triton caches compiled kernels by device
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", card.capability[0] * 10 + card.capability[1], 32),
    )
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(cards, "_describe", lambda device: card)
    monkeypatch.setattr(
        triton.JITFunction, "run", lambda *args, **options: kernels.append(run(*args, **options | {"warmup": True}))
    )
    return SimpleNamespace(ops=load(), card=card, kernels=kernels, hopper=card is cards.H100)


def empty(*shape, dtype=FP32):
    return torch.empty(shape, dtype=dtype)


def checked_ptx(target, tmp_path):
    """Check that each kernel fits in shared memory and registers, and return the first one's PTX."""
    for kernel in target.kernels:
        assert kernel.metadata.shared <= target.card.shared_bytes
        (tmp_path / "kernel.cubin").write_bytes(kernel.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", tmp_path / "kernel.cubin"]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        assert re.search(r"STACK:(\d+) .*LOCAL:(\d+)", usage).groups() == ("0", "0"), f"{kernel.name} spills: {usage}"
    return target.kernels[0].asm["ptx"]


def narrow_arguments(rows, dtype, bits=4, group=128, zeros=None, mantissa=-1, outputs=4096, inputs=4096, then="none"):
    padded, groups = -(-outputs // packing.PANEL) * packing.PANEL, -(-inputs // (group or inputs))
    weights = packing.NarrowWeights(
        empty(-(-inputs // packing.STEP), padded, 16 * bits, dtype=torch.uint8),
        empty(outputs),
        empty(-(-groups // 2), padded, dtype=torch.int32) if group == 32 else empty(groups, padded) if group else None,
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
    ],
    ids=str,
)
def test_narrow_linear(target, tmp_path, rows, dtype, options):
    target.ops.narrow_linear(*narrow_arguments(rows, dtype, **options))
    ptx, name = checked_ptx(target, tmp_path), {FP16: "f16", BF16: "bf16", FP32: "tf32"}[dtype]
    instruction = r"wgmma\.mma_async" if target.hopper else r"mma\.sync"
    assert bool(re.search(rf"{instruction}\S*\.f32\.{name}\.{name}", ptx)) == (rows > 1)
    assert not re.search(r"cvt\.rn\.b?f\d+\.[su]\d+", ptx), "codes are converted, not placed"
    if "inputs" not in options:  # rows are aligned
        code = target.kernels[0].asm["ttgir"]
        loop = code[code.index("scf.for") : code.rindex("scf.yield")]
        assert "tt.load" not in loop, "a load is not started ahead of its step"
        assert "local_alloc" not in loop or dtype == FP32, "decoded weights pass through shared memory"
    assert not any("atom." in kernel.asm["ptx"] for kernel in target.kernels)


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
def test_int8_linear(target, tmp_path, rows, options):
    target.ops.scaled_linear(*scaled_arguments(rows, INT8, **options))
    instruction = r"wgmma\.mma_async" if target.hopper and rows > 300 else r"mma\.sync"
    assert re.search(rf"{instruction}\S*\.s32\.s8\.s8", checked_ptx(target, tmp_path))


@pytest.mark.parametrize("target", [cards.H100], ids=["sm_90"], indirect=True)
@pytest.mark.parametrize(("rows", "blocks"), [(8, False), (2048, False), (2048, True)])
def test_fp8_linear(target, tmp_path, rows, blocks):
    codes, *_ = target.ops.quantize_dynamic(empty(rows, 4096, dtype=BF16), FP8, True, 128 * blocks)
    target.ops.quantize_static(empty(rows, 4096, dtype=BF16), empty(4), FP8)
    target.ops.scaled_linear(*scaled_arguments(rows, codes.dtype, blocks=blocks))
    assert "e4m3x2" in checked_ptx(target, tmp_path)
    assert re.search(r"wgmma\.mma_async\S*\.f32\.e4m3\.e4m3", target.kernels[-1].asm["ptx"])


@pytest.mark.parametrize(("channels", "groups"), [(128, 1), (3, 1), (128, 128)])
def test_int8_convolution(target, tmp_path, channels, groups):
    x = empty(8, 56, 56, channels, dtype=INT8), empty(1), empty(1, dtype=torch.int32)
    weight = empty(128, 3, 3, channels // groups, dtype=INT8), empty(128), empty(128, dtype=torch.int32)
    epilogue = Epilogue(empty(128), low=0.0, requantize=empty(4))
    target.ops.int8_conv(*x, *weight, [1, 1], [1] * 4, [1, 1], groups, FP32, *epilogue)
    instruction = r"wgmma\.mma_async" if target.hopper else r"mma\.sync"
    assert bool(re.search(rf"{instruction}\S*\.s32\.s8\.s8", checked_ptx(target, tmp_path))) == (groups == 1)


def test_int8_quantization(target, tmp_path):
    x = empty(64, 4096, dtype=BF16)
    target.ops.quantize_dynamic(x, INT8, False, 0)
    target.ops.quantize_static(x, empty(4), INT8)
    assert "ld.global.v4" in checked_ptx(target, tmp_path)


@pytest.mark.parametrize("target", [cards.H100], ids=["sm_90"], indirect=True)
def test_inductor_can_open_every_op_and_rebuild_its_kernels(target):
    """This is the part of torch.compile and AOTInductor that needs no GPU."""
    from torch._dynamo.backends.common import aot_autograd
    from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table
    from torch._inductor.codegen.wrapper import user_defined_triton_kernel_transitive_closure_source_code

    ops, launches = target.ops, []
    narrow, scaled = narrow_arguments(8, FP16, outputs=256, inputs=1024), scaled_arguments(8, INT8, 256, 256)
    vector = narrow_arguments(1, FP16, outputs=256, inputs=256)
    filters, rounding = empty(32, 3, 256, dtype=INT8), empty(4)
    per_channel = empty(32), empty(32, dtype=torch.int32)

    def model(x):
        y = ops.narrow_linear(x, *narrow[1:]) + ops.narrow_linear(*vector)
        codes, scale, zero = ops.quantize_dynamic(y, INT8, False, 0)
        y = ops.quantize_static(ops.scaled_linear(codes, scale, zero, *scaled[3:]), rounding, INT8)[None]
        for weight, groups in ((filters, 1), (filters[..., :1], 32)):
            operands = (y, scale[:1], zero[:1], weight, *per_channel)
            y = ops.int8_conv(*operands, [1], [1, 1], [1], groups, FP32, *Epilogue(requantize=rounding))
        return y

    def record(graph, inputs):
        launches.extend(node.kwargs for node in graph.graph.nodes if "kernel_idx" in node.kwargs)
        return lambda *inputs: [empty(1, 8, 32, dtype=INT8)]

    torch._dynamo.mark_dynamic(narrow[0], 0)
    torch.compile(model, backend=aot_autograd(fw_compiler=record), fullgraph=True)(narrow[0])
    kernels = [kernel_side_table.get_kernel(launch["kernel_idx"]) for launch in launches]
    kernels = [each.fn if isinstance(each, triton.runtime.Autotuner) else each for each in kernels]  # as Inductor does
    assert len(set(kernels)) == 8
    for launch, kernel in zip(launches, kernels, strict=True):
        assert set(launch["tensors_to_clone"]) in ({"out"}, {"codes"}, {"codes", "scales", "zeros"})
        module = symtable.symtable(user_defined_triton_kernel_transitive_closure_source_code(kernel), "kernel", "exec")
        used = {name for function in module.get_children() for name in function.get_globals()}
        assert used <= {*module.get_identifiers(), "tl", "range", "float"}
