"""Every exporter runs its file. The faults here are planted in a converter or a runtime."""

import os
import sys

import onnxruntime
import pytest
import torch
from executorch import runtime
from onnxscript import opset21
from torch import nn

import pt2e_quant as pq
from pt2e_quant.export.onnx_blocks import TRANSLATIONS
from pt2e_quant.qdq.plain import DECOMPOSITIONS
from support import Net, batches, converted

aten = torch.ops.aten


def one_layer(after=lambda m, y: y, **members):
    data = batches(4, 32)
    return converted(Net(lambda m, x: after(m, m.layer(x)), layer=nn.Linear(32, 8), **members), data), data[0]


def test_a_wrong_file_is_not_written_and_the_op_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(TRANSLATIONS, aten.tanh.default, lambda x: opset21.Softsign(x))
    model, example = one_layer(lambda m, y: m.activation(y).flip(0), activation=nn.Tanh())
    (path := tmp_path / "model.onnx").write_text("the last good one")
    with pytest.raises(pq.QuantizationError, match=r"(?s)ONNX Runtime it differs.*cause is tanh in 'activation'"):
        pq.export_onnx(model, example, path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["the last good one"]
    pq.export_onnx(model, example, path, check=False)
    assert b"Softsign" in path.read_bytes()


@pytest.mark.parametrize(
    ("after", "op", "wrong", "message"),
    [
        (lambda m, y: y.argmax(-1), aten.argmax.default, lambda x, *_: opset21.ArgMin(x, axis=-1, keepdims=0), "wrong"),
        (lambda m, y: y.neg(), aten.neg.default, lambda x: opset21.Sqrt(x), "wrong values"),
    ],
)
def test_wrong_integers_and_nans_are_seen(after, op, wrong, message, tmp_path, monkeypatch):
    monkeypatch.setitem(TRANSLATIONS, op, wrong)
    with pytest.raises(pq.QuantizationError, match=message):
        pq.export_onnx(*one_layer(after), tmp_path / "model.onnx")


def test_roundings_that_cascade_are_no_fault(tmp_path, monkeypatch):
    def forward(m, x):
        for _ in range(6):
            x = m.layer(x).mul(8).sin()
        return {"best": x.argmax(-1), "rest": (x.log(), x[x > 0], x.relu().topk(30).indices)}

    # A sine that is off by a few bits flips a few codes, and this model makes much of that.
    monkeypatch.setitem(TRANSLATIONS, aten.sin.default, lambda x: opset21.Sin(opset21.Mul(x, 1.0001)))
    data = batches(64, 32)
    model = converted(Net(forward, layer=nn.Linear(32, 32)), data)
    state = torch.get_rng_state()
    pq.export_onnx(model, data[0], tmp_path / "model.onnx")
    assert torch.equal(torch.get_rng_state(), state)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    best, *_ = session.run(None, {session.get_inputs()[0].name: data[0][0].numpy()})
    assert not torch.equal(torch.from_numpy(best), model(*data[0])["best"])


def test_state_is_tried_and_left_as_it_was(tmp_path):
    model = Net(lambda m, x, y: m.layer(x) + m.total.add_(y.mul_(2)), layer=nn.Linear(32, 8), total=torch.ones(8))
    example = (torch.randn(4, 32), torch.ones(8))
    model = pq.quantize(model, example, backend="xnnpack", config="w8a8-dynamic")
    pq.export_executorch(model, example, tmp_path / "model.pte")
    with pytest.raises(pq.QuantizationError, match="writing to 'total', which the file does not keep"):
        pq.export_onnx(model, example, tmp_path / "model.onnx")
    assert model.total.eq(1).all()
    assert example[1].eq(1).all()


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the runtime runs in this process")
def test_a_runtime_that_dies_takes_nothing_with_it(tmp_path, monkeypatch):
    monkeypatch.setattr(runtime.Method, "execute", lambda *_: os.kill(os.getpid(), 9))
    x = torch.randn(4, 32)
    model = pq.quantize(Net(lambda m, x: m.layer(x), layer=nn.Linear(32, 8)), x, [x], backend="xnnpack")
    with pytest.raises(pq.QuantizationError, match=r"(?s)does not run.*crashed.*cause is linear in 'layer'"):
        pq.export_executorch(model, x, tmp_path / "model.pte")
    assert not list(tmp_path.iterdir())


def test_a_missing_runtime_or_delegate_gets_a_warning(tmp_path, monkeypatch):
    model, example = one_layer()
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.warns(UserWarning, match="not tried, because onnxruntime cannot be imported"):
        pq.export_onnx(model, example, tmp_path / "model.onnx")
    monkeypatch.setattr(runtime.BackendRegistry, "registered_backend_names", [])
    model = pq.quantize(nn.Linear(32, 8).eval(), example, [example], backend="xnnpack")
    with pytest.warns(UserWarning, match="not tried, because .* has no XnnpackBackend"):
        pq.export_executorch(model, example, tmp_path / "model.pte")
    assert len(list(tmp_path.iterdir())) == 2


def test_a_size_that_the_converter_fixes_is_refused_or_given_up(tmp_path, monkeypatch):
    monkeypatch.setitem(TRANSLATIONS, aten.flip.default, lambda x, dims: opset21.Gather(x, [3, 2, 1, 0]))
    data, shapes = batches(4, 32), ({0: torch.export.Dim("batch")},)
    model = converted(Net(lambda m, x: m.layer(x).flip(0), layer=nn.Linear(32, 8)), data, dynamic_shapes=(shapes,))
    with pytest.raises(pq.QuantizationError, match=r"on inputs of shape \[3, 32\]"):
        pq.export_onnx(model, data[0], tmp_path / "model.onnx", dynamic_shapes=shapes)
    with pytest.warns(UserWarning, match="takes only the example's sizes"):
        pq.export_onnx(model, data[0], tmp_path / "model.onnx")
    assert onnxruntime.InferenceSession(tmp_path / "model.onnx").get_inputs()[0].shape == [4, 32]


def test_a_wrong_package_is_not_written(tmp_path, monkeypatch):
    monkeypatch.setitem(DECOMPOSITIONS, aten.sin.default, torch.cos)
    with pytest.raises(pq.QuantizationError, match=r"(?s)AOTInductor it differs.*cause is sin"):
        pq.export_aoti(Net(lambda m, x: x.sin()), torch.randn(8), tmp_path / "model.pt2")
    assert not list(tmp_path.iterdir())
