"""The formats whose codes index a table of values: lut4 and nf4."""

import pytest
import torch
from torch import nn

import pt2e_quant as pq
from support import Net, assert_saves_as, batches, converted, mlp, op_counts, sqnr

presets = pytest.mark.parametrize("config", ["lut4a8-dynamic", "nf4"])


def test_nf4_has_the_quantiles_of_its_paper():
    offset = (2 - 1 / 30 - 1 / 32) / 2
    negative, positive = (torch.special.ndtri(torch.linspace(0.5, offset, count).double()) for count in (8, 9))
    table = torch.cat([-negative[1:].flip(0), positive]).float() / positive[-1].float()
    weight = torch.cat([torch.ones(4, 1), torch.rand(4, 63) * 2 - 1], 1)
    nearest = table[(weight[..., None] - table).abs().argmin(2)]
    torch.testing.assert_close(pq.quantize_tensor(weight, "nf4", (1, 64)).dequantize(), nearest, atol=1e-5, rtol=0)


def test_a_table_suits_bell_shaped_weights_better_than_even_steps():
    layer = nn.Linear(256, 256, bias=False)
    layer.weight.normal_()
    even, table = (pq.quantize_weights(layer, each).weight.dequantize() for each in ("w4a8-dynamic", "lut4a8-dynamic"))
    assert sqnr(table, layer.weight.data) > sqnr(even, layer.weight.data) + 0.5


@presets
@pytest.mark.parametrize("rows", [1, 30])
def test_kernels_eager_weights_and_files_agree_with_the_graph(config, rows, tmp_path):
    model, data = nn.Sequential(nn.Linear(96, 40)).eval(), batches(rows, 96, count=1)
    graph = converted(model, data, config)
    lowered, expected = pq.lower(graph, "x86", strict=True), graph(*data[0])
    assert op_counts(lowered)["grouped_linear"] == 1
    assert sqnr(expected, model(*data[0])) > 18
    assert sqnr(lowered(*data[0]), expected) > 60
    assert sqnr(pq.quantize_weights(model, config)(*data[0]), expected) > 60
    assert_saves_as(lowered, graph, tmp_path)
    assert torch.equal(pq.load(tmp_path / "model")(*data[0]), expected)


@presets
def test_backends_without_a_kernel_refuse_them(config):
    for backend in ("xnnpack", "onnxruntime"):
        with pytest.raises(pq.QuantizationError, match="cannot run"):
            pq.quantize(mlp(), (torch.randn(2, 32),), config=config, backend=backend)


@pytest.mark.parametrize("gain", [2, 40])
def test_a_tied_head_behind_a_huge_gain_reads_floats(gain):
    layers = {
        "table": nn.Embedding(50, 64),
        "body": nn.Linear(64, 64),
        "norm": nn.LayerNorm(64),
        "head": nn.Linear(64, 50),
    }
    model = Net(lambda m, tokens: m.head(m.norm(m.body(m.table(tokens)))[:, -2:]), **layers)
    model.head.weight, model.norm.weight[5] = model.table.weight, gain
    lowered = pq.quantize(model, (torch.randint(50, (1, 6)),), config="lut4a8-dynamic", strict=True)
    in_integers = {layer.name: layer.in_integers for layer in pq.report(lowered).layers}
    assert (in_integers["body"], in_integers["head"]) == (True, gain == 2)
