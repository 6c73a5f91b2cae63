"""Tiny random language models, and their logits without any cache."""

from unittest import mock

import torch
import transformers

VOCABULARY = 99
_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.1,  # with less, attention is nearly uniform, and its faults would not show
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
FAMILIES = {
    "llama": {},
    "qwen3": {"head_dim": 32},
    "gemma3_text": {"head_dim": 16, "sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]},
    "phi3": {},
    "gpt2": {},
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
}


def tiny(family, **options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **_SIZES | FAMILIES.get(family, {}) | options)
    return transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager").eval()


def tiny_encoder_decoder(family):
    sizes = {"d_model": 64, "d_kv": 16, "d_ff": 96, "num_layers": 2, "num_heads": 4}
    if family != "t5":
        each_side = {"layers": 2, "attention_heads": 4, "ffn_dim": 96}
        sizes = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in each_side.items()}
        sizes |= {"d_model": 64, "init_std": 0.1}
    kind = transformers.AutoModelForSeq2SeqLM
    if family == "whisper":
        sizes |= {"num_mel_bins": 16, "max_source_positions": 20, "begin_suppress_tokens": None, "bos_token_id": 1}
        kind = transformers.AutoModelForSpeechSeq2Seq
    torch.manual_seed(0)
    tokens = {"vocab_size": VOCABULARY, "pad_token_id": 0, "decoder_start_token_id": 1, "eos_token_id": 2}
    return kind.from_config(transformers.AutoConfig.for_model(family, **sizes, **tokens)).eval()


def sources(family):
    """Return a batch for such a model. Texts are padded on the right."""
    if family == "whisper":
        return {"input_features": torch.randn(2, 16, 40)}
    return {name: each.flip(1) for name, each in prompts(9, 4).items()}


def prompts(*lengths, device="cpu"):
    """Return a batch that is padded on the left."""
    mask = (torch.arange(max(lengths), 0, -1) <= torch.tensor(lengths)[:, None]).long()
    return {
        "input_ids": (torch.randint(3, VOCABULARY, mask.shape) * mask).to(device),
        "attention_mask": mask.to(device),
    }


def generated(model, batch, count, **options):
    """Return the sequences, and the logits from which each new token was chosen."""
    options = {"do_sample": False, "return_dict_in_generate": True, "output_logits": True} | options
    output = model.generate(**batch, max_new_tokens=count, **options)
    return output.sequences, torch.stack(output.logits, 1)


@torch.no_grad()
def logits_alone(model, batch, sequences):
    """Return the same logits from one call for each sequence, without padding."""
    width, rows = batch["input_ids"].shape[1], zip(sequences, batch["attention_mask"].sum(1).tolist(), strict=True)
    return torch.stack([model(row[None, width - length : -1]).logits[0, length - 1 :].float() for row, length in rows])


def without_interpreting():
    """Skip the launches of Triton's interpreter, where only the ops around them matter."""
    return mock.patch("triton.runtime.interpreter.InterpretedFunction.run")
