"""How a run of recovery methods treats data, memory, interruptions and mistakes."""

import copy
import gc
import io
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn

import pt2e_quant as pq
from pt2e_quant.algorithms import GPTQ, AdaRound, Algorithm, SmoothQuant
from support import batches, mlp, prepared, small_resnet, sqnr

SAVED = Path(__file__).parent / "saved"


class Interrupted(GPTQ):
    """Counts the layers that it fits, and gives up at the one that it is told."""

    stop_at, fitted = None, ()

    def fit(self, layer):
        if layer.name == Interrupted.stop_at:
            raise KeyboardInterrupt
        Interrupted.fitted += (layer.name,)
        super().fit(layer)


def test_a_one_shot_iterator_that_reuses_its_tensor_and_spills_to_disk_changes_nothing(monkeypatch, tmp_path):
    model, data = small_resnet(), batches(2, 3, 16, 16, count=4)
    before, reused = copy.deepcopy(model.state_dict()), torch.empty_like(data[0][0])
    expected = pq.convert_pt2e(pq.calibrate(prepared(model, data), data, algorithms="best"))
    monkeypatch.setenv("PT2E_QUANT_STORE_MB", "0")
    monkeypatch.setenv("PT2E_QUANT_CACHE", str(tmp_path / "cache"))
    actual = pq.convert_pt2e(pq.calibrate(prepared(model, data), (reused.copy_(x) for (x,) in data), algorithms="best"))
    assert torch.equal(actual(*data[0]), expected(*data[0]))
    assert list((tmp_path / "cache").iterdir()) == []
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_memory_does_not_grow_with_the_number_of_batches(monkeypatch, tmp_path):
    def live_bytes():
        tensors = (each for each in gc.get_objects() if type(each) is torch.Tensor and each.shape[-2:] == (512, 32))
        return sum({each.data_ptr(): each.nbytes for each in tensors}.values())

    class Watcher(Algorithm):
        def fit(self, layer):
            if layer.name == "0":
                return
            assert layer.total(lambda rows: {"rows": rows.weights.sum()})["rows"] == pytest.approx(512 * 32, rel=0.05)
            self.held = live_bytes()

    def held(megabytes):
        monkeypatch.setenv("PT2E_QUANT_STORE_MB", megabytes)
        stream, watcher = (torch.randn(512, 32) for _ in range(32)), Watcher()
        pq.calibrate(prepared(mlp(32, 32), batches(512, 32, count=1)), stream, algorithms=[watcher])
        return watcher.held

    monkeypatch.setenv("PT2E_QUANT_CACHE", str(tmp_path))
    assert held("1") < 1.5 * 2**20
    assert held("100") > 4 * 2**20


def test_an_interrupted_run_resumes_to_the_same_model(monkeypatch, tmp_path):
    model, data, methods = small_resnet(), batches(2, 3, 16, 16, count=4), ["equalize", "smoothquant", Interrupted()]
    expected = pq.convert_pt2e(pq.calibrate(prepared(model, data), data, algorithms=methods))
    resumed = prepared(model, data)
    monkeypatch.setattr(Interrupted, "stop_at", "down")
    with pytest.raises(KeyboardInterrupt):
        pq.calibrate(resumed, data, algorithms=methods, checkpoint=tmp_path / "run")
    Interrupted.stop_at, Interrupted.fitted = None, ()
    pq.calibrate(resumed, data, algorithms=methods, checkpoint=tmp_path / "run")
    assert Interrupted.fitted == ("down", "shortcut", "head")
    assert torch.equal(pq.convert_pt2e(resumed)(*data[0]), expected(*data[0]))


def test_best_resumes_and_refuses_a_checkpoint_that_is_not_its_own(tmp_path):
    model, data = mlp(), batches(16, 32)

    def run(data=data, config="w8a8", algorithms="best"):
        return pq.quantize(model, data[0], data, config=config, algorithms=algorithms, checkpoint=tmp_path)(*data[0])

    expected, steps = run(), sorted(tmp_path.iterdir())
    for step in steps[4:]:
        step.unlink()
    assert torch.equal(run(), expected)
    for other in ({"data": data[1:]}, {"config": "w8a16"}, {"algorithms": ["gptq"]}):
        with pytest.raises(pq.QuantizationError, match="of another model, config"):
            run(**other)
    safetensors.torch.save_file({}, steps[0], {"version": "99", "run": ""})
    with pytest.raises(pq.QuantizationError, match="newer release"):
        run()
    steps[0].write_bytes(b"half a file")
    with pytest.raises(pq.QuantizationError, match="is damaged"):
        run()


