"""Quantization-aware training, against the user's own module and against post-training quantization."""

import copy
import io
import math
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim, export

import pt2e_quant as pq
from pt2e_quant.quantizers import CUDAQuantizer, X86Quantizer, XNNPACKQuantizer
from support import Net, batches, converted, mlp, norm, op_counts, prepared, small_resnet, sqnr

pytestmark = pytest.mark.usefixtures("gradients")
Spec = pq.QuantizationSpec
# So fine that a model computes what the float one does, for as long as its ranges hold its values.
FINE_WEIGHTS = pq.QuantizationConfig(weight=Spec("int16", (1, -1), symmetric=True))
W4A4 = pq.QuantizationConfig(Spec("uint4", observer=pq.HistogramObserver), weight=Spec("int4", (1, -1), symmetric=True))


class LayerQuantizer(pq.Quantizer):
    def annotate(self, model):
        for pattern in (pq.patterns.linear(), pq.patterns.conv(), pq.patterns.conv(transposed=True)):
            for match in pattern.find(model):
                config = self.config_for(match)
                match.annotate(input=config.input_activation, weight=config.weight)


def qat(model, x, quantizer="w8a8", dynamic_shapes=None, **options):
    quantizer = X86Quantizer(quantizer) if isinstance(quantizer, str | pq.QuantizationConfig) else quantizer
    return pq.prepare_qat_pt2e(export(model, (x,), dynamic_shapes=dynamic_shapes), quantizer, **options)


def train(model, data, optimizer=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.02)
    for (x,) in data:
        optimizer.zero_grad()
        (model(x) - 1).square().mean().backward()
        optimizer.step()
    return model


def snapshot(model):
    return copy.deepcopy(model.state_dict())


def changed(model, before):
    return {name for name, tensor in model.state_dict().items() if not torch.equal(tensor, before[name])}


@torch.no_grad()
def assert_ships(model, x):
    shipped = pq.convert_pt2e(model)
    assert torch.equal(shipped(x), model.eval()(x))
    return shipped


def conv_norm_dropout():
    return nn.Sequential(
        nn.Conv2d(3, 8, 3),
        nn.BatchNorm2d(8, eps=1e-2, momentum=0.3),
        nn.ReLU(inplace=True),
        nn.Dropout2d(0.2),
        nn.BatchNorm2d(8, momentum=0.05),
        nn.Flatten(),
        nn.Linear(128, 32, bias=False),
        nn.BatchNorm1d(32, affine=False),
        nn.Dropout(0.4, inplace=True),
        nn.Linear(32, 4),
    )


def transformer():
    layer = nn.TransformerEncoderLayer(32, 2, 64, 0.2, batch_first=True)
    return nn.Sequential(nn.Embedding(50, 32), nn.Dropout(0.1), layer, nn.Linear(32, 50))


def affines_around_a_norm():
    def forward(m, x):
        return m.up_norm(m.up((m.norm(m.conv(x) * m.before + 0.5) * m.after - m.shift).relu()) / 2)

    vectors = {name: nn.Parameter(torch.rand(4, 1, 1) + 0.5) for name in ("before", "after", "shift")}
    up = nn.ConvTranspose2d(4, 6, 2, 2, groups=2)
    return Net(forward, conv=nn.Conv2d(3, 4, 3, bias=False), norm=norm(4), up=up, up_norm=norm(6), **vectors)


def computed_weights():
    def forward(m, x):
        x = torch.addmm(m.bias, x, m.matrix + m.down @ m.up).relu()
        with torch.no_grad():
            target = m.normed(x)
        return m.normed(x) * target + F.linear(x, m.normed.weight.detach()) + x.detach() * x

    shapes = {"bias": (32,), "matrix": (32, 32), "down": (32, 2), "up": (2, 32)}
    parameters = {name: nn.Parameter(torch.randn(shape) / 4) for name, shape in shapes.items()}
    return Net(forward, normed=nn.utils.parametrizations.weight_norm(nn.Linear(32, 32)), **parameters)


