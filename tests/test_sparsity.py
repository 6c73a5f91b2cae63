"""2:4 sparsity, and ternary weights."""

import copy
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import pt2e_quant as pq
from pt2e_quant.quantizers import X86Quantizer
from pt2e_quant.training import sparsity
from support import Net, batches, converted, mlp, op_counts, small_resnet, sqnr


def is_2_4(matrix):
    return bool(((matrix.reshape(-1, 4) != 0).sum(1) <= 2).all())


def two_largest(scores):
    fours = scores.view(-1, 4)
    return (fours >= fours.topk(2).values[:, 1:]).view(scores.shape)


def weight_in_use(layer):
    return (layer(torch.eye(layer.in_features)) - (0 if layer.bias is None else layer.bias)).T.detach()


def codes(model):
    return [tensor for name, tensor in model.state_dict().items() if name.endswith("codes")]


def test_pruning_by_magnitude_and_by_statistics():
    layer, data = nn.Linear(32, 6), [torch.randn(5, 32) * torch.logspace(0, 3, 32).roll(7) for _ in range(3)]
    before, norms = layer.weight.clone(), torch.cat(data).norm(dim=0)
    assert torch.equal(pq.prune_2_4(layer).weight, before * two_largest(before.abs()))
    assert torch.equal(pq.prune_2_4(layer, iter(data)).weight, before * two_largest(before.abs() * norms))
    assert torch.equal(pq.prune_2_4(layer, [torch.zeros(1, 32)]).weight, pq.prune_2_4(layer).weight)
    assert torch.equal(layer.weight, before)


@pytest.mark.usefixtures("gradients")
def test_pruned_weights_stay_zero():
    model = pq.prune_2_4(nn.Linear(32, 8))
    before, optimizer = model.weight.clone(), torch.optim.AdamW(model.parameters())
    model(torch.randn(4, 32)).sum().backward()
    optimizer.step()
    assert torch.equal(model.weight != before, before != 0)


@pytest.mark.usefixtures("gradients")
def test_training_takes_the_best_mask_that_holds_for_the_transpose_too():
    layer, x = pq.prepare_sparse_training(nn.Linear(8, 4, bias=False)), torch.randn(3, 8, requires_grad=True)
    used = weight_in_use(layer)
    rows = {row for row in itertools.product((0.0, 1.0), repeat=4) if sum(row) == 2}
    masks = torch.tensor(list(itertools.product(rows, repeat=4)))
    masks = masks[(masks.sum(1) == 2).all(1)]
    for tile, kept in zip(layer.weight.split(4, 1), used.split(4, 1), strict=True):
        assert torch.equal(kept, tile * masks[(masks * tile.abs()).sum((1, 2)).argmax()])
    layer(x).sum().backward()
    assert sqnr((x.grad, layer.weight.grad), (torch.ones(3, 4) @ used, torch.ones(4, 3) @ x.detach())) > 100
    assert torch.equal(pq.prune_2_4(layer).weight, used)
    layer.weight.data[used == 0] = 9
    assert torch.equal(weight_in_use(layer) == 0, used != 0)


@pytest.mark.usefixtures("gradients")
@pytest.mark.parametrize(("make", "count"), [(pq.prepare_sparse_training, 2), (pq.prune_2_4, 1)])
def test_what_the_semi_structured_kernels_would_be_given(make, count, monkeypatch):
    def step():
        layer.zero_grad()
        (y := layer(x)).square().sum().backward(inputs=[x, layer.weight])
        return y.detach(), x.grad.clone(), layer.weight.grad.clone(), x.grad.zero_()

    layer, x, given = make(nn.Linear(32, 16)), torch.randn(2, 3, 32, requires_grad=True), []
    expected = step()
    monkeypatch.setattr(sparsity, "has_sparse_kernel", lambda *_: True)
    monkeypatch.setattr(torch.sparse, "to_sparse_semi_structured", lambda matrix: given.append(matrix) or matrix)
    assert sqnr(step(), expected) > 100
    assert [is_2_4(matrix) and matrix.is_contiguous() for matrix in given] == [True] * count


@pytest.mark.parametrize(
    ("options", "shape", "call"),
    [
        ({}, (5, 3), {"key_padding_mask": torch.eye(3, 5).bool(), "attn_mask": torch.eye(5).bool().roll(1, 0)}),
        ({"batch_first": True, "kdim": 8, "vdim": 8}, (3, 5), {"attn_mask": torch.arange(150.0).view(6, 5, 5) % 7}),
        ({"bias": False}, (5,), {"key_padding_mask": torch.arange(5) > 2, "average_attn_weights": False}),
        ({}, (5, 3), {"attn_mask": torch.ones(5, 5).bool().triu(1), "is_causal": True, "need_weights": False}),
    ],
)
def test_attention_computes_what_torchs_does_with_the_pruned_weights(options, shape, call):
    theirs = nn.MultiheadAttention(16, 2, **options).eval()
    ours, query, key = pq.prune_2_4(theirs), torch.randn(*shape, 16), torch.randn(*shape, theirs.kdim)
    assert all(is_2_4(weight) for weight in ours.parameters() if weight.dim() == 2)
    theirs.load_state_dict(ours.state_dict())
    torch.testing.assert_close(ours(query, key, key, **call), theirs(query, key, key, **call))


