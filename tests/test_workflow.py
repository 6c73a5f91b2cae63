"""prepare, calibrate, convert, lower and quantize, as users call them."""

import copy
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import pt2e_quant as pq
from pt2e_quant.kernels.x86 import instruction_set
from pt2e_quant.quantizers import X86Quantizer
from pt2e_quant.specs.presets import PRESETS
from support import (
    Net,
    batches,
    calls,
    converted,
    float_layers,
    mlp,
    name_of,
    op_counts,
    prepared,
    run_python,
    small_resnet,
    sqnr,
    tensor_bytes,
)


def test_a_convolutional_model_stays_in_bytes_from_its_input_to_its_head():
    model, data = small_resnet(), batches(2, 3, 32, 32)
    lowered = pq.quantize(model, data[0], data, strict=True)
    kernels = [node for node in calls(lowered) if name_of(node).startswith("int8_")]
    assert [name_of(node).removeprefix("int8_") for node in kernels] == [
        "image", "conv", "max_pool", "depthwise_conv", "conv", "conv", "conv", "adaptive_avg_pool", "linear",
    ]  # fmt: skip
    assert [node.meta["val"].dtype for node in kernels] == [torch.uint8] * 8 + [torch.float32]
    assert op_counts(lowered)["permute"] == 1
    assert sqnr(lowered(*data[0]), model(*data[0])) > 30


@pytest.mark.parametrize("config", PRESETS)
def test_every_preset_lowers_packed_and_to_what_was_converted(config):
    model, data = mlp(256, 256, 48), batches(2, 5, 256)
    reference = converted(model, data, config)
    lowered, bits = pq.lower(reference, "x86", strict=True), pq.preset(config).weight.format.bits
    assert not float_layers(lowered)
    assert sqnr(lowered(*data[0]), reference(*data[0])) > 45
    clipping = config == "mxfp4"  # its rule cuts a quarter off these uniform weights, which end at a power of two
    assert sqnr(reference(*data[0]), model(*data[0])) > min(5 * bits - 7, 22) - clipping
    short_groups = 0.5 * (config == "nvfp4")  # of 16, with scales of 16 bits
    assert tensor_bytes(lowered) < tensor_bytes(model) * (bits + 1.2 + short_groups) / 32


def test_a_tied_table_is_stored_once():
    model = Net(
        lambda m, ids: F.linear(m.body(m.table(ids)), m.table.weight),
        table=nn.Embedding(2000, 64),
        body=nn.Linear(64, 64),
    )
    ids = torch.randint(2000, (2, 5))
    for config, bits in (("w4a8-dynamic", 8), ("w4", 8), (pq.preset("w4a8-dynamic", embedding_bits=4), 4)):
        lowered = pq.quantize(model, (ids,), config=config, strict=True)
        assert tensor_bytes(lowered) < 2000 * (64 * bits / 8 + 24)
        assert sqnr(lowered(ids), model(ids)) > 14
        for index in (-1, 2000):
            with pytest.raises(IndexError):
                lowered(torch.full_like(ids, index))


def test_dynamic_sizes_through_every_step():
    def forward(m, x):
        features = m.up(m.net(x))
        tokens = features.view(features.shape[0], 16, features.shape[2] * features.shape[3]).transpose(1, 2)
        return m.lstm(F.scaled_dot_product_attention(m.query(tokens), tokens, tokens))[0]

    net = nn.Sequential(nn.Conv2d(3, 8, 3, 2), nn.ReLU(), nn.MaxPool2d(2))
    model = Net(
        forward,
        net=net,
        up=nn.ConvTranspose2d(8, 16, 3, 2, 1),
        query=nn.Linear(16, 16),
        lstm=nn.GRU(16, 8, batch_first=True),
    )
    data = [(torch.randn(2 + i % 2, 3, 20 + 4 * i, 40 - 4 * i),) for i in range(6)]  # torch 2.11 fixes their parity
    shapes = ((dict.fromkeys((0, 2, 3), torch.export.Dim.DYNAMIC),),)
    lowered = pq.quantize(model, data[0], data, dynamic_shapes=shapes, strict=True)
    x = torch.randn(1, 3, 44, 16)
    assert sqnr(lowered(x), model(x)) > 28
    assert pq.report(lowered, model, data[:2]).sqnr > 28


def test_batches_may_be_tensors_lists_or_keywords():
    model, tensors = mlp(), [torch.randn(4, 32) for _ in range(3)]
    forms = (tensors, iter([(x,) for x in tensors]), [[x] for x in tensors], [{"input": x} for x in tensors])
    results = [pq.quantize(model, tensors[0], data)(tensors[0]) for data in forms]
    assert all(torch.equal(result, results[0]) for result in results)


