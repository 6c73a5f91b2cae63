"""Merged layers, prologues and experts, against the converted graph and against transformers' own code."""

from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from cuda_support import BF16, DEVICE, decibels, needs_fp8, needs_gpu, randn, runs_kernels
from torch import nn

import pt2e_quant as pq
from pt2e_quant.graph.nodes import arguments
from pt2e_quant.quantizers import CUDAQuantizer
from support import (
    MIXTURES,
    Net,
    calls,
    converted,
    name_of,
    only_stacks,
    op_counts,
    tensor_bytes,
    tiny_decoder,
    with_rounded_stacks,
)

pytestmark = runs_kernels
ANY_LENGTH = [({1: torch.export.Dim.AUTO},)]
NEAR = {torch.float32: 45, torch.float16: 45, torch.bfloat16: 28}  # dB, after a whole block


def decoder(*arguments, **options):
    pytest.importorskip("transformers")
    return tiny_decoder(*arguments, **options).to(DEVICE)


def tokens(length):
    return torch.randint(99, (1, length)).to(DEVICE)


def both(model, x, config, dynamic_shapes=None):
    """Return the converted model and the lowered one."""
    quantizer = config if isinstance(config, CUDAQuantizer) else CUDAQuantizer(config)
    reference = converted(model.to(DEVICE), [(x,)], quantizer, dynamic_shapes)
    return reference, pq.lower(reference, "cuda")


def prologues(model, kernel="narrow_linear"):
    return [arguments(node)["prologue"] for node in calls(model) if name_of(node) == kernel]


def linears(names, inputs=64, outputs=64):
    return {name: nn.Linear(inputs, outputs) for name in names}


@pytest.mark.parametrize(
    ("family", "dtype", "gate", "other_norms"),
    [
        ("llama", torch.float16, "silu", 0),
        pytest.param("llama", torch.bfloat16, "silu", 0, marks=needs_gpu),
        ("phi3", torch.float32, "silu", 0),
        ("qwen3", torch.float16, "silu", 2),
        ("gemma3_text", torch.float16, "gelu_tanh", 4),
    ],
)
def test_a_block_is_four_products(family, dtype, gate, other_norms):
    model = decoder(family, dtype, logits_to_keep=1)
    reference, lowered = both(model, tokens(4), "w4", ANY_LENGTH)
    assert prologues(lowered) == ["rms_norm", "none", "rms_norm", gate, "rms_norm"]
    residuals = [arguments(node)["residual"] for node in calls(lowered) if name_of(node) == "narrow_linear"]
    assert sum(map(bool, residuals)) == (0 if other_norms == 4 else 2)
    counts = op_counts(lowered)
    assert (counts["rms_norm"], counts["rsqrt"], counts["silu"], counts["gelu"]) == (other_norms, 0, 0, 0)
    y = lowered(x := tokens(3))
    assert decibels(y, reference(x)) > NEAR[dtype]
    assert decibels(y, model(x)) > 10


@pytest.mark.parametrize("config", ["w8a8-dynamic", pytest.param("fp8", marks=needs_fp8)])
def test_a_block_of_bytes_is_four_products(config):
    model, x = decoder("llama", torch.float16), tokens(5)
    reference, lowered = both(model, x, config)
    assert prologues(lowered, "quantize_dynamic")[:4] == ["rms_norm", "none", "rms_norm", "silu"]
    assert op_counts(lowered)["scaled_linear"] + op_counts(lowered)["narrow_linear"] == 5
    assert not op_counts(lowered).keys() & {"rsqrt", "rms_norm", "silu"}
    assert decibels(lowered(x), model(x)) > decibels(reference(x), model(x)) - 2


Spec = pq.QuantizationSpec
IN_BLOCKS = pq.QuantizationConfig(Spec("fp8_e4m3", (1, 128), dynamic=True), weight=Spec("fp8_e4m3", (128, 128)))


