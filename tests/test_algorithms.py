"""What each recovery method does to a model, judged on batches that it has not seen."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import pt2e_quant as pq
from pt2e_quant.algorithms import AWQ, GPTQ, HQQ, Algorithm, AutoRound, SmoothQuant
from pt2e_quant.quantizers import CUDAQuantizer, XNNPACKQuantizer
from support import Net, batches, calls, mlp, name_of, op_counts, prepared, small_resnet, sqnr

PER_TENSOR = pq.QuantizationConfig(weight=pq.QuantizationSpec("int8", symmetric=True))
COARSE = pq.QuantizationConfig(
    pq.preset("w8a16").input_activation,
    weight=pq.QuantizationSpec("int8", (1, -1), symmetric=True, quant_min=-7, quant_max=7),
)


def recovered(model, data, config, algorithms):
    return pq.convert_pt2e(pq.calibrate(prepared(model, data, config), data, algorithms=algorithms))


def gain(model, data, config, algorithms):
    """In dB over plain rounding. The last two batches are kept from calibration."""
    expected = torch.cat([model(*batch) for batch in data[-2:]])
    plain, better = (recovered(model, data[:-2], config, each) for each in (None, algorithms))
    plain, better = (sqnr(torch.cat([each(*batch) for batch in data[-2:]]), expected) for each in (plain, better))
    return better - plain


def correlated(*shape, axis=-1, count=10):
    """Batches whose channels mostly follow a few sources, as real activations do."""
    mixing = torch.randn(shape[axis], shape[axis]) * 0.7 ** torch.arange(shape[axis]).clamp(max=8)[:, None]
    return [((x.movedim(axis, -1) @ mixing).movedim(-1, axis).contiguous(),) for (x,) in batches(*shape, count=count)]


def with_outliers():
    model = nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 64)).eval()
    model[0].weight[::16] *= 40
    model[1].weight[:, ::16] /= 40
    return model


def effective_weight(linear, inputs):
    return (linear(torch.eye(inputs)) - linear(torch.zeros(inputs, inputs))).T


class RandomFactors(Algorithm):
    def __init__(self):
        self.absorbed = []

    def rescale(self, channels):
        self.absorbed += [channels.name] * channels.is_absorbed
        return torch.rand(len(channels.weight_peaks)) * 3 + 0.3


def linears(names):
    return {name: nn.Linear(16, 16) for name in names}


def attention(m, x):
    q, k, v = (each(m.norm(x)).unflatten(2, (4, 4)).transpose(1, 2) for each in (m.q, m.k, m.v))
    return m.o(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))


def gated(m, x):
    x = x * x.square().mean(-1, keepdim=True).rsqrt() * m.gain
    return m.c(F.silu(m.a(x)) * m.b(x))


def residual(m, x):
    x = m.a(x).relu()
    return m.d((m.c(F.leaky_relu(m.b(x))) + x).relu().mean(1))


def upsampling():
    layers = nn.Conv2d(4, 8, 3, groups=2), nn.MaxPool2d(2), nn.ConvTranspose2d(8, 6, 2, 2, groups=2), nn.Conv2d(6, 4, 1)
    return nn.Sequential(*layers).eval()


@pytest.mark.parametrize(
    ("build", "shape", "absorbed"),
    [
        (small_resnet, (2, 3, 16, 16), ["block.0", "head"]),  # none passes its ReLU6
        (upsampling, (2, 4, 8, 8), ["2", "3"]),
        (lambda: Net(attention, norm=nn.LayerNorm(16), **linears("qkvo")), (2, 5, 16), ["o"]),
        (lambda: Net(gated, gain=nn.Parameter(torch.rand(16)), **linears("abc")), (2, 5, 16), ["a", "c"]),
        (lambda: Net(residual, **linears("abcd")), (2, 5, 16), ["b", "c"]),
        (lambda: Net(lambda m, x: m.b((y := m.a(x)) * y.relu()), **linears("ab")), (2, 16), []),
        (lambda: Net(lambda m, x: m.b((y := m.a(x)).relu()) + y.sin(), **linears("ab")), (2, 16), []),
        (lambda: Net(lambda m, x: m.b(m.a(x).mT), **linears("ab")), (16, 16), []),
        (lambda: Net(lambda m, x: m.b(m.a(x) + 1), **linears("ab")), (2, 16), ["b"]),
    ],
)
def test_any_factors_leave_the_float_result_and_are_absorbed_where_they_can_be(build, shape, absorbed):
    model, data, method = build(), batches(*shape, count=2), RandomFactors()
    rescaled = pq.calibrate(prepared(model, data), data, algorithms=[method])
    assert sqnr(rescaled(*data[0]), model(*data[0])) > 100
    assert method.absorbed == absorbed


def test_equalize_evens_out_a_chain_without_data():
    model = nn.Sequential(*mlp(32, 32, 32), nn.ReLU(), nn.Linear(32, 8)).eval()
    for first, second in ((model[0], model[2]), (model[2], model[4])):
        factors = torch.logspace(-1.5, 1.5, 32)[torch.randperm(32)]
        first.weight *= factors[:, None]
        first.bias *= factors
        second.weight /= factors
    (x,) = example = batches(64, 32)[0]
    plain, even = (
        pq.quantize(model, example, config=PER_TENSOR, algorithms=algorithms) for algorithms in (None, ["equalize"])
    )
    assert sqnr(even(x), model(x)) > max(sqnr(plain(x), model(x)) + 20, 35)
    assert op_counts(even) == op_counts(plain)


@pytest.mark.parametrize("config", ["w8a8", "w8a8-dynamic"])
def test_smoothquant_moves_outliers_into_a_norm_and_adds_no_op(config):
    model, data = nn.Sequential(nn.Tanh(), *with_outliers()), batches(32, 64)
    assert gain(model, data, config, ["smoothquant"]) > 12
    assert op_counts(recovered(model, data, config, ["smoothquant"])) == op_counts(recovered(model, data, config, None))


def test_smoothquant_searches_for_a_strength_and_multiplies_only_where_that_pays():
    model, data = with_outliers(), batches(32, 64)
    balanced = nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 64)).eval()
    balanced[0].weight[::16] *= 40  # a strength of 0 leaves these outliers, and one of 1 gives them to the weights
    searched, *fixed = (gain(balanced, data, "w8a8", [SmoothQuant(strength)]) for strength in (None, 0, 1))
    assert searched > max(fixed) + 1
    assert "mul" not in op_counts(recovered(model[1:], data, "w8a8", ["smoothquant"]))
    assert op_counts(recovered(model[1:], [(model[0](x),) for (x,) in data], "w8a8", ["smoothquant"]))["mul"] == 1


def test_awq_protects_the_weights_of_strong_channels():
    model = nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 64)).eval()
    model[0].weight[::16] *= 20
    assert gain(model, batches(32, 64), "w3", [AWQ(steps=4)]) > 2.5


def textbook_gptq(weight, x, scale):
    hessian, weight = x.T @ x, weight.clone()
    inverse = torch.linalg.inv(hessian + 0.01 * hessian.diag().mean() * torch.eye(len(hessian)))
    for index in range(weight.shape[1]):
        step = scale[:, index // 32]
        error = weight[:, index] - (weight[:, index] / step).round().clamp(-8, 7) * step
        weight -= torch.outer(error, inverse[index] / inverse[index, index])
        inverse -= torch.outer(inverse[:, index], inverse[index]) / inverse[index, index]
    return weight


def test_gptq_matches_the_textbook_and_its_order_leaves_groups_in_place():
    model, data = nn.Linear(96, 96, bias=False).eval(), correlated(96, 96, count=40)
    x = torch.cat([x for (x,) in data])
    plain, in_turn, ordered = (
        recovered(model, data, "w4", algorithms)
        for algorithms in (None, [GPTQ(activation_order=False, clip=False)], [GPTQ(clip=False)])
    )
    (scale,) = (buffer for name, buffer in plain.named_buffers() if name.endswith("scale"))
    expected = sqnr(x @ textbook_gptq(model.weight, x, scale).T, model(x))
    assert sqnr(x @ effective_weight(in_turn, 96).T, model(x)) == pytest.approx(expected, abs=0.4)
    assert sqnr(x @ effective_weight(ordered, 96).T, model(x)) > expected - 0.2
    codes = effective_weight(ordered, 96) / scale.repeat_interleave(32, 1)
    torch.testing.assert_close(codes, codes.round().clamp(-8, 7), atol=1e-3, rtol=0)


LAYERS = {
    "strided and dilated": (lambda: nn.Conv2d(16, 8, (3, 2), (2, 1), (2, 1), (1, 2)), (4, 16, 9, 8)),
    "grouped": (lambda: nn.Conv1d(16, 8, 3, padding=1, groups=2), (4, 16, 40)),
    "3-D": (lambda: nn.Conv3d(16, 4, 2), (2, 16, 5, 5, 5)),
    "transposed": (lambda: nn.ConvTranspose2d(16, 8, 3, 2, 1, 1, groups=2, dilation=(1, 2)), (4, 16, 6, 6)),
}


@pytest.mark.parametrize("kind", LAYERS)
def test_a_convolution_s_rows_are_its_patches_and_gptq_gains_from_them(kind):
    build, shape = LAYERS[kind]
    model, data, found = build().eval(), correlated(*shape, axis=1), {}

    class Energy(Algorithm):
        def fit(self, layer):
            weight = layer.as_matrices(layer.float_weight)
            found.update(layer.total(lambda rows: {"energy": (rows.inputs @ weight.mT).square().sum(1).flatten()}))

    recovered(model, data, COARSE, [Energy()])
    outputs = torch.cat([model(x).movedim(1, -1).flatten(0, -2) - model.bias for (x,) in data])
    torch.testing.assert_close(found["energy"], outputs.square().sum(0), rtol=1e-3, atol=0)
    assert gain(model, data, COARSE, ["gptq"]) > 1.5


@pytest.mark.parametrize("config", ["w3", "fp6", "w4a8-dynamic"])
def test_gptq_gains_in_any_format(config):
    assert gain(mlp(64, 64), correlated(64, 64), config, ["gptq"]) > 3


def test_gptq_lets_a_layer_make_up_for_the_one_before():
    model, data = nn.Sequential(nn.Linear(32, 64), nn.Linear(64, 8)).eval(), batches(64, 32, count=18)
    # White inputs leave the first layer nothing to gain, and the second one's rounding is next to exact.
    assert gain(model, data, pq.quantizers.X86Quantizer("w8").set_module_name("0", "w3"), ["gptq"]) > 8


def test_gptq_spends_nothing_on_padding():
    real, padding = correlated(16, 64), correlated(112, 64)
    model = Net(lambda m, x: m.layer(x)[:16], layer=nn.Linear(64, 64))
    padded = [(torch.cat([x, 2 * more]),) for (x,), (more,) in zip(real, padding, strict=True)]
    assert gain(model, padded, "w3", ["gptq"]) > gain(model.layer, real, "w3", ["gptq"]) - 2


def test_adaround_rounds_each_weight_up_or_down():
    model, data = nn.Linear(64, 64).eval(), correlated(64, 64)
    result = recovered(model, data, "w4", ["adaround"])
    (scale,) = (buffer for name, buffer in result.named_buffers() if name.endswith("scale"))
    steps = (model.weight / scale.repeat_interleave(32, 1)).clamp(-8, 7)
    assert 0.55 < (effective_weight(result, 64) / scale.repeat_interleave(32, 1) - steps).abs().max() < 1.001
    assert gain(model, data, "w4", ["adaround"]) > 4


@pytest.mark.parametrize("bias", [True, False])
def test_bias_correction_removes_each_channel_s_mean_error(bias):
    model = nn.Sequential(nn.Conv2d(8, 16, 3, padding=1, bias=bias), nn.ReLU(), nn.Conv2d(16, 8, 3, 2, bias=bias))
    data = [(x + 2,) for (x,) in batches(2, 8, 9, 9)]
    plain, corrected = (
        torch.cat([result(x) - model(x) for (x,) in data]).mean((0, 2, 3)).abs().max()
        for result in (recovered(model.eval(), data, COARSE, algorithms) for algorithms in (None, ["bias_correction"]))
    )
    assert corrected < plain / 1000


def test_bias_correction_matches_the_means_after_a_relu():
    """Weights' errors leave the means before this ReLU alone, since the inputs have none."""
    model = nn.Sequential(nn.Linear(64, 32), nn.ReLU()).eval()
    data = [(torch.cat([x, -x]),) for (x,) in batches(64, 64)]
    plain, corrected = (
        torch.cat([result(x) - model(x) for (x,) in data]).mean(0).norm()
        for result in (recovered(model, data, COARSE, algorithms) for algorithms in (None, ["bias_correction"]))
    )
    assert corrected < plain / 10


