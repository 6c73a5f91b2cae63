"""quantize_weights on whole models. The reference is the float model, given the values that the codes stand for."""

import copy
import io
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import pt2e_quant as pq
from support import Net, mlp, sqnr

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("error:quantize_weights leaves", "ignore:quantize_weights leaves.*proj_bias")

IDS = torch.arange(14).view(2, 7)
SIZES = {"vocab_size": 50, "hidden_size": 64, "intermediate_size": 40, "num_hidden_layers": 1}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 32}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}


def language_model(kind, **options):
    config = transformers.AutoConfig.for_model(kind, initializer_range=0.1, **options)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def gpt2():
    return language_model("gpt2", vocab_size=50, n_embd=64, n_layer=1, n_head=2, n_positions=32)


def on_kernels():
    """Fail if a whole weight is dequantized."""
    return mock.patch.object(pq.QTensor, "dequantize", side_effect=AssertionError("A weight missed its kernel."))


def with_values_of(small, model):
    reference = copy.deepcopy(model)
    reference.load_state_dict({name: x.dequantize() for name, x in small.state_dict().items()})
    return reference


def through_a_file(small, other):
    torch.save(small.state_dict(), file := io.BytesIO())
    other.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    return other


@pytest.mark.parametrize(("config", "least"), [("w4", 90), ("w4a8-dynamic", 28), ("w8a8-dynamic", 28)])
def test_weights_that_have_their_inputs_first(config, least):
    model = gpt2()
    small = pq.quantize_weights(model, config)
    assert small.transformer.h[0].attn.c_proj.weight.block == (-1 if "w8" in config else 32, 1)  # a square one
    with on_kernels():
        logits = small(IDS).logits
        assert torch.equal(through_a_file(small, pq.quantize_weights(gpt2(), config))(IDS).logits, logits)
    assert sqnr(logits, with_values_of(small, model)(IDS).logits) > least
    assert all(layer.kernel for layer in pq.report(small, model, [IDS]).layers)


@pytest.mark.parametrize("implementation", ["eager", "batched_mm", "grouped_mm"])
@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])  # the second has its inputs first
def test_experts(kind, implementation):
    model = language_model(kind, experts_implementation=implementation, **SIZES, **HEADS, **EXPERTS)
    small = pq.quantize_weights(model, "w4")
    experts = small.model.layers[0].mlp.experts
    assert all(isinstance(x, pq.QTensor) for x in (experts.gate_up_proj, experts.down_proj))
    layers = pq.report(small).layers
    assert [layer.kernel for layer in layers].count("pt2e_quant_x86.grouped_experts") == 2
    assert [layer.name.rpartition(".")[2] for layer in layers if "chooses the experts" in (layer.reason or "")] == [
        "gate" if kind == "mixtral" else "router"
    ]
    expected = with_values_of(small, model)(IDS).logits
    assert sqnr(expected, model(IDS).logits) > 5
    for mode in (torch.no_grad, torch.inference_mode):
        with on_kernels(), mode():
            assert sqnr(small(IDS).logits, expected) > 90
    with torch.profiler.profile() as profile:
        experts(torch.randn(1, 64), torch.tensor([[3, 1]]), torch.ones(1, 2))
    kernels = [event.name.partition("::")[2] for event in profile.events() if event.name.startswith("pt2e_quant_x86")]
    assert kernels == (["grouped_linear"] * 4 if implementation == "eager" else ["grouped_experts"] * 2)


class Stack(nn.Module):
    def __init__(self, count=3):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(count, 64, 24))

    def forward(self, x):
        return x.view(len(self.weight), -1, 64) @ self.weight