def recurrent():
    return Net(lambda m, x: m.head(m.gru(x)[0]), gru=nn.GRU(8, 16, 2, dropout=0.3), head=nn.Linear(16, 4))


def stochastic_depth():
    from torchvision.ops import StochasticDepth

    return Net(lambda m, x: x + m.depth(m.body(x)), body=mlp(32, 32, 32), depth=StochasticDepth(0.3, "row"))


def zero_gain():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4))
    nn.init.zeros_(model[1].weight)
    return model


MODELS = {
    conv_norm_dropout: lambda: torch.randn(8, 3, 6, 6),
    affines_around_a_norm: lambda: torch.randn(4, 3, 6, 6),
    zero_gain: lambda: torch.randn(4, 3, 6, 6),
    computed_weights: lambda: torch.randn(4, 32),
    recurrent: lambda: torch.randn(5, 3, 8),
    transformer: lambda: torch.randint(50, (3, 7)),
    stochastic_depth: lambda: torch.randn(16, 32),
}


@pytest.mark.filterwarnings("ignore:The tensor attributes")
@pytest.mark.parametrize(
    ("make", "exported_training"),
    [*((make, True) for make in MODELS), (conv_norm_dropout, False), (recurrent, False)],
)
def test_both_modes_compute_what_the_users_module_does(make, exported_training):
    model, x = make().train(exported_training), MODELS[make]()
    ours = qat(model, x, LayerQuantizer(FINE_WEIGHTS))
    for training in (True, False, True):
        results = []
        for each in (model, ours):
            torch.manual_seed(1)
            each.train(training).zero_grad()
            (y := each(x)).mul(torch.linspace(-1, 2, y.numel()).view(y.shape)).sum().backward()
            gradients = torch.cat([each.get_parameter(name).grad.flatten() for name, _ in model.named_parameters()])
            results.append([y.detach(), gradients, *(each.state_dict()[name] for name in model.state_dict())])
        assert sqnr(results[1], results[0]) > 55


@pytest.mark.parametrize(
    ("make", "quantizer", "config", "learn_scales"),
    [
        (conv_norm_dropout, XNNPACKQuantizer, "w8a8", True),
        (conv_norm_dropout, XNNPACKQuantizer, "w4a8-dynamic", True),
        (affines_around_a_norm, X86Quantizer, "w8a16", True),
        (computed_weights, X86Quantizer, "w1", False),
        (computed_weights, CUDAQuantizer, "fp8", False),
        (computed_weights, CUDAQuantizer, "fp6", True),
        (computed_weights, X86Quantizer, "w1.58a8-dynamic", False),
    ],
)
def test_the_converted_model_computes_what_was_trained(make, quantizer, config, learn_scales):
    data = [(MODELS[make](),) for _ in range(3)]
    model = train(qat(make().train(), *data[0], quantizer(config), learn_scales=learn_scales), data)
    assert_ships(model, MODELS[make]())


@pytest.mark.filterwarnings("ignore:The tensor attributes")
@pytest.mark.parametrize(
    ("make", "config"),
    [
        (small_resnet, "w8a8"),
        (conv_norm_dropout, "w8a8"),
        (affines_around_a_norm, "w8a8"),
        (recurrent, "w8a8-dynamic"),
        (transformer, "w4a8-dynamic"),
    ],
)
def test_it_lowers_to_the_kernels_of_post_training_quantization(make, config):
    model, data = make(), [(MODELS.get(make, lambda: torch.randn(4, 3, 16, 16))(),) for _ in range(2)]
    shipped = assert_ships(train(qat(model.train(), *data[0], config), data), *data[0])
    with torch.no_grad():
        lowered = pq.lower(shipped, "x86", strict=True)
        assert op_counts(lowered) == op_counts(pq.lower(converted(model.eval(), data, config), "x86"))
        assert sqnr(lowered(*data[0]), shipped(*data[0])) > 30


