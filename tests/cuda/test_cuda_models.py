"""Whole lowered models against their converted graphs, and QTensor weights against their values."""

import copy
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from cuda_support import BF16, DECIBELS, DEVICE, INTERPRETED, decibels, needs_fp8, needs_gpu, randn, runs_kernels
from torch import nn
from torch.utils.cpp_extension import CUDA_HOME

import pt2e_quant as pq
from pt2e_quant.kernels.cuda import cards
from pt2e_quant.qtensor import gpu
from pt2e_quant.quantizers import CUDAQuantizer, X86Quantizer
from support import (
    Net,
    assert_saves_as,
    converted,
    every_kind_of_weight,
    float_layers,
    mlp,
    op_counts,
    small_resnet,
    tensor_bytes,
)

pytestmark = runs_kernels
Spec = pq.QuantizationSpec

FP4 = ("mxfp4", "nvfp4")
CONFIGS = {
    "fp8 blocks": pq.QuantizationConfig(Spec("fp8_e4m3", (1, 128), dynamic=True), weight=Spec("fp8_e4m3", (128, 128))),
    "fp8 static": pq.QuantizationConfig(Spec("fp8_e4m3"), weight=Spec("fp8_e4m3")),
    "uint4": pq.QuantizationConfig(weight=Spec("uint4", (1, 128))),
    "int8 symmetric": pq.QuantizationConfig(
        Spec("int8", (1, -1), dynamic=True, symmetric=True), weight=Spec("int8", symmetric=True)
    ),
}


def configs(*names):
    return [pytest.param(CONFIGS.get(name, name), id=name, marks=[needs_fp8] * ("fp8" in name)) for name in names]


def lowered_and_checked(model, x, quantizer, *, strict=True, dynamic_shapes=None):
    """Lower a model, and check that it is as near to float as its converted graph, and much nearer to that."""
    model = model.to(DEVICE)
    prepared = pq.prepare_pt2e(torch.export.export(model, (x,), dynamic_shapes=dynamic_shapes), quantizer)
    converted = pq.convert_pt2e(pq.calibrate(prepared, [x]))
    lowered = pq.lower(converted, "cuda", strict=strict)
    assert all(tensor.device.type == DEVICE.type for tensor in lowered.state_dict().values())
    y, expected, exact = lowered(x), converted(x), model(x)
    assert (y.dtype, y.stride()) == (expected.dtype, expected.stride())
    assert decibels(y, exact) > decibels(expected, exact) - 1
    assert decibels(y, expected) > min(decibels(expected, exact), 30) + 3
    return lowered


def kernels(model):
    targets = (str(node.target).split(".") for node in model.graph.nodes)
    return Counter(target[1] for target in targets if target[0] == "pt2e_quant_cuda")


def language_model():
    def forward(m, tokens):
        x = m.table(tokens)
        x = x + m.out(F.scaled_dot_product_attention(m.q(x), m.k(x), m.v(x), is_causal=True))
        return m.head(x + m.down(F.silu(m.gate(x)) * m.up(x)))

    layers = {name: nn.Linear(64, 64) for name in ("q", "k", "v", "out", "gate", "up", "down")}
    model = Net(forward, table=nn.Embedding(400, 64), head=nn.Linear(64, 400, bias=False), **layers)
    model.head.weight = model.table.weight
    return model


@pytest.mark.parametrize(
    "config", configs("w8a8", "w8a8-dynamic", "w1", "w3", "w4", "w8", "fp6", "fp8", *FP4, *CONFIGS)
)
def test_mlp(config):
    lowered = lowered_and_checked(mlp(160, 200, 24), randn(2, 5, 160), CUDAQuantizer(config))
    assert not float_layers(lowered)
    assert set(op_counts(lowered)) <= {*kernels(lowered), "getitem", "contiguous"}
    weight_only = CUDAQuantizer(config).selection.everywhere.input_activation is None
    assert kernels(lowered)["narrow_linear" if weight_only else "scaled_linear"] == 2


