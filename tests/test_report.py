import pytest
import torch
import torch.nn.functional as F
from torch import nn

import pt2e_quant as pq
from pt2e_quant.quantizers import X86Quantizer
from support import Net, batches, converted, mlp, small_resnet, sqnr


def test_layers_are_listed_by_name_with_their_kernels_and_reasons():
    model = Net(lambda m, x: m.head(m.body(x) @ x.mT), body=mlp(32, 64, 32), head=nn.Linear(8, 4))
    data = batches(2, 8, 32)
    report = pq.report(pq.quantize(model, data[0], data, config=X86Quantizer().set_module_name("body.2", None)))
    assert [(layer.name, layer.bytes, layer.multiply_adds, layer.kernel, layer.reason) for layer in report.layers] == [
        ("body.0", 64 * 32 + 64 * 4, 16 * 32 * 64, "pt2e_quant_x86.int8_linear", None),
        ("body.2", 64 * 32 * 4, 16 * 32 * 64, None, "its config is None"),
        ("matmul", 0, 16 * 32 * 8, "pt2e_quant_x86.int8_matmul", None),
        ("head", 8 * 4 + 4 * 4, 16 * 8 * 4, "pt2e_quant_x86.int8_linear", None),
    ]
    assert report.integer_share == pytest.approx((32768 + 4096 + 512) / (2 * 32768 + 4096 + 512))
    assert all(
        text in str(report)
        for text in ("body.2", "in float: its config is None", "int8[-127..127] per channel", "53.3%")
    )


@pytest.mark.parametrize("lowers", [False, True])
def test_own_error_finds_the_layer_that_accumulated_error_carries_on(lowers):
    model, data = small_resnet(), batches(2, 3, 32, 32)
    coarse = pq.QuantizationConfig(
        pq.preset("w8a8").input_activation, None, pq.QuantizationSpec("int8", symmetric=True, quant_min=-2, quant_max=2)
    )
    result = converted(model, data, X86Quantizer().set_module_name("stem", coarse))
    result = pq.lower(result, "x86") if lowers else result
    report = pq.report(result, model, data[:1])
    stem, *others = report.layers
    assert stem.own_sqnr == stem.accumulated_sqnr < 20
    assert all(layer.own_sqnr > 28 and layer.own_sqnr > layer.accumulated_sqnr for layer in others)
    assert report.sqnr == pytest.approx(sqnr(result(*data[0]), model(*data[0])))


def test_merged_and_branching_layers_are_measured():
    def forward(m, x):
        return torch.cond(
            x.sum() > 0, lambda h: m.left(h), lambda h: m.right(h), (F.silu(m.gate(x)) * m.up(x) * m.side(x),)
        )

    model, data = (
        Net(forward, **{name: nn.Linear(32, 32) for name in ("gate", "up", "side", "left", "right")}),
        batches(4, 32),
    )
    report = pq.report(pq.quantize(model, data[0], config="w8a8-dynamic"), model, data)
    assert {layer.name for layer in report.layers if 30 < layer.own_sqnr < 60} == {
        "gate",
        "up",
        "side",
        "left",
        "right",
    }


def test_another_model_is_refused_as_the_reference():
    data = batches(4, 32)
    with pytest.raises(pq.QuantizationError, match="float model that was quantized"):
        pq.report(converted(mlp(), data), nn.Linear(32, 16), data)
