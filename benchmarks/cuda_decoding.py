"""Times a decoding step of a language model, in int4 and in bf16."""

import copy
import importlib.util
from collections.abc import Iterator
from functools import partial

import cuda_timing
import torch
from cuda_decoder import Decoder, Shape

import pt2e_quant as pq

GROUP = 128
CONFIG = pq.QuantizationConfig(weight=pq.QuantizationSpec("int4", (1, GROUP), symmetric=True))
_TARGET = 2.1


def decoding_lines(
    shape: Shape, device: torch.device, dtype: torch.dtype, limits: cuda_timing.Limits | None
) -> Iterator[str]:
    """The weights are far larger than the cache, so each step finds them cold."""
    model = Decoder(shape, device, dtype).eval()
    theirs, quantized = _compiled_step(model, shape, device), pq.quantize_weights(model, CONFIG)
    moved = sum(weight.nbytes for weight in quantized.parameters() if isinstance(weight, pq.QTensor))
    del model

    def line(name: str, ours: float) -> str:
        share = cuda_timing.share(ours, moved, 0, limits)
        peer = cuda_timing.beside("compiled bf16", theirs, ours, _TARGET)
        return f"{name:<17}{1 / ours:7.1f} tokens/s {ours * 1e6:9.1f} us  {share}{peer}"

    if importlib.util.find_spec("transformers"):
        yield line("hf.quantize", _captured_step(shape, device, dtype))
    else:
        yield "hf.quantize is left out: transformers is not installed."
    yield line("quantize_weights", _compiled_step(quantized, shape, device))


def _compiled_step(model: Decoder, shape: Shape, device: torch.device) -> float:
    """Blocks are compiled one by one, since all then share the first one's code."""
    compiled = copy.copy(model)
    compiled._modules = model._modules | {
        "blocks": torch.nn.ModuleList(map(cuda_timing.compiled, model.blocks)),
        "head": cuda_timing.compiled(model.head),
    }
    step = torch.tensor([1], device=device), torch.tensor([shape.context - 1], device=device)
    return cuda_timing.seconds_in_graph(partial(compiled, *step))


def _captured_step(shape: Shape, device: torch.device, dtype: torch.dtype) -> float:
    from transformers import AutoModelForCausalLM, LlamaConfig

    from pt2e_quant import hf

    config = LlamaConfig(
        vocab_size=shape.vocabulary,
        hidden_size=shape.width,
        intermediate_size=shape.hidden,
        num_hidden_layers=shape.layers,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.cached_heads,
    )
    with device:
        model = AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    model = hf.quantize(model, config=CONFIG, backend="cuda")
    prompt, token = torch.randint(shape.vocabulary, (1, shape.context), device=device).split([shape.context - 1, 1], 1)
    cache = model(prompt, logits_to_keep=1).past_key_values
    model(token, past_key_values=cache)
    return cuda_timing.seconds_of_replay(model._steps.by_batch[1].replay)