@pytest.mark.parametrize("dtype", [torch.float16, BF16])
@pytest.mark.parametrize("config", ["w8a8", "w4"])
def test_half_precision(config, dtype):
    lowered_and_checked(mlp().to(dtype), randn(8, 32, dtype=dtype), CUDAQuantizer(config))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, BF16])
@pytest.mark.parametrize("rows", [1, 9])
@pytest.mark.parametrize("config", FP4)
def test_block_scaled_weights_keep_their_width_and_values(config, rows, dtype):
    model, x = nn.Linear(500, 128, bias=False).to(DEVICE, dtype), randn(rows, 500, dtype=dtype)
    model.weight[3] = model.weight[5, 64:192] = 0
    model.weight[7] *= 30
    lowered = lowered_and_checked(model, x, CUDAQuantizer(config))
    expected = x.double() @ pq.quantize_tensor(model.weight.float(), config).dequantize().double().T
    assert decibels(lowered(x), expected) > DECIBELS[dtype]
    assert tensor_bytes(lowered) <= 128 * (512 // 2 + 512 // pq.preset(config).weight.block[1] + 4) + 16  # and a digest


def test_static_layers_pass_bytes_to_each_other():
    lowered = lowered_and_checked(mlp(), randn(8, 32), CUDAQuantizer())
    assert kernels(lowered) == {"quantize_static": 1, "scaled_linear": 2}


@pytest.mark.parametrize("config", ["w8a8", "w8a8-dynamic"])
def test_resnet(config):
    lowered = lowered_and_checked(small_resnet(), randn(2, 3, 16, 16), CUDAQuantizer(config))
    assert kernels(lowered)["int8_conv"] == 5
    assert not {"add", "relu", "hardtanh"} & op_counts(lowered).keys()


@pytest.mark.parametrize("config", configs("w8a8", "w8"))
@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lambda: nn.Conv1d(6, 8, 4, padding=3, dilation=2), (2, 6, 9)),
        (lambda: nn.Conv3d(4, 8, (1, 3, 2), stride=(1, 2, 1)), (1, 4, 2, 5, 4)),
        (lambda: nn.ConvTranspose2d(6, 5, 3, 2, 1, output_padding=1), (2, 6, 4, 3)),
    ],
    ids=["1-D", "3-D", "transposed"],
)
def test_other_convolutions(layer, shape, config):
    lowered = lowered_and_checked(nn.Sequential(layer(), nn.GELU()).eval(), randn(*shape), CUDAQuantizer(config))
    assert not float_layers(lowered)


@pytest.mark.parametrize(
    "config", [*configs("w8a8-dynamic", "fp8"), pytest.param(pq.preset("w4", embedding_bits=4), id="w4")]
)
def test_language_model_of_any_length(config):
    model, tokens = language_model(), torch.randint(400, (1, 6)).to(DEVICE)
    lowered = lowered_and_checked(model, tokens, CUDAQuantizer(config), dynamic_shapes=[({1: torch.export.Dim.AUTO},)])
    assert kernels(lowered)["quantize_dynamic"] <= 5  # q, k and v share theirs, and so do gate and up
    assert sum(t.numel() >= 400 * 64 for t in lowered.state_dict().values()) == 1  # the tied table
    longer = torch.randint(400, (1, 70)).to(DEVICE)
    assert decibels(lowered(longer), model(longer)) > 15


def test_an_input_that_is_written_to_is_quantized_anew():
    def forward(m, x):
        first = m.a(m.state)
        m.state.add_(x)
        return first + m.b(m.state)

    model, x = Net(forward, a=nn.Linear(32, 8), b=nn.Linear(32, 8), state=torch.randn(4, 32)).to(DEVICE), randn(4, 32)
    lowered = pq.quantize(model, (x,), backend="cuda", config="w8a8-dynamic")
    assert decibels(lowered(x), model(x)) > 35


@pytest.mark.parametrize("config", ["w8a16", "w4a8-dynamic"])
def test_activations_without_a_kernel_are_rounded_in_float(config):
    assert kernels(lowered_and_checked(mlp(64), randn(8, 64), X86Quantizer(config))) == {"narrow_linear": 2}