def test_torchs_fast_path_does_not_bypass_the_mask():
    dense = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, 0.0, batch_first=True), 1)
    model, x, padding = pq.prepare_sparse_training(dense), torch.randn(2, 4, 16), torch.arange(8).view(2, 4) > 6
    torch.testing.assert_close(model.eval()(x, None, padding), model.train()(x, None, padding))


@pytest.mark.usefixtures("gradients")
@pytest.mark.parametrize("make", [pq.prepare_sparse_training, pq.prune_2_4])
def test_it_composes_with_qat_and_int8(make):
    x = torch.randn(16, 32)
    sparse = make(nn.Sequential(nn.Linear(32, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 8)))
    model = pq.prepare_qat_pt2e(torch.export.export(sparse, (x,)), X86Quantizer())
    optimizer, losses = torch.optim.Adam(model.parameters(), 1e-2), []
    for _ in range(20):
        optimizer.zero_grad()
        losses.append(F.mse_loss(model(x), x[:, :8]))
        losses[-1].backward()
        optimizer.step()
    shipped = pq.convert_pt2e(model)
    assert losses[-1] < losses[0] / 4
    assert [is_2_4(each) and (make is pq.prune_2_4 or is_2_4(each.T)) for each in codes(shipped)] == [True] * 2
    assert torch.equal(shipped(x), model.eval()(x))
    assert op_counts(pq.lower(shipped, "x86", strict=True))["int8_linear"] == 2


@pytest.mark.parametrize(
    ("config", "sparse", "bits"),
    [("w8a8", True, 4.75), ("w4", True, 3.25), ("fp8", True, 4.75), ("w1.58a8-dynamic", False, 1.6)],
)
def test_files_hold_only_what_is_kept(config, sparse, bits, tmp_path):
    model, data = nn.Linear(1024, 512, bias=False), batches(2, 1024, count=1)
    saved = converted(pq.prune_2_4(model) if sparse else model, data, config)
    pq.save(saved, tmp_path / "model")
    assert 8 * (tmp_path / "model").stat().st_size / model.weight.numel() < bits + 0.1
    assert torch.equal(pq.load(tmp_path / "model")(*data[0]), saved(*data[0]))


def test_a_pruned_layer_in_float_is_stored_sparse_too(tmp_path):
    data = batches(2, 32, count=1)
    saved = converted(pq.prune_2_4(mlp(32, 64, 1000)), data, X86Quantizer().set_module_name("2", None))
    pq.save(saved, tmp_path / "model")
    assert (tmp_path / "model").stat().st_size < 0.6 * 4 * 64 * 1000
    assert torch.equal(pq.load(tmp_path / "model")(*data[0]), saved(*data[0]))


def test_what_2_4_cannot_hold_is_refused_by_name():
    tied = Net(None, table=nn.Embedding(8, 8), head=nn.Linear(8, 8))
    tied.head.weight = tied.table.weight
    for attempt, message in [
        (lambda: pq.prune_2_4(mlp(32, 30, 8)), "cannot hold '2': its 30 inputs"),
        (lambda: pq.prepare_sparse_training(mlp(32, 32, 10)), "cannot hold '2': its 10 outputs"),
        (lambda: pq.prune_2_4(tied), "'head' shares its weight with 'table'"),
        (lambda: pq.prune_2_4(pq.prepare_fp8_training(mlp())), "'0' trains in fp8"),
        (lambda: pq.prune_2_4(mlp(), []), "data is empty"),
    ]:
        with pytest.raises(pq.QuantizationError, match=message):
            attempt()
    model = pq.prepare_sparse_training(mlp(32, 32, 10), skip=["2"])
    assert (is_2_4(weight_in_use(model[0])), is_2_4(weight_in_use(model[2]))) == (True, False)


def test_ternary_weights_are_those_of_bitnet():
    layer, x = nn.Linear(100, 24), torch.randn(3, 100)
    step, reference = layer.weight.abs().mean(), copy.deepcopy(layer)
    reference.weight.copy_((layer.weight / step).round().clamp(-1, 1) * step)
    expected = reference(pq.quantize_tensor(x, "int8", (1, -1)).dequantize())
    shipped = converted(layer.eval(), [(x,)], "w1.58a8-dynamic")
    lowered = pq.lower(shipped, "x86", strict=True)
    assert op_counts(lowered)["grouped_linear"] == 1
    for model in (shipped, lowered, pq.quantize_weights(layer, "w1.58a8-dynamic")):
        assert sqnr(model(x), expected) > 90


def test_convolutions_keep_int8_beside_ternary_linears():
    data = batches(2, 3, 16, 16, count=1)
    report = pq.report(pq.lower(converted(small_resnet(), data, "w1.58a8-dynamic"), "x86", strict=True))
    assert {(layer.op, layer.weights[:4]) for layer in report.layers} == {("conv2d", "int8"), ("linear", "int2")}