@pytest.mark.parametrize("config", ["w3", "w8a8-dynamic", "w1", "fp8", "mxfp4", "nvfp4"])
def test_a_stack_is_a_tensor_like_any_other(config):
    model, x, numbers = Stack(), torch.randn(3, 2, 64), torch.tensor([2, -3, 2])
    small = pq.quantize_weights(model, config)
    matrix = nn.Linear(64, 72)
    matrix.weight.copy_(model.weight.mT.flatten(0, 1))
    values = pq.quantize_weights(matrix, config).weight.dequantize().view(3, 24, 64).mT
    for read in (
        lambda w: w.clone(),
        lambda w: w[-1],
        lambda w: w[:, 5],
        lambda w: w[1:],
        lambda w: w[numbers][numbers],
        lambda w: w[numbers][1],
        lambda w: w[numbers[None]],
        lambda w: w.clone().mul_(2),
    ):
        assert torch.equal(read(small.weight) + 0, read(values))
    for product in (lambda w: x @ w, lambda w: x @ w[numbers], lambda w: w.mT @ x.mT, lambda w: w @ x[..., :24].mT):
        assert sqnr(product(small.weight), product(values)) > 25
    with pytest.raises(IndexError):
        small.weight[torch.tensor([3])]
    with pytest.raises(pq.QuantizationError, match="would change"):
        small.weight[0].mul_(2)
    assert torch.equal(through_a_file(small, pq.quantize_weights(Stack(), config))(x), small(x))


def test_experts_compile_and_pass_gradients_on(gradients):
    def forward(m, x, numbers):
        sorted_rows = F.grouped_mm(x, m.stack.weight, offs=torch.tensor([1, 1, 4], dtype=torch.int32))
        return sorted_rows + torch.bmm(x[:, None], m.stack.weight[numbers])[:, 0]

    model, x, numbers = (
        Net(forward, stack=Stack()).bfloat16(),
        torch.randn(4, 64).bfloat16(),
        torch.tensor([2, 0, 2, 1]),
    )
    small = pq.quantize_weights(model, "w4")
    reference, x = with_values_of(small, model), x.requires_grad_()
    found, expected = (torch.autograd.grad(each(x, numbers).square().sum(), x)[0] for each in (small, reference))
    assert sqnr(found.float(), expected.float()) > 35
    with torch.no_grad(), on_kernels():
        compiled = torch.compile(small, fullgraph=True, backend="aot_eager")(x.detach(), numbers)
        assert sqnr(compiled.float(), reference(x, numbers).float()) > 35


def test_looking_for_weights_changes_nothing():
    def clipped(m, x):
        return x @ m.weight.data.clamp_(-1, 1)

    def counted(m, x):
        m.calls += 1
        return x @ m.weight + m.shift

    model = nn.Sequential(
        Net(clipped, weight=nn.Parameter(torch.randn(32, 32))),
        Net(counted, weight=nn.Parameter(torch.randn(32, 32)), shift=nn.Parameter(torch.randn(2, 32))),
    )
    model[1].calls = nn.Buffer(torch.zeros(()))
    before = copy.deepcopy(model.state_dict())
    with pytest.warns(UserWarning, match=r"first: 0\.weight, 1\.shift\.$"):
        pq.quantize_weights(model, "w4")
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(("config", "least"), [("w4", 90), ("w8a8-dynamic", 30)])
def test_torchs_transformer(config, least, mode):
    model = nn.Transformer(64, 2, 1, 1, 96, batch_first=True).eval()
    source, target, padding = torch.randn(2, 7, 64), torch.randn(2, 5, 64), torch.arange(7) > IDS[:, :1] + 3
    masks = {"src_key_padding_mask": padding, "memory_key_padding_mask": padding}
    small = pq.quantize_weights(model, config)
    expected = with_values_of(small, model)(source, target, **masks)
    with on_kernels(), mode():
        assert sqnr(small(source, target, **masks), expected) > least


@pytest.mark.parametrize("options", [{}, {"kdim": 32, "vdim": 32}, {"bias": False}])
def test_attention_of_any_width(options):
    model = nn.MultiheadAttention(40, 2, **options).eval()
    inputs = torch.randn(5, 2, 40), *torch.randn(2, 7, 2, model.kdim)
    small = pq.quantize_weights(model, "w4")
    expected = with_values_of(small, model)(*inputs)
    with on_kernels():
        torch.testing.assert_close(small(*inputs), expected)


def test_the_shortcut_to_the_kernel_gives_way_to_transforms():
    model, x = mlp(), torch.randn(3, 32)
    small = pq.quantize_weights(model, "w4")
    with torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(x, x.flip(0))
        found, expected = (
            torch.autograd.forward_ad.unpack_dual(m(dual)) for m in (small, with_values_of(small, model))
        )
    torch.testing.assert_close(found.tangent, expected.tangent)
    with torch.autocast("cpu"):
        assert small(x).dtype == torch.bfloat16
    with pytest.raises(RuntimeError, match="stands for torch.float32"):
        small(x.double())