@pytest.mark.parametrize("config", ["w8a8", "w3a8-dynamic"])
def test_it_starts_where_calibration_ends(config):
    model, data = conv_norm_dropout().eval(), batches(8, 3, 6, 6, count=3)
    expected = converted(model, data, config)(*data[0])
    calibrated_after = pq.calibrate(qat(model, *data[0], config), data)
    calibrated_before = pq.prepare_qat_pt2e(pq.calibrate(prepared(model, data, config), data))
    for ours in (calibrated_after, calibrated_before):
        assert ours.training
        assert sqnr(ours.eval()(*data[0]).detach(), expected) > 90
        pq.freeze(ours)
        shipped = assert_ships(train(ours.train(), data), *data[0])
        assert (shipped(*data[0]) - 1).norm() < (expected - 1).norm()


def test_it_goes_on_from_a_recovery_method():
    data = batches(8, 32, count=3)
    recovered = pq.calibrate(prepared(mlp(), data, "w3"), data, algorithms=["gptq"])
    model = pq.prepare_qat_pt2e(recovered, learn_scales=True)
    assert torch.equal(model(*data[0]), pq.convert_pt2e(recovered)(*data[0]))
    before = snapshot(model)
    assert_ships(train(model, data), *data[0])
    assert len(changed(model, before)) == 6  # two weights, biases and scales


def test_gradients_pass_straight_through_the_rounding():
    layer, x = nn.Linear(64, 8), torch.randn(5, 64, requires_grad=True)
    model = qat(layer, x, pq.QuantizationConfig(Spec("int4"), weight=Spec("int3", (1, 32), symmetric=True)))
    model(x.detach() / 2)
    pq.freeze(model)
    model(x).sum().backward()
    reference_x, seen = x.detach().requires_grad_(), pq.quantize_tensor(x / 2, "int4")
    rounded_x = torch.fake_quantize_per_tensor_affine(
        reference_x, seen.q_scale().item(), seen.q_zero_point().item(), -8, 7
    )
    weight = pq.quantize_tensor(layer.weight, "int3", (1, 32), symmetric=True).dequantize().requires_grad_()
    F.linear(rounded_x, weight).sum().backward()
    assert (x.grad == 0).any()
    assert sqnr((x.grad, model.weight.grad), (reference_x.grad, weight.grad)) > 100


def test_learned_scales_have_the_gradient_of_lsq():
    layer, x = nn.Linear(16, 8), torch.randn(5, 16)
    model = qat(layer, x, pq.QuantizationConfig(weight=W4A4.weight), learn_scales=True)
    model.weight_observer.log_scale.data.fill_(-0.3)
    model(x).square().sum().backward()
    scale = (pq.quantize_tensor(layer.weight, "int4", (1, -1), symmetric=True).q_scale() * math.exp(-0.3)).flatten()
    scale.requires_grad_()
    weight = torch._fake_quantize_learnable_per_channel_affine(layer.weight, scale, torch.zeros(8), 0, -8, 7)
    F.linear(x, weight, layer.bias).square().sum().backward()
    assert sqnr((model.weight_observer.log_scale.grad, model.weight.grad), (scale.grad * scale, layer.weight.grad)) > 90


@pytest.mark.parametrize(
    ("config", "learn_scales"), [("w2", False), (W4A4, True), ("w1.58a8-dynamic", False)], ids=["w2", "w4a4", "ternary"]
)
def test_training_wins_back_what_rounding_lost(config, learn_scales):
    teacher, x = mlp(32, 64, 4), torch.randn(256, 32) @ torch.randn(32, 32).mul(torch.logspace(0, -2, 32)[:, None])
    model = pq.calibrate(qat(teacher, x, config, learn_scales=learn_scales), [x])
    target, optimizer = teacher(x).detach(), torch.optim.Adam(model.parameters(), 1e-3)
    before = sqnr(pq.convert_pt2e(model)(x), target)
    pq.freeze(model)
    for _ in range(80):
        optimizer.zero_grad()
        F.mse_loss(model(x), target).backward()
        optimizer.step()
    assert sqnr(pq.convert_pt2e(model)(x), target) > before + (2 if config is W4A4 else 4)


