"""Texts and batches of tokens, as the exported graph takes them."""

from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AutoTokenizer, PreTrainedModel

from pt2e_quant.base.errors import QuantizationError


class Inputs(NamedTuple):
    tokens: Tensor  # [batch, count]
    positions: Tensor  # [batch, count]
    kept: Tensor  # the indices of the tokens that get logits
    past: Tensor  # the number of tokens in the cache

    @classmethod
    def of(cls, tokens: Tensor, past: int = 0, positions: Tensor | None = None, keep: int | Tensor = 0) -> "Inputs":
        """`keep` is transformers' `logits_to_keep`: indices, or how many of the last tokens, with 0 for all."""
        count, device = tokens.shape[1], tokens.device
        if positions is None:
            positions = torch.arange(past, past + count, device=device)
        if not isinstance(keep, Tensor):
            keep = torch.arange(max(count - keep, 0) if keep else 0, count, device=device)
        given = (each.to(device, torch.int64).contiguous() for each in (tokens, positions.expand_as(tokens), keep))
        return cls(*given, torch.full((), past, device=device))  # type: ignore[call-arg]


def require_tokens(tokens: Any) -> None:
    if not (isinstance(tokens, Tensor) and tokens.dtype in (torch.int32, torch.int64) and tokens.dim() == 2):
        found = f"{tokens.dtype} of shape {list(tokens.shape)}" if isinstance(tokens, Tensor) else type(tokens).__name__
        raise QuantizationError(
            f"input_ids must be integers of shape [batch, tokens], but got {found}. Call the tokenizer with "
            "return_tensors='pt'."
        )
    if not tokens.numel():
        raise QuantizationError(f"input_ids of shape {list(tokens.shape)} are empty. Pass at least one token.")


def calls(batches: Iterable[Any], model: PreTrainedModel, limit: int | None) -> Iterator[tuple[Tensor, ...]]:
    """Yield the graph's arguments. Padding is left out, and what is longer than the context is cut into pieces."""
    if isinstance(batches, str | Tensor | Mapping) or not isinstance(batches, Iterable):
        raise QuantizationError(
            f"Expected an iterable of texts or batches, but got a {type(batches).__name__}. Put a single one in a list."
        )
    tokenizer = cache(lambda: _tokenizer_of(model))
    for batch in batches:
        if isinstance(batch, str):
            batch = tokenizer()(batch, return_tensors="pt", verbose=False)
            if not batch["input_ids"].numel():  # data sets have blank lines
                continue
        for tokens in _unpadded(batch):
            for piece in tokens.to(model.device).split(limit or tokens.shape[1], 1):
                yield tuple(Inputs.of(piece))


def _unpadded(batch: Any) -> list[Tensor]:
    if isinstance(batch, tuple | list) and len(batch) in (1, 2):
        batch = dict(zip(("input_ids", "attention_mask"), batch, strict=False))
    given = batch if isinstance(batch, Mapping) else {"input_ids": batch}
    tokens, mask = given.get("input_ids"), given.get("attention_mask")
    require_tokens(tokens)
    assert tokens is not None
    if mask is not None and not (isinstance(mask, Tensor) and mask.shape == tokens.shape):
        raise QuantizationError("A batch's attention_mask must be a tensor of the same shape as its input_ids.")
    if mask is None or mask.all():
        return [tokens]
    return [row[seen][None] for row, seen in zip(tokens, mask.bool(), strict=True) if seen.any()]


def _tokenizer_of(model: PreTrainedModel) -> Any:
    problem = f"Texts need the model's tokenizer, but '{model.name_or_path}' has none. Pass batches of token ids."
    if not model.name_or_path:
        raise QuantizationError(problem)
    try:
        tokenizer = AutoTokenizer.from_pretrained(model.name_or_path, trust_remote_code=False)
    except (OSError, ValueError, TypeError, ImportError) as error:
        raise QuantizationError(problem) from error
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # without its files, transformers may make an empty one
        raise QuantizationError(problem)
    return tokenizer
