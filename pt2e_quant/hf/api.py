"""From a name, a folder or a model to a quantized one that serves in its place."""

import os
import warnings
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from pt2e_quant import api
from pt2e_quant.algorithms.runs.recovery import Algorithms
from pt2e_quant.base.errors import ExportError, QuantizationError
from pt2e_quant.base.files import PathLike
from pt2e_quant.blockwise import in_turn, memory
from pt2e_quant.blockwise.settings import Settings
from pt2e_quant.decoding.cache import KVCache
from pt2e_quant.flow.lower import Backend
from pt2e_quant.hf import calibration as data
from pt2e_quant.hf import generating, in_place, loading, own_text, sentences, tracing
from pt2e_quant.hf.compressed import schemes
from pt2e_quant.hf.compressed.restriction import restricted
from pt2e_quant.hf.in_place_limit import limit_of
from pt2e_quant.hf.model import Quantized, extended
from pt2e_quant.layers.records import LOWERED

_INT8 = "w8a8-dynamic"


def quantize(
    model: nn.Module | PathLike,
    *,
    config: Any = None,
    calibration: Iterable[Any] | None = None,
    algorithms: Algorithms = None,
    backend: str | Backend = api.DEFAULT_BACKEND,
    strict: bool = False,
    kv_cache: torch.dtype | None = None,
    format: str | None = None,
) -> Any:
    """Return a quantized transformers model that serves where the float one did. A given model stays as it is.

    `model` may be a name on the hub, or a folder. `config` is by default "w8a8-dynamic", with "w8" for the layer that
    gives logits of tokens. `calibration` holds texts, or batches as a tokenizer or a processor returns them.
    For `algorithms`, a decoder can write its own. `kv_cache` is torch.float32, float16 or int8, and by default 16 bits
    wide. With `format="compressed-tensors"`, the model stays within what that format holds, or is refused before it is
    calibrated. The rest is as for `pt2e_quant.quantize`.
    """
    KVCache(kv_cache)  # wrong arguments fail before the model is loaded
    if format not in (None, schemes.NAME):
        raise QuantizationError(f"hf.quantize takes no format {format!r}. Use '{schemes.NAME}', or leave it out.")
    device = None if is_name(model) else device_of(model)
    settings = Settings.of(backend, _INT8 if config is None else config, algorithms, strict, device)
    given: Any = _float_model(os.fspath(model)) if is_name(model) else model  # type: ignore[arg-type]
    settings.require_selectors(given)
    if format is not None:
        _require_plain(given, kv_cache)
        settings = restricted(settings, given, _head_of(given))
    elif config is None and settings.backend.rules and (head := _head_of(given)):
        # A few huge channels may feed it. Rounding them raises GPT-2's perplexity by a fifth.
        settings.quantizer.set_module_name(head, "w8")
    reason = "it does not generate"
    if isinstance(given, PreTrainedModel) and given.can_generate():
        try:
            traced = tracing.trace(given, settings.dtype, settings.device)
        except ExportError as error:
            reason = str(error)
        else:
            return _generating(given, traced, calibration, settings, kv_cache)
    if kv_cache is not None:
        raise QuantizationError(f"This model cannot use our KV cache, since {reason}. Leave `kv_cache` out.")
    _, inner = next(in_place.outermost_models(given))
    if inner is given and given.can_generate():
        warnings.warn(
            f"This {given.config.model_type} model keeps transformers' own attention and cache, since {reason}. Its "
            "layers are quantized one by one, which is slower than one graph.",
            stacklevel=2,
        )
    return _in_place(given, inner, calibration, settings)


def _in_place(model: nn.Module, inner: PreTrainedModel, calibration: Iterable[Any] | None, settings: Settings) -> Any:
    """`inner` is the model itself, or the transformers model that it wraps."""
    is_of_sentences = sentences.is_one(model)
    if calibration is not None and is_of_sentences:
        calibration = sentences.calls(model, calibration)
    elif calibration is not None:
        calibration = data.keywords(calibration, inner, limit_of(inner))
    result = in_place.quantize(model, calibration, settings)
    for _, each in in_place.outermost_models(result):
        extended(each, Quantized)
    return sentences.serving(result) if is_of_sentences else result


def _generating(
    model: PreTrainedModel,
    traced: tracing.Traced,
    calibration: Iterable[Any] | None,
    settings: Settings,
    kv_cache: torch.dtype | None,
) -> Any:
    like = torch.empty(0, dtype=settings.dtype or model.dtype, device=settings.device)
    batches = None if calibration is None else data.keywords(calibration, model, traced.interface.limit)
    calls: Any
    if model.config.is_encoder_decoder:
        sources = batches and list(map(data.of_encoder, batches))
        result = in_place.quantize(model, sources, settings, within=generating.encoder_path(model))
        calls = batches and data.source_calls(batches, traced.interface, model, result.get_encoder(), like)
    else:
        result = memory.with_tensors(model, lambda tensor: tensor)
        texts = list(data.texts_in(batches or [], traced.interface.limit))
        texts = own_text.calibration_texts(texts, model, settings, partial(own_texts, model, traced, settings))
        calls = [traced.interface.inputs(each.to(settings.device)) for each in texts] if batches or texts else None
    graph = in_turn.quantize(traced.pieces, model, calls, settings)
    if not model.config.is_encoder_decoder:
        settings.require_any_quantized(graph.meta[LOWERED])
    return generating.serving(result, graph, traced.interface, kv_cache, like)


def own_texts(model: PreTrainedModel, traced: tracing.Traced, settings: Settings, tokens: int) -> list[torch.Tensor]:
    """In int8, the model writes several times as fast as in float, and its weights take less memory."""
    writer = model
    if settings.backend.decoder:
        plain = Settings.of(settings.backend, _INT8, None, False, settings.device)
        writer = _generating(model, traced, None, plain, None)
    return own_text.write(writer, model, tokens, traced.interface.limit)


def _require_plain(model: nn.Module, kv_cache: torch.dtype | None) -> None:
    if not isinstance(model, PreTrainedModel):
        raise QuantizationError(
            f"{schemes.NAME} holds a transformers model. Pass the one within the {type(model).__name__}."
        )
    if kv_cache is torch.int8:
        raise QuantizationError(f"{schemes.NAME} cannot express our int8 KV cache. Leave `kv_cache` out.")


def _float_model(name: str) -> Any:
    is_of_sentences = sentences.can_open(name) and not loading.quantized_file(name)
    return sentences.float_model(name) if is_of_sentences else loading.float_model(name)


def _head_of(model: nn.Module) -> str | None:
    head = model.get_output_embeddings() if isinstance(model, PreTrainedModel) and model.can_generate() else None
    return next((name for name, each in model.named_modules() if each is head), None)


def is_name(model: Any) -> bool:
    return isinstance(model, str | os.PathLike)


def device_of(model: Any) -> torch.device:
    if not (isinstance(model, nn.Module) and (found := next(in_place.outermost_models(model), None))):
        raise QuantizationError(
            f"Expected a name, a folder or a transformers model, but got a {type(model).__name__}. Other models go "
            "through pt2e_quant.quantize."
        )
    if any(isinstance(each, Quantized | torch.fx.GraphModule) for each in model.modules()):
        raise QuantizationError("This model is quantized already. Pass the float one.")
    loading.require_float(found[1].config)
    devices = {each.device for each in model.parameters()}
    if len(devices) > 1 or devices == {torch.device("meta")}:
        places = " and ".join(sorted(map(str, devices)))
        raise QuantizationError(f"The model's weights are on {places}. Load it on one device.")
    return devices.pop()
