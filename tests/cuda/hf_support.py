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
