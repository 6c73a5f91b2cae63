"""Calibration text that a model writes itself. It ranges over all that the model has learned, as no one corpus does."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from pt2e_quant.algorithms.fast import Fast
from pt2e_quant.algorithms.runs.recovery import methods_of
from pt2e_quant.base import ranks
from pt2e_quant.blockwise.settings import Settings
from pt2e_quant.blockwise.surroundings import draw
from pt2e_quant.flow.batches import progress
from pt2e_quant.hf import loading
from pt2e_quant.hf.tracing import CACHE

_LENGTH, _TEXTS_AT_ONCE, _TOKENS_IN_A_BATCH = 128, 64, 512
_TEMPERATURE = 1.2  # rarer tokens serve other kinds of text better
_TOKENS_FOR_EACH_CHANNEL, _MOST_TOKENS = 8, 12288  # of "fast", with the user's texts


def calibration_texts(
    given: list[Tensor], model: PreTrainedModel, settings: Settings, write: Callable[[int], list[Tensor]]
) -> list[Tensor]:
    """Add the model's texts to the user's where there are none, and always for "fast" and "best"."""
    methods, tokens = methods_of(settings.algorithms), enough_tokens(model)
    if methods is None:
        return given + write(tokens * (3 if given else 6))
    if not given:
        return write(2 * tokens) if any(method.needs_data or settings.is_static for method in methods) else []
    if any(isinstance(method, Fast) for method in methods):
        return _spread_over(given, tokens // 2) + write(tokens // 2)
    return given


def enough_tokens(model: Any) -> int:
    return min(_TOKENS_FOR_EACH_CHANNEL * int(model.get_input_embeddings().weight.shape[-1]), _MOST_TOKENS)


def _spread_over(texts: list[Tensor], tokens: int) -> list[Tensor]:
    """Return evenly spaced pieces of texts, with about so many tokens in all."""
    pieces = [piece for rows in texts for row in rows.split(1) for piece in row.split(_TOKENS_IN_A_BATCH, 1)]
    count = math.ceil(len(pieces) * tokens / sum(piece.numel() for piece in pieces))
    return texts if count >= len(pieces) else [pieces[index * len(pieces) // count] for index in range(count)]


@torch.no_grad()
def write(writer: PreTrainedModel, model: PreTrainedModel, tokens: int, limit: int | None) -> list[Tensor]:
    """Sample batches of texts, each from a random first token. `writer` computes as `model` does."""
    tokenizer, device = loading.tokenizer_of(model.name_or_path), writer.device
    size = min(len(model.get_input_embeddings().weight), len(tokenizer) if tokenizer else 2**31)  # type: ignore[arg-type]
    is_special = torch.isin(torch.arange(size), torch.tensor(tokenizer.all_special_ids if tokenizer else [])).to(device)
    opening = [each for each in (tokenizer("")["input_ids"][:1] if tokenizer else ()) if each == tokenizer.bos_token_id]
    length, generator = min(_LENGTH, limit or _LENGTH), torch.Generator().manual_seed(ranks.dealt(1)[0][0])

    def drawn(logits: Tensor) -> Tensor:
        return draw(
            (logits[:, :size].float() / _TEMPERATURE).masked_fill_(is_special, -torch.inf).softmax(1), generator
        )

    texts = []
    for rows in progress(torch.arange(-(-tokens // length)).split(_TEXTS_AT_ONCE), "Writing", "batch"):
        first = drawn(torch.zeros(len(rows), size, device=device))
        text = new = torch.cat([first.new_tensor(opening).expand(len(rows), -1), first], 1)
        cache = None
        while text.shape[1] < length:
            output = writer(input_ids=new, use_cache=True, **{CACHE: cache})
            cache, new = output[CACHE], drawn(output.logits[:, -1])
            text = torch.cat([text, new], 1)
        texts += text.split(_TOKENS_IN_A_BATCH // length)
    return texts