@pytest.mark.parametrize(
    "config",
    [
        "w8a8",
        "w3",
        pytest.param(pq.QuantizationConfig(weight=Spec("uint4", (1, 64))), id="zero points"),
        pytest.param(IN_BLOCKS, id="fp8 blocks", marks=needs_fp8),
    ],
)
def test_unlike_siblings_merge(config):
    layers = {"a": nn.Linear(256, 136, bias=False), "b": nn.Linear(256, 7), "c": nn.Linear(256, 24)}
    model, x = Net(lambda m, x: (m.a(x), m.b(x), m.c(x)), **layers), randn(3, 256)
    model.b.weight.abs_()  # its zero points are all the same, so alone it would store none
    model.c.weight.mul_(1000)
    reference, lowered = both(model, x, config)
    assert op_counts(lowered)["narrow_linear"] + op_counts(lowered)["scaled_linear"] == 1
    assert sum(tensor.numel() > 4096 for tensor in lowered.state_dict().values()) == 1
    for y, expected in zip(lowered(x), reference(x), strict=True):
        assert y.is_contiguous()
        assert decibels(y, expected) > 50


def test_layers_of_other_formats_stay_apart():
    model, x = Net(lambda m, x: m.a(x) * m.b(x) * m.c(x), **linears("abc")), randn(3, 64)
    reference, lowered = both(model, x, CUDAQuantizer("w4").set_module_name("b", "w6"))
    assert op_counts(lowered)["narrow_linear"] == 2
    assert decibels(lowered(x), reference(x)) > 50


@pytest.mark.parametrize(
    ("forward", "products"),
    [
        (lambda m, x: m.a(h := m.a(x) * m.b(x)) * m.b(h), 2),
        (lambda m, x: m.a(m.a(x) * m.b(x)), 3),
        (lambda m, x: m.a(h := m.table(x.argmax(1))) * m.b(h), 2),
    ],
    ids=["together twice", "once alone", "tied to a table"],
)
def test_shared_weights_are_stored_once(forward, products):
    model, x = Net(forward, table=nn.Embedding(128, 128), **linears("ab", 128, 128)), randn(3, 128)
    model.table.weight = model.a.weight
    reference, lowered = both(model, x, "w8")
    assert op_counts(lowered)["narrow_linear"] == products
    assert tensor_bytes(lowered) < 2.5 * 128 * 128
    assert decibels(lowered(x), reference(x)) > 50


@pytest.mark.parametrize("config", ["w8", "w8a8-dynamic"])
def test_nothing_moves_across_a_write(config):
    def forward(m, x):
        h = m.first(x)
        before, scaled = m.a(h), h * m.factors
        h[:8] = 0
        return before * m.b(h) * m.c(scaled)

    model, x = Net(forward, factors=torch.randn(64), **linears(["first", *"abc"])), randn(64)
    _, lowered = both(model, x, config)
    assert decibels(lowered(x), model(x)) > 30


def test_a_stream_that_is_wider_than_its_layers_is_not_rounded_before_the_norm():
    def forward(m, x):
        return m.a(m.weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)).half())

    model, x = Net(forward, weight=torch.randn(64), **linears("a")).half(), randn(3, 64) * 1e6
    reference, lowered = both(model, x, "w8")
    assert lowered(x).dtype == torch.float16
    assert decibels(lowered(x), reference(x)) > 50


def test_report_tells_merged_layers_apart():
    def forward(m, x):
        x = m.norm(x)
        return m.down(F.silu(m.gate(x)) * m.up(x))

    model, x = Net(forward, norm=nn.RMSNorm(64), **linears(["gate", "up", "down"])), randn(8, 64)
    model.up.weight.copy_(model.up.weight.sign() * 127 / 1024)  # int8 holds these exactly
    lowered = both(model, x, "w8")[1]
    assert prologues(lowered) == ["rms_norm", "silu"]
    gate, up, down = pq.report(lowered, model, [x]).layers
    assert [(layer.name, layer.multiply_adds) for layer in (gate, up, down)] == [
        (name, 8 * 64 * 64) for name in ("gate", "up", "down")
    ]
    assert 40 < gate.own_sqnr < 52 < up.own_sqnr
    assert down.accumulated_sqnr < down.own_sqnr < 55


