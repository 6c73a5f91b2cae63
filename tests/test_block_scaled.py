"""MXFP4 and NVFP4, against a reference in plain Python that follows their specifications."""

import io
import json
import math

import numpy as np
import pytest
import safetensors
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import pt2e_quant as pq
from pt2e_quant.quantizers import CUDAQuantizer
from support import batches, converted, mlp, prepared, sqnr, tensor_bytes

GROUPS = {"mxfp4": 32, "nvfp4": 16}
E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
E4M3 = [(bool(code >> 3) + code % 8 / 8) * 2.0 ** (max(code >> 3, 1) - 7) for code in range(127)]
both = pytest.mark.parametrize("format", GROUPS)


def nearest(value, table):
    """A table is in the order of its codes, so a tie goes to the even index."""
    return table[min(range(len(table)), key=lambda code: (abs(table[code] - value), code % 2))]


def reference_scale(block, format, tensor_peak):
    peak = max(map(abs, block))
    if format == "mxfp4":
        return 2.0 ** max(math.frexp(peak)[1] - 1 - 2, -127)
    factor = np.float32(tensor_peak / (6 * 448))
    return float(np.float32(max(nearest(float(np.float32(peak / 6) / factor), E4M3), E4M3[1])) * factor)


def assert_same_weights(from_kernel, expected, format):
    """The x86 kernel applies NVFP4's factor last, which may round the last bit of a float32 otherwise."""
    torch.testing.assert_close(from_kernel, expected, atol=0, rtol=2**-22 * (format == "nvfp4"))


def stored_scales(model, path):
    """Return the scales that a model's file has in a byte each."""
    pq.save(model, path)
    with safetensors.safe_open(path, "pt") as file:
        entries = json.loads(file.metadata()["model"])["tensors"]
        names = [str(index) for index, entry in enumerate(entries) if "scales" in entry]
        return [(file.get_tensor(name), file.get_tensor(f"{name}.factor")) for name in names]


@given(
    st.integers(0, 2**31),
    st.sampled_from(list(GROUPS)),
    st.integers(1, 80),
    st.integers(-20, 20),
    st.sampled_from([torch.float32, torch.bfloat16]),
)
def test_scales_and_values_are_those_of_the_specifications(seed, format, inputs, magnitude, dtype):
    torch.manual_seed(seed)
    x = (torch.randn(3, inputs) * torch.tensor([[1], [0.03], [1e-5]]) * 10.0**magnitude).to(dtype)
    x[1, :32] = 0
    quantized, size = pq.quantize_tensor(x, format), GROUPS[format]
    values = quantized.float().dequantize()
    for row in range(3):
        for index, block in enumerate(x[row].split(size)):
            scale, ours = float(quantized.q_scale()[row, index]), values[row, index * size :][:size].tolist()
            assert 0 < scale < math.inf
            assert not block.any() or scale == reference_scale(block.tolist(), format, float(x.abs().max()))
            for exact, value in zip(block.tolist(), ours, strict=True):
                # A scale that is no power of two may move a tie by one rounding.
                slacks = (1,) if format == "mxfp4" else (1 - 2e-7, 1 + 2e-7)
                steps = (math.copysign(nearest(abs(exact) / scale * slack, E2M1), exact) for slack in slacks)
                assert value in {float(np.float32(step * scale)) for step in steps}


def test_mxfp4_at_the_ends_of_float32():
    x = torch.tensor([[3e38, -1e38], [2.0**-126, 2.0**-128], [7.9, 2.5]])
    quantized = pq.quantize_tensor(x, "mxfp4")
    assert quantized.q_scale().flatten().tolist() == [2.0**125, 2.0**-127, 1]
    assert quantized.dequantize().tolist() == [[6 * 2.0**125, -(2.0**126)], [2.0**-126, 2.0**-128], [6, 2]]


def test_torchao_agrees():
    mx = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
    nv = pytest.importorskip("torchao.prototype.mx_formats.nvfp4_tensor")
    x = torch.randn(64, 128) * torch.logspace(-2, 0, 64)[:, None]
    theirs = mx.MXTensor.to_mx(x, torch.float4_e2m1fn_x2, 32).dequantize(torch.float32)
    assert torch.equal(pq.quantize_tensor(x, "mxfp4").dequantize(), theirs)
    factor = nv.per_tensor_amax_to_scale(x.abs().max())
    scales, codes = nv.nvfp4_quantize(x, 16, factor)
    ours = pq.quantize_tensor(x, "nvfp4")
    assert torch.equal(ours.q_scale(), scales.float() * factor)
    assert torch.equal(pq.pack(ours.int_repr(), "nvfp4"), codes.view(torch.uint8).flatten())


