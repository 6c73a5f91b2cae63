"""quantize_submodules, on models that do not export whole."""

import copy
import pickle
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torchvision.ops import nms

import pt2e_quant as pq
from support import Net, batches, float_layers, mlp, norm, sqnr, tensor_bytes


class Detector(nn.Module):
    """It takes a list of pictures, and its classifier gets as many rows as NMS leaves."""

    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(
            nn.Conv2d(3, 16, 3, 2, 1), norm(16), nn.ReLU(), nn.Conv2d(16, 32, 3, 2, 1), nn.ReLU()
        )
        self.heads = nn.ModuleDict({"boxes": nn.Conv2d(32, 4, 1), "scores": nn.Conv2d(32, 1, 1)})
        self.classifier = mlp()
        self.most = 6

    def cells(self, picture):
        features = self.backbone(picture[None])
        return [each[0].flatten(1).T for each in (features, self.heads.boxes(features), self.heads.scores(features))]

    def forward(self, pictures):
        found = []
        for features, sides, scores in map(self.cells, pictures):
            boxes = torch.arange(len(sides))[:, None] + sides.sigmoid() * torch.tensor([-2, -2, 2, 2])
            kept = nms(boxes, scores[:, 0], 0.3).tolist()[: self.most]
            found.append({"boxes": boxes[kept], "classes": self.classifier(features[kept])})
        return found


def pictures(*sides):
    return ([torch.randn(3, side, side + 8) for side in sides],)


@pytest.fixture(scope="module")
def detectors():
    torch.manual_seed(0)
    model, data = Detector().eval(), [pictures(24, 32) for _ in range(4)]
    before = copy.deepcopy(model.state_dict())
    fast = pq.quantize_submodules(model, ["backbone", "heads", "classifier"], data[0], data, strict=True)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    return model, fast


def test_a_detector_keeps_its_class_its_methods_and_its_attributes(detectors):
    model, fast = detectors
    (given,) = pictures(40, 16, 3)
    assert type(fast) is Detector
    assert fast.backbone[0].out_channels == 16
    assert all(20 < sqnr(fast.cells(each), model.cells(each)) < 60 for each in given)
    assert not float_layers(fast)
    assert tensor_bytes(fast) < 0.6 * tensor_bytes(model)
    fast = copy.deepcopy(fast)
    for fast.most in (0, 1, 9):
        assert [each["classes"].shape for each in fast(given[:1])] == [(fast.most, 16)]


def test_copies_and_states_compute_the_same(detectors):
    fast, given = detectors[1], pictures(20)
    blank = copy.deepcopy(fast)
    for tensor in blank.state_dict().values():
        if tensor.dtype == torch.int8:
            tensor.zero_()
    assert not torch.equal(blank.cells(*given[0])[0], fast.cells(*given[0])[0])
    blank.load_state_dict(fast.state_dict())
    for twin in (blank, pickle.loads(pickle.dumps(fast))):
        torch.testing.assert_close(twin(*given), fast(*given), rtol=0, atol=0)


def test_the_report_has_the_layers_of_all_submodules(detectors):
    model, fast = detectors
    report = pq.report(fast, model, [pictures(24)])
    names = [name for name, each in model.named_modules() if isinstance(each, nn.Conv2d | nn.Linear)]
    assert [layer.name for layer in report.layers] == names
    assert report.integer_share == 1
    assert all(layer.own_sqnr > 25 for layer in report.layers)


def test_results_that_nms_makes_longer_or_shorter_do_not_stop_a_report():
    model = Net(lambda m, x: (y := m.body(x))[y > 0], body=mlp()).eval()
    fast = pq.quantize_submodules(model, "body", torch.randn(64, 32), config="w4a8-dynamic")
    report = pq.report(fast, model, batches(64, 32))
    assert report.sqnr is None
    assert all(layer.own_sqnr > 15 for layer in report.layers)


