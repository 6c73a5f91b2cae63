"""Helpers that the tests share."""

import subprocess
import sys
from collections import Counter

import safetensors
import torch
import torch.nn.functional as F
from torch import nn
from torch.fx import GraphModule
from torch.utils import _pytree as pytree

import pt2e_quant as pq
from pt2e_quant.quantizers import X86Quantizer

# What the kernels' epilogues compute, by their names.
ACTIVATIONS = {
    "none": lambda x: x,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "silu": F.silu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "hardswish": F.hardswish,
    "hardsigmoid": F.hardsigmoid,
    "leaky_relu": lambda x: F.leaky_relu(x, 0.25),
}


class Net(nn.Module):
    """A model made of a function, which takes the module first, and of layers, parameters and buffers."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            (self.__setattr__ if isinstance(member, nn.Module | nn.Parameter) else self.register_buffer)(name, member)
        self.eval()

    def forward(self, *inputs):
        return self.function(self, *inputs)


def mlp(inputs=32, hidden=64, outputs=16):
    return nn.Sequential(nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, outputs)).eval()


def norm(channels, kind=nn.BatchNorm2d):
    """A BatchNorm whose statistics matter."""
    layer = kind(channels, eps=1e-2)
    with torch.no_grad():
        for values, low, high in (
            (layer.running_mean, -0.4, 0.4),
            (layer.running_var, 0.3, 0.9),
            (layer.weight, -1.5, 1.5),
            (layer.bias, -0.3, 0.3),
        ):
            values.uniform_(low, high)
    return layer


def small_resnet():
    def forward(m, x):
        x = m.pool(m.stem(x))
        x = (m.block(x) + x).relu()
        x = (m.down(x) + m.shortcut(x)).relu()
        return m.head(x.mean((2, 3)))

    return Net(
        forward,
        stem=nn.Sequential(nn.Conv2d(3, 16, 5, 2, 2, bias=False), norm(16), nn.ReLU(inplace=True)),
        pool=nn.MaxPool2d(3, 2, 1),
        block=nn.Sequential(nn.Conv2d(16, 16, 3, padding=1, groups=16), norm(16), nn.ReLU6(), nn.Conv2d(16, 16, 1)),
        down=nn.Conv2d(16, 32, 3, 2, 1),
        shortcut=nn.Conv2d(16, 32, 1, 2),
        head=nn.Linear(32, 10),
    )


def tiny_decoder(family, dtype=torch.float32, *, experts=None, logits_to_keep=0, **sizes):
    """A transformers model with random weights and norms, which maps tokens to logits."""
    import transformers as hf

    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32}
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1, "initializer_range": 0.1} | sizes
    config = hf.AutoConfig.for_model(family, vocab_size=99, pad_token_id=0, eos_token_id=1, **heads, **sizes)
    model = hf.AutoModelForCausalLM.from_config(config, **({"experts_implementation": experts} if experts else {}))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "norm" in name:
                parameter.add_(torch.randn_like(parameter) / 4)
    return Net(lambda m, x: m.lm(x, use_cache=False, logits_to_keep=logits_to_keep).logits, lm=model.to(dtype))


MIXTURES = {
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen3_moe": {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 40, "norm_topk_prob": True},
}


def with_rounded_stacks(model, family, format="int4", group=32):
    """A copy of a `tiny_decoder` that loops over its experts in transformers' own code, with their weights rounded."""
    reference = tiny_decoder(family, model.lm.dtype, experts="eager", **MIXTURES[family]).to(model.lm.device)
    rounded = {
        name: pq.quantize_tensor(weight.flatten(0, 1), format, (1, group), symmetric=True).dequantize().view_as(weight)
        for name, weight in model.state_dict().items()
        if weight.dim() == 3
    }
    reference.load_state_dict(model.state_dict() | rounded)
    return reference


def only_stacks(quantizer, format="int4", group=32):
    config = pq.QuantizationConfig(weight=pq.QuantizationSpec(format, (1, group), symmetric=True))
    return quantizer(None).set_module_name("*.experts", config)


def batches(*shape, count=8):
    return [(torch.randn(shape),) for _ in range(count)]


