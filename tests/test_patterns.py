"""Patterns that are written as torch code: what they match, and a backend that is built on one."""

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import pt2e_quant as pq
from pt2e_quant.patterns import QUANTIZE, RELU, either, subgraph
from pt2e_quant.quantizers import X86Quantizer
from support import Net, batches, calls, converted, name_of, op_counts, sqnr

ANY_LENGTH = [({1: torch.export.Dim.AUTO},)]
BYTES, WEIGHTS = pq.QuantizationSpec("uint8"), pq.QuantizationSpec("int8", block=(1, -1), symmetric=True)


def found(code, forward):
    """Return what each match captured, with nodes by their names."""
    captures = []

    class Finder(pq.Quantizer):
        def annotate(self, model):
            for match in subgraph(code).find(model):
                captures.append(tuple(getattr(each, "name", each) for each in match.captured.values()))
                match.annotate()
            next(pq.patterns.linear().find(model)).annotate(weight=WEIGHTS)

    model = Net(lambda m, x: (forward(x.sin(), x.cos()), m.layer(x)), layer=nn.Linear(8, 8))
    pq.prepare_pt2e(torch.export.export(model, (torch.randn(2, 5, 8),), dynamic_shapes=ANY_LENGTH), Finder())
    return captures


def norm(x, factor: Tensor, epsilon: float):
    y = x * torch.rsqrt(either(x.pow(2), x * x).mean(-1, keepdim=True) + epsilon)
    return either(y * factor, y)


def root(x, axis=-1, power=2, **options):
    return torch.add((x**power).mean(axis, True), 0.5, **options).rsqrt()


def swap(x, half):
    return torch.cat([-x[..., half:], x[..., :half]], dim=-1)


def written(a, b):
    scale = root(a)
    a[0] = 0
    return a * scale


MATCHES = {
    "commuted": (norm, lambda a, b: b * (root(a, axis=2) * a), [("sin", "cos", 0.5)]),
    "no factor": (norm, lambda a, b: a * (1e-3 + (a * a).mean([-1], True)).rsqrt(), [("sin", None, 1e-3)]),
    "a number is no tensor": (norm, lambda a, b: a * root(a) * 3, [("sin", None, 0.5)]),
    "casts": (norm, lambda a, b: ((h := a.half()).float() * root(h.float())).half() * b, [("to", "cos", 0.5)]),
    "a rounded input": (norm, lambda a, b: a * root(a.half()), []),
    "a rounded option": (lambda x: either(-x, x).exp(), lambda a, b: a.half().exp(), [("to",)]),
    "another input": (norm, lambda a, b: b * root(a), []),
    "another axis": (norm, lambda a, b: a * root(a, axis=1), []),
    "another constant": (norm, lambda a, b: a * root(a, power=4), []),
    "another default": (norm, lambda a, b: a * root(a, alpha=2), []),
    "read outside": (norm, lambda a, b: (a * (scale := root(a)), scale), []),
    "a shorter match": (norm, lambda a, b: ((y := a * root(a)) * b, y), [("sin", None, 0.5)]),
    "a write": (norm, written, []),
    "slices": (swap, lambda a, b: torch.cat([-a[:, :, -4:], a[:, :, :4]], 2), [("sin", 4)]),
    "chunks": (swap, lambda a, b: torch.concat([-(parts := a.chunk(2, -1))[1], parts[0]], -1), [("sin", 4)]),
    "uneven slices": (swap, lambda a, b: torch.cat([-a[..., 5:], a[..., :3]], -1), []),
    "a step": (lambda x, y: 1 - RELU(x) / y, lambda a, b: 1 - a.clamp(0, 6) / b, [("sin", "cos")]),
    "no commuting": (lambda x, y: RELU(x) / y, lambda a, b: b / a.relu(), []),
    "a dynamic size": (
        lambda x, size: F.softmax(x.view(size, 16), dim=-1)[:, None],
        lambda a, b: a.reshape(b.shape[1], 16).softmax(1).unsqueeze(1),
        [("sin", "sym_size_int")],
    ),
}


