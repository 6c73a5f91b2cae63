"""Two real processes over gloo, started once for all the checks, because starting them is most of the time.

Each check is a generator. Up to its `yield` it runs alone, to make its reference, and after that as one of two ranks.
"""

import datetime
import functools
import os
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.export import Dim, export
from torch.nn.parallel import DistributedDataParallel

import pt2e_quant as pq
from pt2e_quant.quantizers import X86Quantizer
from support import Net, batches, converted, mlp, sqnr

CHECKS = []


def check(function):
    CHECKS.append(function)
    return function


def test_on_two_ranks(tmp_path):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    result = subprocess.run([*launcher, *meeting, __file__, tmp_path], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-1000:] + result.stderr[-8000:]
    assert [result.stdout.count(f"{each.__name__} passed") for each in CHECKS] == [2] * len(CHECKS)


def assert_equal_on_both(values):
    both = [None, None]
    dist.all_gather_object(both, values)
    assert sqnr(*both) == torch.inf


def unlike_batches(count=5):
    return [(x * 1.5**index + index,) for index, (x,) in enumerate(batches(16, 32, count=count))]


def train(model, data):
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for (x,) in data:
        optimizer.zero_grad()
        (model(x) - 1).square().mean().backward()
        optimizer.step()
    return model


@functools.cache
def exported(model):
    return export(model, (torch.zeros(4, 32),), dynamic_shapes=({0: Dim("batch")},)).module()


def prepared(model, config="w8a8"):
    return pq.prepare_pt2e(exported(model), X86Quantizer(config))


def for_qat(model, config="w8a8"):
    return pq.prepare_qat_pt2e(exported(model), X86Quantizer(config), learn_scales=True)


@check
def calibration_gives_what_one_process_would(rank, folder):
    model, data = mlp(), unlike_batches()
    expected = pq.calibrate(prepared(model), data).state_dict()
    expected_for_qat = pq.calibrate(for_qat(model), data).state_dict()
    yield
    for shares in ([data[:1], data[1:]], [[], data]):
        assert sqnr(pq.calibrate(prepared(model), iter(shares[rank])).state_dict(), expected) == torch.inf
        assert sqnr(pq.calibrate(for_qat(model), shares[rank]).state_dict(), expected_for_qat) == torch.inf
    twice = pq.calibrate(pq.calibrate(prepared(model), data[:2][rank::2]), data[2:][rank::2])
    assert sqnr(twice.state_dict(), expected) == torch.inf


@check
def recovery_methods_give_what_one_process_would(rank, folder):
    def recovered(config, algorithms, data, **options):
        calibrated = pq.calibrate(prepared(model, config), data, algorithms=algorithms, **options)
        return pq.convert_pt2e(calibrated)(*everything[0])

    model, sizes = mlp(32, 288, 8), torch.logspace(-1, 1, 32)  # the second Hessian is too large to be pickled
    everything = [(x * sizes,) for (x,) in batches(64, 32, count=5)]
    cases = [("w8a8", ["smoothquant", "bias_correction"]), ("w4a8-dynamic", ["awq", "gptq"]), ("w8a8", "best")]
    expected = [recovered(*case, everything) for case in cases]
    assert all(sqnr(recovered(*case, everything[::2]), each) < 40 for case, each in zip(cases, expected, strict=True))
    yield
    for case, each in zip(cases, expected, strict=True):
        # "best" holds batches out by their place, for which the ranks' batches count as dealt in turn.
        split = [everything[::2], everything[1::2]] if "best" in case else [everything[:1], everything[1:]]
        for shares in (split, [None, everything]):
            assert_equal_on_both(result := recovered(*case, shares[rank]))
            assert sqnr(result, each) > 50  # sums in another order may tip a rounding
    for _ in range(2):
        assert sqnr(recovered(*cases[1], everything[rank::2], checkpoint=f"{folder}/steps"), expected[1]) > 50


@check
def one_rank_can_work_alone(rank, folder):
    model, data = mlp(), unlike_batches()
    expected = converted(model, data)(*data[0])
    yield
    if rank == 0:
        with pq.this_rank_only():
            assert torch.equal(converted(model, data)(*data[0]), expected)


@check
def torchaos_observers_merge(rank, folder):
    from torch.ao.quantization import observer  # the classes that torchao's are copies of, and quick to import

    def scales(data):
        return converted_with(observer.MinMaxObserver, data), converted_with(observer.HistogramObserver, data)

    def converted_with(kind, data):
        config = pq.QuantizationConfig(pq.QuantizationSpec("uint8", observer=kind), weight=pq.preset("w8").weight)
        graph = pq.convert_pt2e(pq.calibrate(prepared(layer, config), data)).graph
        return next(node.args[1] for node in graph.nodes if "quantize_per_tensor" in node.name)

    layer, everything = nn.Linear(32, 4), unlike_batches()
    exact, searched = scales(everything)
    yield
    assert scales([everything[:3], everything[3:]][rank]) == (exact, pytest.approx(searched, rel=0.03))


@check
def a_mistake_on_one_rank_stops_both(rank, folder):
    class Unmergeable(pq.Observer):
        pass

    model, data = mlp(), batches(2, 32, count=1)
    config = pq.QuantizationConfig(pq.QuantizationSpec("int8", observer=Unmergeable), weight=pq.preset("w8").weight)
    yield
    with pytest.raises(pq.QuantizationError, match="Batch 0"):
        pq.calibrate(prepared(model), [data, batches(2, 7)][rank])
    with pytest.raises(pq.QuantizationError, match="data is empty"):
        pq.calibrate(prepared(model), [])
    with pytest.raises(pq.QuantizationError, match="Unmergeable cannot combine"):
        pq.calibrate(prepared(model, config), data)


