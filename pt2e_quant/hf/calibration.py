"""Texts and batches, as a model or its graph takes them."""

from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationMixin, PreTrainedModel

from pt2e_quant.base.errors import QuantizationError
from pt2e_quant.hf import loading
from pt2e_quant.hf.inputs import Interface, require_tokens

Batch = dict[str, Any]

_OF_DECODER = ("labels", "decoder_input_ids", "decoder_attention_mask")
_WRITTEN_TOKENS = 32


def keywords(batches: Iterable[Any], model: PreTrainedModel, limit: int | None = None) -> list[Batch]:
    """Return each text or batch as a model's keyword arguments. Texts longer than `limit` are cut into pieces."""
    require_iterable(batches)
    tokenizer, found = cache(lambda: _tokenizer_of(model)), list[Batch]()
    for batch in batches:
        if isinstance(batch, str):
            if batch.strip():  # data sets have blank lines
                found += _pieces(tokenizer()(batch, return_tensors="pt", verbose=False), limit)
        elif isinstance(batch, tuple | list) and len(batch) in (1, 2):
            found.append(dict(zip((model.main_input_name, "attention_mask"), batch, strict=False)))
        else:
            found.append(dict(batch) if isinstance(batch, Mapping) else {model.main_input_name: batch})
    return require_any(found)


def require_iterable(batches: Any) -> None:
    if isinstance(batches, str | Tensor | Mapping) or not isinstance(batches, Iterable):
        raise QuantizationError(
            f"Expected an iterable of texts or batches, but got a {type(batches).__name__}. Put a single one in a list."
        )


def require_any(batches: list[Any]) -> list[Any]:
    if not batches:
        raise QuantizationError("There is nothing to calibrate or measure with. Pass at least one text or batch.")
    return batches


def of_encoder(batch: Batch) -> Batch:
    return {name: given for name, given in batch.items() if name not in _OF_DECODER}


def decoder_calls(batches: list[Batch], interface: Interface, device: torch.device) -> Iterator[tuple[Tensor, ...]]:
    """Yield the graph's arguments."""
    return (interface.inputs(tokens.to(device)) for tokens in texts_in(batches, interface.limit))


def texts_in(batches: list[Batch], limit: int | None) -> Iterator[Tensor]:
    """Yield [rows, tokens]. Padding is left out, and what is longer than the context is cut into pieces."""
    for batch in batches:
        for tokens in _unpadded(batch.get("input_ids"), batch.get("attention_mask")):
            yield from tokens.split(limit or tokens.shape[1], 1)


@torch.no_grad()
def source_calls(
    batches: list[Batch], interface: Interface, model: PreTrainedModel, encoder: nn.Module, like: Tensor
) -> Iterator[tuple[Tensor, ...]]:
    """The same for an encoder-decoder, for each sequence. The float model writes the targets that a batch lacks."""
    for batch in batches:
        targets = _targets(batch, model)
        given = placed(of_encoder(batch), like)
        encoded, unpadded = interface.source(encoder(**given)[0], given.get("attention_mask"))
        for tokens, states, seen in zip(targets, encoded, unpadded, strict=True):
            source = interface.source((states[seen] if interface.masks_source else states)[None], None)
            yield interface.inputs(tokens[None, : interface.limit].to(like.device), source=source)


def placed(batch: Batch, like: Tensor) -> Batch:
    return {
        name: each.to(like.device, like.dtype if each.is_floating_point() else None)
        if isinstance(each, Tensor)
        else each
        for name, each in batch.items()
    }


def _pieces(encoded: Mapping[str, Tensor], limit: int | None) -> list[Batch]:
    parts = (each.split(limit or each.shape[1], 1) for each in encoded.values())
    return [dict(zip(encoded, piece, strict=True)) for piece in zip(*parts, strict=True)]


def _targets(batch: Batch, model: PreTrainedModel) -> list[Tensor]:
    if (tokens := batch.get("decoder_input_ids")) is not None:
        return [row for rows in _unpadded(tokens, batch.get("decoder_attention_mask")) for row in rows]
    if (labels := batch.get("labels")) is not None:
        return [
            row[: max(int(count), 1)] for row, count in zip(shifted(labels, model), (labels >= 0).sum(1), strict=True)
        ]
    given = placed(batch, next(model.parameters()))
    options = {"do_sample": False, "num_beams": 1, "max_new_tokens": _WRITTEN_TOKENS, "return_dict_in_generate": False}
    return list(GenerationMixin.generate(model, **given, **options))


def shifted(labels: Tensor, model: PreTrainedModel) -> Tensor:
    """Return the decoder's input for some labels, in which a negative one is padding."""
    if prepare := getattr(model, "prepare_decoder_input_ids_from_labels", None):
        return prepare(labels)
    start = labels.new_full((len(labels), 1), model.config.decoder_start_token_id)
    return torch.cat([start, labels[:, :-1].masked_fill(labels[:, :-1] < 0, model.config.pad_token_id)], 1)


def _unpadded(tokens: Any, mask: Any) -> list[Tensor]:
    require_tokens(tokens)
    if mask is not None and not (isinstance(mask, Tensor) and mask.shape == tokens.shape):
        raise QuantizationError("A batch's attention_mask must be a tensor of the same shape as its input_ids.")
    if mask is None or mask.all():
        return [tokens]
    return [row[seen][None] for row, seen in zip(tokens, mask.bool(), strict=True) if seen.any()]


def _tokenizer_of(model: PreTrainedModel) -> Any:
    if (tokenizer := loading.tokenizer_of(model.name_or_path)) is None:
        raise QuantizationError(
            f"Texts need the model's tokenizer, but '{model.name_or_path}' has none. Pass batches of token ids."
        )
    return tokenizer
