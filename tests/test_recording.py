"""A lowered model's later calls, which replay a recording, against its `forward`, which runs op by op."""

import copy
import gc
import os
import pickle
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from zipfile import ZipFile

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils import _pytree as pytree

import pt2e_quant as pq
from support import Net, batches, run_python, small_resnet, sqnr


@contextmanager
def ops_from_python():
    """Yield the names of the ops that Python calls. Unlike a mode or a profiler, this changes nothing."""
    names = []

    def watch(frame, event, _):
        if event == "call" and isinstance(op := frame.f_locals.get("self"), torch._ops.OpOverload):
            names.append(op.name()) if frame.f_code.co_name == "__call__" else None

    sys.setprofile(watch)
    try:
        yield names
    finally:
        sys.setprofile(None)


def replayed(model, *args, **kwargs):
    """Return the result of a call in which Python called no kernel, but for arithmetic after the recording."""
    model(*args, **kwargs), model(*args, **kwargs)
    with ops_from_python() as names:
        result = model(*args, **kwargs)
    assert not [name for name in names if name.startswith("pt2e_quant_x86") and "elementwise" not in name]
    return result


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_stride=True)


def glue(m, x, ids, *, gain):
    y = m.conv(x)
    tokens = torch.cat([y.flatten(2), F.max_pool2d(y, 2).flatten(2), y[:, :, ::2, 1::3].flatten(2)], -1).mT
    total = torch.zeros_like(tokens)
    total[..., ::2] += m.linear(tokens + m.table[torch.arange(tokens.shape[1]) % 7])[..., 1::2]
    scores = total.masked_fill(ids[:, None, None] > torch.arange(24), -torch.inf).softmax(-1)
    best = scores.topk(3)
    halves = torch.stack([best.values, best.values.flip(-1)], 1).half() * gain
    return {
        "scores": scores.mT,
        "best": (halves, best.indices / 2),
        "table": m.table[:2],
        "bytes": (y > 0).mT.flatten(),
    }


class Keywords(Net):
    def forward(self, x, ids, *, gain):
        return self.function(self, x, ids, gain=gain)


@pytest.fixture(scope="module")
def glued():
    torch.manual_seed(0)
    model = Keywords(glue, conv=nn.Conv2d(3, 24, 3), linear=nn.Linear(24, 24), table=torch.randn(7, 24))
    example = {"x": torch.randn(2, 3, 23, 19), "ids": torch.tensor([3, 9]), "gain": 0.3}
    return pq.quantize(model, example, [example], dynamic_shapes=True), example


def test_a_replay_gives_the_same_bits_for_any_shapes_and_strides(glued):
    model, example = glued
    large = torch.randn(3, 4, 70, 141)
    for x in (example["x"], large[:, :3], large[1:, 1:, 3:20, 5:40:2].mT, large[:1, :1, :9, :9].expand(2, 3, 9, 9)):
        given = {"x": x, "ids": torch.arange(len(x)), "gain": 0.3}
        first = replayed(model, **given)
        kept = copy.deepcopy(first)
        x.copy_(x.flip(-1)) if 0 not in x.stride() else large.neg_()
        assert_same(replayed(model, **given), model.forward(**given))
        assert_same(pytree.tree_map(torch.clone, first), pytree.tree_map(torch.clone, kept))
        first["table"].zero_()
        assert model(**given)["table"].all()
    with pytest.raises(pq.QuantizationError, match="exported for"):
        model(**example | {"x": example["x"].double()})


def test_threads_share_a_model(glued):
    model, example = glued
    calls = [example | {"x": torch.randn(2, 3, 20 + index % 3, 19)} for index in range(60)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(torch.no_grad()(lambda given: model(**given)), calls))
    for given, result in zip(calls, results, strict=True):
        assert torch.equal(result["scores"], model.forward(**given)["scores"])


