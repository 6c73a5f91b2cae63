"""An int4 language model: quantize it, ship it with its KV cache, and stream an answer from the package."""

import argparse
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer
from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

import pt2e_quant as pq

CONTEXT = 512


class Step(nn.Module):
    """Feeds tokens at their positions to a model whose KV cache is in buffers, and gives the logits."""

    def __init__(self, name: str) -> None:
        super().__init__()
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        model.generation_config.cache_implementation = "static"
        self.cached = TorchExportableModuleWithStaticCache(model, batch_size=1, max_cache_len=CONTEXT, device="cpu")

    def forward(self, tokens: Tensor, positions: Tensor) -> Tensor:
        return self.cached(input_ids=tokens, cache_position=positions)


def generate(step: Callable[[Tensor, Tensor], Tensor], tokens: Tensor, last: int) -> Iterator[Tensor]:
    position = 0
    while position + tokens.shape[1] <= CONTEXT:
        logits = step(tokens, torch.arange(position, position := position + tokens.shape[1]))
        tokens = logits[:, -1:].argmax(-1)
        if tokens == last:
            return
        yield tokens


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="Why is the sky blue?")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    chat = [{"role": "user", "content": options.prompt}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    if prompt.shape[1] >= CONTEXT:
        raise SystemExit(f"The prompt has {prompt.shape[1]} tokens, and the context {CONTEXT}. Shorten it.")

    # One package serves the prompt and each new token, because their number is dynamic.
    length = torch.export.Dim("length", max=CONTEXT - 1)
    example, shapes = (torch.arange(4)[None], torch.arange(4)), ({1: length}, {0: length})
    print("Quantizing and compiling. This takes a few minutes.")
    # Activations are quantized for each token as it comes, so this preset needs no calibration data.
    lowered = pq.quantize(Step(options.model).eval(), example, config="w4a8-dynamic", dynamic_shapes=shapes)
    with tempfile.TemporaryDirectory() as folder:
        pq.export_aoti(lowered, example, Path(folder, "model.pt2"), dynamic_shapes=shapes)
        package = pq.load_aoti(Path(folder, "model.pt2"))

    # The package keeps the cache between calls.
    streamer = TextStreamer(tokenizer)
    for token in generate(package, prompt, tokenizer.eos_token_id):
        streamer.put(token)
    streamer.end()


if __name__ == "__main__":
    main()
