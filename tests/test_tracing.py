"""What `quantize` makes of its example, `dynamic_shapes` and `config`, and what it says if export fails."""

import pickle

import pytest
import torch
from torch import nn
from torch.export import Dim, export

import pt2e_quant as pq
from pt2e_quant.quantizers import X86Quantizer
from support import Net, mlp, small_resnet, sqnr

BATCH = Dim("batch")
DYNAMIC = "w8a8-dynamic"


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(20, 32), nn.Linear(32, 8)

    def forward(self, batch):
        batch = batch.to(self.head.weight.device)
        return self.head(self.table(batch.input_ids) * batch["attention_mask"][..., None])


def encoding(rows, tokens):
    from transformers import BatchEncoding

    return BatchEncoding({"input_ids": torch.randint(20, (rows, tokens)), "attention_mask": torch.ones(rows, tokens)})


def test_a_tokenizers_result_is_an_argument_like_any_other():
    model, data, other = Encoder().eval(), [(encoding(1, 6),) for _ in range(8)], encoding(3, 9)
    fast = pq.quantize(model, data[0], data, dynamic_shapes=True)
    assert sqnr(fast(other), model(other)) > 25
    assert pq.report(fast, model, data).sqnr > 25
    assert not model._forward_pre_hooks


@pytest.mark.parametrize("shapes", [({0: BATCH},), {"input": [Dim.DYNAMIC, None]}, [{0: Dim.AUTO, 1: Dim.AUTO}], True])
def test_an_example_of_one_row_gives_a_dynamic_batch(shapes):
    model, x = mlp(), torch.randn(5, 32)
    fast = pq.quantize(model, x[:1], config=DYNAMIC, dynamic_shapes=shapes)
    assert min(sqnr(fast(rows), model(rows)) for rows in (x, x[:1])) > 30


def test_a_size_that_follows_a_batch_of_one():
    model, x = Net(lambda m, x, y: m.a(x) + y.mean(), a=nn.Linear(32, 8)), torch.randn(6, 32)
    fast = pq.quantize(model, (x[:1], x[:2]), config=DYNAMIC, dynamic_shapes=[({0: BATCH}, {0: 2 * BATCH})])
    assert sqnr(fast(x[:3], x), model(x[:3], x)) > 30


def recurrent():
    return Net(lambda m, x, h: m.gru(x, h)[0], gru=nn.GRU(32, 32, batch_first=True))


def masked():
    def forward(m, x, mask):
        heads = m.a(x).unflatten(2, (2, 16)).transpose(1, 2)
        return (heads @ heads.mT + mask).softmax(-1)

    return Net(forward, a=nn.Linear(32, 32))


@pytest.mark.parametrize(
    ("build", "example", "other"),
    [
        (small_resnet, [(1, 3, 32, 32)], [(3, 3, 40, 24)]),
        (lambda: nn.Sequential(nn.Conv2d(1, 8, 3)), [(1, 1, 8, 8)], [(3, 1, 9, 7)]),
        (recurrent, [(1, 5, 32), (1, 1, 32)], [(3, 7, 32), (1, 3, 32)]),
        (masked, [(1, 5, 32), (1, 1, 5, 5)], [(3, 7, 32), (3, 1, 7, 7)]),
    ],
)
def test_true_finds_the_sizes_that_a_model_allows(build, example, other):
    model, (example, other) = build().eval(), (tuple(map(torch.randn, shapes)) for shapes in (example, other))
    fast = pq.quantize(model, example, config=DYNAMIC, dynamic_shapes=True)
    assert min(sqnr(fast(*inputs), model(*inputs)) for inputs in (example, other)) > 25


def test_a_model_that_treats_one_row_apart_is_not_traced_as_if_it_did_not():
    model, x = Net(lambda m, x: m.a(x - x.mean(0) if x.shape[0] > 1 else x), a=mlp()), torch.randn(1, 32)
    with pytest.raises(pq.QuantizationError, match="another path where a dynamic size is 1"):
        pq.quantize(model, x, config=DYNAMIC, dynamic_shapes=[({0: BATCH},)])
    with pytest.warns(UserWarning, match="fixes the first axis"):
        assert sqnr(pq.quantize(model, x, config=DYNAMIC, dynamic_shapes=True)(x), model(x)) > 30