def test_clip_finds_the_scale_with_the_least_error():
    model, spec = nn.Linear(256, 8).eval(), pq.QuantizationSpec("int4", (1, -1), symmetric=True)
    model.weight.normal_()
    result = pq.quantize(model, torch.eye(256), config=pq.QuantizationConfig(weight=spec), algorithms=["clip"])
    scales = torch.linspace(0.1, 0.7, 500)[:, None, None]
    least = ((model.weight / scales).round().clamp(-8, 7) * scales - model.weight).square().sum(2).amin(0)
    torch.testing.assert_close((effective_weight(result, 256) - model.weight).square().sum(1), least, rtol=0.02, atol=0)


@pytest.mark.parametrize(("config", "share"), [("w4", 0.85), ("w3", 0.85), ("w2", 0.85), ("w4a8-dynamic", 0.999)])
def test_hqq_has_less_weight_error_than_plain_rounding_with_no_data(config, share):
    model = nn.Linear(112, 64).eval()
    model.weight.copy_(torch.distributions.StudentT(6).sample((64, 112)))
    plain, fitted = (
        effective_weight(pq.quantize(model, torch.eye(112), config=config, algorithms=each, strict=True), 112)
        for each in (None, ["hqq"])
    )
    assert (fitted - model.weight).square().sum() < share * (plain - model.weight).square().sum()
    assert (fitted - model.weight).abs().sum() < (plain - model.weight).abs().sum()


