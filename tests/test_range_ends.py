"""Dynamic scales follow their inputs to both ends of float32's range."""

import pytest
import torch
from torch import nn

import pt2e_quant as pq
from support import Net, sqnr

MODELS = {
    "linear": (lambda: nn.Linear(64, 32, bias=False), (40, 64)),
    "one row": (lambda: nn.Linear(64, 32, bias=False), (1, 64)),
    "convolution": (lambda: nn.Conv2d(8, 16, 3, bias=False), (2, 8, 6, 6)),
    "depthwise": (lambda: nn.Conv2d(16, 16, 3, groups=16, bias=False), (2, 16, 6, 6)),
    "recurrent": (lambda: Net(lambda m, x: m.a(x)[0], a=nn.RNN(32, 32, nonlinearity="relu", bias=False)), (3, 2, 32)),
}


def extreme_inputs(shape):
    x = torch.randn(shape)
    outliers = x.flatten().index_put((torch.tensor([9, 10]),), torch.tensor([3e38, -3e38])).view(shape)
    return x * 1e-7, x * 1e-20, x * 1e-33, x * 1e37, outliers


@pytest.mark.parametrize(
    ("name", "config"),
    [(name, "w8a8-dynamic") for name in MODELS]
    + [(name, config) for name in ("linear", "one row") for config in ("w4a8-dynamic", "fp8", "w8", "w4")],
)
def test_small_and_large_inputs_keep_their_accuracy(name, config):
    build, shape = MODELS[name]
    model, x = nn.Sequential(build()).eval(), torch.randn(shape)
    forms = [pq.quantize(model, x, config=config)]
    if isinstance(model[0], nn.Linear):
        forms.append(pq.quantize_weights(model, config))
    for form in forms:
        usual = sqnr(form(x), model(x))
        assert min(sqnr(form(each), model(each)) for each in extreme_inputs(shape)) > usual - 8


def test_static_scales_saturate_and_dynamic_ones_pass_a_nan_on():
    model, x = nn.Sequential(nn.Linear(32, 8)), torch.randn(4, 32)
    static, dynamic = (pq.quantize(model, x, [x], config=config) for config in ("w8a8", "w8a8-dynamic"))
    x[1, 0], x[2, 0] = torch.nan, torch.inf
    assert static(x).isfinite().all()
    assert dynamic(x).isfinite().all(1).tolist() == [True, False, False, True]


def test_a_file_is_not_refused_for_being_right_on_small_inputs(tmp_path):
    import onnxruntime

    model, x = nn.Sequential(nn.Linear(64, 32, bias=False)), torch.randn(4, 64) * 1e-9
    pq.export_onnx(pq.quantize(model, x, config="w8a8-dynamic"), x, tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    (result,) = session.run(None, {session.get_inputs()[0].name: x.numpy()})
    assert sqnr(torch.from_numpy(result), model(x)) > 35
