"""The whole flow with a model on a GPU, where a tensor that is made on the CPU raises. See fake_cuda.py."""

import copy
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from cuda_support import ON_GPU, decibels, needs_fp8
from fake_cuda import gpu  # noqa: F401 - a fixture
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import pt2e_quant as pq
from pt2e_quant.algorithms.statistics import gradients
from pt2e_quant.graph import guard
from pt2e_quant.kernels.cuda import cards
from pt2e_quant.lowering.cuda import decoding
from pt2e_quant.numerics import affine
from pt2e_quant.quantizers import CUDAQuantizer, X86Quantizer, XNNPACKQuantizer
from support import Net, converted, mlp, norm, prepared

pytestmark = pytest.mark.usefixtures("gpu")
Spec = pq.QuantizationSpec


def text_model():
    """Its graph names its device, and has a constant to fold."""

    def forward(m, tokens):
        x = m.norm(m.table(tokens) + torch.arange(tokens.shape[1], device=tokens.device)[:, None].cos())
        return m.down(F.silu(m.gate(x)) * m.up(x)) * 0.5 + 1

    layers = {name: nn.Linear(64, 64) for name in ("gate", "up", "down")}
    model = Net(forward, table=nn.Embedding(40, 64), norm=nn.LayerNorm(64), **layers)
    return model, [(torch.randint(40, (2, 8)),) for _ in range(4)]


def image_model():
    def forward(m, x):
        x = m.stem(x)
        return m.head(torch.cat([m.block(x) + x, x.sigmoid()], 1).mean((2, 3)))

    stem = nn.Sequential(nn.Conv2d(3, 8, 3, bias=False), norm(8), nn.ReLU())
    block = nn.Sequential(nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8, affine=False), nn.ReLU(), nn.ConvTranspose2d(8, 8, 1))
    return Net(forward, stem=stem, block=block, head=nn.Linear(16, 4)), [(torch.randn(2, 3, 6, 6),) for _ in range(4)]


def on_gpu(model, data):
    return copy.deepcopy(model).cuda(), [(x.cuda(),) for (x,) in data]


def is_on_gpu(model):
    return all(tensor.is_cuda for tensor in model.state_dict().values())


def test_devices_mix_only_where_cuda_lets_them():
    here, there, number = torch.arange(3.0), torch.arange(3.0, device="cuda"), torch.tensor(2.0)
    assert (there * number)[torch.tensor([2])].tolist() == [4]
    for mix in (
        lambda: there + here,
        lambda: torch.cat([there, here]),
        lambda: torch.equal(there, here),
        lambda: number.add_(there[0]),
        lambda: here[there.long()],
        lambda: there.index_select(0, here.long()),
        lambda: torch.randn(3, device="cuda", generator=torch.Generator()),
        there.numpy,
    ):
        with pytest.raises((RuntimeError, TypeError), match="device"):
            mix()


def test_a_tensor_that_the_flow_makes_on_the_cpu_shows(monkeypatch):
    model, data = on_gpu(*text_model())
    quantized = converted(model, data, CUDAQuantizer("w4"))
    example, choose = guard.Input.example, affine.choose_qparams
    monkeypatch.setattr(guard.Input, "example", lambda self, device: example(self, "cpu"))
    with pytest.raises(RuntimeError, match="(?i)device"):
        pq.report(quantized, model, data)
    monkeypatch.setattr(affine, "choose_qparams", lambda low, high, *a, **k: choose(low.cpu(), high.cpu(), *a, **k))
    with pytest.raises(RuntimeError, match="same device"):
        converted(model, data, CUDAQuantizer("w4"))


@pytest.mark.parametrize(
    ("make", "config"),
    [
        *((text_model, name) for name in ("w8a8", "w4", "w1.58a8-dynamic", "nvfp4")),
        pytest.param(text_model, "fp8", marks=needs_fp8),
        *((image_model, name) for name in ("w8a8", "w8a8-dynamic")),
    ],
)
def test_quantize_report_save_load_and_lower(make, config, tmp_path):
    model, data = on_gpu(*(on_cpu := make()))
    quantized, (x,) = converted(model, data, CUDAQuantizer(config)), data[0]
    assert is_on_gpu(quantized)
    assert decibels(quantized(x).cpu(), converted(*on_cpu, CUDAQuantizer(config))(x.cpu())) > 30

    pq.save(quantized, tmp_path / "model")
    assert decibels(pq.load(tmp_path / "model")(x.cpu()), quantized(x).cpu()) > 30
    loaded = pq.load(tmp_path / "model", device="cuda")
    assert torch.equal(loaded(x), quantized(x))

    lowered = pq.lower(loaded, "cuda", strict=True)
    assert is_on_gpu(lowered)
    report = pq.report(lowered, model, data[:1])
    assert report.sqnr == pytest.approx(decibels(quantized(x), model(x)), abs=1.5)
    report.to_html(tmp_path / "report.html")