def test_parameters_keep_their_names_and_the_users_model_its_values():
    model = Net(lambda m, x: m.head(m.body(m.table(x))), table=nn.Embedding(9, 32), unused=nn.Linear(2, 2))
    model.body, model.head = nn.Sequential(nn.Linear(32, 32), nn.BatchNorm1d(32)), nn.Linear(32, 9)
    model.head.weight, model.head.bias.requires_grad = model.table.weight, False
    data, before = [(torch.randint(9, (6,)),) for _ in range(2)], snapshot(model)
    ours = qat(model.train(), *data[0])
    assert [(n, p.requires_grad) for n, p in ours.named_parameters()] == [
        (n, p.requires_grad) for n, p in model.named_parameters()
    ]
    shipped = pq.convert_pt2e(train(ours, data))
    expected = shipped(*data[0])
    train(ours, data)
    assert torch.equal(shipped(*data[0]), expected)
    assert not changed(model, before)
    assert ours.head.weight is ours.table.weight
    assert not model.load_state_dict(ours.state_dict(), strict=False).missing_keys
    assert changed(model, before) == before.keys() - {"unused.weight", "unused.bias", "head.bias"}


def test_a_float_checkpoint_loads_and_gets_its_own_scales():
    x, trained = torch.randn(4, 32), mlp()
    ours = qat(mlp(), x, "w2")
    ours.load_state_dict(trained.state_dict())
    assert torch.equal(ours(x), converted(trained, [(x,)], "w2")(x))
    with pytest.raises(RuntimeError, match='Missing key.*"0.bias"'):
        ours.load_state_dict({name: each for name, each in trained.state_dict().items() if name != "0.bias"})


@pytest.mark.parametrize("frozen", [False, True])
def test_a_resumed_run_matches_an_unbroken_one(frozen):
    def start():
        model = qat(conv_norm_dropout(), *data[0], learn_scales=True)
        return model, torch.optim.Adam(model.parameters())

    data, file = batches(8, 3, 6, 6, count=6), io.BytesIO()
    unbroken, optimizer = start()
    pq.freeze(train(unbroken, data[:3], optimizer), observers=frozen, batch_norm=frozen)
    torch.save([unbroken.state_dict(), optimizer.state_dict(), torch.get_rng_state()], file)
    train(unbroken, data[3:], optimizer)
    resumed, optimizer = start()
    file.seek(0)
    for load, state in zip(
        (resumed.load_state_dict, optimizer.load_state_dict, torch.set_rng_state), torch.load(file), strict=True
    ):
        load(state)
    assert not changed(train(resumed, data[3:], optimizer), unbroken.state_dict())


@pytest.mark.parametrize(("observers", "batch_norm"), [(True, False), (False, True)])
def test_freezing(observers, batch_norm):
    data = batches(4, 3, 16, 16, count=2)
    model = train(qat(small_resnet(), *data[0]), data)
    expected = model.eval()(*data[0])
    pq.freeze(model, observers=observers, batch_norm=batch_norm)
    assert torch.equal(model(*data[0]), expected)
    before = snapshot(model)
    kinds = {name.rpartition(".")[2] for name in changed(train(model.train(), data), before)}
    assert ("scale" in kinds, "running_var" in kinds, "weight" in kinds) == (not observers, not batch_norm, True)


def test_a_copy_trains_on_its_own():
    data = batches(4, 3, 16, 16, count=2)
    model = train(qat(small_resnet(), *data[0]), data)
    before = snapshot(model)
    assert_ships(train(copy.deepcopy(model), data), *data[0])
    model.eval()(*data[0])
    assert not changed(model, before)


def test_tensors_that_share_scales_all_fit():
    model = Net(lambda m, x: m.layer(torch.cat([x, x * 100], 1)), layer=nn.Linear(16, 4))
    x = torch.randn(8, 8)
    ours = qat(model, x, XNNPACKQuantizer(), learn_scales=True)
    for _ in range(30):
        ours(x).sum().backward()
    assert sqnr(pq.convert_pt2e(ours)(x), model(x).detach()) > 30