def test_hqq_fits_tables_and_recurrent_layers():
    model = Net(lambda m, x: m.lstm(m.table(x))[0], table=nn.Embedding(50, 32), lstm=nn.LSTM(32, 32))
    data, config = [(torch.randint(50, (6, 8)),) for _ in range(3)], pq.preset("w3", embedding_bits=4)
    assert gain(model, data, config, [HQQ(offsets=True)]) > 0.5


@pytest.mark.parametrize("quantizer", ["w8a8", "w4a8-dynamic", PER_TENSOR, XNNPACKQuantizer(), CUDAQuantizer("fp8")])
def test_best_gains_for_any_backend_and_config(quantizer):
    model = nn.Sequential(nn.Linear(64, 64), *with_outliers(), nn.ReLU(), nn.Linear(64, 32)).eval()
    assert gain(model, correlated(64, 64, count=12), quantizer, "best") > 1


def test_best_leaves_room_for_larger_values_than_it_has_seen():
    model = Net(lambda m, x: m.head(m.body(x).relu()), body=nn.Linear(32, 32, bias=False), head=nn.Linear(32, 8))
    sizes = [*torch.logspace(-0.5, 0, 12), 1.6, 1.6]
    assert gain(model, [(size * torch.randn(16, 32),) for size in sizes], "w8a16", "best") > 20