def test_a_recurrent_layer_stays_in_float_and_says_why():
    model = Net(lambda m, x: m.head(m.gru(x)[0]), gru=nn.GRU(8, 16), head=nn.Linear(16, 4)).to(DEVICE)
    with pytest.raises(pq.QuantizationError, match="no CUDA kernel for a recurrent layer"):
        pq.quantize(model, (randn(3, 2, 8),), backend="cuda", config="w8", strict=True)


def test_report_names_the_kernels_and_measures_each_layer():
    model, x = mlp().to(DEVICE), randn(8, 32)
    layers = pq.report(pq.quantize(model, (x,), [x], backend="cuda"), model, [x]).layers
    assert [layer.kernel for layer in layers] == ["pt2e_quant_cuda.scaled_linear"] * 2
    assert all(layer.accumulated_sqnr > 25 for layer in layers)


@pytest.mark.parametrize(("capability", "config", "needed"), [((8, 0), "fp8", "8.9"), ((7, 5), "w4", "8.0")])
def test_a_gpu_that_is_too_old_is_named(monkeypatch, capability, config, needed):
    monkeypatch.setattr(cards, "_describe", lambda device: cards.Card("Old card", capability, 80))
    with pytest.raises(pq.QuantizationError, match=f"capability {needed} or later, but Old card has"):
        pq.quantize(mlp().to(DEVICE), (randn(2, 32),), backend="cuda", config=config)


@pytest.fixture
def _qtensors_on_the_kernels(monkeypatch):
    if INTERPRETED:  # tensors on the CPU would go to the x86 kernels
        monkeypatch.setattr(gpu, "serves", lambda device: True)


def with_plain_weights(model):
    plain = copy.deepcopy(model)
    for layer in plain.modules():
        if isinstance(getattr(layer, "weight", None), pq.QTensor):
            layer.weight = nn.Parameter(layer.weight.dequantize())
    return plain


@pytest.mark.usefixtures("_qtensors_on_the_kernels")
@pytest.mark.parametrize("config", configs("w1", "w4", "fp6", "w8a8-dynamic", "w4a8-dynamic", "fp8", "uint4", *FP4))
def test_quantized_weights(config):
    model, tokens = language_model().to(DEVICE, torch.float16), torch.randint(400, (1, 4)).to(DEVICE)
    quantized = pq.quantize_weights(model, config)
    assert quantized.q.weight._description[3].startswith("cuda")
    assert decibels(quantized(tokens), with_plain_weights(quantized)(tokens)) > (25 if config == "fp8" else 35)


@pytest.mark.usefixtures("_qtensors_on_the_kernels")
def test_a_flat_qtensor_is_laid_out_on_first_use():
    weight, x = pq.quantize_tensor(randn(40, 96).half(), "uint3", (1, 32), float_offset=True), randn(3, 96).half()
    assert decibels(F.linear(x, weight), x.double() @ weight.dequantize().double().T) > 55


@pytest.mark.parametrize("config", ["w1", "w5", "w8a8-dynamic", "fp6", *FP4])
def test_moving_a_qtensor_changes_its_layout_and_no_value(monkeypatch, config):
    weight = pq.quantize_weights(nn.Linear(200, 24), config).weight
    with monkeypatch.context() as patch:
        patch.setattr(gpu, "serves", lambda device: True)
        there = weight.to(DEVICE, copy=True)
    back = there.to("cpu", copy=True)
    assert there._description[3].startswith("cuda")
    assert back._description == weight._description
    for moved in (there, back):
        assert torch.equal(moved.dequantize().cpu(), weight.dequantize())


@pytest.fixture(params=["w8a8", "w8a8-dynamic", "w4", pytest.param("fp8", marks=needs_fp8), "convolutions", "QTensor"])
def runnable(request, _qtensors_on_the_kernels):
    """A quantized model, and two inputs."""
    images = request.param == "convolutions"
    model = small_resnet().to(DEVICE) if images else mlp(1024, 64, 16).to(DEVICE, torch.float16)
    x, other = (randn(1, 3, 8, 8) if images else randn(4, 1024).half() for _ in range(2))
    if request.param == "QTensor":
        return pq.quantize_weights(model, "w4"), x, other
    return pq.quantize(model, (x,), [x, other], backend="cuda", config="w8a8" if images else request.param), x, other