def test_only_calibrate_changes_its_argument_and_untouched_weights_are_shared():
    model, data = (
        Net(
            lambda m, x: m.norm(m.layer(x)) + m.count.add_(1),
            layer=nn.Linear(8, 8),
            norm=nn.LayerNorm(8),
            count=torch.zeros(()),
        ),
        batches(4, 8),
    )
    calibrated = pq.calibrate(prepared(model, data), data)
    state = copy.deepcopy(calibrated.state_dict())
    first, second = pq.convert_pt2e(calibrated), pq.convert_pt2e(calibrated, fold_quantize=False)
    assert all(torch.equal(tensor, calibrated.state_dict()[name]) for name, tensor in state.items())
    assert (model.count, calibrated.count, first.count) == (0, 8, 0)
    assert first.norm.weight.data_ptr() == model.norm.weight.data_ptr()
    assert (op_counts(first)["quantize_per_channel"], op_counts(second)["quantize_per_channel"]) == (0, 1)
    lowered = pq.lower(second, "x86", strict=True)
    assert torch.equal(first(*data[0]), second(*data[0]))
    assert sqnr(lowered(*data[0]), model(*data[0])) > 35
    first.half()
    assert model.norm.weight.dtype == torch.float32


def test_modules_survive_copies_state_dicts_and_torch_export(tmp_path):
    model, data = small_resnet(), batches(2, 3, 16, 16)
    calibrated, fresh = pq.calibrate(prepared(model, data), data), prepared(model, data)
    fresh.load_state_dict(calibrated.state_dict())
    result = pq.convert_pt2e(calibrated)
    for other in (pq.convert_pt2e(fresh), pq.convert_pt2e(copy.deepcopy(calibrated)), copy.deepcopy(result)):
        assert torch.equal(other(*data[0]), result(*data[0]))
    for module in (calibrated, result):
        torch.export.save(torch.export.export(module, data[0]), tmp_path / "model.pt2")
        restored = torch.export.load(tmp_path / "model.pt2")
        assert torch.equal(restored.module()(*data[0]), module(*data[0]))
    assert torch.equal(
        pq.lower(restored, "x86", strict=True)(*data[0]), copy.deepcopy(pq.lower(result, "x86"))(*data[0])
    )


def test_a_decomposed_program_is_quantized_like_the_original():
    model, data = small_resnet(), batches(2, 3, 16, 16)
    program = torch.export.export(model, data[0]).run_decompositions()
    assert (
        sqnr(pq.quantize(program, data[0], data, strict=True)(*data[0]), pq.quantize(model, data[0], data)(*data[0]))
        > 60
    )


def test_several_threads_may_call_one_model():
    data = batches(1, 3, 64, 64, count=16)
    for config in ("w8a8", "w4a8-dynamic"):
        lowered = pq.quantize(small_resnet(), data[0], data, config=config)
        with ThreadPoolExecutor(4) as pool:
            results = list(pool.map(lambda args, model=lowered: model(*args), data * 8))
        assert all(torch.equal(result, lowered(*args)) for result, args in zip(results, data * 8, strict=True))


def test_a_deep_model_needs_no_recursion():
    model, data = (
        nn.Sequential(nn.Linear(4, 4), *(nn.ReLU() for _ in range(1100)), nn.Linear(4, 4)).eval(),
        batches(2, 4, count=1),
    )
    assert sqnr(pq.quantize(model, data[0], data)(*data[0]), model(*data[0])) > 25


def with_nan_weight():
    model = mlp()
    model[2].weight[1, 1] = torch.nan
    return model


ROWS = [(torch.ones(4, 32),)]