def test_best_is_plain_rounding_where_the_held_out_batches_say_so():
    """The last batch is held out. It lies where the others have no variance, so fitting them only harms it."""
    model, basis = nn.Linear(64, 64, bias=False).eval(), torch.linalg.qr(torch.randn(64, 64)).Q
    data = [*((torch.randn(512, 32) @ basis[:32],) for _ in range(3)), (torch.randn(512, 32) @ basis[32:],)]
    plain, best, fitted = (
        recovered(model, some, "w4", each)(*data[-1])
        for some, each in ((data, None), (data, "best"), (data[:3], ["gptq"]))
    )
    assert sqnr(fitted, model(*data[-1])) < sqnr(plain, model(*data[-1])) - 1
    assert sqnr(best, model(*data[-1])) >= sqnr(plain, model(*data[-1]))


@pytest.mark.parametrize(
    "algorithms", ["best", ["equalize", "smoothquant", "awq", "gptq", "adaround", "bias_correction"]]
)
def test_a_singular_hessian_a_dead_channel_and_a_dead_layer(algorithms):
    model = Net(lambda m, x: m.live(x) + m.dead(x), live=mlp(64, 64), dead=mlp(64, 64))
    model.live[0].bias[:8] = model.dead[0].bias[:] = -100
    model.live[0].weight[9] = 0
    data = [(torch.randn(3, 32).repeat(1, 2) * (torch.arange(64) > 0),) for _ in range(4)]  # 12 rows, of rank 32
    plain, result = (recovered(model, data, "w4a8-dynamic", each) for each in (None, algorithms))
    new = torch.randn(3, 64)  # wakes every channel
    assert sqnr(result(*data[-1]), model(*data[-1])) >= sqnr(plain(*data[-1]), model(*data[-1]))
    assert sqnr(result(new), model(new)) > sqnr(plain(new), model(new)) - 4