def test_a_checkpoint_is_refused_after_any_change_that_affects_the_results(tmp_path):
    class Shrink(Algorithm):
        def __init__(self, function, factors):
            self.function, self.factors = function, factors

        def fit(self, layer):
            layer.weight = self.function(layer.weight) * self.factors[1000]

    model, data = mlp(), batches(16, 32, count=2)

    def run(percentile=99.0, between=nn.ReLU, bound=1.0, factor=1.0):
        inputs = pq.QuantizationSpec("int8", observer=pq.PercentileObserver.with_args(percentile=percentile))
        weights = pq.QuantizationSpec("int8", (1, -1), symmetric=True)
        net = nn.Sequential(model[0], between(), model[2]).eval()
        method = Shrink(
            lambda weight: weight.clamp(max=bound), torch.ones(2000).index_fill(0, torch.tensor(1000), factor)
        )
        ready = prepared(net, data, pq.QuantizationConfig(inputs, weight=weights))
        return pq.convert_pt2e(pq.calibrate(ready, data, algorithms=[method], checkpoint=tmp_path))(*data[0])

    assert torch.equal(run(), run())
    for change in ({"percentile": 80.0}, {"between": nn.Tanh}, {"bound": 0.1}, {"factor": 0.5}):
        with pytest.raises(pq.QuantizationError, match="of another model, config"):
            run(**change)


def run_on_fixed_values(checkpoint):
    model = mlp(8, 8, 4)
    for parameter in model.parameters():
        parameter.copy_((torch.arange(parameter.numel()) * 37 % 61 - 30).view(parameter.shape) / 64)
    data = [((torch.arange(128) * step % 31 - 15).view(16, 8) / 8,) for step in (3, 7)]
    methods = [SmoothQuant(0.5), Interrupted()]
    result = pq.calibrate(prepared(model, data, "w8"), data, algorithms=methods, checkpoint=checkpoint)
    return sqnr(pq.convert_pt2e(result)(*data[0]), model(*data[0]))


def test_a_checkpoint_of_version_1_still_resumes(monkeypatch, tmp_path):
    monkeypatch.setattr(Interrupted, "fitted", ())
    assert run_on_fixed_values(shutil.copytree(SAVED / "checkpoint_version_1", tmp_path / "run")) > 35
    assert Interrupted.fitted == ("2",)


def test_progress_shows_on_a_terminal(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    data = batches(4, 32)
    model = prepared(mlp(), data)
    monkeypatch.setattr("sys.stderr", terminal := Terminal())
    pq.calibrate(model, data, algorithms=["gptq"])
    assert "Fitting:" in terminal.getvalue()
    assert "/2 " in terminal.getvalue()


def test_statistics_from_before_a_rescaling_are_dropped():
    model, data = nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 8)).eval(), batches(16, 32)
    model[0].weight[0] = 50
    once, twice = (
        pq.convert_pt2e(pq.calibrate(each, data, algorithms=["smoothquant"]))(*data[0])
        for each in (prepared(model, data), pq.calibrate(prepared(model, data), data))
    )
    assert torch.equal(once, twice)


def test_inference_mode_changes_nothing():
    model, data = mlp(), batches(16, 32)
    expected = pq.quantize(model, data[0], data, algorithms="best")(*data[0])
    with torch.inference_mode():
        assert torch.equal(pq.quantize(model, data[0], data, algorithms="best")(*data[0]), expected)


class BadFactors(Algorithm):
    def rescale(self, channels):
        return -channels.weight_peaks


class BadWeight(Algorithm):
    def fit(self, layer):
        layer.weight = layer.weight.T


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"algorithms": ["gtpq"]}, "Did you mean 'gptq'"),
        ({"algorithms": [GPTQ]}, "instances of Algorithm"),
        ({"algorithms": ["best", "gptq"]}, "Pass it alone"),
        ({"algorithms": ["hqq", "gptq"], "batches": None}, "GPTQ needs calibration data"),
        ({"algorithms": "best", "batches": iter([])}, "data is empty"),
        ({"algorithms": "best", "batches": [torch.ones(4, 32), torch.ones(4, 31)]}, "Batch 1: Input"),
        ({"algorithms": "best", "batches": [(torch.ones(4, 32), 7)]}, "without labels"),
        ({"algorithms": [BadFactors()]}, "BadFactors gave '2' bad factors"),
        ({"algorithms": [BadWeight()]}, r"gave '0' a weight of shape \[32, 64\]"),
        ({"checkpoint": "folder"}, "Only recovery methods"),
        ({"algorithms": "best", "checkpoint": __file__}, "Name a folder"),
    ],
)
def test_mistakes_are_named(options, message):
    data = batches(4, 32, count=2)
    with pytest.raises(pq.QuantizationError, match=message):
        pq.calibrate(prepared(mlp(), data, "w4"), **{"batches": data} | options)


def test_bad_options_and_a_second_fitting_are_refused():
    for build in (lambda: SmoothQuant(2), lambda: GPTQ(damping=0), lambda: AdaRound(steps=2.5)):
        with pytest.raises(pq.QuantizationError, match="must be an? (number|integer) from"):
            build()
    data = batches(4, 32, count=2)
    with pytest.raises(pq.QuantizationError, match="pass all in one list"):
        pq.calibrate(pq.calibrate(prepared(mlp(), data), data, algorithms=["clip"]), data, algorithms=["gptq"])