def test_inputs_that_shared_their_memory_need_not_go_on_doing_so():
    a, b = torch.randn(2, 4, 32)
    model = pq.quantize(Net(lambda m, x, y: m.layer(x) - y, layer=nn.Linear(32, 32)), (a, b), config="w8a8-dynamic")
    replayed(model, a, a)
    assert_same(replayed(model, a, b), model.forward(a, b))


def test_a_replay_follows_changes_of_the_model():
    def lowered():
        net = Net(
            lambda m, x: m.layer(x) + m.shift.expand(x.shape[0], -1).sin(),
            layer=nn.Linear(32, 16),
            shift=torch.randn(16),
        )
        return pq.quantize(net, x, config="w8a8-dynamic", dynamic_shapes=True)

    x = torch.randn(4, 32)
    model, other = lowered(), lowered()
    for change in (
        lambda: model.load_state_dict(other.state_dict()),
        lambda: model.shift.mul_(2),
        lambda: model.share_memory().shift.data.add_(1),
        lambda: setattr(model, "shift", -model.shift),
        lambda: setattr(model.shift, "data", model.shift + 1),
    ):
        before = replayed(model, x)
        change()
        assert_same(model(x), model.forward(x))
        assert not torch.equal(model(x), before)
    model.graph.find_nodes(op="call_function", target=torch.ops.aten.sin.default)[0].target = torch.ops.aten.cos.default
    replayed(model, x), model.recompile()
    assert_same(model(x), expected := model.forward(x))

    for each in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_same(replayed(each, x), expected)
    assert_same(torch.export.export(model, (x,)).module()(x), expected)
    assert not torch.equal(torch.func.functional_call(model, {"shift": model.shift + 1}, x), expected)
    with model.register_forward_hook(lambda module, args, output: -output):
        assert_same(model(x), -expected)
    with torch.profiler.profile() as profile:
        model(x)
    assert "pt2e_quant_x86::int8_linear" in {event.name for event in profile.events()}
    alive = weakref.ref(model), weakref.ref(model.shift)
    model = profile = None
    gc.collect()
    assert [each() for each in alive] == [None, None]


def test_gradients_still_reach_what_is_in_float(gradients):
    x = torch.randn(4, 32)
    model = pq.quantize(nn.Sequential(nn.Linear(32, 16), nn.PReLU(16)).eval(), x, config="w8a8-dynamic")
    assert not replayed(model.requires_grad_(False), x).requires_grad
    model.requires_grad_()
    assert all(model(x).requires_grad for _ in range(4))


@pytest.mark.parametrize(
    "ending",
    [
        lambda y: y[y.sum(-1) > 0] * 2,
        lambda y: y[torch.where(y[:, 0] > 0)[0]],
        lambda y: torch.cond(y.sum() > 0, torch.sin, torch.cos, (y,)),
        lambda y: y * y.max().item(),
        lambda y: y + torch.rand_like(y),
    ],
)
def test_what_depends_on_data_runs_after_the_recording(ending):
    model = Net(lambda m, x: ending(m.layer(x)), layer=nn.Linear(32, 8))
    lowered = pq.quantize(model, torch.randn(16, 32), config="w8a8-dynamic")
    for loaded in (lowered, pickle.loads(pickle.dumps(lowered))):
        for seed, x in enumerate(torch.randn(6, 16, 32)):
            torch.manual_seed(seed)
            actual = loaded(x)
            torch.manual_seed(seed)
            assert_same(actual, loaded.forward(x))
    replayed(lowered, x)


def test_a_kernel_that_fails_raises_as_it_does_op_by_op():
    ids, quantizer = torch.tensor([[1, 2, 3]]), pq.quantizers.X86Quantizer("w8")
    model = pq.quantize(nn.Sequential(nn.Embedding(9, 32), nn.Linear(32, 8)).eval(), ids, config=quantizer)
    expected = replayed(model, ids)
    with pytest.raises((IndexError, RuntimeError), match="range"):
        model(ids + 7)
    assert_same(replayed(model, ids), expected)


