"""From a name, a folder or a model to one that generates."""

import os
from collections.abc import Iterable
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel

from pt2e_quant import api
from pt2e_quant.algorithms.runs.recovery import Algorithms
from pt2e_quant.base.errors import QuantizationError
from pt2e_quant.base.files import PathLike
from pt2e_quant.flow.lower import Backend
from pt2e_quant.hf import inputs, tracing
from pt2e_quant.hf.model import serving


def quantize(
    model: PreTrainedModel | PathLike,
    *,
    config: Any = "w8a8-dynamic",
    calibration: Iterable[Any] | None = None,
    algorithms: Algorithms = None,
    backend: str | Backend = api.DEFAULT_BACKEND,
    strict: bool = False,
) -> PreTrainedModel:
    """Return a quantized causal language model, with `forward` and `generate`. A given model stays as it is.

    `model` may be a name on the hub, or a folder. `calibration` holds texts, or batches of token ids as tensors or as
    a tokenizer returns them. The other arguments are those of `pt2e_quant.quantize`.
    """
    chosen = api.backend_named(backend)
    api.quantizer_for(chosen, config)  # a wrong config fails before the model is loaded
    device = model.device if isinstance(model, PreTrainedModel) else chosen.default_device()
    if chosen.device:  # so does a missing accelerator
        chosen.require(device)
    if isinstance(model, str | os.PathLike):
        model = _load(os.fspath(model), device)
    tracing.require_decoder(model)
    program, limit = tracing.export(model), tracing.context_limit(model)
    batches = None if calibration is None else inputs.calls(calibration, model, limit)
    options = {"backend": chosen, "config": config, "algorithms": algorithms, "strict": strict}
    return serving(api.quantize(program, (), batches, **options), model, limit)


def _load(name: str, device: torch.device) -> PreTrainedModel:
    try:
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
        tracing.require_no_encoder(config)
        dtype = torch.float32 if device.type == "cpu" else "auto"
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            name, dtype=dtype, trust_remote_code=False, output_loading_info=True
        )
    except QuantizationError:
        raise
    except (OSError, ValueError) as error:
        raise QuantizationError(
            f"Cannot load '{name}' as a causal language model: {str(error).splitlines()[0]} Check the name, or load "
            "the model yourself and pass it."
        ) from error
    model, found = loaded
    if missing := sorted(found["missing_keys"]):
        raise QuantizationError(
            f"'{name}' has no weights for {missing[0]}, which would be random. Pass a causal language model."
        )
    return model.to(device)
