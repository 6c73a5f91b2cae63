"""How close a language model's predictions are to the float model's."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from pt2e_quant.base.torch_internals import pytree
from pt2e_quant.flow.batches import Batch, Call, calls
from pt2e_quant.reporting.result import Report

_TOKENS_AT_ONCE = 128  # each has a float for every word


def is_decoder(model: Any) -> bool:
    """Say whether it is a transformers model that predicts each next token of its input."""
    generates = hasattr(model, "can_generate") and model.can_generate()
    return bool(generates and not model.config.is_encoder_decoder and model.main_input_name == "input_ids")


@torch.no_grad()
def scored(
    report: Report, model: Callable[..., Any], reference: Callable[..., Any], batches: Iterable[Batch]
) -> Report:
    """Add the scores of each token that follows another. Both models take tokens first, and give logits."""
    sums, count = torch.zeros(4, dtype=torch.float64), 0
    for call in calls(batches, "Scoring"):
        tokens = call.kwargs.get("input_ids", next(iter(call.args), None))
        if tokens is None:  # the batch holds embeddings
            continue
        actual, exact = (_logits(call.on(each), tokens) for each in (model, reference))
        if actual is None or exact is None:
            continue
        seen = _unpadded(call, tokens)
        for places in (seen[:, :-1] & seen[:, 1:]).nonzero().split(_TOKENS_AT_ONCE):
            rows, columns = places.unbind(1)
            sums += _sums(actual[rows, columns], exact[rows, columns], tokens[rows, columns + 1])
            count += len(places)
    if not count:
        return report
    loss, float_loss, divergence, agreement = sums / count
    return replace(
        report,
        perplexity=float(loss.exp()),
        float_perplexity=float(float_loss.exp()),
        kl_divergence=max(float(divergence), 0.0),
        top_token_agreement=float(agreement),
    )


def _logits(outputs: Any, tokens: Tensor) -> Tensor | None:
    tensors = (each for each in pytree.tree_leaves(outputs) if isinstance(each, Tensor))
    return next((each for each in tensors if each.shape[:-1] == tokens.shape), None)


def _unpadded(call: Call, tokens: Tensor) -> Tensor:
    mask = call.kwargs.get("attention_mask", call.args[1] if len(call.args) == 2 else None)
    is_mask = isinstance(mask, Tensor) and mask.shape == tokens.shape
    return mask.bool() if is_mask else torch.ones_like(tokens, dtype=torch.bool)  # type: ignore[union-attr]


def _sums(logits: Tensor, float_logits: Tensor, targets: Tensor) -> Tensor:
    actual, exact = logits.float().log_softmax(1), float_logits.float().to(logits.device).log_softmax(1)
    losses = (-each.gather(1, targets[:, None].long().to(each.device)).sum() for each in (actual, exact))
    divergence = (exact.exp() * (exact - actual)).where(exact > -math.inf, 0).sum()
    return torch.stack([*losses, divergence, (actual.argmax(1) == exact.argmax(1)).sum()]).cpu()