@pytest.mark.parametrize("stage", ["prepared", "calibrated", "converted", "loaded"])
@pytest.mark.parametrize("make", [text_model, image_model])
def test_a_model_may_move_to_the_gpu_between_steps(make, stage, tmp_path):
    model, data = make()
    there = on_gpu(model, data)[1]
    expected = converted(model, data, CUDAQuantizer())
    if stage == "prepared":
        moved = pq.convert_pt2e(pq.calibrate(prepared(model, data, CUDAQuantizer()).cuda(), there))
    elif stage == "calibrated":
        moved = pq.convert_pt2e(pq.calibrate(prepared(model, data, CUDAQuantizer()), data).cuda())
    elif stage == "converted":
        moved = converted(model, data, CUDAQuantizer()).cuda()
    else:
        pq.save(expected, tmp_path / "model")
        moved = pq.load(tmp_path / "model").cuda()
    assert decibels(pq.lower(moved, "cuda")(*there[0]).cpu(), expected(*data[0])) > 35


@pytest.mark.parametrize("quantizer", [X86Quantizer, XNNPACKQuantizer])
def test_a_model_for_the_cpu_is_calibrated_on_the_gpu(quantizer):
    model, data = image_model()
    quantized = converted(*on_gpu(model, data), quantizer())
    with pytest.raises(pq.QuantizationError, match="x86 backend runs on the CPU"):
        pq.lower(quantized, "x86")
    assert decibels(pq.lower(quantized.cpu(), "x86")(*data[0]), model(*data[0])) > 25


@pytest.mark.parametrize(
    ("make", "config", "algorithms"),
    [
        (text_model, "w4", ["awq", "clip", "hqq", "gptq"]),
        (text_model, "w3", "best"),
        (text_model, "w8a8", ["smoothquant", pq.algorithms.AdaRound(steps=2), "bias_correction"]),
        (image_model, "w8a8", ["equalize", "gptq", "bias_correction"]),
        (image_model, "w8a8", "best"),
    ],
)
def test_recovery_methods_and_their_checkpoints(make, config, algorithms, tmp_path, monkeypatch):
    def recovered(model, data, **options):
        calibrated = pq.calibrate(prepared(model, data, CUDAQuantizer(config)), data, algorithms=algorithms, **options)
        return pq.convert_pt2e(calibrated)

    monkeypatch.setattr(gradients, "suppress", nullcontext)  # or a mix would pass for an op without a gradient
    model, data = on_gpu(*(on_cpu := make()))
    first, resumed = (recovered(model, data, checkpoint=tmp_path) for _ in range(2))
    assert is_on_gpu(first)
    assert is_on_gpu(resumed)
    assert torch.equal(first(*data[0]), resumed(*data[0]))
    assert pq.report(first, model, data).sqnr == pytest.approx(pq.report(recovered(*on_cpu), *on_cpu).sqnr, abs=2)


@pytest.mark.parametrize("observer", [pq.MinMaxObserver, pq.PercentileObserver])
def test_other_observers(observer):
    model, data = on_gpu(*image_model())
    config = pq.QuantizationConfig(Spec("int8", observer=observer), weight=Spec("int8", symmetric=True))
    assert decibels(converted(model, data, CUDAQuantizer(config))(*data[0]), model(*data[0])) > 25


def test_tune():
    model, data = on_gpu(mlp(), [(torch.randn(4, 32),) for _ in range(2)])

    def evaluate(candidate):
        return min(decibels(candidate(*data[0]), model(*data[0])), 100)

    tuned = pq.tune(model, data[0], data, evaluate=evaluate, max_drop=65, backend="cuda", config="w2", algorithms=None)
    assert is_on_gpu(tuned.model)
    assert evaluate(tuned.model) >= 35


def test_check_quantizer():
    assert all(pq.check_quantizer(pq.Backend(CUDAQuantizer), device="cuda").values())


@pytest.mark.parametrize(("make", "config"), [(image_model, "w8a8"), (text_model, "w4")])
@pytest.mark.parametrize("moved", [False, True])
def test_quantization_aware_training(make, config, moved):
    model, data = on_gpu(*(on_cpu := make()))
    source, examples = on_cpu if moved else (model, data)
    program = torch.export.export(source, examples[0])
    training = pq.prepare_qat_pt2e(program, CUDAQuantizer(config), learn_scales=True)
    training = (training.cuda() if moved else training).train()
    optimizer = torch.optim.SGD(training.parameters(), lr=1e-3, foreach=False)
    for (x,) in data[:2]:
        with torch.enable_grad():
            training(x).square().mean().backward()
        optimizer.step()
        pq.freeze(training)
    assert decibels(pq.lower(pq.convert_pt2e(training).cuda(), "cuda")(x), training.eval()(x)) > 30