@pytest.mark.parametrize("dtype", [torch.float16, BF16])
@pytest.mark.parametrize(("family", "experts"), [("mixtral", "batched_mm"), ("qwen3_moe", "grouped_mm")])
def test_experts(family, experts, dtype):
    model, x = decoder(family, dtype, experts=experts, **MIXTURES[family]), tokens(4)
    reference, lowered = both(model, tokens(3), only_stacks(CUDAQuantizer), ANY_LENGTH)
    assert prologues(lowered, "narrow_experts") == ["none", "silu"]
    assert not op_counts(lowered).keys() & {"expert_linear", "bmm", "dequantize_per_channel_group"}
    y = lowered(x)
    for expected in (reference, with_rounded_stacks(model, family)):
        by_token = sorted(map(decibels, y[0], expected(x)[0]))
        assert by_token[1] > NEAR[dtype]  # rounding may tip one token's choice between two experts


@pytest.mark.parametrize("config", ["w8a8", "w8a8-dynamic", pytest.param("fp8", marks=needs_fp8)])
def test_the_inputs_of_experts_are_rounded_in_float(config):
    stack = nn.Parameter(torch.randn(3, 40, 64))
    model = Net(lambda m, x: m.stack[m.router(x).argmax(1)] @ x[..., None], stack=stack, router=nn.Linear(64, 3))
    reference, lowered = both(model, x := randn(5, 64), config)
    assert Counter(layer.kernel for layer in pq.report(lowered).layers) == {
        None: 1,
        "pt2e_quant_cuda.narrow_experts": 1,
    }
    assert pq.report(lowered).integer_share == 0
    assert decibels(lowered(x), reference(x)) > 50


@pytest.mark.parametrize("config", ["w8a8", pq.preset("w4", embedding_bits=4)], ids=str)
def test_a_bag_and_a_batch_of_matrices_stay_codes(config):
    parts = {"bag": nn.EmbeddingBag(99, 64, padding_idx=1), "batch": nn.Parameter(torch.randn(2, 64, 40))}
    model = Net(lambda m, ids: m.bag(ids.view(6, 2)).view(2, 3, 64) @ m.batch, **parts)
    reference, lowered = both(model, x := tokens(12), config)
    assert [layer.kernel for layer in pq.report(lowered).layers] == [
        "a lookup of codes",
        "pt2e_quant_cuda.narrow_experts",
    ]
    assert sum(tensor.nbytes for tensor in lowered.state_dict().values()) < 0.6 * 4 * (99 * 64 + 2 * 64 * 40)
    assert decibels(lowered(x), reference(x)) > 50


@needs_gpu
@pytest.mark.parametrize("config", ["w4", "w8a8-dynamic", None])
@pytest.mark.parametrize("experts", ["batched_mm", "grouped_mm"])
def test_a_cuda_graph_follows_the_routing(experts, config):
    mixture = decoder("mixtral", torch.bfloat16, experts=experts, **MIXTURES["mixtral"]).lm.model.layers[0].mlp
    model = Net(lambda m, x: m.mixture(m.first(x)), mixture=mixture, first=nn.Linear(64, 64).bfloat16())
    x, other = (randn(1, 2, 64, dtype=torch.bfloat16) for _ in range(2))
    lowered = both(model, x, CUDAQuantizer("w4").set_module_name("*.experts", config))[1]
    expected, graph = lowered(other), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = lowered(x)
    x.copy_(other)
    graph.replay()
    assert decibels(y, expected) > 35