@pytest.mark.parametrize(("code", "forward", "expected"), MATCHES.values(), ids=MATCHES)
def test_what_matches(code, forward, expected):
    unnumbered = [
        tuple(each.rstrip("_0123456789") if isinstance(each, str) else each for each in captured)
        for captured in found(code, forward)
    ]
    assert unnumbered == expected


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        (lambda x: x.view(x.shape[0], -1), "shape"),
        (lambda x: x / x.size(-1), "size"),
        (lambda x: x.rsqurt(), "rsqurt"),
        (lambda x: x[0], "int"),
        (lambda x: x.sum(axis=1), "`sum` has no `axis`"),
        (lambda x: F.max_pool2d(x, 2), "`max_pool2d` has no `return_indices`"),
        (lambda x, y: F.mse_loss(x, y), "`mse_loss` has no `size_average`"),
        (lambda x, table: F.embedding(x, table, max_norm=1.0), "`embedding` has no `max_norm`"),
        (lambda x: x.float(), "result of one op"),
        (lambda x: (x.sin(), x.cos()), "result of one op"),
    ],
)
def test_code_that_is_no_pattern(code, cause):
    with pytest.raises(pq.QuantizationError, match=f"is no pattern: [^.]*{cause}.*take each size as a parameter"):
        subgraph(code)


@pytest.mark.parametrize(
    ("code", "operands", "captured"),
    [
        (
            lambda x, mean, variance, gain: F.batch_norm(x, mean, variance, gain),
            lambda a, b: (a.mT, b.sum((0, 1)), b.mean((0, 1)), b.amax((0, 1))),
            ("sum_1", "mean", "amax"),
        ),
        (
            lambda x, mean, variance, gain: F.instance_norm(x, mean, variance, gain, use_input_stats=False),
            lambda a, b: (a.mT, b.sum((0, 1)), b.mean((0, 1)), b.amax((0, 1))),
            ("sum_1", "mean", "amax"),
        ),
        (lambda rows, table: F.embedding(rows, table), lambda a, b: (a.argmax(0), b.sum(0)), ("argmax", "sum_1")),
        (lambda rows, table: F.embedding(rows, table, 1), lambda a, b: (a.argmax(0), b.sum(0)), ("argmax", "sum_1")),
        (lambda x, y: torch.einsum("bti,btj->bij", x, y), lambda a, b: (a, b), ("sin", "cos")),
    ],
)
def test_functions_whose_arguments_differ_from_their_ops(code, operands, captured):
    (match,) = found(code, lambda a, b: code(*operands(a, b)))
    assert match[-len(captured) :] == captured


def gated_unit(x, gate, up):
    return F.silu(F.linear(x, gate)) * F.linear(x, up)


@torch.library.custom_op("author::gated_unit", mutates_args=())
def authors_gated_unit(codes: Tensor, zero_point: int, weights: Tensor, scales: Tensor) -> Tensor:
    gate, up = (((codes.long() - zero_point) @ weights.long().T) * scales).chunk(2, -1)
    return gate * gate.sigmoid() * up