@check
def pruning_sees_the_batches_of_both(rank, folder):
    model, data = mlp(), [torch.randn(4, 32) * torch.rand(32) for _ in range(3)]
    expected = pq.prune_2_4(model, data).state_dict()
    yield
    for shares in ([data[:1], data[1:]], [data, []]):
        assert sqnr(pq.prune_2_4(model, shares[rank]).state_dict(), expected) == torch.inf


@check
def qat_follows_one_process_with_the_whole_batch(rank, folder):
    model, data = mlp(), batches(16, 32, count=3)
    expected = (
        pq.convert_pt2e(train(for_qat(model, "w4a8-dynamic"), data)),
        pq.convert_pt2e(train(for_qat(model), data)),
    )
    yield
    for wrap in (DistributedDataParallel, fully_shard):
        for config, reference in zip(("w4a8-dynamic", "w8a8"), expected, strict=True):
            ours = train(wrap(for_qat(model, config)), [(x.chunk(2)[rank],) for (x,) in data])
            assert sqnr(pq.convert_pt2e(ours)(*data[0]), reference(*data[0])) > 70


@check
def qat_with_batch_norm_converts_from_a_checkpoint(rank, folder):
    model = nn.Sequential(nn.Linear(32, 33), nn.BatchNorm1d(33), nn.ReLU(), nn.Linear(33, 3))
    data, x = unlike_batches(6)[rank::2], torch.randn(4, 32)
    yield
    for index, wrap in enumerate((DistributedDataParallel, fully_shard)):
        ours = train(wrap(for_qat(model)), data)
        pq.freeze(ours)
        expected = pq.convert_pt2e(train(ours, data))(x)
        assert_equal_on_both(expected)
        dcp.save(get_model_state_dict(ours), checkpoint_id=f"{folder}/qat-{index}")
        with torch.no_grad():
            assert torch.equal(ours.eval()(x), expected)
        for fresh in (for_qat(model), wrap(for_qat(model))):
            dcp.load(state := get_model_state_dict(fresh), checkpoint_id=f"{folder}/qat-{index}")
            set_model_state_dict(fresh, state)
            assert torch.equal(pq.convert_pt2e(fresh)(x), expected)
    halved = train(fully_shard(for_qat(model), mp_policy=MixedPrecisionPolicy(torch.bfloat16)), data)
    assert_equal_on_both(pq.convert_pt2e(halved)(x))


@check
def frozen_weights_stay_packed_under_fsdp(rank, folder):
    def adapted(config, seed=0):
        torch.manual_seed(seed)
        model = Net(lambda m, x: m.base(x + m.adapter(x)), adapter=nn.Linear(32, 32))
        layers = nn.Sequential(nn.Linear(32, 65), nn.Tanh(), nn.Linear(65, 64), nn.Linear(64, 1))
        model.base = pq.quantize_weights(layers.requires_grad_(False), config)
        return model

    def sharded(model):
        for layer in (model.base[0], model.base[2], model):
            fully_shard(layer)
        return model

    data = batches(8, 32, count=2)
    configs = ["w4", "w8a8-dynamic", "fp8", pq.QuantizationConfig(weight=pq.QuantizationSpec("uint3", (1, 32)))]
    references = [train(adapted(config), data) for config in configs]
    yield
    for index, (config, reference) in enumerate(zip(configs, references, strict=True)):
        model, whole = sharded(adapted(config)), reference.base[2].weight
        shard = model.base[2].weight.to_local()
        assert torch.equal(shard.dequantize(), whole.dequantize().chunk(2)[rank])
        assert shard.nbytes < whole.numel() / 2 * (whole.format.bits + 3) / 8
        with torch.profiler.profile(record_shapes=True) as profile:
            train(model, [(x.chunk(2)[rank],) for (x,) in data])
        sent = [event.input_shapes[1][0] for event in profile.events() if event.name == "c10d::_allgather_base_"]
        assert shard.nbytes + 32 * 4 in sent  # with half of the float bias
        assert sqnr(model.adapter.weight.full_tensor().detach(), reference.adapter.weight.detach()) > 100
        assert torch.equal(model.base[0].weight.full_tensor().dequantize(), reference.base[0].weight.dequantize())
        if not index:
            dcp.save(model.state_dict(), checkpoint_id=f"{folder}/packed")
            other = sharded(adapted(config, seed=1))
            dcp.load(state := other.state_dict(), checkpoint_id=f"{folder}/packed")
            other.load_state_dict(state)
            assert torch.equal(other(*data[0]), model(*data[0]))


@check
def adapters_train_on_frozen_weights_under_ddp(rank, folder):
    def adapted():
        torch.manual_seed(0)
        base = pq.quantize_weights(nn.Linear(32, 8, bias=False), "w4")
        return Net(lambda m, x: m.base(m.adapter(x)), base=base, adapter=nn.Linear(32, 32))

    data = batches(8, 32, count=2)
    reference = train(adapted(), data)
    yield
    model = train(nn.parallel.DistributedDataParallel(adapted()), [(x.chunk(2)[rank],) for (x,) in data]).module
    assert sqnr(model.adapter.weight.detach(), reference.adapter.weight.detach()) > 100
    assert torch.equal(model.base.weight.dequantize(), reference.base.weight.dequantize())


if __name__ == "__main__":
    own_rank = int(os.environ["RANK"])
    runs = {
        each.__name__: each(own_rank, sys.argv[1])
        for each in CHECKS
        if each.__name__ in (sys.argv[2:] or [each.__name__])
    }
    for run in runs.values():
        torch.manual_seed(0)
        next(run)
    dist.init_process_group("gloo", timeout=datetime.timedelta(minutes=10))
    for name, run in runs.items():
        next(run, None)
        print(f"{name} passed\n", end="", flush=True)
    dist.destroy_process_group()
