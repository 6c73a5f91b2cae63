"""Calibration text that a model writes itself. It ranges over all that the model has learned, as no one corpus does."""

import torch
from torch import Tensor
from transformers import PreTrainedModel

from pt2e_quant.algorithms.gptq import Fast
from pt2e_quant.algorithms.runs.recovery import Algorithms, methods_of
from pt2e_quant.base import ranks
from pt2e_quant.blockwise.surroundings import draw
from pt2e_quant.flow.batches import progress
from pt2e_quant.hf import loading
from pt2e_quant.hf.tracing import CACHE

_LENGTH, _TEXTS_AT_ONCE, _TEXTS_IN_A_BATCH = 128, 64, 4
_FEW_TOKENS, _TOKENS_FOR_EACH_CHANNEL = 8192, 16


def tokens_wanted(model: PreTrainedModel, algorithms: Algorithms, *, has_data: bool, is_static: bool) -> int:
    """Return how many tokens to write. "fast" and "best" add some even to the user's, so as not to overfit those."""
    methods = methods_of(algorithms)
    is_automatic = methods is None or any(isinstance(method, Fast) for method in methods)
    is_lacking = not has_data and any(method.needs_data or is_static for method in methods or ())
    if not (is_automatic or is_lacking):
        return 0
    few = min(_FEW_TOKENS, _TOKENS_FOR_EACH_CHANNEL * model.get_input_embeddings().weight.shape[-1])  # type: ignore[index]
    return int(few * (1 + (methods is None) + (not has_data)))


@torch.no_grad()
def write(writer: PreTrainedModel, model: PreTrainedModel, tokens: int, limit: int | None) -> list[Tensor]:
    """Sample batches of texts, each from a random first token. `writer` computes as `model` does."""
    tokenizer, device = loading.tokenizer_of(model.name_or_path), writer.device
    size = min(len(model.get_input_embeddings().weight), len(tokenizer) if tokenizer else 2**31)  # type: ignore[arg-type]
    is_special = torch.isin(torch.arange(size), torch.tensor(tokenizer.all_special_ids if tokenizer else [])).to(device)
    opening = [each for each in (tokenizer("")["input_ids"][:1] if tokenizer else ()) if each == tokenizer.bos_token_id]
    length, generator = min(_LENGTH, limit or _LENGTH), torch.Generator().manual_seed(ranks.dealt(1)[0][0])

    def drawn(logits: Tensor) -> Tensor:
        return draw(logits[:, :size].float().masked_fill(is_special, -torch.inf).softmax(1), generator)

    texts = []
    for rows in progress(torch.arange(-(-tokens // length)).split(_TEXTS_AT_ONCE), "Writing", "batch"):
        first = drawn(torch.zeros(len(rows), size, device=device))
        text = new = torch.cat([first.new_tensor(opening).expand(len(rows), -1), first], 1)
        cache = None
        while text.shape[1] < length:
            output = writer(input_ids=new, use_cache=True, **{CACHE: cache})
            cache, new = output[CACHE], drawn(output.logits[:, -1])
            text = torch.cat([text, new], 1)
        texts += text.split(_TEXTS_IN_A_BATCH)
    return texts
