"""A conversation with a quantized language model."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor

from pt2e_quant import hf
from pt2e_quant.base.errors import QuantizationError
from pt2e_quant.hf import generating, loading, tracing
from pt2e_quant.hf.inputs import require_fit


class Chat:
    """A model without a chat template continues each prompt by itself."""

    def __init__(self, name: str, system: str | None, **settings: Any) -> None:
        """`settings` go to `hf.quantize`, unless the model is quantized already."""
        is_saved = loading.quantized_file(name) is not None
        if is_saved and settings:
            raise QuantizationError(f"'{name}' is quantized already. Leave --{min(settings)} out.")
        self._tokenizer = loading.tokenizer_of(name)
        if self._tokenizer is None:
            raise QuantizationError(
                f"Cannot load a tokenizer from '{name}'. Check that it is a language model's name or folder, and "
                "that it can be reached."
            )
        if system and not self._tokenizer.chat_template:
            raise QuantizationError(f"'{name}' has no chat template. Leave --system out.")
        self._model = hf.load(name) if is_saved else hf.quantize(name, **settings)
        if not self._model.can_generate() or self._model.main_input_name != "input_ids":
            raise QuantizationError(f"'{name}' does not generate from text. Give a language model.")
        self._messages = [{"role": "system", "content": system}] if system else []
        self._cache: Any = None
        self._cached: list[int] = []

    def answer(self, prompt: str, write: Callable[[str], None], max_new_tokens: int, temperature: float) -> None:
        messages = [*self._messages, {"role": "user", "content": prompt}]
        tokens = self._tokens_of(messages).to(self._model.device)
        start = 0 if self._model.config.is_encoder_decoder else tokens.shape[1]
        if limit := self._limit():
            require_fit(start + 1, limit)
            max_new_tokens = min(max_new_tokens, limit - max(start, 1))
        output = self._model.generate(
            tokens,
            attention_mask=torch.ones_like(tokens),
            max_new_tokens=max_new_tokens,
            num_beams=1,
            streamer=_Streamer(self._tokenizer, write),
            return_dict_in_generate=True,
            **{"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False},
            **self._cache_for(tokens[0].tolist()),
        )
        if isinstance(self._model, generating.Decoder):
            self._cache, self._cached = output[tracing.CACHE], output.sequences[0, :-1].tolist()
        answer = self._tokenizer.decode(output.sequences[0, start:], skip_special_tokens=True)
        self._messages = [*messages, {"role": "assistant", "content": answer}]

    def _limit(self) -> int | None:
        model = self._model
        return model.interface.limit if isinstance(model, generating.Generating) else tracing.stated_limit(model)

    def _tokens_of(self, messages: list[dict[str, str]]) -> Tensor:
        if not self._tokenizer.chat_template:
            return self._tokenizer(messages[-1]["content"], return_tensors="pt").input_ids
        return self._tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt").input_ids

    def _cache_for(self, tokens: list[int]) -> dict[str, Any]:
        """Keep the start that the last turn shares with this one. A template may rewrite earlier turns."""
        pairs = zip(self._cached, tokens[:-1], strict=False)
        if not (shared := len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))):
            return {}
        self._cache.crop(shared)
        return {tracing.CACHE: self._cache}


class _Streamer(transformers.TextStreamer):
    def __init__(self, tokenizer: Any, write: Callable[[str], None]) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self._write = write

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self._write(text + "\n" * stream_end)