@pytest.mark.parametrize(
    "prepare",
    [
        pytest.param(lambda model, x: pq.prepare_fp8_training(model), id="fp8", marks=needs_fp8),
        pytest.param(lambda model, x: pq.prepare_sparse_training(model), id="2:4"),
        pytest.param(lambda model, x: pq.prune_2_4(model, [x]), id="pruned"),
    ],
)
def test_eager_training(prepare):
    def gradient(model, x):
        model = prepare(model, x)
        with torch.enable_grad():
            model(x).square().sum().backward()
        return next(p.grad for p in model.parameters() if p.dim() == 2).cpu()

    model, x = mlp(), torch.randn(16, 32)
    assert decibels(gradient(copy.deepcopy(model).cuda(), x.cuda()), gradient(model, x)) > 30


@pytest.mark.parametrize("config", ["w4", "w8a8-dynamic", "mxfp4", "nvfp4"])
def test_quantized_weights(config, tmp_path):
    model, data = text_model()
    here, there = pq.quantize_weights(model, config), pq.quantize_weights(on_gpu(model, data)[0], config)
    x, expected = data[0][0].cuda(), here(*data[0])
    assert decibels(there(x).cpu(), expected) > 35
    assert decibels(copy.deepcopy(here).cuda()(x).cpu(), expected) > 35
    there.load_state_dict(here.state_dict())
    assert decibels(there(x).cpu(), expected) > 35
    here.load_state_dict(there.state_dict())
    assert torch.equal(here(*data[0]), expected)


@pytest.mark.parametrize("options", [{}, {"float_offset": True}, {"scale": 0.25, "zero_point": 3}])
def test_qtensor_ops(options):
    def results(x):
        q = pq.quantize_tensor(x, "uint3", (1, 32), **options)
        pieces = (q.t().contiguous(), q[1:5, 16:], q[2], torch.cat([q, q]), *q.chunk(2, 1))
        return F.linear(x, q), *(piece.dequantize() for piece in pieces)

    x = torch.randn(8, 64)
    for there, here in zip(results(x.cuda()), results(x), strict=True):
        assert there.is_cuda
        assert decibels(there.cpu(), here) > 50


class Capturable(TorchDispatchMode):
    """Refuses what a CUDA graph cannot hold: reading a value, and copying from or to the host."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert torch.Tag.data_dependent_output not in op.tags
        result = op(*args, **kwargs or {})
        assert all(each.is_cuda for each in tree_leaves((args, result)) if torch.is_tensor(each)), op
        return result


def test_a_language_model(monkeypatch):
    pytest.importorskip("transformers")
    from hf_support import generated, logits_alone, prompts, tiny, without_interpreting

    from pt2e_quant import hf

    def captured(run, device):
        with Capturable(), without_interpreting():
            run()
        return run

    if not ON_GPU:
        monkeypatch.setattr(decoding, "_captured", captured)
        monkeypatch.setattr(torch, "compile", lambda function, **_: function)
        monkeypatch.setattr(cards, "_gpu", lambda index: cards.H100._replace(multiprocessors=1))
    model, data = (
        tiny("mixtral", num_hidden_layers=1, sliding_window=4).cuda(),
        [prompts(32, 20)],
    )
    fast = hf.quantize(model, config="w8a8", calibration=data, backend="cuda", strict=True)
    batch = prompts(5, 3, device="cuda")
    sequences, logits = generated(fast, batch, 2)
    assert decibels(logits, logits_alone(model, batch, sequences)) > 15
    with without_interpreting():
        cache = fast(**batch)[1]
        cache.batch_repeat_interleave(2)
        assert all(tensor.is_cuda and len(tensor) == 4 for tensor in cache.tensors)
        assert any(layer.kernel for layer in pq.report(fast, model, [prompts(4)]).layers)
    with pytest.raises(pq.QuantizationError, match="input_ids are on cpu"):
        fast(**prompts(2))


def test_an_encoder_and_a_decoder_are_saved_and_loaded(monkeypatch, tmp_path):
    pytest.importorskip("transformers")
    from hf_support import VOCABULARY, sources, tiny_encoder_decoder, without_interpreting

    from pt2e_quant import hf

    if not ON_GPU:
        monkeypatch.setattr(cards, "_gpu", lambda index: cards.H100._replace(multiprocessors=1))
    batch = {name: each.cuda() for name, each in sources("t5").items()}
    with without_interpreting():
        fast = hf.quantize(tiny_encoder_decoder("t5").cuda(), config="w8", backend="cuda")
        fast.save_pretrained(tmp_path)
        loaded = hf.load(tmp_path)
        logits = loaded(**batch, decoder_input_ids=batch["input_ids"][:, :3]).logits
    assert (logits.device.type, logits.shape) == ("cuda", (2, 3, VOCABULARY))
    torch.testing.assert_close(loaded.state_dict(), fast.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("folder", [False, True])
def test_exporting_a_package_names_the_toolkit(monkeypatch, tmp_path, folder):
    monkeypatch.setattr("torch.utils.cpp_extension.CUDA_HOME", str(tmp_path) if folder else None)
    with pytest.raises(pq.QuantizationError, match="needs the CUDA toolkit.*CUDA_HOME"):
        pq.export_aoti(mlp().cuda(), (torch.randn(2, 32).cuda(),), tmp_path / "model.pt2")
    assert not list(tmp_path.iterdir())