@pytest.mark.parametrize("length", [6, 7])
def test_a_path_that_depends_on_a_size_is_guarded_in_every_copy(tmp_path, length):
    model = Net(lambda m, x: m.a(x.flip(1) if x.shape[1] % 2 else x), a=mlp())
    fast = pq.quantize(model, torch.randn(2, length, 32), config=DYNAMIC, dynamic_shapes=True)
    pq.save(fast, tmp_path / "model")
    x = torch.randn(3, length + 4, 32)
    for each in (fast, pickle.loads(pickle.dumps(fast)), pq.lower(pq.load(tmp_path / "model"), "x86")):
        assert sqnr(each(x), model(x)) > 30
        with pytest.raises(pq.QuantizationError, match=r"sizes with .*shape\[1\] % 2"):
            each(x[:, 1:])


def test_one_tensor_may_be_the_example_of_two_inputs():
    model, (x, y) = Net(lambda m, x, y: m.a(x) - 2 * y, a=nn.Linear(32, 32)), torch.randn(2, 4, 32)
    assert sqnr(pq.quantize(model, (x, x), config=DYNAMIC)(x, y), model(x, y)) > 30


def test_dynamic_shapes_of_an_exported_program_are_kept_narrowed_or_refused():
    model, x = mlp(), torch.randn(9, 32)
    fixed, dynamic = (export(model, (x[:4],), dynamic_shapes=shapes) for shapes in (None, [{0: Dim("b", max=9)}]))
    for program, shapes in ((dynamic, None), (dynamic, True), (dynamic.module(), None)):
        assert sqnr(pq.quantize(program, x[:1], config=DYNAMIC, dynamic_shapes=shapes)(x), model(x)) > 30
    with pytest.raises(pq.QuantizationError, match=r"exported for float32 of shape \[\.\.5, 32\]"):
        pq.quantize(dynamic, x[:4], config=DYNAMIC, dynamic_shapes=[{0: Dim("b", max=5)}])(x)
    for program, shapes in ((fixed, [{0: BATCH}]), (fixed, True), (dynamic, [{0: Dim("b", max=99)}])):
        with pytest.raises(pq.QuantizationError, match="axis 0 of input 'input.*Start from the float"):
            pq.quantize(program, x[:4], config=DYNAMIC, dynamic_shapes=shapes)


@pytest.mark.parametrize("shapes", [{0: BATCH}, ({5: BATCH},), ("batch",), ({0: BATCH}, None), ({1: BATCH},)])
def test_wrong_dynamic_shapes_are_named(shapes):
    with pytest.raises(pq.QuantizationError, match="dynamic_shapes"):
        pq.quantize(mlp(), torch.randn(4, 32), config=DYNAMIC, dynamic_shapes=shapes)


def test_a_stated_config_replaces_the_backends_own():
    backend, x = pq.Backend(X86Quantizer("w4")), torch.randn(4, 32)
    for options, weights in (({}, "int4"), ({"config": "w8a8"}, "int8"), ({"config": pq.Recipe("w8a8")}, "int8")):
        assert pq.report(pq.quantize(mlp(), x, [x], backend=backend, **options)).layers[0].weights.startswith(weights)


def test_a_recipe_in_code_is_written_as_its_json_is():
    written = pq.Recipe("float", {"0": {"preset": "w4", "group_size": 64}, "2": "float"})
    assert written == pq.Recipe(None, {"0": pq.preset("w4", group_size=64), "2": None})


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone, self.heads = mlp(), nn.ModuleList([nn.Linear(16, 4), Suppression()])

    def forward(self, x):
        return self.heads[1](self.heads[0](self.backbone(x)))


class Suppression(nn.Module):
    def __init__(self):
        super().__init__()
        self.score = nn.Linear(4, 1)

    def forward(self, boxes):
        if self.score(boxes).max() > 0.5:
            return boxes[:1]
        return boxes


def test_a_model_that_does_not_export_gets_a_few_lines_with_its_source_and_its_parts(capfd):
    with pytest.raises(pq.QuantizationError) as caught:
        pq.quantize(Detector().eval(), torch.randn(4, 32), config=DYNAMIC)
    message = str(caught.value)
    assert __file__ in message
    assert "if self.score(boxes).max() > 0.5:" in message
    assert "do export: backbone (98% of the parameters), heads.0 (2% of the parameters), heads.1.score" in message
    assert len((message + "".join(capfd.readouterr())).splitlines()) < 8


def test_an_example_that_the_model_cannot_take_is_not_blamed_on_export():
    for example in (torch.randn(4, 31), (torch.randn(4, 32),) * 2):
        with pytest.raises(pq.QuantizationError, match="does not run on the example"):
            pq.quantize(mlp(), example, config=DYNAMIC)
