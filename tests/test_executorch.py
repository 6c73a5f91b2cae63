import pytest
import torch
import torch.nn.functional as F
from executorch.runtime import Runtime
from torch import nn

import pt2e_quant as pq
from pt2e_quant.quantizers import X86Quantizer, XNNPACKQuantizer
from support import Net, batches, converted, mlp, norm, small_resnet, sqnr

ops = torch.ops.quantized_decomposed
INT8 = (-128, 127, torch.int8)


def shipped(model, args, path, **options):
    outside = pq.export_executorch(model, args, path / "model.pte", **options)
    program = Runtime.get().load_program(path / "model.pte")
    method = program.load_method("forward")
    return outside, lambda *inputs, _keep=program: method.execute(inputs)[0]


def every_op():
    def forward(m, x):
        y = F.relu6(m.up(F.max_pool2d(m.stem(x), 2)))
        y = m.grouped_up(torch.cat([y * m.depthwise(y), y + y[:, :, :1]], 1))
        y = m.line(y.permute(0, 1, 3, 2).reshape(2, 8, -1)[:, :, 1:])
        return m.head(y.transpose(1, 2))

    stem = nn.Sequential(nn.Conv2d(4, 8, 3, groups=2), norm(8), nn.ReLU())
    layers = {
        "up": nn.ConvTranspose2d(8, 8, 2, 2),
        "depthwise": nn.Conv2d(8, 8, 3, 1, 1, groups=8),
        "line": nn.Conv1d(8, 8, 3),
    }
    return Net(forward, stem=stem, grouped_up=nn.ConvTranspose2d(16, 8, 2, 1, groups=2), head=nn.Linear(8, 4), **layers)


@pytest.mark.parametrize(
    ("build", "shape", "config"),
    [
        (small_resnet, (2, 3, 32, 32), "w8a8"),
        (every_op, (2, 4, 10, 10), "w8a8"),
        (small_resnet, (1, 3, 32, 32), "w8a8-dynamic"),
        (mlp, (2, 3, 32), "w4a8-dynamic"),
    ],
)
def test_the_file_runs_in_the_delegate(build, shape, config, tmp_path):
    model, data = build(), batches(*shape)
    reference = pq.quantize(model, data[0], data, backend="xnnpack", config=config)
    outside, run = shipped(reference, data[0], tmp_path)
    assert outside == []
    assert sqnr(run(*data[0]), reference(*data[0])) > 35


@pytest.mark.parametrize("bits", [8, 4])
def test_embeddings_stay_packed_and_state_keeps_its_initial_value(bits, tmp_path):
    model = Net(
        lambda m, ids: m.head(m.table(ids)).cumsum(1) + m.total.add_(1),
        table=nn.Embedding(2000, 64),
        head=nn.Linear(64, 8),
        total=torch.full((8,), 7.0),
    )
    ids, shapes = torch.randint(2000, (1, 6)), ({1: torch.export.Dim("tokens", max=16)},)
    reference = pq.quantize(
        model,
        (ids,),
        backend="xnnpack",
        config=pq.preset("w4a8-dynamic", embedding_bits=bits),
        dynamic_shapes=(shapes,),
    )
    outside, run = shipped(reference, (ids,), tmp_path, dynamic_shapes=shapes)
    assert "aten.cumsum.default" in outside
    assert (tmp_path / "model.pte").stat().st_size < 2000 * (64 * bits / 8 + 14)
    for tokens in (ids, ids[:, :3].contiguous()):
        assert sqnr(run(tokens), reference(tokens)) > 60


def test_ops_that_the_delegate_gets_wrong_ship_with_a_channels_last_example(tmp_path):
    def forward(m, x, grey):
        y = m.colour(x) + m.grey(grey)
        results = (
            F.avg_pool2d(F.pad(y, (0, 1, 0, 1)), 2),
            F.pad(y, (-1, 1, 0, -2)),
            y.softmax(-1),
            y.softmax(1),
            y.max(1, keepdim=True).values,
            F.adaptive_max_pool2d(y, 1),
        )
        return torch.cat([each.flatten() for each in results])

    example = tuple(torch.randn(2, 5, 5, channels).permute(0, 3, 1, 2) for channels in (3, 1))
    model = Net(forward, colour=nn.Conv2d(3, 4, 1), grey=nn.Conv2d(1, 4, 1))
    reference = pq.quantize(model, example, [example], backend="xnnpack")
    _, run = shipped(reference, example, tmp_path, check=False)
    assert sqnr(run(*example), reference(*example)) > 35


def test_a_remembered_size_keeps_its_bound_or_gets_the_examples(tmp_path):
    x, shapes = torch.randn(1, 5, 32), ({0: torch.export.Dim("batch", max=4), 1: torch.export.Dim("tokens")},)
    reference = pq.quantize(nn.Linear(32, 8).eval(), x, backend="xnnpack", config="w8a8-dynamic", dynamic_shapes=shapes)
    with pytest.warns(UserWarning, match="takes at most 5 along axis 1 of 'input'\\."):
        _, run = shipped(reference, x, tmp_path)
    other = torch.randn(4, 3, 32)
    assert sqnr(run(other), reference(other)) > 45