@pytest.mark.parametrize("dynamic_shapes", [False, True])
def test_every_call_of_a_classifier_computes_one_token_of_the_last_block(dynamic_shapes):
    x = torch.randn(2, 9, 32)
    net = Net(lambda m, x: m.down(F.gelu(m.up(x)) + 1)[:, 0], up=nn.Linear(32, 64), down=nn.Linear(64, 8))
    lowered = pq.quantize(net, x, config="w8a8-dynamic", dynamic_shapes=dynamic_shapes)
    for model in (lowered, pickle.loads(pickle.dumps(lowered))):
        for given in (x, torch.randn(3, 5, 32))[: 1 + dynamic_shapes]:
            first = model(given)
            assert first.untyped_storage().nbytes() == first.nbytes
            assert sqnr(first, model.forward(given)) > 80
            assert_same(replayed(model, given), first)


def test_shapes_without_end_take_bounded_memory():
    model = pq.quantize(nn.Linear(32, 8).eval(), torch.randn(2, 32), config="w8a8-dynamic", dynamic_shapes=True)
    for rows in range(1, 100):
        model(x := torch.randn(rows, 32)), model(x)
    with ops_from_python() as names:
        model(x)
    assert "pt2e_quant_x86::int8_linear" in names, "a rare shape displaces none"
    for _ in range(16):
        model(x)
    assert_same(replayed(model, x), model.forward(x))


def test_a_package_of_fixed_shapes_is_made_and_run_without_a_compiler(tmp_path, monkeypatch):
    def forward(m, x, ids):
        scores = m.resnet(x).masked_fill(ids[:, None] > torch.arange(10), -torch.inf).softmax(-1)
        return {"best": tuple(scores.topk(2)), "half": (scores.half() * 0.3).T}

    data = [(x, torch.tensor([1, 4])) for (x,) in batches(2, 3, 32, 32)]
    lowered = pq.quantize(Net(forward, resnet=small_resnet()), data[0], data)
    monkeypatch.setenv("CXX", "no-such-compiler")
    pq.export_aoti(lowered, data[0], tmp_path / "model.pt2")
    package = pq.load_aoti(tmp_path / "model.pt2")
    with ThreadPoolExecutor(4) as pool:
        for given, result in zip(data, list(pool.map(lambda given: package(*given), data)), strict=True):
            assert_same(result, lowered.forward(*given))
    with pytest.raises(pq.QuantizationError, match="exported for"):
        package(data[0][0][:1], data[0][1])

    torch.save((data[1], pytree.tree_leaves(lowered(*data[1]))), tmp_path / "example")
    code = """
import sys, pytest, torch
(x, ids), expected = torch.load(sys.argv[1] + "/example")
package = torch._C._aoti.AOTIModelPackageLoader(sys.argv[1] + "/model.pt2", "model", False, 1, -1)
torch.testing.assert_close(package.run([x.contiguous(memory_format=torch.channels_last), ids]), expected)
with pytest.raises(RuntimeError):
    package.run([x[:1], ids])
assert "pt2e_quant" not in sys.modules
"""
    run_python(code, tmp_path, env=os.environ | {"PATH": ""})

    with ZipFile(tmp_path / "model.pt2") as whole, ZipFile(tmp_path / "damaged.pt2", "w") as damaged:
        for name in whole.namelist():
            damaged.writestr(name, whole.read(name)[: -64 if name.endswith(".tape") else None])
    with pytest.raises(pq.QuantizationError, match="not a whole AOTInductor package"):
        pq.load_aoti(tmp_path / "damaged.pt2")
    with pytest.raises(pq.QuantizationError, match="needs a C.. compiler"):
        pq.export_aoti(Net(lambda m, x: x.sin()), data[0][0], tmp_path / "float.pt2")