authors_gated_unit.register_fake(lambda codes, _, weights, scales: scales.new_empty(len(codes), len(weights) // 2))


def lower_gated_unit(match, build):
    x, gate, up = (match.quantized(match[name]) for name in ("x", "gate", "up"))
    weights = build.constant(torch.cat([gate.int_repr(), up.int_repr()]))
    scales = build.constant(x.scale * torch.cat([gate.scale, up.scale]))
    y = build.call(torch.ops.author.gated_unit.default, x.codes, x.zero_point, weights, scales)
    return build.call(match.output.target, y, *match.output.args[1:]) if match.follower(QUANTIZE) else y


def check_width(match):
    return "it is too narrow" if len(match["up"].meta["val"]) < 16 else None


def gated_backend(annotating=lambda match: None, lowering=lambda match: None):
    class GatedQuantizer(pq.Quantizer):
        def annotate(self, model):
            for match in subgraph(gated_unit, check=annotating).find(model):
                match.annotate(input=BYTES, weight=WEIGHTS)

    return pq.Backend(GatedQuantizer, [pq.Rule(subgraph(gated_unit, QUANTIZE), lower_gated_unit, lowering)])


def two_gated_units():
    def forward(m, x):
        x = m.b(x) * F.silu(m.a(x))
        return F.silu(m.c(x)) * m.d(x)

    widths = {"a": 16, "b": 16, "c": 8, "d": 8}
    return Net(forward, **{name: nn.Linear(16, width, bias=False) for name, width in widths.items()})


def test_a_backend_annotates_and_lowers_a_subgraph():
    model, data, backend = two_gated_units(), batches(32, 16), gated_backend()
    reference = converted(model, data, backend.new_quantizer())
    lowered = pq.lower(reference, backend, strict=True)
    assert op_counts(lowered) == {"gated_unit": 2, "quantize_per_tensor": 2}
    assert sqnr(lowered(*data[0]), reference(*data[0])) > 50
    report = pq.report(lowered, model, data)
    assert {layer.name for layer in report.layers if "author.gated_unit" in layer.kernel} == set("abcd")
    assert report.integer_share == 1
    assert all(25 < layer.accumulated_sqnr < 60 for layer in report.layers)


@pytest.mark.parametrize(
    ("step", "reason"), [("annotating", "the backend cannot quantize it"), ("lowering", "no kernel takes it")]
)
def test_the_report_gives_a_checks_reason_for_each_layer(step, reason):
    data = batches(32, 16)
    lowered = pq.quantize(two_gated_units(), data[0], data, backend=gated_backend(**{step: check_width}))
    reasons = {layer.name: layer.reason for layer in pq.report(lowered).layers}
    assert reasons == dict.fromkeys("ab") | dict.fromkeys("cd", f"{reason}: it is too narrow")


@pytest.mark.parametrize(
    ("repeat", "heads"),
    [
        (lambda x: x.repeat_interleave(2, -3), 2),
        (lambda x: x[:, :, None, :, :].expand(-1, -1, 2, -1, -1).flatten(1, 2), 2),
        (lambda x: x[:, None].expand(-1, 2, -1, -1, -1).flatten(1, 2), 4),  # in another order than the kernel's
    ],
    ids=["interleaved", "expanded", "tiled"],
)
def test_x86_attention_shares_the_heads_that_a_model_repeats(repeat, heads):
    def forward(m, x):
        query, key, value = m.layer(x).unflatten(2, (8, 8)).transpose(1, 2).split([4, 2, 2], 1)
        return F.scaled_dot_product_attention(query, repeat(key), repeat(value))

    data = batches(2, 5, 16)
    reference = converted(Net(forward, layer=nn.Linear(16, 64)), data, X86Quantizer("w8"), ANY_LENGTH)
    lowered = pq.lower(reference, "x86")
    assert [node.args[2].meta["val"].shape[1] for node in calls(lowered) if name_of(node) == "attention"] == [heads]
    assert sqnr(lowered(*data[0]), reference(*data[0])) > 45


@pytest.mark.parametrize(("config", "rounds"), [("w8a8-dynamic", True), ("w4a8-dynamic", True), ("w8", False)])
def test_x86_attention_reads_heads_in_place_and_rounds_only_before_a_layer_that_does(config, rounds):
    def forward(m, x):
        heads = m.layer(x).unflatten(2, (6, 16)).transpose(1, 2).chunk(3, 1)
        return m.output(F.scaled_dot_product_attention(*map(Tensor.contiguous, heads)).transpose(1, 2).flatten(2))

    data = batches(1, 260, 16)
    model = Net(forward, layer=nn.Linear(16, 96), output=nn.Linear(32, 8))
    reference = converted(model, data, X86Quantizer(config), ANY_LENGTH)
    lowered = pq.lower(reference, "x86")
    [attention] = [node for node in calls(lowered) if name_of(node) == "attention"]
    assert attention.kwargs.get("may_round", False) == rounds
    assert "contiguous" not in map(name_of, attention.all_input_nodes)
    assert sqnr(lowered(*data[0]), reference(*data[0])) > 45
