"""The inputs of a generating model's graph."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pt2e_quant.base.errors import QuantizationError


@dataclass(frozen=True)
class Interface:
    limit: int | None  # on the tokens of a text
    counts_by_size: bool  # whether the past is told by a tensor's sizes, and not by its value
    masks_source: bool = False  # whether cross-attention skips the source's padding

    def inputs(
        self,
        tokens: Tensor,
        past: int = 0,
        positions: Tensor | None = None,
        keep: int | Tensor = 0,
        source: Sequence[Tensor] = (),
    ) -> tuple[Tensor, ...]:
        """Return the tokens and their positions as [batch, count], the indices that get logits, the past, the source.

        `keep` is transformers' `logits_to_keep`: indices, or how many of the last tokens, with 0 for all.
        """
        count, device = tokens.shape[1], tokens.device
        if positions is None:
            positions = torch.arange(past, past + count, device=device)
        if not isinstance(keep, Tensor):
            keep = torch.arange(max(count - keep, 0) if keep else 0, count, device=device)
        if positions.shape != tokens.shape:
            positions = positions.expand_as(tokens)
        given = (_as_indices(each, device) for each in (tokens, positions, keep))
        if self.counts_by_size:
            return *given, torch.empty_strided((count, past + count), (0, 0), dtype=torch.bool, device=device), *source
        return *given, torch.full((), past, device=device), *source

    def source(self, encoded: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return an encoder's output, and which of its positions are no padding."""
        if mask is not None and mask.shape == encoded.shape[:2]:
            return encoded.contiguous(), mask.bool()
        if mask is not None and self.masks_source:
            raise QuantizationError(f"attention_mask must cover the encoder's output, {list(encoded.shape[:2])}.")
        return encoded.contiguous(), encoded.new_ones(encoded.shape[:2], dtype=torch.bool)


def _as_indices(tensor: Tensor, device: torch.device) -> Tensor:
    """Asking is quicker than an op that does nothing, which a step would feel."""
    fits = tensor.dtype == torch.int64 and tensor.device == device and tensor.is_contiguous()
    return tensor if fits else tensor.to(device, torch.int64).contiguous()


def require_tokens(tokens: Any) -> None:
    if not (isinstance(tokens, Tensor) and tokens.dtype in (torch.int32, torch.int64) and tokens.dim() == 2):
        found = f"{tokens.dtype} of shape {list(tokens.shape)}" if isinstance(tokens, Tensor) else type(tokens).__name__
        raise QuantizationError(
            f"input_ids must be integers of shape [batch, tokens], but got {found}. Call the tokenizer with "
            "return_tensors='pt'."
        )
    if not tokens.numel():
        raise QuantizationError(f"input_ids of shape {list(tokens.shape)} are empty. Pass at least one token.")


def require_fit(length: int, limit: int | None) -> None:
    if limit and length > limit:
        raise QuantizationError(
            f"The text has {length} tokens, but the model's context holds {limit}. Shorten the prompt, or generate "
            "fewer tokens."
        )