@both
@pytest.mark.parametrize("shape", [(40,), (2, 3, 40), (0, 32)])
def test_zeros_stay_zeros(format, shape):
    quantized = pq.quantize_tensor(torch.zeros(shape), format)
    assert quantized.format.name == format
    assert torch.equal(quantized.dequantize(), torch.zeros(shape))


@both
def test_a_qtensor_keeps_its_values_and_its_width(format):
    x = torch.randn(8, 64) * torch.logspace(-3, 0, 8)[:, None]
    whole, other = pq.quantize_tensor(x, format), pq.quantize_tensor(x * 1.01, format)
    values, factor_bytes = whole.dequantize(), 4 * (format == "nvfp4")
    assert whole.nbytes == 256 + 512 // GROUPS[format] + factor_bytes
    for cut in (lambda t: t[:3], lambda t: t[2], lambda t: t.t().contiguous(), lambda t: torch.cat(t.chunk(2)[::-1])):
        part = cut(whole)
        assert torch.equal(part.dequantize(), cut(values))
        assert part.nbytes == part.numel() // 2 + part.numel() // GROUPS[format] + factor_bytes
    joined = torch.cat([whole, other])
    assert joined.format.name == ("mxfp4" if format == "mxfp4" else "fp4_e2m1")
    assert torch.equal(joined.dequantize(), torch.cat([values, other.dequantize()]))
    assert torch.equal(pq.quantize_tensor(x.T, format, (GROUPS[format], 1)).dequantize(), values.T)
    assert torch.equal(pq.quantize_tensor(x, format, scale=whole.q_scale()).dequantize(), values)
    assert sqnr(F.linear(x, whole), x @ values.T) > 100
    assert_same_weights(F.embedding(torch.tensor([5, 0]), whole), values[[5, 0]], format)


@both
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_graphs_files_and_eager_models_hold_the_same_weights(format, dtype, tmp_path):
    model, x = nn.Linear(200, 48, bias=False).to(dtype), torch.eye(200, dtype=dtype)
    expected = pq.quantize_tensor(model.weight.float(), format)
    graph, eager = converted(model, [(x,)], CUDAQuantizer(format)), pq.quantize_weights(model, format)
    ((codes, factor),) = stored_scales(graph, tmp_path / "model")
    assert codes.dtype == torch.uint8
    scales = codes.view(torch.float8_e8m0fnu if format == "mxfp4" else torch.float8_e4m3fn).float() * factor
    assert torch.equal(scales, expected.q_scale())
    assert pq.report(graph).layers[0].bytes == expected.nbytes

    torch.save(eager.state_dict(), file := io.BytesIO())
    restored = pq.quantize_weights(nn.Linear(200, 48, bias=False).to(dtype), format)
    restored.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    loaded = pq.load(tmp_path / "model")
    for each in (graph, loaded):
        assert torch.equal(each(x).T, expected.dequantize().to(dtype))
    for each in (eager, restored, pq.lower(loaded, "x86")):
        assert_same_weights(each(x).T, expected.dequantize().to(dtype), format)


@pytest.mark.parametrize(("format", "bits"), [("mxfp4", 4.25), ("nvfp4", 4.5)])
def test_a_file_has_the_true_width(format, bits, tmp_path):
    model = converted(nn.Linear(1024, 512, bias=False), batches(1, 1024, count=1), CUDAQuantizer(format))
    pq.save(model, tmp_path / "model")
    assert 0 < (tmp_path / "model").stat().st_size - 1024 * 512 * bits / 8 < 4000


@both
@pytest.mark.parametrize(
    ("algorithms", "gain"), [(["clip"], 0.2), (["awq", "gptq"], 3), (["hqq", "adaround"], 0), ("best", 3)]
)
def test_recovery_methods_keep_scales_in_a_byte(format, algorithms, gain, tmp_path):
    model, mixing = mlp(64, 64, 64), torch.randn(8, 64)
    data = [(torch.randn(64, 8) @ mixing + 0.1 * torch.randn(64, 64),) for _ in range(8)]
    quantizer, (x,) = CUDAQuantizer(format), data[0]
    fitted = pq.convert_pt2e(pq.calibrate(prepared(model, data, quantizer), data, algorithms=algorithms))
    assert len(stored_scales(fitted, tmp_path / "model")) == 2
    assert sqnr(fitted(x), model(x)) >= sqnr(converted(model, data, quantizer)(x), model(x)) + gain


