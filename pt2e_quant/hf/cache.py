"""Our KV cache, with the methods that `generate` calls."""

import uuid

import torch
import transformers
from torch import Tensor

from pt2e_quant.decoding.cache import KVCache


class Cache(KVCache, transformers.Cache):
    def __init__(self, owner: uuid.UUID, dtype: torch.dtype | None) -> None:
        transformers.Cache.__init__(self, layers=[])
        KVCache.__init__(self, dtype)
        self.owner = owner

    def __repr__(self) -> str:
        return f"Cache(sequences={len(self.unpadded)}, length={self.length})"

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.length

    def get_max_length(self, layer_idx: int | None = None) -> int:
        return -1  # it grows

    def crop(self, tokens_to_remove: int) -> None:
        """Remove `-tokens_to_remove` tokens. A positive number is the length to keep."""
        count = int(tokens_to_remove)
        self.length = min(self.length, count) if count > 0 else max(self.length + count, 0)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_select_indices(self, indices: Tensor) -> None:
        with torch.inference_mode(False):
            self.select(indices)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(len(self.unpadded)).repeat_interleave(repeats))
