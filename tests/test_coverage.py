"""Whatever op reads a float constant, the report has one row for it, and strict=True refuses it."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import pt2e_quant as pq
from pt2e_quant.quantizers import X86Quantizer
from support import Net, mlp, tiny_decoder

X = torch.randn(4, 6, 32, generator=torch.Generator().manual_seed(0))
ROWS = 4 * 6
UNLOWERED = pq.Backend(X86Quantizer)


@torch.library.custom_op("coverage_tests::project", mutates_args=())
def project(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    return F.linear(x, weight.reshape(-1, 32), bias)


project.register_fake(lambda x, weight, bias: x.new_empty(*x.shape[:-1], len(bias)))


def ids(x):
    return x.argmax(-1)


def distances(x, w):
    """As much work as `x @ w`, in an op that is no layer."""
    return torch.cdist(x, w.mT)


def after_writing(x, w):
    w.mul_(0.5)
    return F.linear(x, w)


def before_updating(x, w):
    y = x @ w
    w.copy_(w + x.mean())
    return y


def through_scratch(x, w):
    scratch = torch.zeros(4, 32, 16)
    scratch[:, :, :8] = w
    return x @ scratch


def in_a_loop(x, w):
    start = (torch.tensor(0), torch.ones(4, 6, 32))
    return x + torch.while_loop(lambda step, h: step < 2, lambda step, h: (step + 1, distances(h, w) + x), start)[1]


# By name: the op, its constant's shape, and its multiply-adds.
READERS = {
    "addbmm": (lambda x, w: torch.addbmm(x[0, :, :8], x, w), (4, 32, 8), ROWS * 32 * 8),
    "bilinear": (lambda x, w: F.bilinear(x, x, w), (3, 32, 32), ROWS * 3 * 32 * 32),
    "vecdot": (torch.linalg.vecdot, (32,), ROWS * 32),
    "distances": (torch.cdist, (9, 32), ROWS * 32 * 9),
    "broadcast": (lambda x, w: (x[..., None] * w).sum(-2), (32, 8), ROWS * 32 * 8),
    "elementwise": (torch.mul, (6, 32), ROWS * 32),
    "custom": (lambda x, w: project(x, w, torch.ones(8)), (8, 32), ROWS * 32 * 8),
    "custom_flat": (lambda x, w: project(x, w, torch.ones(8)), (256,), ROWS * 32 * 8),
    "keys": (lambda x, w: F.scaled_dot_product_attention(x, w, w), (4, 9, 32), 2 * ROWS * 9 * 32),
    "prefix": (lambda x, w: x @ torch.cat([w, x], 1).mT, (4, 9, 32), ROWS * 32 * 15),
    "views": (lambda x, w: torch.cdist(x, w.view(4, 8, 32).half().type_as(x) * 2), (1024,), ROWS * 32 * 8),
    "twice": (lambda x, w: torch.cdist(distances(x, w), w), (4, 32, 8), 2 * ROWS * 32 * 8),
    "as_an_image": (lambda x, w: F.conv1d(w, x), (1, 6, 40), 4 * 9 * 6 * 32),
    "written": (after_writing, (8, 32), ROWS * 32 * 8),
    "updated": (before_updating, (32, 8), ROWS * 32 * 8),
    "adapted": (lambda x, w: F.linear(x, w + x.mean((0, 1))), (8, 32), ROWS * 32 * 8),
    "copied": (through_scratch, (4, 32, 8), ROWS * 32 * 16),
    "branch": (
        lambda x, w: torch.cond(x.sum() > 0, lambda: distances(x, w), lambda: x[..., :8] + 1),
        (4, 32, 8),
        ROWS * 32 * 8,
    ),
    "loop": (in_a_loop, (4, 32, 32), ROWS * 32 * 32),
    "index": (lambda x, w: w[ids(x)], (32, 8), 0),
    "index_into_a_slice": (lambda x, w: (y := x + 1, y[..., :8].copy_(w[ids(x)]))[0], (32, 8), 0),
    "index_a_vector": (lambda x, w: w[ids(x)], (32,), 0),
    "index_select": (lambda x, w: w.index_select(1, ids(x)[0]), (8, 32), 0),
    "gather": (lambda x, w: w.gather(0, ids(x)), (32, 6), 0),
    "index_and_multiply": (lambda x, w: (w[ids(x) % 4], distances(x, w)), (4, 32, 8), ROWS * 32 * 8),
}


def every_reader():
    def forward(m, x):
        x = m.first(x)
        return [reader(x, getattr(m, f"w_{name}")) for name, (reader, _, _) in READERS.items()]

    weights = {f"w_{name}": nn.Parameter(torch.randn(shape) / 8) for name, (_, shape, _) in READERS.items()}
    weights |= {name: weights[name].data for name in ("w_written", "w_updated")}  # as buffers
    return Net(forward, first=nn.Linear(32, 32), **weights)


@pytest.mark.parametrize("backend", ["x86", UNLOWERED], ids=["lowered", "converted"])
def test_every_constant_has_one_row_with_its_bytes_and_its_work(backend):
    model = every_reader()
    report = pq.report(pq.quantize(model, X, config="w8a8-dynamic", backend=backend), model, [X])
    first, *others = sorted(report.layers, key=lambda layer: layer.name)
    found = [(layer.name, layer.bytes, layer.multiply_adds) for layer in others]
    assert found == sorted((f"w_{name}", getattr(model, f"w_{name}").nbytes, READERS[name][2]) for name in READERS)
    assert first.reason is None
    assert all(layer.reason and layer.weights == "float32" for layer in others)
    assert report.integer_share == pytest.approx(ROWS * 1024 / (ROWS * 1024 + sum(r[2] for r in READERS.values())))
    assert report.sqnr > 10


@pytest.mark.parametrize("backend", ["x86", "xnnpack"])
def test_strict_names_each_constant_in_float(backend):
    def forward(m, x):
        return distances(m.first(x), m.stack), m.table[ids(x)]

    parts = {"stack": nn.Parameter(torch.randn(4, 32, 8)), "table": torch.randn(32, 8)}
    with pytest.raises(pq.QuantizationError, match=r"(?s)'stack' \(cdist\).*'table' \(index\)"):
        pq.quantize(
            Net(forward, first=nn.Linear(32, 32), **parts), X, config="w8a8-dynamic", backend=backend, strict=True
        )


def test_a_constant_factor_is_quantized_only_if_its_codes_are_what_is_stored(tmp_path):
    parts = {"codes": nn.Parameter(torch.randn(4, 8, 32)), "floats": nn.Parameter(torch.randn(4, 8, 32))}
    model = Net(lambda m, x: F.scaled_dot_product_attention(x, m.floats.flip(1), m.codes), **parts)
    converted = pq.quantize(model, X, [X], backend=UNLOWERED)
    pq.save(converted, tmp_path / "model.safetensors")
    for result in (pq.load(tmp_path / "model.safetensors"), pq.lower(converted, "x86")):
        floats, codes = pq.report(result).layers
        assert (codes.name, codes.bytes, codes.reason, codes.in_integers) == ("codes", 1024 + 5, None, True)
        assert (floats.name, floats.bytes) == ("floats", 4096)
        assert "rounded on every call" in floats.reason


def test_scales_shifts_masks_and_caches_pass_strict():
    def forward(m, x, positions):
        x = m.norm(m.first(x + m.positions)) * m.gain + m.bias_table[m.distances]
        query = x * m.cos[positions] + x.flip(-1) * m.sin[:6]
        m.cache.index_copy_(1, positions, query)
        return F.scaled_dot_product_attention(query, m.cache, m.cache, m.mask[positions])

    learned = {"positions": (6, 32), "gain": (32,), "bias_table": (11, 32)}
    fixed = {"cos": (9, 32), "sin": (9, 32), "cache": (4, 9, 32), "mask": (9, 9)}
    model = Net(
        forward,
        first=nn.Linear(32, 32),
        norm=nn.LayerNorm((6, 32)),
        distances=torch.arange(6),
        **{name: nn.Parameter(torch.randn(shape)) for name, shape in learned.items()},
        **{name: torch.randn(shape) for name, shape in fixed.items()},
    )
    report = pq.report(pq.quantize(model, (X, torch.arange(6)), config="w8", strict=True))
    in_float = {layer.name: layer.bytes for layer in report.layers if layer.reason and layer.weights}
    assert in_float == {"norm": 6 * 32 * 4, "cos": 9 * 32 * 4, "sin": 9 * 32 * 4, "mask": 9 * 9 * 4}


def test_the_biases_of_experts_have_a_row_and_pass_strict():
    def forward(m, x, experts):
        return (m.stack[experts] @ x[..., None]).squeeze(-1).add_(m.biases[experts])

    model = Net(forward, stack=nn.Parameter(torch.randn(3, 8, 32)), biases=nn.Parameter(torch.randn(3, 8)))
    layers = pq.report(pq.quantize(model, (X[0], torch.arange(6) % 3), config="w8", strict=True)).layers
    assert [(layer.name, layer.bytes) for layer in layers if layer.reason] == [("biases", 3 * 8 * 4)]


def test_a_llama_has_a_row_for_each_matrix_and_passes_strict():
    model = tiny_decoder("llama")
    layers = pq.report(pq.quantize(model, torch.randint(99, (2, 5)), config="w8a8-dynamic", strict=True)).layers
    matrices = {name.removesuffix(".weight"): p for name, p in model.named_parameters() if p.dim() == 2}
    assert sorted((layer.name, layer.bytes, layer.reason) for layer in layers if layer.weights) == sorted(
        (name, p.numel() + 4 * len(p), None) for name, p in matrices.items()
    )


def test_shared_weights_are_counted_once():
    model = Net(
        lambda m, x: m.head(m.body(m.body(m.table(x)))),
        table=nn.Embedding(50, 32),
        body=nn.Linear(32, 32),
        head=nn.Linear(32, 50, bias=False),
    )
    model.head.weight, tokens = model.table.weight, torch.arange(6)
    layers = pq.report(pq.quantize(model, tokens, config="w8a8-dynamic"), model, [tokens]).layers
    assert [(layer.name, layer.bytes, layer.multiply_adds, layer.reason, layer.remark) for layer in layers] == [
        ("table", 50 * 36, 0, None, None),
        ("body", 32 * 36, 2 * 6 * 32 * 32, None, None),
        ("head", 0, 6 * 32 * 50, None, "tied to table"),
    ]
    with pytest.raises(pq.QuantizationError, match="'table'.*its config is None"):
        pq.quantize(model, tokens, config=X86Quantizer("w8").set_module_name("table", None), strict=True)


def test_rounded_activations_that_a_kernel_multiplies_as_floats_are_not_integers():
    config = pq.QuantizationConfig(pq.preset("w8a8").input_activation, weight=pq.preset("w4").weight)
    report = pq.report(pq.quantize(mlp(), X, [X], config=X86Quantizer().set_module_name("2", config)))
    assert [layer.kernel.rpartition(".")[2] for layer in report.layers] == ["int8_linear", "grouped_linear"]
    assert report.integer_share == pytest.approx(32 * 64 / (32 * 64 + 64 * 16))


def test_quantize_weights_names_what_it_leaves_and_report_takes_its_result():
    model = Net(
        lambda m, x: m.head(m.table(x) + m.renormed(x)) @ m.stack,
        table=nn.Embedding(32, 32),
        renormed=nn.Embedding(32, 32, max_norm=100),
        head=nn.Linear(32, 32),
        stack=nn.Parameter(torch.randn(6, 32, 32)),
    )
    model.head.weight, tokens = model.table.weight, torch.arange(6)
    with pytest.warns(UserWarning, match=r"87\.5% of .*: stack, renormed\.weight\.$") as caught:
        small = pq.quantize_weights(model, "w8a8-dynamic")
    assert caught[0].filename == __file__
    report = pq.report(small, model, [tokens])
    rows = {layer.name: layer for layer in report.layers}
    assert {name: (layer.bytes, layer.reason is None) for name, layer in rows.items()} == {
        "stack": (6 * 4096, False),
        "table": (small.table.weight.nbytes, True),
        "renormed": (4096, False),
        "head": (0, True),
    }
    assert report.integer_share == pytest.approx(1 / 7)
    noise = (small(tokens) - model(tokens)).norm() / model(tokens).norm()
    assert report.sqnr == pytest.approx(float(-20 * noise.log10()), abs=1e-3)
    assert all(35 < rows[name].own_sqnr < 55 for name in ("table", "head"))
    assert "does not take this kind" in str(report)


@pytest.mark.filterwarnings("error")
def test_quantize_weights_is_silent_about_biases_and_norms():
    small = pq.quantize_weights(nn.Sequential(mlp(), nn.LayerNorm(16)), "w4")
    assert [(layer.name, layer.weights, layer.reason) for layer in pq.report(small).layers] == [
        (name, "int4 in groups of 32", None) for name in ("0.0", "0.2")
    ]