def test_branches_and_layers_that_are_called_twice_are_fitted():
    def branching(m, x):
        return torch.cond(x[0, 0] > 0, m.a, m.b, (x,))

    data = correlated(64, 64, count=14)
    assert gain(Net(branching, a=nn.Linear(64, 64), b=nn.Linear(64, 64)), data, "w3", ["gptq"]) > 3
    assert gain(Net(lambda m, x: m.a(x) + m.a(x.flip(1)), a=nn.Linear(64, 64)), data, "w3", ["gptq"]) > 3


def test_a_cache_shows_each_batch_its_own_contents():
    def forward(m, x):
        cached = m.cache.copy_(m.a(x))
        return m.b(x) + m.c(cached)

    model = Net(forward, cache=torch.zeros(64, 64), **{name: nn.Linear(64, 64) for name in "abc"})
    data, found = batches(64, 64), {}

    class Sums(Algorithm):
        def fit(self, layer):
            found[layer.name] = layer.total(lambda rows: {"inputs": rows.inputs.sum((0, 1))})["inputs"]

    result = recovered(model, data, "w8", [Sums()])
    assert sqnr(found["c"], sum(model.a(x).sum(0) for (x,) in data)) > 35
    assert not model.cache.any()
    assert not result.cache.any()


def test_a_recovered_model_is_delegated_whole_and_survives_saving(tmp_path):
    model, data = nn.Sequential(*mlp(64, 64, 64), *with_outliers()).eval(), correlated(16, 64)
    methods = ["equalize", "smoothquant", "gptq", "bias_correction"]
    result = pq.quantize(model, data[0], data, backend="xnnpack", algorithms=methods)
    assert not [
        op for op in pq.export_executorch(result, data[0], tmp_path / "model.pte") if "linear" in op or "mm" in op
    ]
    pq.save(result, tmp_path / "model.safetensors")
    loaded = pq.load(tmp_path / "model.safetensors")
    assert torch.equal(loaded(*data[0]), result(*data[0]))
    assert min(layer.own_sqnr for layer in pq.report(loaded, model, data[:1]).layers) > 30


def test_a_backend_that_quantizes_biases_gets_no_float_one():
    config = replace(COARSE, bias=pq.QuantizationSpec("int16", symmetric=True))
    model = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 8, bias=False)).eval()
    first, second = (
        n for n in calls(recovered(model, batches(8, 32), config, ["bias_correction"])) if name_of(n) == "linear"
    )
    assert name_of(first.args[2]) == "dequantize_per_tensor"
    assert second.args[2:] in ((), (None,))


@pytest.mark.parametrize(
    ("outputs", "config", "products"), [(512, "w8a8-dynamic", 1), (64, "w8a8-dynamic", 0), (512, "w4", 0)]
)
def test_best_adds_a_pass_only_where_the_layer_hides_it(outputs, config, products):
    norm, linear = with_outliers()[0], nn.Linear(64, outputs).eval()
    linear.weight[:, ::16] /= 40
    data = [(norm(x),) for (x,) in batches(32, 64, count=4)]
    assert op_counts(recovered(linear, data, config, "best"))["mul"] == products


@pytest.mark.parametrize("method", ["fast", "yaqa", AutoRound(steps=60)], ids=str)
@pytest.mark.parametrize("config", ["w3", "lut4a8-dynamic"])
def test_methods_for_few_bits_gain_on_any_graph(method, config):
    model = Net(lambda m, x: m.c(x + m.b(F.gelu(m.a(x)))), a=nn.Linear(64, 96), b=nn.Linear(96, 64), c=nn.Linear(64, 8))
    assert gain(model, correlated(256, 64), config, [method]) > 2
