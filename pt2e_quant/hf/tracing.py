"""Exports transformers' own code, with our op for its attention, and refuses what a KV cache cannot serve."""

import copy
import dataclasses
import inspect
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast

from pt2e_quant.base.errors import QuantizationError
from pt2e_quant.decoding.attention import CAUSAL_ATTENTION
from pt2e_quant.flow import tracing
from pt2e_quant.flow.batches import Call
from pt2e_quant.hf.inputs import Inputs

# transformers has renamed this argument and output.
CACHE = "cache" if "cache" in {each.name for each in dataclasses.fields(CausalLMOutputWithPast)} else "past_key_values"

_IMPLEMENTATION = "pt2e_quant"
_REMEDY = "Use pt2e_quant.quantize_weights, which keeps the model's own code."
# Arguments of attention that the mask already expresses, or that do not change its result.
_HARMLESS = frozenset({"dropout", "sliding_window", "is_causal", "position_ids", "use_cache", "cache_position"})


class _Mask(NamedTuple):
    """Stands for a mask on its way from the model to its attention."""

    window: int
    function: Callable[..., Tensor]


_masks: ContextVar[list[_Mask]] = ContextVar("masks")  # one for each call of attention


class _NoCache(transformers.Cache):
    """Hands back the keys and values that it is given. It has no layers in which a model could keep other state."""

    def __init__(self, past: Tensor) -> None:
        super().__init__(layers=[])
        self.past, self.updates = past, 0

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        self.updates += 1
        return key_states, value_states

    def get_seq_length(self, layer_idx: int = 0) -> Any:
        return self.past


def require_no_encoder(config: PreTrainedConfig) -> None:
    if config.is_encoder_decoder or getattr(config, "add_cross_attention", False):
        raise _refusal(config, "it has an encoder, and only decoder-only models are supported")


def require_decoder(model: Any) -> None:
    if not isinstance(model, PreTrainedModel):
        raise QuantizationError(
            f"Expected a name, a folder or a transformers model, but got a {type(model).__name__}. Other models go "
            "through pt2e_quant.quantize."
        )
    config = model.config
    require_no_encoder(config)
    if not model.can_generate():
        raise _refusal(config, f"a {type(model).__name__} is no causal language model")
    if getattr(config, "quantization_config", None) or hasattr(model, "graphs_to_report"):
        raise QuantizationError("This model is quantized already. Pass the float one.")
    kinds = getattr(config.get_text_config(), "layer_types", None) or ()
    if others := sorted(set(kinds) - {"full_attention", "sliding_attention"}):
        raise _refusal(config, f"it has layers of the kind {others[0]}, but only full and sliding attention are served")
    if getattr(model, "_is_stateful", False):
        raise _refusal(config, "it has state-space or recurrent layers, whose state is no KV cache")
    if "position_ids" not in inspect.signature(model.forward).parameters:
        raise _refusal(config, "it takes no position_ids")
    if len(devices := {str(each.device) for each in model.parameters()}) > 1 or devices == {"meta"}:
        raise QuantizationError(f"The model's weights are on {' and '.join(sorted(devices))}. Load it on one device.")


def context_limit(model: PreTrainedModel) -> int | None:
    limits = [getattr(model.config.get_text_config(), "max_position_embeddings", None)]
    return min(filter(None, [*limits, *(limit for *_, limit in _changing_rotaries(model))]), default=None)


