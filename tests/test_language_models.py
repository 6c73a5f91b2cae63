"""A decoder with a KV cache, as transformers exports it, through both runtimes."""

import pytest
import torch
import transformers as hf
from executorch.runtime import Runtime
from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

import pt2e_quant as pq
from support import calls, name_of, op_counts, sqnr

LENGTH = torch.export.Dim("length", max=31)
EXAMPLE, SHAPES = (torch.arange(4)[None], torch.arange(4)), ({1: LENGTH}, {0: LENGTH})


class Step(torch.nn.Module):
    def __init__(self):
        super().__init__()
        sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
        model = hf.LlamaForCausalLM(
            hf.LlamaConfig(vocab_size=99, num_hidden_layers=2, tie_word_embeddings=True, **sizes)
        )
        model.generation_config.cache_implementation = "static"
        self.cached = TorchExportableModuleWithStaticCache(model, batch_size=1, max_cache_len=32, device="cpu")

    def forward(self, tokens, positions):
        return self.cached(input_ids=tokens, cache_position=positions)


def feed(step):
    """A prompt, and then one token at a time."""
    tokens, positions = torch.arange(10, 22)[None], torch.arange(12)
    parts = [slice(0, 9), *(slice(start, start + 1) for start in range(9, 12))]
    return torch.cat([step(tokens[:, part].clone(), positions[part].clone()).clone() for part in parts], 1)


@pytest.fixture
def model():
    return Step().eval()


def test_aotinductor(model, tmp_path):
    lowered = pq.quantize(model, EXAMPLE, config="w4a8-dynamic", dynamic_shapes=SHAPES, strict=True)
    assert op_counts(lowered)["grouped_linear"] == 2 * 4  # queries, keys and values are one, as are gate and up
    assert (
        op_counts(lowered)["rsqrt"] == op_counts(lowered)["silu"] == 0
    )  # norms and gates are part of the linear layers
    for node in (node for node in calls(lowered) if name_of(node) == "attention"):
        assert node.args[2].meta["val"].shape[1] == 2  # the cache itself, not a copy for each query head
    assert op_counts(lowered)["attention"] == 2
    pq.export_aoti(lowered, EXAMPLE, tmp_path / "model.pt2", dynamic_shapes=SHAPES)
    logits = feed(pq.load_aoti(tmp_path / "model.pt2"))
    assert sqnr(logits, feed(lowered)) > 35
    assert sqnr(logits, feed(model)) > 15


def test_executorch(model, tmp_path):
    converted = pq.quantize(
        model, EXAMPLE, backend="xnnpack", config="w4a8-dynamic", dynamic_shapes=SHAPES, strict=True
    )
    outside = pq.export_executorch(converted, EXAMPLE, tmp_path / "model.pte", dynamic_shapes=SHAPES)
    assert not [name for name in outside if name.split(".")[1] in ("linear", "mm", "addmm")]
    program = Runtime.get().load_program(tmp_path / "model.pte")
    method = program.load_method("forward")
    assert sqnr(feed(lambda *inputs: method.execute(inputs)[0]), feed(converted)) > 35
