"""transformers' logits processors, without the search of the whole vocabulary that some of them repeat at each step."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any

import torch
import transformers
from torch import Tensor

# For a text of some length, the tokens that each of these forbids. A subclass may do otherwise.
_FORBIDDEN: dict[type, Callable[[Any, int], Tensor | None]] = {
    transformers.MinLengthLogitsProcessor: lambda p, length: p.eos_token_id if length < p.min_length else None,
    transformers.MinNewTokensLengthLogitsProcessor: lambda p, length: (
        p.eos_token_id if length - p.prompt_length_to_skip < p.min_new_tokens else None
    ),
    transformers.SuppressTokensLogitsProcessor: lambda p, length: p.suppress_tokens,
    transformers.SuppressTokensAtBeginLogitsProcessor: lambda p, length: (
        p.begin_suppress_tokens if length == p.begin_index else None
    ),
}


class Processors(transformers.LogitsProcessorList):
    def __init__(self, processors: Iterable[Any] = ()) -> None:
        super().__init__(processors)
        self._plain = [each for each in self if len(inspect.signature(each.__call__).parameters) <= 2]
        self._indices: dict[tuple[Tensor, int], Tensor] = {}

    def __call__(self, input_ids: Any, scores: Any, **kwargs: Any) -> Any:
        for processor in self:
            if type(processor) in _FORBIDDEN:
                if (tokens := _FORBIDDEN[type(processor)](processor, input_ids.shape[-1])) is not None:
                    scores = scores.index_fill(-1, self._known(tokens, scores), -torch.inf)
            elif any(processor is each for each in self._plain):
                scores = processor(input_ids, scores)
            else:
                scores = transformers.LogitsProcessorList([processor])(input_ids, scores, **kwargs)
        return scores

    def _known(self, tokens: Tensor, scores: Tensor) -> Tensor:
        """Leave out the tokens that have no score."""
        key = tokens, scores.shape[-1]
        if key not in self._indices:
            self._indices[key] = tokens[(tokens >= 0) & (tokens < scores.shape[-1])].to(scores.device, torch.int64)
        return self._indices[key]
