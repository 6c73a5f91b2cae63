"""The ways in which models spell a transformer's block, and what the x86 backend makes of them."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import pt2e_quant as pq
from pt2e_quant.lowering.x86.merging import merge_successive_linears
from pt2e_quant.quantizers import X86Quantizer
from support import Net, batches, calls, converted, name_of, op_counts, prepared, sqnr

ANY_BATCH = [({0: torch.export.Dim.AUTO},)]


def shifted_windows():
    """6 x 7 pixels are shifted, padded, and cut into four windows, each with a mask of its own."""

    def forward(m, x):
        padded = F.pad(m.norm(x).roll((-2, -1), (1, 2)), (0, 0, 0, 1, 0, 2))
        windows = padded.view(-1, 2, 4, 2, 4, 16).transpose(2, 3).reshape(-1, 16, 16)
        query, key, value = m.qkv(windows).unflatten(2, (3, 2, 8)).permute(2, 0, 3, 1, 4).unbind()
        scores = (query * 0.4) @ key.transpose(-2, -1) + m.bias
        scores = (scores.view(-1, 4, 2, 16, 16) + m.mask).view(-1, 2, 16, 16)
        mixed = m.out((scores.softmax(-1) @ value).transpose(1, 2).flatten(2))
        image = mixed.view(-1, 2, 2, 4, 4, 16).permute(0, 1, 3, 2, 4, 5).reshape(-1, 8, 8, 16)
        return x / 8 + image[:, :6, :7].roll((2, 1), (1, 2))

    model = Net(
        forward,
        norm=nn.LayerNorm(16),
        qkv=nn.Linear(16, 48),
        out=nn.Linear(16, 16),
        bias=torch.randn(2, 16, 16),
        mask=(torch.rand(4, 1, 16, 16) < 0.3) * -100.0,
    )
    model.qkv.weight.data[32:] *= 9  # the values need another scale than the keys
    model.norm.bias.data.normal_()  # so the padding differs from a normalized row of zeros
    return model, batches(2, 6, 7, 16)


@pytest.mark.parametrize(
    ("config", "shapes"),
    [("w8a8", None), ("w8a8", ANY_BATCH), ("w8a8-dynamic", ANY_BATCH), ("w8a16", None), ("w6", None)],
)
def test_shifted_windows_run_in_five_kernels(config, shapes):
    model, data = shifted_windows()
    reference = converted(model, data, X86Quantizer(config), shapes)
    lowered = pq.lower(reference, "x86")
    counts, x = op_counts(lowered), torch.randn(3 if shapes else 2, 6, 7, 16)
    assert (counts["prologue"], counts["attention"], counts["int8_linear"] + counts["grouped_linear"]) == (2, 1, 2)
    assert not counts.keys() & {"layer_norm", "add", "matmul", "softmax", "int8_pointwise", "pad"}
    assert sqnr(lowered(x), reference(x)) > 45
    assert sqnr(lowered(x), model(x)) > 25


def test_every_layer_of_shifted_windows_is_measured():
    model, data = shifted_windows()
    report = pq.report(pq.quantize(model, data[0], data), model, data)
    assert [30 < layer.own_sqnr < 60 for layer in report.layers if layer.kernel] == [True] * 3


def heads_in_the_batch(m, query, key, value, *, late=False):
    query, key, value = (x.unflatten(2, (2, 8)).transpose(1, 2).flatten(0, 1) for x in (query, key, value))
    scores = torch.bmm(query, key.mT).view(-1, 2, 12, 12) + m.added
    mixed = torch.bmm(scores.softmax(3).view(-1, 12, 12) if late else scores.view(-1, 12, 12).softmax(2), value)
    return mixed.unflatten(0, (-1, 2)).transpose(1, 2).flatten(2)


@pytest.mark.parametrize(
    ("attend", "fuses"),
    [
        (lambda m, q, k, v: (q @ k.mT / 4).masked_fill(m.hidden, -math.inf).softmax(-1) @ v, True),
        (lambda m, q, k, v: ((m.added + q @ (k.mT * 3)) * 0.5).softmax(-1) @ v, True),
        (heads_in_the_batch, True),
        (lambda *given: heads_in_the_batch(*given, late=True), True),
        (lambda m, q, k, v: (q @ k.mT * m.added[:, :1] + m.added).softmax(-1) @ v, True),
        (lambda m, q, k, v: (q @ k.mT * m.added[:1]).softmax(-1) @ v, False),
        (lambda m, q, k, v: (q @ k.mT).masked_fill(m.hidden, -1.0).softmax(-1) @ v, False),
        (lambda m, q, k, v: (q @ k.mT).softmax(1) @ v, False),
        (lambda m, q, k, v: (q[:1] @ k.mT).softmax(-1) @ v, False),
        (lambda m, q, k, v: (chances := (q @ k.mT).softmax(-1)) @ v + chances[..., :1], False),
    ],
    ids=[
        "filled",
        "scaled mask",
        "bmm",
        "regrouped late",
        "by query",
        "by key",
        "filled with a score",
        "over queries",
        "broadcast",
        "read twice",
    ],
)
def test_written_out_attention_becomes_one_kernel(attend, fuses):
    model = Net(
        lambda m, x: m.out(attend(m, *m.qkv(x).chunk(3, -1))),
        qkv=nn.Linear(16, 48),
        out=nn.Linear(16, 16),
        hidden=torch.ones(12, 12, dtype=torch.bool).triu(1),
        added=torch.randn(12, 12),
    )
    data = batches(2, 12, 16)
    observed = prepared(model, data, X86Quantizer(), ANY_BATCH if fuses else None)
    assert sqnr(observed(*data[0]), model(*data[0])) > 100
    lowered = pq.lower(pq.convert_pt2e(pq.calibrate(observed, data)), "x86")
    assert op_counts(lowered)["attention"] == fuses
    assert sqnr(lowered(*data[0]), model(*data[0])) > 28


def test_a_mask_and_a_bias_reach_the_kernel_apart():
    def forward(m, x):
        heads = m.qkv(x).unflatten(2, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        mask = torch.where(x[:, None, None, :, 0] > 0, m.bias, torch.finfo().min).contiguous()
        return m.out(F.scaled_dot_product_attention(*heads.unbind(), mask).transpose(1, 2).flatten(2))

    model, data = (
        Net(forward, qkv=nn.Linear(4, 48), out=nn.Linear(16, 4), bias=torch.randn(2, 12, 12)),
        batches(3, 12, 4),
    )
    data[0][0][0, :, 0] = -1  # the first sequence is all masked
    reference = converted(model, data, X86Quantizer("w8a8-dynamic"))
    lowered = pq.lower(reference, "x86")
    assert [node.kwargs["bias"].meta["val"].shape for node in calls(lowered) if name_of(node) == "attention"] == [
        (1, 2, 12, 12)
    ]
    assert sqnr(lowered(*data[0]), reference(*data[0])) > 45


def test_matmuls_that_the_user_leaves_in_float_stay():
    model, data = shifted_windows()
    quantizer = X86Quantizer().set_operator_type(torch.ops.aten.matmul, None)
    assert op_counts(pq.quantize(model, data[0], data, config=quantizer))["matmul"] == 2


def test_outputs_that_are_read_with_two_scales_stay_floats():
    model = Net(
        lambda m, x: m.a((y := m.first(x))[..., :16]) + m.b(y[..., 8:]),
        first=nn.Linear(8, 24),
        a=nn.Linear(16, 4),
        b=nn.Linear(16, 4),
    )
    model.first.weight.data[16:] *= 9
    data = batches(5, 8)
    reference = converted(model, data, X86Quantizer())
    assert sqnr(pq.lower(reference, "x86")(*data[0]), reference(*data[0])) > 45


def test_a_package_merges_an_mlp_unless_its_middle_is_read():
    def forward(m, x):
        x = x + m.down(F.gelu(m.up(m.norm(x))))
        return m.down(hidden := m.up(x).relu()), hidden

    model, data = Net(forward, norm=nn.LayerNorm(16), up=nn.Linear(16, 40), down=nn.Linear(40, 16)), batches(2, 5, 16)
    lowered = pq.quantize(model, data[0], config="w8a8-dynamic")
    packaged = torch.export.export(lowered, data[0]).module()
    merge_successive_linears(packaged)
    packaged.recompile()
    assert (op_counts(packaged)["int8_mlp"], op_counts(packaged)["int8_linear"]) == (1, 2)
    assert all(map(torch.equal, packaged(*data[0]), lowered(*data[0])))
