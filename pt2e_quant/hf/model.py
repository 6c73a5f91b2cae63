"""A lowered graph behind the interface of a transformers model."""

import copy
import uuid
from collections.abc import Callable, Iterable
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import GraphModule
from transformers import GenerationConfig, GenerationMixin, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast

from pt2e_quant.base.errors import QuantizationError
from pt2e_quant.decoding.cache import KVCache, with_cache
from pt2e_quant.flow.lower import backends_of
from pt2e_quant.hf import inputs, tracing
from pt2e_quant.hf.tracing import CACHE


class Cache(KVCache, transformers.Cache):
    """Our cache, with the methods that `generate` calls."""

    def __init__(self, owner: uuid.UUID) -> None:
        transformers.Cache.__init__(self, layers=[])
        KVCache.__init__(self)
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


class QuantizedModel(PreTrainedModel, GenerationMixin):
    """A causal language model that computes with a lowered graph. It stays on its device and in its dtype."""

    def __init__(self, graph: GraphModule, original: PreTrainedModel, limit: int | None) -> None:
        config = copy.deepcopy(original.config)
        config._attn_implementation = config._experts_implementation = "eager"  # or transformers would look for them
        super().__init__(config)
        self.generation_config, self.loss_type = copy.deepcopy(original.generation_config), "ForCausalLM"
        self.graph, self.context_limit = graph, limit
        self._like = torch.empty(0, dtype=original.dtype, device=original.device)
        self._identity = uuid.uuid4()
        self._follow_graph()
        self.register_load_state_dict_post_hook(QuantizedModel._follow_graph)  # loading gives the graph new tensors

    def _follow_graph(self, *_: Any) -> None:
        self._run = with_cache(self.graph).forward  # not a submodule, since its tensors are the graph's
        self._steps = next((each.decoder(self.graph) for each in backends_of(self.graph) if each.decoder), None)

    @property
    def device(self) -> torch.device:
        return self._like.device

    @property
    def dtype(self) -> torch.dtype:
        return self._like.dtype

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        past_key_values: Cache | None = None,
        *,
        cache: Cache | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        return_dict: bool | None = None,
        **others: Any,
    ) -> CausalLMOutputWithPast | tuple[Any, ...]:
        """Take what the float model takes, but for embeddings, and return logits, the cache and any loss."""
        if given := [name for name, each in others.items() if each is not None and each is not False]:
            raise QuantizationError(
                f"The quantized model maps input_ids to logits, and does not support `{given[0]}`. Leave it out."
            )
        inputs.require_tokens(input_ids)
        assert input_ids is not None
        cache = past_key_values if cache is None else cache
        if use_cache is None:
            use_cache = getattr(self.config.get_text_config(), "use_cache", True)
        returns_cache = use_cache or cache is not None
        may_be_packed = not returns_cache and attention_mask is None
        if may_be_packed and position_ids is not None and (position_ids.diff() != 1).any():
            raise QuantizationError("These position_ids pack several texts in a row. Give each text a row of its own.")
        cache = Cache(self._identity) if cache is None else cache
        self._check(input_ids, attention_mask, position_ids, cache)
        # Buffers that outlive a call must not be inference tensors, which nothing may write to outside that mode.
        with torch.inference_mode(False), torch.no_grad(), torch.autocast(self.device.type, enabled=False):
            flat = inputs.Inputs.of(input_ids, cache.length, position_ids, logits_to_keep)
            is_step = cache.length > 0 and input_ids.shape[1] == len(flat.kept) == 1
            with cache.appending(input_ids, attention_mask):
                (logits,) = (self._steps if is_step and self._steps else self._run)(cache, *flat)
        loss = None if labels is None else self.loss_function(logits, labels, vocab_size=logits.shape[-1])
        fields: dict[str, Any] = {"loss": loss, "logits": logits, CACHE: cache if returns_cache else None}
        output = CausalLMOutputWithPast(**fields)
        return output.to_tuple() if return_dict is False else output

    def save_pretrained(self, *args: Any, **kwargs: Any) -> None:
        raise QuantizationError(
            "A quantized language model cannot be saved: its weights are packed for this machine's kernels. Keep the "
            "float checkpoint, and call hf.quantize on it again."
        )

    def graphs_to_report(
        self, reference: Any, batches: Iterable[Any] | None
    ) -> tuple[GraphModule, ExportedProgram | None, Iterable[Any] | None]:
        """Put the arguments of `pt2e_quant.report` in terms of graphs."""
        if reference is None or batches is None:
            return self.graph, None, None
        tracing.require_decoder(reference)
        if (reference.device, reference.dtype) != (self.device, self.dtype):
            raise QuantizationError(f"Move the float model to {self.device}, in {self.dtype}, as this one is.")
        return self.graph, tracing.export(reference), inputs.calls(batches, reference, self.context_limit)

    def _check(self, tokens: Tensor, mask: Any, positions: Tensor | None, cache: Any) -> None:
        if not isinstance(cache, Cache) or cache.owner != self._identity:
            raise QuantizationError(
                f"This {type(cache).__name__} is not one that this model made. Leave it out of the first call, and "
                "pass on the cache that the call returns."
            )
        if tokens.device != self.device:
            raise QuantizationError(f"input_ids are on {tokens.device}. Move the inputs to the model's {self.device}.")
        shape = [len(tokens), cache.length + tokens.shape[1]]
        if self.context_limit and shape[1] > self.context_limit:
            raise QuantizationError(
                f"The text has {shape[1]} tokens, but the model's context holds {self.context_limit}. Shorten the "
                "prompt, or generate fewer tokens."
            )
        if mask is not None and list(getattr(mask, "shape", ())) != shape:
            raise QuantizationError(f"attention_mask must cover the cached and the new tokens, with shape {shape}.")
        if positions is not None and positions.shape not in (tokens.shape, (1, tokens.shape[1])):
            raise QuantizationError(f"position_ids must have the shape of input_ids, {list(tokens.shape)}.")

    def _prepare_cache_for_generation(  # type: ignore[override]
        self, generation_config: GenerationConfig, model_kwargs: dict[str, Any], *args: Any, **kwargs: Any
    ) -> None:
        kind = generation_config.cache_implementation or ""
        if kind == "quantized" or "offloaded" in kind:
            raise QuantizationError(f"The model has its own KV cache, which cannot be '{kind}'. Leave that option out.")
        if model_kwargs.get(CACHE) is None and generation_config.use_cache is not False:
            model_kwargs[CACHE] = Cache(self._identity)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "QuantizedModel":
        moved = fn(self._like)
        if (moved.device, moved.dtype) != (self.device, self.dtype):
            raise QuantizationError(
                f"The model was quantized for {self.dtype} on {self.device}, and cannot become {moved.dtype} on "
                f"{moved.device}. Move the float model before quantizing it. Give a pipeline device=model.device."
            )
        return self


def serving(graph: GraphModule, original: PreTrainedModel, limit: int | None) -> PreTrainedModel:
    """A pipeline knows the models that it supports by the names of their classes, so ours takes the original's."""
    model: PreTrainedModel = type(type(original).__name__, (QuantizedModel,), {})(graph, original, limit)
    return model.eval()
