"""The float ops between layers, which a call gives to our kernels, against `forward`, where torch runs them."""

import math
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import pt2e_quant as pq
from pt2e_quant.kernels.x86 import schemas
from support import Net, norm
from test_recording import ops_from_python, replayed


def response_norm(m, y):
    sizes = y.norm(dim=(2, 3), keepdim=True)
    return y + torch.addcmul(m.channels, m.channels, y * (sizes / (sizes.mean(1, keepdim=True) + 1e-6)), value=0.5)


def rotation(m, y):
    heads = y.flatten(2).mT.unflatten(2, (2, 4)).transpose(1, 2)
    return heads * m.angles + torch.cat([-heads[..., 2:], heads[..., :2]], -1) * (1 - m.angles)


def long_chain(m, y):
    total = y
    for step in range(30):
        total = torch.sub(total, y.abs(), alpha=step / 64) * 0.9
    return total


BETWEEN = {
    "response norm": response_norm,
    "rotation": rotation,
    "long chain": long_chain,
    "branches": lambda m, y: (m.norm(y * y) - y.square().clamp(0.1, 2).rsqrt()) / (3 + F.leaky_relu(y - 1, 0.3) ** 2),
    "through permutes": lambda m, y: (F.gelu((y * y).permute(2, 0, 3, 1) + m.channels.flatten()).mT * 2).contiguous(),
    "masks": lambda m, y: torch.where(m.mask, -y, 0.5).masked_fill(~m.mask[:4].repeat(2, 1, 1), -math.inf) * m.mask,
    "extremes": lambda m, y: torch.maximum((y - 0.1).sqrt(), y.reciprocal()).minimum(m.channels).relu(),
    "gate and pad": lambda m, y: F.pad(F.glu(y, 1), (2, 0, 1, 3, 0, 1), value=1.5).roll((3, -1, 1), (2, 3, 2)),
    "sums": lambda m, y: F.normalize(y - y.mean(1, keepdim=True), dim=1).sum((-1, 2)) + y.mean(0).sum(2).mean(1),
    "pools": lambda m, y: (F.max_pool2d(y.sqrt(), 3, 2, 1), F.avg_pool2d(y, 3, 1, 1), F.adaptive_avg_pool2d(y, 3)),
    "samples": lambda m, y: (F.grid_sample(y, y[:, :2].permute(0, 2, 3, 1), align_corners=False) * 2).contiguous(),
    "read twice": lambda m, y: ((z := y * y).sigmoid() + z, z, F.adaptive_avg_pool2d(z, 1), y * y),
}


def quantized(between, **options):
    members = {"channels": torch.randn(8, 1, 1), "angles": torch.rand(4), "mask": torch.rand(8, 1, 1) < 0.5}
    model = Net(lambda m, x: between(m, m.conv(x)), conv=nn.Conv2d(3, 8, 3), norm=norm(8), **members)
    return pq.quantize(model, torch.randn(2, 3, 9, 11), config="w8a8-dynamic", **options)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=2e-5, atol=2e-5, equal_nan=True, check_stride=True)


@pytest.mark.parametrize("name", BETWEEN)
def test_torch_runs_none_of_them_at_any_size(name):
    model = quantized(BETWEEN[name], dynamic_shapes=True)
    for each in (model, pickle.loads(pickle.dumps(model))):
        for x in (torch.randn(2, 3, 9, 11), torch.randn(3, 3, 70, 41)):
            first = each(x)
            assert_close(first, each.forward(x))
            torch.testing.assert_close(replayed(each, x), first, rtol=0, atol=0, equal_nan=True)
            with ops_from_python() as names:
                each(x)
            assert names == []


def test_a_package_and_a_profile_run_what_a_call_runs(tmp_path):
    model, x = quantized(response_norm), torch.randn(2, 3, 9, 11)
    pq.export_aoti(model, x, tmp_path / "model.pt2")
    assert torch.equal(pq.load_aoti(tmp_path / "model.pt2")(x), model(x))
    timings = pq.profile(model, x, runs=2).timings
    assert {"elementwise", "reduce"} <= {each.op for each in timings} <= set(schemas.ARGUMENTS)
    assert [(each.name, each.multiply_adds) for each in timings if each.multiply_adds] == [("conv", 2 * 7 * 9 * 8 * 27)]
    with pytest.raises(pq.QuantizationError, match="exported for"):
        pq.profile(model, x[:1])


@pytest.mark.parametrize("config", ["w8a8", "w8a16"])
def test_a_formula_that_ends_in_a_layer(config):
    layers = {"first": nn.Conv2d(3, 8, 3), "last": nn.Conv2d(8, 8, 1)}
    net = Net(lambda m, x: m.last((y := m.first(x)) * y.sigmoid() - y / 3).double() * 2, **layers)
    x = torch.randn(2, 3, 9, 11)
    model = pq.quantize(net, x, [x], config=config)
    torch.testing.assert_close(replayed(model, x), model.forward(x), rtol=0, atol=0.02)
    assert [each.op for each in pq.profile(model, x, runs=1).timings].count("elementwise") == 1


def test_what_is_repeated_or_constant_is_computed_once():
    def forward(m, x):
        positions = F.interpolate(m.table, (100, 100), mode="bicubic")
        y = m.conv(x)
        return y.cumsum(1) + positions, y.cumsum(1).flip(1), y.cumsum(1), y.cumsum(1)

    x = torch.randn(1, 3, 100, 100)
    model = pq.quantize(Net(forward, conv=nn.Conv2d(3, 8, 1), table=torch.randn(1, 8, 7, 7)), x, [x])
    results = replayed(model, x)
    assert_close(results, model.forward(x))
    assert results[2].data_ptr() != results[3].data_ptr()
    with ops_from_python() as names:
        model(x)
    assert sorted(names) == ["aten::cumsum"] * 3 + ["aten::flip"]
    model.table.neg_()
    assert_close(model(x), model.forward(x))


def test_relative_positions_are_gathered_without_a_copy():
    def forward(m, x):
        return torch.bmm(x, m.positions).gather(2, m.distances.expand(3, -1, -1))

    net, x = Net(forward, positions=torch.randn(3, 16, 20), distances=torch.randint(20, (5, 5))), torch.randn(3, 5, 16)
    model = pq.quantize(net, x, config="w8a8-dynamic")
    assert torch.equal(replayed(model, x), model.forward(x))
    assert [each.op for each in pq.profile(model, x, runs=1).timings][-2:] == ["int8_batched", "gather"]
    model.distances[2, 3] = 20
    with pytest.raises(RuntimeError, match="index 20 is out of bounds"):
        model(x)


def test_a_bad_first_call_does_not_slow_the_later_ones():
    net = Net(lambda m, ids: m.layer(m.table(ids)).abs() / 3, table=nn.Embedding(9, 32), layer=nn.Linear(32, 32))
    model, ids = pq.quantize(net, torch.arange(4), config="w8a8-dynamic"), torch.arange(4)
    with pytest.raises(IndexError):
        model(ids + 20)
    replayed(model, ids)
    with ops_from_python() as names:
        model(ids)
    assert names == []