def sqnr(actual, expected):
    """The lowest signal-to-noise ratio, in dB, among the float tensors of two results. Other tensors must be equal."""
    lowest = torch.inf
    for got, wanted in zip(pytree.tree_leaves(actual), pytree.tree_leaves(expected), strict=True):
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        if not torch.equal(got, wanted):
            assert wanted.is_floating_point()
            ratio = wanted.double().norm() / (got.double() - wanted.double()).norm()
            lowest = min(lowest, float(20 * ratio.log10().nan_to_num(-torch.inf)))
    return lowest


def prepared(model, data, quantizer="w8a8", dynamic_shapes=None):
    quantizer = X86Quantizer(quantizer) if isinstance(quantizer, str | pq.QuantizationConfig) else quantizer
    return pq.prepare_pt2e(torch.export.export(model, data[0], dynamic_shapes=dynamic_shapes), quantizer)


def converted(model, data, quantizer="w8a8", dynamic_shapes=None, **options):
    return pq.convert_pt2e(pq.calibrate(prepared(model, data, quantizer, dynamic_shapes), data), **options)


def calls(model):
    """Every op call of a model, nested graphs included."""
    graphs = (module.graph for module in model.modules() if isinstance(module, GraphModule))
    return [node for graph in graphs for node in graph.nodes if node.op == "call_function"]


def name_of(node):
    return getattr(node.target, "__name__", "").split(".")[0]


def op_counts(model):
    return Counter(map(name_of, calls(model)))


def float_layers(model):
    """The names of the ATen layers that a lowered model still calls."""
    return [name for name in op_counts(model) if name.startswith(("conv", "linear", "addmm", "lstm", "gru", "rnn_"))]


def tensor_bytes(model):
    return sum(tensor.nbytes for tensor in {t.data_ptr(): t for t in model.state_dict().values()}.values())


def assert_saves_as(lowered, original, folder):
    """A lowered model's file holds, bit for bit, the graph and the tensors of the converted one's."""
    contents = []
    for model in (lowered, original):
        pq.save(model, folder / "model")
        with safetensors.safe_open(folder / "model", "pt") as opened:
            contents.append(opened.metadata())  # its checksum covers the tensors
    assert contents[0] == contents[1]


def every_kind_of_weight():
    """Linear layers that merge, a tied table, and convolutions that are depthwise, grouped and transposed."""

    def forward(m, tokens):
        x = m.table(tokens)
        x = m.query(x) * m.key(x) + m.value(x)
        return m.head(x), m.up(m.grouped(m.depthwise(x.mT)))

    linears = {name: nn.Linear(64, 64, name != "key") for name in ("query", "key", "value")}
    model = Net(
        forward,
        **linears,
        table=nn.Embedding(40, 64),
        head=nn.Linear(64, 40, bias=False),
        depthwise=nn.Conv1d(64, 64, 3, groups=64),
        grouped=nn.Conv1d(64, 32, 2, groups=8),
        up=nn.ConvTranspose1d(32, 6, 3, stride=2, dilation=3),
    )
    model.head.weight = model.table.weight
    return model, [(torch.randint(40, (2, 6)),)]


def run_python(code, *arguments, **options):
    result = subprocess.run(
        [sys.executable, "-c", code, *map(str, arguments)], capture_output=True, text=True, **options
    )
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    return result


def save_tiny_language_model(folder, **options):
    """A Llama with random weights and a tokenizer of a few words, as transformers saves them."""
    import tokenizers
    import transformers as hf

    words = ["<unk>", "<end>", "an", "example", ".", "why", "is", "the", "sky", "blue", "?"]
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, "<unk>"))
    core.normalizer, core.pre_tokenizer = tokenizers.normalizers.Lowercase(), tokenizers.pre_tokenizers.Whitespace()
    template = "{{ messages[0].content }}"
    hf.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>", chat_template=template).save_pretrained(folder)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "num_hidden_layers": 1}
    model = hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=len(words), **sizes, **options))
    model.lm_head.weight.data[:2] = 0  # so that it has something to say
    model.save_pretrained(folder)
    return folder
