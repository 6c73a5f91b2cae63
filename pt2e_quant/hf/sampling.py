"""Greedy search and sampling, token for token as in transformers' loop, with fewer of torch's ops.

A step sweeps the weights through the CPU's caches. Each op after it therefore starts cold, and the many small ones of
transformers' loop take a third of a small model's time.
"""

import itertools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import EosTokenCriteria, GenerationConfig, GenerationMixin, MaxLengthCriteria
from transformers.generation import GenerateDecoderOnlyOutput, GenerateEncoderDecoderOutput

from pt2e_quant.base.torch_internals import has_hooks
from pt2e_quant.hf.tracing import CACHE

_MASK_GROWTH = 256  # tokens


def sample(
    model: Any,
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: GenerationConfig,
    streamer: Any = None,
    **given: Any,
) -> Any:
    """Take the arguments of transformers' `_sample`, for a model on the CPU that uses its cache."""
    config: Any = generation_config
    keeps_scores = config.return_dict_in_generate and config.output_scores
    keeps_logits = config.return_dict_in_generate and config.output_logits
    all_scores: Any = () if keeps_scores else None
    all_logits: Any = () if keeps_logits else None
    pads = any(hasattr(each, "eos_token_id") for each in stopping_criteria)
    may_stop, finished = _stop_filter(stopping_criteria), None

    step = (_DirectStep if _is_plain(model) else _Step)(model, given)
    logits = step.start(model._prefill(input_ids, config, given, is_first_iteration=not config.is_assistant))
    while True:
        scores = logits_processor(input_ids, logits)
        if keeps_scores:
            all_scores += (scores,)
        if keeps_logits:
            all_logits += (logits,)
        column = torch.multinomial(scores.softmax(-1), 1) if config.do_sample else _best(scores)
        if pads and finished is not None:
            column = torch.where(finished[:, None], config._pad_token_tensor, column)
        input_ids = torch.cat([input_ids, column], -1)
        if may_stop(input_ids.shape[1], column):
            stopped = stopping_criteria(input_ids, all_scores).bool()
            finished = stopped if finished is None else finished | stopped
        if streamer is not None:
            streamer.put(column[:, 0])
        if finished is not None and finished.all():
            break
        logits = step(input_ids, column)

    if streamer is not None:
        streamer.end()
    if not config.return_dict_in_generate:
        return input_ids
    output: Any = GenerateEncoderDecoderOutput if model.config.is_encoder_decoder else GenerateDecoderOnlyOutput
    return output(sequences=input_ids, scores=all_scores, logits=all_logits, **{CACHE: step.given.get(CACHE)})


class _Step:
    """Calls the model as transformers does."""

    def __init__(self, model: Any, given: dict[str, Any]) -> None:
        self._model, self.given, self._has_source = model, given, model.config.is_encoder_decoder

    def start(self, output: Any) -> Tensor:
        """Take the model's output for the text so far, and return the logits of the next token."""
        update = self._model._update_model_kwargs_for_generation
        self.given = update(output, self.given, is_encoder_decoder=self._has_source)
        return output.logits[:, -1].to(torch.float32, copy=True)  # a view would keep those of a whole prompt

    def __call__(self, text: Tensor, column: Tensor) -> Tensor:
        inputs = self._model.prepare_inputs_for_generation(text, next_sequence_length=1, **self.given)
        return self.start(self._model(**inputs, return_dict=True))


class _DirectStep(_Step):
    """Continues the mask and the positions itself. The model has checked those of the prompt."""

    def start(self, output: Any) -> Tensor:
        logits, given, prefix = super().start(output), self.given, "decoder_" * self._has_source
        mask, positions = given.get(f"{prefix}attention_mask"), given.get(f"{prefix}position_ids")
        self._mask = None if mask is None or mask.all() else mask.bool()
        self._positions = None if positions is None else positions[:, -1:] - 1
        self._source = ()
        if self._has_source:
            self._source = self._model.interface.source(given["encoder_outputs"][0], given.get("attention_mask"))
        return logits

    def __call__(self, text: Tensor, column: Tensor) -> Tensor:
        cache, mask = self.given[CACHE], None
        if self._mask is not None:
            if cache.length >= self._mask.shape[1]:
                self._mask = F.pad(self._mask, (0, _MASK_GROWTH), value=True)
            mask = self._mask[:, : cache.length + 1]
        if self._positions is not None:
            self._positions = self._positions + 1
        return self._model._append(cache, column, mask, self._positions, 1, self._source).select(1, 0).float()


def _is_plain(model: Any) -> bool:
    """Say whether neither a model's class nor its user has added to the way from one step to the next."""
    parts = ("prepare_inputs_for_generation", "_update_model_kwargs_for_generation")
    is_inherited = all(getattr(type(model), name) is getattr(GenerationMixin, name) for name in parts)
    return is_inherited and vars(model).keys().isdisjoint({"forward", *parts}) and not has_hooks(model)


def _best(scores: Tensor) -> Tensor:
    """numpy's search is vectorized, and torch's is not. Both find the first NaN, or else the first of the largest."""
    if scores.dtype != torch.float32:
        return scores.argmax(-1, keepdim=True)
    return torch.from_numpy(scores.numpy(force=True).argmax(-1)[:, None])


def _stop_filter(criteria: Any) -> Callable[[int, Tensor], bool]:
    """Return a test of a text's length and last tokens, which fails only if the criteria would do nothing."""
    lengths, ends = list[int](), set[int]()
    for each in criteria:
        if type(each) is MaxLengthCriteria:
            lengths += [each.max_length, each.max_position_embeddings or each.max_length]
        elif type(each) is EosTokenCriteria:
            ends.update(torch.as_tensor(each.eos_token_id).flatten().tolist())
        else:
            lengths.append(0)
    least = min(lengths, default=torch.inf)
    return lambda length, column: length >= least or not ends.isdisjoint(itertools.chain(*column.tolist()))