def test_what_is_not_named_stays_in_float_and_is_reported():
    model = Net(lambda m, x: m.head(m.body(x)), body=mlp(), head=nn.Linear(16, 16)).eval()
    x, options = torch.randn(4, 32), {"config": "w8a8-dynamic"}
    fast = pq.quantize_submodules(model, "body", x, **options)
    assert torch.equal(fast(x), model.head(fast.body(x)))
    assert [layer.name for layer in pq.report(fast).layers if layer.reason] == ["head"]
    with pytest.raises(pq.QuantizationError, match="(?s)strict=True.*head"):
        pq.quantize_submodules(model, "body", x, strict=True, **options)
    assert pq.report(pq.quantize_submodules(fast, "head", x, strict=True, **options)).integer_share == 1


@dataclass
class Features:
    levels: list
    scale: float


def test_each_kind_of_call_is_served_and_others_are_refused():
    class Neck(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(32, 32)

        def forward(self, given, skip=None, *, twice=False):
            x = self.layer(given["x"]) if skip is None else self.layer(given["x"]) + skip
            return Features([x, x * 2] if twice else [x], 0.5)

    def forward(m, x):
        return m.neck({"x": x}).levels + m.neck(given={"x": x}, skip=x, twice=True).levels

    model, data = Net(forward, neck=Neck()).eval(), batches(4, 32)
    fast = pq.quantize_submodules(model, "neck", data[0], data)
    x = torch.randn(7, 32)
    assert 25 < sqnr(fast(x), model(x)) < 60
    assert fast.neck({"x": x}, None).scale == 0.5
    assert len(pq.report(fast).layers) == 1
    with pytest.raises(pq.QuantizationError, match="'neck' is called with .*twice=True.* was quantized for"):
        fast.neck({"x": x}, twice=True)


def test_a_size_with_a_path_of_its_own_is_refused():
    body = Net(lambda m, x: -m.layer(x) if x.shape[0] == 5 else m.layer(x), layer=nn.Linear(32, 16))
    fast = pq.quantize_submodules(nn.Sequential(body), "0", torch.randn(3, 32), config="w8a8-dynamic")
    assert sqnr(fast(x := torch.randn(4, 32)), body(x)) > 30
    with pytest.raises(pq.QuantizationError, match=r"is called with .*\[5, 32\]"):
        fast(torch.randn(5, 32))


def test_a_tied_table_is_stored_once():
    model = Net(lambda m, x: m.head(m.table(x)), table=nn.Embedding(512, 64), head=nn.Linear(64, 512, False)).eval()
    model.head.weight = model.table.weight
    tokens = torch.randint(512, (2, 5))
    fast = pq.quantize_submodules(model, "*", tokens, config="w8a8-dynamic")
    assert 30 < sqnr(fast(tokens[0]), model(tokens[0])) < 60
    assert tensor_bytes(fast) < 0.35 * tensor_bytes(model)
    with pytest.raises(pq.QuantizationError, match="'head.weight' is quantized|'table.weight' is quantized"):
        fast.head.weight.sum()


def test_a_weight_that_other_code_reads_stays():
    model = Net(lambda m, x: m.body(x) @ m.body[2].weight, body=mlp()).eval()
    x = torch.randn(4, 32)
    fast = pq.quantize_submodules(model, "body", x, config="w8a8-dynamic")
    assert torch.equal(fast(x), fast.body(x) @ model.body[2].weight)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("bdy", "no submodule 'bdy'.*body"),
        ([], "names must be"),
        ("body.1", "no float weights"),
        ("unused", "never calls 'unused'"),
        ("branching", "No graph can stand in for 'branching': it does not export.*within it"),
    ],
)
def test_wrong_names(names, message):
    branching = Net(lambda m, x: m.layer(x) if x.sum() > 0 else -m.layer(x), layer=nn.Linear(16, 16))
    model = Net(lambda m, x: m.branching(m.body(x)), body=mlp(), branching=branching, unused=mlp()).eval()
    with pytest.raises(pq.QuantizationError, match=message):
        pq.quantize_submodules(model, names, torch.randn(4, 32), config="w8a8-dynamic")