@pytest.mark.parametrize(("poison", "step"), [(math.nan, 0), (math.nan, 2), (math.inf, 2)])
def test_a_batch_that_is_not_finite_leaves_no_trace(poison, step):
    data = batches(4, 3, 16, 16, count=3)
    poisoned = copy.deepcopy(clean := qat(small_resnet(), *data[0]))
    for index, (x,) in enumerate(data):
        if index == step:
            poisoned(torch.full_like(x, poison))
        for model in (clean, poisoned):
            model(x)
    # The first layer's rounding saturates an infinity, so the layers after it see a finite batch.
    assert math.isinf(poison) or not changed(poisoned, clean.state_dict())
    assert all(tensor.isfinite().all() for tensor in poisoned.state_dict().values())


def test_a_loss_that_is_not_finite_spares_learned_scales():
    x = torch.randn(4, 32)
    model = qat(mlp(), x, learn_scales=True)
    (model(x).sum() * math.nan).backward()
    assert {name.endswith("log_scale") for name, each in model.named_parameters() if each.grad.isnan().any()} == {False}


def test_a_buffer_that_training_writes_to_ships_as_it_is():
    model = Net(lambda m, x: m.layers(x - m.mean.lerp_(x.mean(0), 0.5)), mean=torch.zeros(32))
    model.layers, data = nn.Sequential(nn.Dropout(), mlp()), batches(4, 32, count=2)
    with pytest.warns(UserWarning, match="will write to 'mean'"):
        ours = qat(model.train(), *data[0])
    assert_ships(train(ours, data), *data[0])


def test_autocast_and_short_batches():
    sizes = ({0: Dim("batch")},)
    model = qat(conv_norm_dropout(), torch.randn(8, 3, 6, 6), dynamic_shapes=sizes, learn_scales=True)
    with torch.autocast("cpu"):
        train(model, [(torch.randn(8, 3, 6, 6),), (torch.randn(3, 3, 6, 6).bfloat16(),)])
        assert model(torch.randn(2, 3, 6, 6)).dtype == torch.bfloat16
    assert all(p.grad.dtype == torch.float32 and p.grad.isfinite().all() for p in model.parameters())
    assert_ships(model, torch.randn(1, 3, 6, 6))
    with pytest.raises(pq.QuantizationError, match="export with dynamic_shapes"):
        qat(mlp(), torch.randn(8, 32))(torch.randn(3, 32))


def test_it_compiles_as_one_graph():
    """This backend splits the forward from the backward pass as Inductor does, and builds no C++."""
    model = nn.Sequential(nn.Conv1d(4, 32, 1), nn.BatchNorm1d(32), nn.Flatten(), nn.Linear(64, 4))
    data = [(x * 4**index,) for index, (x,) in enumerate(batches(8, 4, 2, count=3))]
    quantizer = X86Quantizer(W4A4).set_module_name("3", "w4a8-dynamic")
    eager, ours = (qat(model, *data[0], quantizer, learn_scales=True) for _ in range(2))
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager_decomp_partition")
    for each in (eager, compiled):
        train(each, data)
    assert sqnr(ours.state_dict(), eager.state_dict()) > 70
    assert torch.equal(pq.convert_pt2e(compiled)(*data[0]), assert_ships(ours, *data[0])(*data[0]))


def test_fixed_and_derived_specs():
    class Strict(pq.Quantizer):
        def annotate(self, model):
            for match in pq.patterns.linear().find(model):
                bias = pq.DerivedQuantizationSpec("int32", [match.input_edge, match.weight_edge], pq.product_of_scales)
                output = pq.FixedQParamsQuantizationSpec("int16", 2.0**-12)
                match.annotate(input=W4A4.input_activation, weight=W4A4.weight, bias=bias, output=output)

    data = batches(4, 32, count=3)
    model = train(qat(mlp(), *data[0], Strict(), learn_scales=True), data)
    steps = assert_ships(model, *data[0])(*data[0]) * 2**12
    assert torch.equal(steps, steps.round())