def test_torch_compile(runnable):
    model, x, _ = runnable
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager" if INTERPRETED else "inductor")
    assert decibels(compiled(x), model(x)) > 35


@needs_gpu
def test_cuda_graph(runnable):
    model, x, other = runnable
    expected, graph = model(other), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = model(x)
    x.copy_(other)
    graph.replay()
    assert torch.equal(y, expected)


@needs_gpu
@pytest.mark.skipif(CUDA_HOME is None, reason="needs the CUDA toolkit")
def test_aoti_package(runnable, tmp_path):
    model, x, other = runnable
    pq.export_aoti(model, (x,), tmp_path / "model.pt2")
    package = pq.load_aoti(tmp_path / "model.pt2")
    assert decibels(package(other), model(other)) > 35
    with pytest.raises(pq.QuantizationError, match="is on cpu, but the package takes it on cuda:0"):
        package(other.cpu())


@needs_gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("config", ["w8a8", "w4"])
def test_a_saved_model_is_lowered_and_reported_on(config, dtype, tmp_path):
    model, tokens = language_model().to(DEVICE, dtype), torch.randint(250, (2, 9)).to(DEVICE)
    quantized = pq.quantize(model, (tokens,), [tokens], backend=pq.Backend(CUDAQuantizer), config=config)
    pq.save(quantized, tmp_path / "model")
    loaded = pq.load(tmp_path / "model", device=DEVICE)
    assert torch.equal(loaded(tokens), quantized(tokens))
    report = pq.report(pq.lower(loaded, "cuda"), model, [tokens])
    assert report.sqnr == pytest.approx(decibels(quantized(tokens), model(tokens)), abs=2)


@needs_fp8
@pytest.mark.parametrize("scaling", ["tensor", "axis", "block"])
def test_fp8_training_agrees_with_its_emulation(scaling, monkeypatch):
    def step(device):
        layer, inputs = pq.prepare_fp8_training(model, scaling).to(device), x.to(device, copy=True).requires_grad_()
        with torch.enable_grad():
            (y := layer(inputs)).backward(gradient.to(device))
        return y.detach().cpu(), inputs.grad.cpu(), layer.weight.grad.cpu()

    model, x, gradient = nn.Linear(144, 130), torch.randn(2, 70, 144), torch.randn(2, 70, 130)
    with monkeypatch.context() as patch:
        patch.delattr("pt2e_quant.numerics.affine.dequantize")  # which only the emulation needs
        on_kernels = step(DEVICE)
    monkeypatch.setattr(cards, "interpreted", lambda: False)
    assert min(map(decibels, on_kernels, step("cpu"))) > (90 if INTERPRETED else 55)


@needs_gpu
def test_sparse_training_on_the_semi_structured_kernels():
    def step(device, dtype):
        layer, inputs = pq.prepare_sparse_training(model).to(device, dtype), x.to(device, dtype).requires_grad_()
        with torch.enable_grad():
            (y := layer(inputs)).square().sum().backward()
        return y.detach().cpu(), inputs.grad.cpu(), layer.weight.grad.cpu()

    model, x = nn.Linear(256, 128).half(), torch.randn(3, 21, 256).half()
    assert min(map(decibels, step(DEVICE, torch.float16), step("cpu", torch.float32))) > 50


@pytest.mark.parametrize("config", ["w8a8", "w3", "nvfp4", "uint4", pytest.param("fp8 blocks", marks=needs_fp8)])
def test_a_lowered_model_saves_as_the_converted_one(config, tmp_path):
    model, [(tokens,)] = every_kind_of_weight()
    original = converted(model.to(DEVICE), [(tokens.to(DEVICE),)], CUDAQuantizer(CONFIGS.get(config, config)))
    assert_saves_as(pq.lower(original, "cuda"), original, tmp_path)