def test_layers_outside_the_delegate_are_named(tmp_path):
    data = batches(2, 32)
    reference = converted(mlp(), data, XNNPACKQuantizer())
    with pytest.warns(UserWarning, match="2 layers.*outside the delegate"):
        outside, run = shipped(reference, data[0], tmp_path, partitioners=[])
    assert "aten.addmm.default" in outside
    assert sqnr(run(*data[0]), reference(*data[0])) > 35


def rounded(x, scale=0.05, limits=INT8):
    return ops.dequantize_per_tensor(ops.quantize_per_tensor(x, scale, 0, *limits), scale, 0, *limits)


def per_token(x):
    parameters = (*ops.choose_qparams_per_token_asymmetric(x, torch.int8), *INT8)
    return ops.dequantize_per_token(ops.quantize_per_token(x, *parameters), *parameters, torch.float32)


def by_channel(m, scales="scales", zeros="zeros"):
    return ops.dequantize_per_channel(m.codes, getattr(m, scales), getattr(m, zeros), 0, -127, 127, torch.int8)


def by_group(m, scales="scales", zeros="zeros", limits=(-8, 7)):
    return ops.dequantize_per_channel_group(
        m.codes, getattr(m, scales), getattr(m, zeros), *limits, torch.int8, 32, torch.float32
    )


def shared(x, weight):
    return rounded(F.linear(x, weight)), x.sin()


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda m, x: rounded(F.linear(rounded(x), by_channel(m, zeros="ones"))), "zero point of 0"),
        (lambda m, x: F.linear(per_token(x), by_group(m, zeros="ones")), "zero point of 0"),
        (
            lambda m, x: rounded(F.linear(rounded(x), ops.dequantize_per_tensor(m.codes, 0.1, 3, *INT8))),
            "zero point of 0",
        ),
        (lambda m, x: rounded(F.linear(rounded(x, limits=(-64, 63, torch.int8)), by_channel(m))), "full range"),
        (lambda m, x: rounded(F.linear(rounded(x, limits=(0, 255, torch.uint8)), by_channel(m))), "not uint8"),
        (lambda m, x: rounded(F.linear(rounded(x), by_channel(m, "doubles"))), "not float64"),
        (lambda m, x: F.linear(per_token(x), by_group(m, "negative")), "not negative"),
        (lambda m, x: F.linear(per_token(x), by_group(m, limits=(-128, 127))), "groups must be int4"),
        (lambda m, x: rounded(F.linear(rounded(x), by_group(m))), "need dynamic activations"),
        (
            lambda m, x: F.linear(
                per_token(x[:, 1:]), ops.dequantize_per_channel(m.odd, m.scales, m.zeros, 0, -8, 7, torch.int8)
            ),
            "an even number of inputs",
        ),
        (lambda m, x: shared(rounded(x), by_channel(m)), "give each consumer its own"),
        (lambda m, x: shared(per_token(x), by_channel(m)), "give each consumer its own"),
        (lambda m, x: rounded(torch.cat([rounded(x), rounded(x, 0.1)])), "share one scale"),
        (lambda m, x: rounded(F.max_pool2d(rounded(x[None, None]), 2), 0.1), "share one scale"),
        (lambda m, x: rounded(rounded(x).view(-1, 8), 0.1), "share one scale"),
    ],
)
def test_graphs_that_would_run_wrongly_or_fail_to_load_are_refused(forward, message, tmp_path):
    scales, zeros = torch.full((8,), 0.1), torch.zeros(8, dtype=torch.int32)
    model = Net(
        forward,
        codes=torch.ones(8, 32, dtype=torch.int8),
        odd=torch.ones(8, 31, dtype=torch.int8),
        scales=scales,
        doubles=scales.double(),
        negative=-scales,
        zeros=zeros,
        ones=zeros + 1,
    )
    with pytest.raises(pq.QuantizationError, match=message):
        pq.export_executorch(model, (torch.randn(4, 32),), tmp_path / "model.pte")
    assert not list(tmp_path.iterdir())


def test_models_for_another_runtime_are_refused(tmp_path):
    data = batches(2, 32)
    for model, message in (
        (pq.quantize(mlp(), data[0], data), "(?s)Failed to create linear.*backend='xnnpack'"),
        (converted(mlp(), data, X86Quantizer("w8a16")), "not int16"),
        (converted(mlp(), data, XNNPACKQuantizer(), fold_quantize=False), "fold_quantize=True"),
    ):
        with pytest.raises(pq.QuantizationError, match=message):
            pq.export_executorch(model, data[0], tmp_path / "model.pte")


def test_executorchs_own_older_flow_runs_a_converted_model_rightly():
    """That flow finds a linear layer by its nodes' metadata, after it has been decomposed."""
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.exir import EdgeCompileConfig, to_edge

    data = batches(4, 32)
    program = torch.export.export(mlp(), data[0], strict=True)
    quantized = pq.quantize(program, data[0], data, backend="xnnpack")
    edge = to_edge(
        torch.export.export(quantized, data[0], strict=True), compile_config=EdgeCompileConfig(_check_ir_validity=False)
    )
    loaded = Runtime.get().load_program(edge.to_backend(XnnpackPartitioner()).to_executorch().buffer)
    method = loaded.load_method("forward")
    assert sqnr(method.execute(data[0])[0], quantized(*data[0])) > 35
