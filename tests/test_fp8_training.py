"""fp8 training as the CPU emulates it. tests/cuda compares the kernels with that."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import pt2e_quant as pq
from support import Net, converted, mlp, sqnr

pytestmark = pytest.mark.usefixtures("gradients")


def in_fp8(x, rows, columns):
    """Round each tile of a matrix with a scale of its own."""
    result = torch.empty_like(x)
    for i in range(0, x.shape[0], rows):
        for j in range(0, x.shape[1], columns):
            tile = x[i : i + rows, j : j + columns]
            scale = tile.abs().max() / 448
            result[i : i + rows, j : j + columns] = (tile * (1 / scale)).to(torch.float8_e4m3fn).float() * scale
    return result


@pytest.mark.parametrize(
    ("scaling", "rows", "tiles"),
    [("tensor", (999, 999), (999, 999)), ("axis", (1, 999), (1, 999)), ("block", (1, 128), (128, 128))],
)
def test_all_three_products_are_in_fp8(scaling, rows, tiles):
    layer = pq.prepare_fp8_training(nn.Linear(150, 140), scaling)
    x, gradient = torch.randn(130, 150, requires_grad=True), torch.randn(130, 140) * 1e-6
    (y := layer(x.view(2, 65, 150))).backward(gradient.view(2, 65, 140))
    with torch.no_grad():
        expected = (
            F.linear(in_fp8(x, *rows), in_fp8(layer.weight, *tiles), layer.bias),
            in_fp8(gradient, *rows) @ in_fp8(layer.weight.T, *tiles).T,
            in_fp8(gradient.T, *rows) @ in_fp8(x.T, *rows).T,
            gradient.sum(0),
        )
        assert sqnr((y.view(130, 140), x.grad, layer.weight.grad, layer.bias.grad), expected) > 100


def test_a_transformer_ends_near_its_float_loss():
    def final_loss(model):
        optimizer = torch.optim.Adam(model.parameters(), 3e-3)
        for text in texts[:-8].split(8):
            optimizer.zero_grad()
            F.cross_entropy(model(text[:, :-1]).mT, text[:, 1:]).backward()
            optimizer.step()
        return F.cross_entropy(model(texts[-8:, :-1]).mT, texts[-8:, 1:]).item()

    texts, successors = torch.zeros(488, 17).long(), torch.randn(16, 16).mul(3).softmax(1)
    for position in range(16):
        texts[:, position + 1] = successors[texts[:, position]].multinomial(1)[:, 0]
    model = Net(
        lambda m, x: m.head(m.layer(m.table(x), nn.Transformer.generate_square_subsequent_mask(16), is_causal=True)),
        table=nn.Embedding(16, 32),
        layer=nn.TransformerEncoderLayer(32, 2, 64, 0.0, batch_first=True),
        head=nn.Linear(32, 16),
    ).train()
    ours, expected = final_loss(pq.prepare_fp8_training(model)), final_loss(model)
    assert expected < 1.7  # ln 16 is 2.8
    assert 0 < abs(ours / expected - 1) < 0.02


def test_autocast_compile_and_values_that_are_not_finite():
    model, x = pq.prepare_fp8_training(nn.Linear(32, 8)), torch.randn(4, 32)
    with torch.autocast("cpu"):
        y = torch.compile(model, fullgraph=True, backend="aot_eager")(x)
    y.sum().backward()
    assert torch.equal(y, (model(x) - model.bias).bfloat16() + model.bias.bfloat16())
    assert model.weight.grad.dtype == torch.float32
    for poison in (torch.inf, torch.nan):
        model.zero_grad()
        model(x).backward(torch.ones(4, 8).index_fill_(1, torch.tensor(0), poison))
        assert not model.weight.grad.isfinite().all()


def test_the_model_keeps_its_state_and_can_be_quantized():
    model, data = mlp(), [(torch.randn(4, 32),)]
    ours = pq.prepare_fp8_training(model, skip=["2"])
    assert sqnr(ours.state_dict(), model.state_dict()) == torch.inf
    assert (type(model[0]), type(ours[2])) == (nn.Linear, nn.Linear)
    assert ours[0].weight.data_ptr() != model[0].weight.data_ptr()
    assert torch.equal(converted(ours, data, "fp8")(*data[0]), converted(model, data, "fp8")(*data[0]))


def test_mistakes():
    for attempt, message in [
        (lambda: pq.prepare_fp8_training(mlp(), "row"), "no scaling 'row'.*tensor, axis, block"),
        (lambda: pq.prepare_fp8_training(mlp(), skip=["head"]), "'head', which matches no module"),
        (lambda: pq.prepare_fp8_training(mlp().double()), "'0' holds a torch.float64"),
        (lambda: pq.prepare_fp8_training(pq.quantize_weights(mlp(), "w4")), "'0' holds a .*QTensor"),
        (lambda: pq.prepare_fp8_training(pq.prune_2_4(mlp())), "'0' is sparse"),
        (lambda: pq.prepare_fp8_training(nn.Conv1d(4, 4, 1)), "no plain nn.Linear"),
    ]:
        with pytest.raises(pq.QuantizationError, match=message):
            attempt()
    with pytest.warns(UserWarning, match="'1' are no plain nn.Linear"):
        pq.prepare_fp8_training(nn.Sequential(nn.Linear(4, 4), nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))))