def test_a_quantizer_written_for_torchao():
    theirs = pytest.importorskip("executorch.backends.xnnpack.quantizer.xnnpack_quantizer")
    config = theirs.get_symmetric_quantization_config(is_per_channel=True, is_qat=True)
    model, data = small_resnet(), batches(4, 3, 16, 16, count=3)
    ours = train(qat(model.train(), *data[0], theirs.XNNPACKQuantizer().set_global(config)), data)
    counts = op_counts(assert_ships(ours, *data[0]))
    assert (counts["dequantize_per_channel"], counts["batch_norm"]) == (6, 0)


@pytest.mark.parametrize(
    ("make", "x", "message"),
    [
        (lambda: transformer().eval(), torch.zeros(2, 3).long(), "dropout in '2.self_attn'.*model.train()"),
        (lambda: Net(lambda m, x: m.a(m.drop_path(x)), a=nn.Sequential(mlp(), nn.Dropout()), drop_path=nn.Identity()),
         torch.zeros(2, 32), "stochastic depth in 'drop_path'"),
        (lambda: Net(lambda m, x: m.a(x + torch.randn_like(x)), a=nn.Sequential(mlp(), nn.Dropout())).train(),
         torch.zeros(2, 32), "Random numbers are drawn in eval mode too"),
    ],
)  # fmt: skip
def test_it_says_what_export_has_lost(make, x, message):
    with pytest.warns(UserWarning, match=message):
        qat(make(), x)


def test_a_complete_export_gets_no_warning():
    programs = [export(transformer(), (torch.zeros(2, 3).long(),)), export(small_resnet(), (torch.zeros(2, 3, 8, 8),))]
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        for program in programs:
            pq.prepare_qat_pt2e(program, X86Quantizer())


def test_statistics_without_a_momentum_are_averages():
    model, data = nn.Sequential(nn.Linear(32, 8), nn.BatchNorm1d(8, momentum=None)), batches(8, 32, count=3)
    with pytest.warns(UserWarning, match="momentum=None"):
        ours = qat(model.eval(), *data[0], LayerQuantizer(FINE_WEIGHTS))
    for (x,) in data:
        model.train()(x), ours(x)
    assert sqnr(ours.get_buffer("1.running_var"), model[1].running_var) > 70


def test_what_cannot_be_trained_is_refused_by_name():
    x, sizes = torch.randn(4, 32), ({0: Dim("batch")},)
    branching = Net(lambda m, x: torch.cond(x.sum() > 0, m.a, m.b, (x,)), a=mlp(), b=mlp())
    broken = mlp()
    broken[2].weight.data[0, 0] = math.nan
    decomposed = export(conv_norm_dropout(), (torch.randn(2, 3, 6, 6),)).run_decompositions({})
    per_row = LayerQuantizer(pq.QuantizationConfig(Spec("int8", (1, -1)), weight=W4A4.weight))
    for attempt, message in [
        (
            lambda: pq.prepare_qat_pt2e(converted(mlp(), [(x,)]), X86Quantizer()),
            "weight of '0'.*already stored as codes",
        ),
        (lambda: qat(pq.quantize_weights(mlp(), "w4"), x), "weight of '0'.*already stored as codes"),
        (lambda: qat(mlp(), x, per_row, sizes), "input of '0'.*cannot be trained"),
        (lambda: qat(branching, x), "'cond'.*control flow"),
        (lambda: qat(broken, x), "weight of '2'.*NaN"),
        (lambda: pq.prepare_qat_pt2e(decomposed, X86Quantizer()), "'1'.*before run_decompositions"),
        (lambda: pq.prepare_qat_pt2e(mlp(), X86Quantizer()), "Export the model first"),
        (lambda: pq.prepare_qat_pt2e(qat(mlp(), x), X86Quantizer()), "already prepared"),
        (lambda: pq.convert_pt2e(qat(mlp(), x)), "No calibration data has reached the input of '0'"),
        (lambda: pq.freeze(qat(mlp(), x)), "No data has reached '0'"),
        (lambda: pq.freeze(mlp()), "result of prepare_qat_pt2e"),
    ]:
        with pytest.raises(pq.QuantizationError, match=message):
            attempt()