@both
@pytest.mark.parametrize("learn_scales", [False, True])
def test_training_keeps_scales_in_a_byte(format, learn_scales, tmp_path):
    x = torch.randn(16, 32)
    training = pq.prepare_qat_pt2e(torch.export.export(mlp(), (x,)), CUDAQuantizer(format), learn_scales=learn_scales)
    optimizer = torch.optim.Adam(training.parameters(), lr=0.03)
    for step in range(6):
        with torch.enable_grad():
            training(x).square().mean().backward()
        optimizer.step()
        pq.freeze(training, observers=step > 2)
    result = pq.convert_pt2e(training)
    assert len(stored_scales(result, tmp_path / "model")) == 2
    assert sqnr(result(x), training.eval()(x)) > 100


@both
def test_scales_and_blocks_that_the_format_lacks_are_refused(format):
    class Jitter(pq.algorithms.Algorithm):
        def fit(self, layer):
            scale = layer.qparams.scale
            layer.qparams = layer.qparams._replace(scale=scale * (1 + torch.rand_like(scale)))

    data = batches(2, 32)
    with pytest.raises(pq.QuantizationError, match=f"as those of {format} must be"):
        pq.convert_pt2e(pq.calibrate(prepared(mlp(), data, CUDAQuantizer(format)), data, algorithms=[Jitter()]))
    with pytest.raises(pq.QuantizationError, match=f"as those of {format} must be"):
        pq.quantize_tensor(torch.randn(4, 32), format, scale=1 + torch.rand(4, 32 // GROUPS[format]))
    for refused in (
        lambda: pq.QuantizationSpec(format, (1, 64)),
        lambda: pq.quantize_tensor(torch.randn(4, 32), format, (-1, -1)),
        lambda: pq.quantize_tensor(torch.tensor(1.0), format),
        lambda: pq.preset(format, group_size=64),
    ):
        with pytest.raises(pq.QuantizationError, match=f"{format} has (blocks|groups) of {GROUPS[format]}"):
            refused()


@both
@pytest.mark.parametrize("rows", [1, 20])
def test_x86_multiplies_them_from_their_four_bits(format, rows):
    layer, x = nn.Linear(256, 48).eval(), torch.randn(rows, 256)
    lowered = pq.quantize(layer, (x,), config=format, strict=True)
    assert sqnr(lowered(x), F.linear(x, pq.quantize_tensor(layer.weight, format).dequantize(), layer.bias)) > 100
    assert tensor_bytes(lowered) < 0.8 * layer.weight.numel()


def test_a_recipe_holds_them(tmp_path):
    layers = {"0": pq.preset("nvfp4"), "2": pq.preset("nvfp4", embedding_bits=4)}
    pq.Recipe("mxfp4", layers).save(tmp_path / "recipe")
    recipe = pq.Recipe.load(tmp_path / "recipe")
    assert recipe == pq.Recipe("mxfp4", layers | {"0": "nvfp4"})
    model = pq.quantize(
        nn.Sequential(*mlp(), nn.Linear(16, 4)), (torch.randn(2, 32),), backend=pq.Backend(CUDAQuantizer), config=recipe
    )
    assert [layer.weights.split()[0] for layer in pq.report(model).layers] == ["nvfp4", "nvfp4", "mxfp4"]


def test_onnx_is_right_and_xnnpack_refuses(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    model = converted(mlp(200, 300), data := batches(2, 200), CUDAQuantizer("nvfp4").set_module_name("2", "mxfp4"))
    pq.export_onnx(model, data[0], tmp_path / "model.onnx")
    assert (tmp_path / "model.onnx").stat().st_size < 2 * tensor_bytes(model)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    (result,) = session.run(None, {session.get_inputs()[0].name: data[0][0].numpy()})
    assert sqnr(torch.from_numpy(result), model(*data[0])) > 100
    pytest.importorskip("executorch")
    with pytest.raises(pq.QuantizationError, match="no op for this format"):
        pq.export_executorch(model, data[0], tmp_path / "model.pte")