@pytest.mark.parametrize("config", ["w4", "w8a8-dynamic"])
def test_a_model_that_has_run_follows_its_weights(config):
    def forward(m, ids):
        rows = m.linear(m.table(ids))
        return torch.bmm(rows[:, None], m.stack.weight[ids % 3])

    def quantized():
        return pq.quantize_weights(
            Net(forward, table=nn.Embedding(9, 32), linear=nn.Linear(32, 64), stack=Stack()), config
        )

    small, other, third, ids = quantized(), quantized(), quantized(), torch.arange(5)
    first, twin = small(ids), copy.deepcopy(small)
    assert torch.equal(through_a_file(small, third)(ids), first)
    small.load_state_dict(other.state_dict())
    assert torch.equal(small(ids), other(ids))
    assert torch.equal(twin(ids), first)
    for weight, new in zip(small.parameters(), twin.parameters(), strict=True):
        weight.data = new.data
    assert torch.equal(small(ids), first)
    torch.save(small.linear, file := io.BytesIO())
    assert torch.equal(torch.load(io.BytesIO(file.getvalue()), weights_only=False).weight + 0, twin.linear.weight + 0)
    assert sqnr(small.bfloat16()(ids).float(), first) > 30
    with pytest.raises(IndexError):
        small(ids + 5)


def test_an_update_of_a_copy_keeps_its_gradient(gradients):
    weight, update = pq.quantize_weights(nn.Linear(32, 4), "w4").weight, torch.randn(4, 32, requires_grad=True)
    merged = weight.clone()
    merged += update
    merged.sum().backward()
    assert torch.equal(update.grad, torch.ones(4, 32))
    with pytest.raises(pq.QuantizationError, match="would change"):
        weight += update


def test_dequantize_weights(tmp_path):
    model = gpt2()
    small = pq.quantize_weights(model, "w4")
    with pytest.raises(pq.QuantizationError, match="save the result of dequantize_weights"):
        small.save_pretrained(tmp_path)
    floats = pq.dequantize_weights(small)
    assert all(type(x) is nn.Parameter for x in floats.parameters())
    assert floats.lm_head.weight is floats.transformer.wte.weight
    floats.save_pretrained(tmp_path)
    assert sqnr(type(model).from_pretrained(tmp_path)(IDS).logits, small(IDS).logits) > 90
    with pytest.raises(pq.QuantizationError, match="no QTensor"):
        pq.dequantize_weights(floats)


def test_a_merge_in_bfloat16():
    small = pq.quantize_weights(nn.Linear(64, 64).bfloat16(), "w4")
    expected = small.weight + (update := torch.randn(64, 64) / 200)
    small.weight.data += update
    assert small.weight.dtype == torch.bfloat16
    assert sqnr(small(torch.eye(64).bfloat16()).sub(small.bias).T.float(), expected) > 38


@pytest.mark.parametrize(("dora", "safe"), [(False, False), (False, True), (True, False), (True, True)])
@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_adapters_train_and_merge(kind, dora, safe, gradients):
    peft = pytest.importorskip("peft")
    model = gpt2() if kind == "gpt2" else language_model(kind, **SIZES, **HEADS)
    small = pq.quantize_weights(model, "w4")
    base = small(IDS).logits
    config = peft.LoraConfig(r=4, target_modules="all-linear", use_dora=dora, fan_in_fan_out=kind == "gpt2")
    adapted = peft.get_peft_model(small, config)
    optimizer = torch.optim.Adam([x for x in adapted.parameters() if x.requires_grad], 0.005)
    adapted(IDS, labels=IDS).loss.backward()
    optimizer.step()
    expected = adapted(IDS).logits
    assert sqnr(pq.dequantize_weights(adapted).merge_and_unload()(IDS).logits, expected) > 90
    merged = adapted.merge_and_unload(safe_merge=safe)
    assert all(layer.weights.startswith("int8") for layer in pq.report(merged).layers if ".mlp." in layer.name)
    with on_kernels():
        assert sqnr(merged(IDS).logits - base, expected - base) > 10  # the adapter's own effect
