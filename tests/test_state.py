"""A model's state travels whole, or is refused before anything changes."""

import copy
import io
import pickle

import pytest
import safetensors.torch
import torch
from torch import nn

import pt2e_quant as pq
from pt2e_quant.quantizers import X86Quantizer
from support import Net, batches, converted, mlp, prepared, sqnr

DYNAMIC = ({0: torch.export.Dim("batch")},)


def through_files(state):
    torch.save(safetensors.torch.load(safetensors.torch.save(state)), file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def as_released(model):
    return {name: tensor for name, tensor in model.state_dict().items() if name != "_extra_state"}


def assert_refused(model, state, message, **options):
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(pq.QuantizationError, match=message):
        model.load_state_dict(state, **options)
    assert sqnr(model.state_dict(), before) == torch.inf


def for_qat(model, x, config, dynamic_shapes=None):
    return pq.prepare_qat_pt2e(torch.export.export(model, (x,), dynamic_shapes=dynamic_shapes), X86Quantizer(config))


def test_other_weights_travel_and_change_no_other_model(tmp_path):
    models, x = [mlp().append(nn.LayerNorm(16)).eval() for _ in range(2)], torch.randn(4, 32)
    models[0][3].weight.mul_(2)
    sources = [prepared(models[0], [(x[:2],)], "w4a8-dynamic", DYNAMIC)]
    targets = [prepared(models[1], [(x,)], "w4a8-dynamic")]
    for steps in (sources, targets):
        steps += [result := pq.convert_pt2e(steps[0]), pq.lower(result, "x86")]
    pq.save(targets[1], tmp_path / "model")
    pending = [(sources[1], pq.load(tmp_path / "model")), *zip(sources, targets, strict=True)]
    while pending:
        source, target = pending.pop(0)
        others = [models[1], *(other for _, other in pending)]
        before = [other(x) for other in others]
        nn.ModuleList([target]).load_state_dict(through_files(nn.ModuleList([source]).state_dict()))
        assert torch.equal(target(x), source(x))
        target.load_state_dict(as_released(source))
        assert sqnr([other(x) for other in others], before) == torch.inf


def test_other_static_scales_are_refused():
    model, data = mlp(), batches(4, 32, count=2)
    source, target = converted(model, data), converted(model, [(data[0][0] / 10,)])
    for theirs, ours in ((source, target), (pq.lower(source, "x86"), pq.lower(target, "x86"))):
        for strict in (True, False):
            assert_refused(ours, through_files(theirs.state_dict()), "other static scales", strict=strict)
        assert_refused(nn.Sequential(ours), nn.Sequential(theirs).state_dict(), "other static scales")
        copy.deepcopy(theirs).load_state_dict(theirs.state_dict())
        with pytest.warns(match="keeps its own"):
            theirs.load_state_dict(as_released(theirs))
    assert_refused(ours, as_released(theirs), "does not say which static scales")


def test_the_state_of_another_step_format_or_shape_is_refused():
    model, data = mlp(), batches(4, 32, count=1)
    plain, other = prepared(model, data, "w4"), mlp()
    target, training = pq.convert_pt2e(plain), for_qat(model, *data[0], "w4")
    assert_refused(target, converted(other, data, "w3").state_dict(), "formats")
    assert_refused(target, converted(mlp(32, 64, 8), data, "w4").state_dict(), "size mismatch")
    assert_refused(target, other.state_dict(), "Missing key")
    assert_refused(plain, prepared(other, data, "w3").state_dict(), "formats")
    fitted = [pq.calibrate(prepared(each, data, "w4"), None, algorithms=["hqq"]) for each in (model, other)]
    assert_refused(fitted[0], fitted[1].state_dict(), "recovery methods")
    assert_refused(training, through_files(for_qat(other, *data[0], "w3").state_dict()), "another config")
    assert_refused(training, prepared(other, data, "w4").state_dict(), "Unexpected key")


def test_a_part_is_loaded_on_request_and_written_buffers_are_never_shared():
    def forward(m, x):
        return m.total.add_(m.layer(x)) + 0

    model, x = Net(forward, layer=nn.Linear(32, 8), total=torch.zeros(2, 8)), torch.randn(2, 32)
    source, target = (converted(model, [(x,)], "w8") for _ in range(2))
    target.load_state_dict(source.state_dict(), assign=True)
    first = target(x)
    assert not source.total.any()
    copy.copy(target).load_state_dict({name: 0 * each for name, each in as_released(source).items()})
    assert model.layer.bias.all()
    keys = target.load_state_dict({"total": torch.zeros(2, 8), "other": x}, strict=False)
    assert (keys.unexpected_keys, "layer.bias" in keys.missing_keys) == (["other"], True)
    assert torch.equal(target(x), first)


def test_every_step_pickles_with_dynamic_shapes():
    model, data, x = mlp(), batches(4, 32, count=2), torch.randn(7, 32)
    ready = pq.calibrate(prepared(model, data, dynamic_shapes=DYNAMIC), data)
    result, training = pq.convert_pt2e(ready), for_qat(model, *data[0], "w4", DYNAMIC).eval()
    lowered = pq.lower(result, "x86")
    for each in (ready, result, lowered, training):
        for other in (copy.deepcopy(each), pickle.loads(pickle.dumps(each))):
            other.load_state_dict(each.state_dict())
            assert torch.equal(other(x), each(x))
            with pytest.raises((pq.QuantizationError, AssertionError), match="exported for|Guard failed"):
                other(x[:, :8])
    assert torch.equal(pq.lower(pickle.loads(pickle.dumps(result)), "x86")(x), lowered(x))
    assert str(pq.report(pickle.loads(pickle.dumps(lowered)))) == str(pq.report(lowered))
    with pytest.raises(pq.QuantizationError, match="was pickled"):
        pq.convert_pt2e(pickle.loads(pickle.dumps(ready)))