def export(model: PreTrainedModel) -> ExportedProgram:
    """Return a graph from `Inputs` to logits, for any batch and length. Its layers keep their names."""
    example = Inputs.of(torch.zeros(2, 5, dtype=torch.int64, device=model.device), keep=3)
    sizes = {0: Dim.DYNAMIC, 1: Dim.DYNAMIC}
    masks: list[_Mask] = []
    token = _masks.set(masks)
    try:
        program = tracing.export(_twin(model), Call.of(example), (sizes, sizes, {0: Dim.DYNAMIC}, None))
    except (QuantizationError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
        raise _refusal(model.config, f"it does not export with plain causal attention ({cause})") from error
    finally:
        _masks.reset(token)
    if not all(map(_is_causal, set(masks))):
        raise _refusal(model.config, "its attention mask is neither causal nor a sliding window")
    return program


def _twin(model: PreTrainedModel) -> nn.Module:
    """Copy the modules and their configs, but no tensor. A wrapper would put its own name before every layer's."""
    twin = copy.deepcopy(model, {id(each): each for each in (*model.parameters(), *model.buffers())}).eval()
    for module in twin.modules():
        if isinstance(config := getattr(module, "config", None), PreTrainedConfig):
            config._attn_implementation, config._experts_implementation = _IMPLEMENTATION, "batched_mm"
            config.output_hidden_states = config.output_attentions = config.output_router_logits = False
    for module, kind, _ in list(_changing_rotaries(twin)):
        prefix = f"{kind}_" if kind else ""
        setattr(module, f"{prefix}inv_freq", getattr(module, f"{prefix}original_inv_freq").clone())
        module.rope_type = module.rope_type | {kind: "default"} if kind else "default"
    original = type(twin).forward
    selects = "logits_to_keep" in inspect.signature(original).parameters

    def forward(self: PreTrainedModel, tokens: Tensor, positions: Tensor, kept: Tensor, past: Tensor) -> Tensor:
        cache = _NoCache(past)
        options = {CACHE: cache, "use_cache": True, "return_dict": True} | ({"logits_to_keep": kept} if selects else {})
        logits: Tensor = original(self, input_ids=tokens, position_ids=positions, **options).logits
        if not 0 < cache.updates <= len(_masks.get()):
            raise _refusal(self.config, "it does not cache and attend through transformers' attention interface")
        return logits if selects else logits[:, kept]

    vars(twin).pop("forward", None)
    twin.__class__ = type(type(twin).__name__, (type(twin),), {"forward": forward})
    return twin


def _changing_rotaries(model: nn.Module) -> Iterator[tuple[Any, str | None, int]]:
    """Yield the rotary embeddings that change their frequencies past some length, their layer type, and that length."""
    module: Any
    for module in model.modules():
        types = getattr(module, "rope_type", {}) if hasattr(module, "original_max_seq_len") else {}
        for kind, rope in (types if isinstance(types, dict) else {None: types}).items():
            if rope == "longrope":
                parameters = module.config.rope_parameters
                yield module, kind, (parameters[kind] if kind else parameters)["original_max_position_embeddings"]
            elif "dynamic" in rope:
                yield module, kind, module.original_max_seq_len


def _mask(mask_function: Callable[..., Tensor], local_size: int | None = None, **_: Any) -> _Mask:
    return _Mask(local_size or 0, mask_function)


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    scaling: float | None = None,
    **more: Any,
) -> tuple[Tensor, None]:
    given = {name for name, each in more.items() if each is not None and each is not False}
    if unknown := sorted(given - _HARMLESS):
        meaning = {"s_aux": "attention sinks", "softcap": "a soft cap"}.get(unknown[0], f"'{unknown[0]}'")
        raise _refusal(module.config, f"its attention has {meaning}")
    if not isinstance(attention_mask, _Mask):
        raise _refusal(module.config, "it makes its own attention mask")
    _masks.get().append(attention_mask)
    scale = query.shape[3] ** -0.5 if scaling is None else float(scaling)
    return CAUSAL_ATTENTION(query, key.to(query.dtype), value.to(query.dtype), scale, attention_mask.window), None


def _is_causal(mask: _Mask) -> bool:
    """Try a mask's function at the start of a text, around the edge of its window, and far beyond."""
    places = torch.tensor([0, mask.window, 2 * mask.window, 1 << 24])[:, None] + torch.arange(-3, 4)
    keys = places.flatten().clamp(min=0)
    distance, zero = keys[:, None] - keys, torch.tensor(0)
    try:
        found = mask.function(zero, zero, keys[:, None], keys[None, :])
        return torch.equal(found, (distance >= 0) & (distance < (mask.window or torch.inf)))
    except (RuntimeError, IndexError, AssertionError):  # it depends on the inputs
        return False


def _refusal(config: PreTrainedConfig, reason: str) -> QuantizationError:
    return QuantizationError(f"hf.quantize cannot serve this {config.model_type} model: {reason}. {_REMEDY}")


transformers.AttentionInterface.register(_IMPLEMENTATION, _attention)
transformers.AttentionMaskInterface.register(_IMPLEMENTATION, _mask)
