"""Embedding bags, batches of matrices and a kind of the test's own, through every step on the CPU."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import pt2e_quant as pq
from pt2e_quant.layers.kind import Gemm
from pt2e_quant.quantizers import X86Quantizer
from support import Net, assert_saves_as, converted, op_counts, prepared, sqnr, tensor_bytes

AUTO = torch.export.Dim.AUTO


def in_int8(weight, axis=-1):
    scale = weight.abs().amax(axis, keepdim=True) / 127
    return (weight / scale).round() * scale


def bags():
    def forward(m, ids, offsets, shares):
        return (
            m.sums(ids, offsets, shares),
            m.means(ids, offsets),
            m.maxima(ids, offsets),
            m.fixed(ids[:6].view(2, 3)),
            m.ended(ids, F.pad(offsets, (0, 1), value=7)),
        )

    model = Net(
        forward,
        sums=nn.EmbeddingBag(40, 64, mode="sum", padding_idx=3),
        means=nn.EmbeddingBag(40, 64, padding_idx=-1),
        maxima=nn.EmbeddingBag(40, 64, mode="max", padding_idx=0),
        fixed=nn.EmbeddingBag(40, 64),
        ended=nn.EmbeddingBag(40, 64, mode="sum", include_last_offset=True),
    )
    for table in model.parameters():
        nn.init.normal_(table)  # the padding's row too, which must not count
    return model


def bag_inputs(*offsets):
    return torch.tensor([3, 39, 0, 5, 3, 39, 0]), torch.tensor(offsets), torch.randn(7)


def test_bags_pool_their_rounded_rows(tmp_path):
    model, example, other = bags(), bag_inputs(0, 2, 5), bag_inputs(0, 1, 1, 2, 3)
    rounded = copy.deepcopy(model)
    rounded.load_state_dict({name: in_int8(table) for name, table in model.state_dict().items()})
    reference = converted(model, [example], "w8a8", [(None, {0: AUTO}, None)])
    lowered = pq.lower(reference, "x86", strict=True)
    for result in (reference, lowered):
        assert sqnr(result(*other), rounded(*other)) > 100
    assert tensor_bytes(lowered) < tensor_bytes(model) / 3
    layers = pq.report(lowered, model, [example]).layers
    assert [(layer.name, layer.bytes, layer.multiply_adds) for layer in layers] == [
        (name, 40 * (64 + 4), 0) for name, _ in model.named_children()
    ]
    assert all(35 < layer.own_sqnr < 55 for layer in layers)
    assert_saves_as(lowered, reference, tmp_path)
    assert sqnr(pq.load(tmp_path / "model")(*other), rounded(*other)) > 100


def test_a_bag_of_four_bits_takes_any_number_of_indices():
    model = Net(lambda m, *inputs: m.bag(*inputs), bag=nn.EmbeddingBag(200, 64, padding_idx=3))
    inputs, shapes = bag_inputs(0, 2)[:2], [({0: AUTO}, None)]
    reference = converted(model, [inputs], pq.preset("w4", embedding_bits=4), shapes)
    lowered, other = pq.lower(reference, "x86", strict=True), (torch.randint(200, (30,)), inputs[1])
    assert sqnr(lowered(*other), reference(*other)) > 100
    assert sqnr(lowered(*other), model(*other)) > 17
    assert tensor_bytes(lowered) < tensor_bytes(model) / 5
    with pytest.raises((IndexError, RuntimeError)):
        lowered(torch.tensor([1, 2, 200]), inputs[1])


def test_a_bag_that_renormalizes_its_rows_is_refused_by_strict():
    model = Net(lambda m, ids: m.head(m.bag(ids)), bag=nn.EmbeddingBag(9, 32, max_norm=1), head=nn.Linear(32, 8))
    with pytest.raises(pq.QuantizationError, match="'bag'.*the model writes to it"):
        pq.quantize(model, torch.arange(6).view(2, 3), config="w8", strict=True)


# By name: a product of x [4, rows, 32], and the shape of its constant.
PRODUCTS = {
    "bmm": (torch.bmm, (4, 32, 20)),
    "baddbmm": (lambda x, w: torch.baddbmm(x[..., :20], x, w, beta=2, alpha=3), (4, 32, 20)),
    "on_the_left": (lambda x, w: w @ x.mT, (4, 20, 32)),
    "two_batch_axes": (lambda x, w: x.unflatten(0, (2, 2)) @ w, (2, 2, 32, 20)),
    "broadcast": (lambda x, w: torch.stack([x, -x]) @ w.expand(2, -1, -1, -1), (4, 32, 20)),
    "heads": (lambda x, w: torch.einsum("htij,hijab->bhta", x.unflatten(2, (4, 8)), w), (4, 4, 8, 5, 4)),
    "one_row_each": (lambda x, w: torch.einsum("ei,eio->eo", x[:, 0], w), (4, 32, 20)),
    "one_input_for_all": (lambda x, w: x[:1] @ w, (4, 32, 20)),
}


def products():
    weights = {name: nn.Parameter(torch.randn(shape)) for name, (_, shape) in PRODUCTS.items()}
    return Net(lambda m, x: [product(x, getattr(m, name)) for name, (product, _) in PRODUCTS.items()], **weights)


def test_every_spelling_of_a_batch_is_normalized():
    model, x = products(), torch.randn(4, 9, 32)
    observed = prepared(model, [(torch.randn(4, 6, 32),)], "w8", [({1: AUTO},)])
    assert (op_counts(observed)["batched_linear"], op_counts(observed)["linear"]) == (len(PRODUCTS) - 1, 1)
    assert sqnr(observed(x), model(x)) > 120


@pytest.mark.parametrize(
    ("config", "kernel", "least"),
    [("w8a8", "int8_conv", 33), ("w8a8-dynamic", "int8_batched", 35), ("w4a8-dynamic", "grouped_batched", 17)],
)
def test_a_batch_runs_on_codes(config, kernel, least, tmp_path):
    model, x = products(), torch.randn(4, 9, 32)
    reference = converted(model, [(x,)], config, [({1: AUTO},)])
    lowered = pq.lower(reference, "x86", strict=True)
    assert sqnr(lowered(x[:, :5]), reference(x[:, :5])) > 60
    assert sqnr(lowered(x), model(x)) > least
    assert tensor_bytes(lowered) < tensor_bytes(model) * 0.7  # panels are padded
    first = pq.report(lowered, model, [x]).layers[0]
    assert (first.name, first.kernel, first.multiply_adds) == ("bmm", f"pt2e_quant_x86.{kernel}", 4 * 9 * 32 * 20)
    assert first.in_integers
    assert least < first.own_sqnr < least + 15
    assert_saves_as(lowered, reference, tmp_path)


def test_each_output_of_each_matrix_has_its_own_scale():
    weight, x = torch.randn(4, 32, 20) * torch.rand(4, 1, 20), torch.randn(4, 6, 32)
    lowered = pq.quantize(Net(lambda m, x: x @ m.w, w=nn.Parameter(weight)), x, config="w8")
    assert sqnr(lowered(x), x @ in_int8(weight, 1)) > 100


def test_a_batch_that_is_used_twice_is_stored_and_fitted_once():
    model = Net(lambda m, x: (x @ m.w, x.flip(1) @ m.w), w=nn.Parameter(torch.randn(4, 32, 20)))
    data = in_few_directions(4, 64, 32)
    (layer,) = pq.report(converted(model, data, "w8")).layers
    assert layer.bytes == 4 * 20 * (32 + 4)
    assert gain_of_gptq(model, data) > 8


def test_a_batch_of_rotations_stays_in_float():
    model, x = Net(lambda m, x: m.first(x) @ m.w, first=nn.Linear(8, 3), w=torch.randn(4, 3, 3)), torch.randn(4, 6, 8)
    assert [layer.name for layer in pq.report(pq.quantize(model, x, config="w4")).layers if layer.reason] == ["w"]


def test_xnnpack_says_that_it_lacks_them():
    parts = {"bag": nn.EmbeddingBag(9, 32), "first": nn.Linear(32, 32), "w": nn.Parameter(torch.randn(2, 32, 8))}
    model = Net(lambda m, ids: m.first(m.bag(ids))[:, None] @ m.w, **parts)
    result = pq.quantize(model, torch.arange(6).view(2, 3), backend="xnnpack", config="w8a8-dynamic")
    bag, _, batch = pq.report(result).layers
    assert "no kernel for an embedding bag" in bag.reason
    assert "no kernel for a batch of matrices" in batch.reason


def test_training_reaches_a_bag_and_a_batch():
    parts = {"bag": nn.EmbeddingBag(9, 32), "w": nn.Parameter(torch.randn(2, 32, 8))}
    model, ids = Net(lambda m, ids: m.bag(ids).view(2, 2, 32) @ m.w, **parts), torch.randint(9, (4, 3))
    with torch.enable_grad():
        training = pq.prepare_qat_pt2e(torch.export.export(model, (ids,)), X86Quantizer("w8"))
        for each in (training, model):
            each(ids).square().sum().backward()
    assert 25 < sqnr([training.w.grad, training.bag.weight.grad], [model.w.grad, model.bag.weight.grad]) < 60
    assert sqnr(pq.lower(pq.convert_pt2e(training), "x86", strict=True)(ids), training.eval()(ids)) > 80


def in_few_directions(*shape, count=8):
    """Batches of [groups, rows, inputs], in which each group has directions of its own."""
    directions = torch.randn(shape[0], 6, shape[2])
    return [(torch.randn(*shape[:2], 6) @ directions + torch.randn(shape) / 10,) for _ in range(count)]


def gain_of_gptq(model, data):
    plain, fitted = (pq.quantize(model, data[0], data[1:], config="w3", algorithms=each) for each in (None, "gptq"))
    return sqnr(fitted(*data[0]), model(*data[0])) - sqnr(plain(*data[0]), model(*data[0]))


def test_gptq_fits_each_matrix_of_a_batch_to_its_own_rows():
    model = Net(lambda m, x: x @ m.w, w=nn.Parameter(torch.randn(8, 32, 20)))
    assert gain_of_gptq(model, in_few_directions(8, 64, 32)) > 8


def test_gptq_fits_each_expert_to_its_own_rows_and_rounds_the_unreached_plainly():
    model = Net(lambda m, x, e: (m.stack[e] @ x[..., None]).squeeze(2), stack=nn.Parameter(torch.randn(9, 20, 32)))
    experts = torch.tensor([0, 0, 0, 0, 1, 2, 3, 5, 6, 7, 8]).repeat(32)
    data = [(x[experts, torch.arange(len(experts))], experts) for (x,) in in_few_directions(9, len(experts), 32)]
    assert gain_of_gptq(model, data) > 8
    methods = (None, pq.algorithms.GPTQ(clip=False))
    plain, fitted = (pq.quantize(model, data[0], data, config="w3", algorithms=each) for each in methods)
    unreached = data[0][0], torch.full_like(experts, 4)
    assert torch.equal(fitted(*unreached), plain(*unreached))
    assert pq.report(fitted).layers[0].remark.endswith("never reached: 1 of its experts (4)")


@torch.library.custom_op("kind_tests::by_columns", mutates_args=())
def by_columns(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return weight @ x


by_columns.register_fake(lambda x, weight: weight @ x)


class ByColumns(Gemm, ops=[torch.ops.kind_tests.by_columns]):
    description = "a product with columns"

    def at_positions(self, x):
        return x.mT


def test_a_new_kind_needs_only_its_class():
    model = Net(lambda m, x: by_columns(x[0].T, m.w), w=nn.Parameter(torch.randn(20, 32)))
    data = in_few_directions(1, 64, 32)
    assert gain_of_gptq(model, data) > 8
    (layer,) = pq.report(converted(model, data, "w8")).layers
    assert (layer.bytes, layer.multiply_adds, layer.reason) == (20 * (32 + 4), 64 * 20 * 32, None)


@pytest.mark.parametrize(
    ("layer", "shape", "quiet"),
    [
        (nn.Conv1d(1, 16, 10, 5), (2, 1, 800), np.s_[..., 400:]),
        (nn.ConvTranspose1d(8, 4, 4, 2), (2, 8, 100), np.s_[..., 52:]),
        (nn.Conv2d(8, 8, 3, groups=8), (2, 8, 9, 9), np.s_[:, 4:]),
        (nn.Conv2d(32, 32, 3, groups=2), (2, 32, 9, 9), np.s_[:, 16:]),
    ],
)
def test_dynamic_convolutions_keep_the_quiet_parts_of_their_input(layer, shape, quiet):
    layer.bias, x = None, torch.randn(shape)
    x[quiet] /= 200
    graph = converted(layer, [(x,)], "w8a8-dynamic")
    lowered, expected = pq.lower(graph, "x86", strict=True), layer(x)
    part = quiet if x.dim() == 4 else np.s_[..., -expected.shape[2] // 3 :]
    assert sqnr(lowered(x)[part], expected[part]) > 30
    assert sqnr(lowered(x), graph(x)) > 80
    assert pq.report(lowered).integer_share == 1