def test_calibration_data_is_left_unread_if_nothing_needs_it():
    unread = iter(ROWS)
    pq.quantize(mlp(), ROWS[0], unread, config="w8a8-dynamic")
    assert list(unread) == ROWS


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pq.convert_pt2e(prepared(mlp(), ROWS)), "No calibration data.*'0'.*Call calibrate"),
        (lambda: pq.quantize(mlp(), ROWS[0]), "needs calibration data"),
        (lambda: pq.quantize(mlp(), ROWS[0], []), "calibration data is empty"),
        (lambda: pq.quantize(mlp(), ROWS[0], [ROWS[0][0] * torch.nan]), "'0'.*NaN"),
        (
            lambda: pq.quantize(mlp(), ROWS[0], [*ROWS, torch.ones(4, 31)]),
            r"Batch 1: Input 'input.*\[4, 31\].*\[4, 32\]",
        ),
        (lambda: pq.quantize(mlp(), ROWS[0], [ROWS[0][0].double()]), "is float64"),
        (lambda: pq.quantize(mlp(), ROWS[0], [(*ROWS[0], torch.zeros(4))]), "without labels"),
        (lambda: pq.quantize(mlp(), ROWS[0], ROWS[0][0]), "iterable of batches"),
        (lambda: pq.quantize(mlp(), ROWS[0], ROWS)(torch.ones(5, 32)), "dynamic_shapes"),
        (lambda: pq.quantize(mlp(), ROWS[0], ROWS, backend="arm"), "no backend 'arm'"),
        (lambda: pq.quantize(with_nan_weight(), ROWS[0], config="w4"), "weight of '2'.*NaN"),
        (lambda: pq.quantize(mlp(), ROWS[0], config=pq.preset("w4", group_size=24)), "'0'.*groups of 24"),
        (
            lambda: pq.quantize(mlp(), ROWS[0], backend="xnnpack", config=pq.preset("w4a8-dynamic", group_size=64)),
            "'0'.*groups of 64",
        ),
        (
            lambda: pq.quantize(mlp(), ROWS[0], ROWS, config=X86Quantizer().set_module_name("2", None), strict=True),
            "'2'.*config is None",
        ),
        (lambda: pq.quantize(mlp().append(nn.BatchNorm1d(16)), ROWS[0], ROWS), "training mode: '3'.*model.eval"),
        (lambda: pq.quantize(mlp().append(nn.Dropout()), ROWS[0], ROWS), "training mode: '3'"),
        (lambda: pq.prepare_pt2e(mlp(), X86Quantizer()), "torch.export.export"),
        (lambda: pq.prepare_pt2e(torch.export.export(mlp(), ROWS[0]), X86Quantizer), "Expected a quantizer"),
        (lambda: pq.lower(prepared(mlp(), ROWS), "x86"), "result of convert_pt2e"),
    ],
)
def test_bad_input_names_the_cause(call, message):
    with pytest.raises(pq.QuantizationError, match=message):
        call()


def test_weights_that_a_layer_derives_are_freed_with_its_last_model():
    code = """
import copy, ctypes, gc, torch, pt2e_quant as pq
class Heap(ctypes.Structure):
    _fields_ = [("counts", ctypes.c_size_t * 10)]
mallinfo = ctypes.CDLL(None).mallinfo2
mallinfo.restype = Heap
def allocated():
    gc.collect()
    return sum(mallinfo().counts[index] for index in (4, 7))
x = torch.randn(1, 256, 28, 28)
fast = pq.quantize(torch.nn.Conv2d(256, 256, 3, padding=1), x, [x])
twin, expected, derived = copy.deepcopy(fast), fast(x), 8 * 256 * 256 * 9
del fast
before = allocated()
assert torch.equal(twin(x), expected) and allocated() - before < derived / 2
del twin
assert before - allocated() > derived
"""
    without_tiles = {"PT2E_QUANT_ISA": "avx512_vnni"} if instruction_set() == "amx" else {}  # they derive nothing
    run_python(code, env=os.environ | without_tiles)


def test_without_a_compiler_the_error_says_what_to_install_and_the_core_needs_no_extra(tmp_path):
    code = """
import sys, torch, pytest, pt2e_quant as pq
model, x = torch.nn.Linear(4, 4), torch.ones(1, 4)
result = pq.quantize(model, x, [x], backend="xnnpack")
assert not {"torchao", "executorch", "onnx", "onnxscript"} & sys.modules.keys()
with pytest.raises(pq.QuantizationError, match="needs a C.. compiler.*apt install"):
    pq.lower(result, "x86")
sys.modules["executorch"] = None
with pytest.raises(ImportError, match=r"pt2e_quant.executorch."):
    pq.export_executorch(result, x, "never-written.pte")
"""
    run_python(code, env=os.environ | {"CXX": "no-such-compiler", "PT2E_QUANT_CACHE": str(tmp_path)})


def test_only_a_module_without_torchs_guard_may_be_exported_again_with_other_shapes():
    x, shapes = torch.randn(2, 32), ({0: torch.export.Dim("batch", max=9)},)
    program = torch.export.export(mlp(), (x,))
    guarded, free = (
        pq.convert_pt2e(pq.prepare_pt2e(program.module(check_guards=check), X86Quantizer("w8")))
        for check in (True, False)
    )
    assert sqnr(torch.export.export(free, (x,), dynamic_shapes=shapes).module()(x.repeat(3, 1))[:2], guarded(x)) > 100
    with pytest.raises(Exception, match="specialized it to be a constant"):
        torch.export.export(guarded, (x,), dynamic_shapes=shapes)
