"""Reads a float checkpoint, and what goes with it, from the hub or a folder. No code of the checkpoint's own runs."""

import contextlib
import warnings
from pathlib import Path
from typing import Any

import transformers
from transformers import AutoConfig, AutoTokenizer, PreTrainedConfig, PreTrainedModel

from pt2e_quant.base.errors import QuantizationError
from pt2e_quant.blockwise import memory

QUANTIZED = "quantized.safetensors"  # transformers does not look for this name, and so cannot misread the file

_UNREADABLE = (OSError, ValueError, TypeError, ImportError)


def float_model(name: str) -> PreTrainedModel:
    """Keep the checkpoint's dtype, in which transformers maps the weights and reads none until it is used."""
    if Path(name, QUANTIZED).exists():
        raise QuantizationError(f"'{name}' is quantized already. Open it with hf.load.")
    try:
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
        require_float(config)
        with memory.JoiningLater():
            model, found = _class_for(config).from_pretrained(name, dtype="auto", output_loading_info=True)
    except QuantizationError:
        raise
    except (OSError, ValueError) as error:
        raise QuantizationError(
            f"Cannot load '{name}': {str(error).splitlines()[0]} Check the name, or load the model and pass it."
        ) from error
    if missing := sorted(found["missing_keys"]):
        warnings.warn(
            f"'{name}' has no weights for {', '.join(missing[:3])}, which are now random. If the model uses them, load "
            "it with the class that fits its weights, and pass it.",
            stacklevel=4,
        )
    return model


def quantized_file(name: str) -> Path | None:
    with contextlib.suppress(OSError, ValueError):
        if found := transformers.utils.cached_file(name, QUANTIZED):
            return Path(found)
    return None


def require_float(config: PreTrainedConfig) -> None:
    if getattr(config, "quantization_config", None):
        raise QuantizationError("This model is quantized already. Pass the float one.")


def tokenizer_of(name: str | None) -> Any:
    with contextlib.suppress(*_UNREADABLE):
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False) if name else None
        # Without its files, transformers may make an empty one.
        return tokenizer if tokenizer is not None and len(tokenizer) > len(tokenizer.all_special_ids) + 1 else None
    return None


def processors_of(name: str | None) -> list[Any]:
    """Return what prepares a model's inputs: one processor for all, or else those of text, images and sound."""
    found = [tokenizer_of(name)]
    for kind in (transformers.AutoProcessor, transformers.AutoImageProcessor, transformers.AutoFeatureExtractor):
        with contextlib.suppress(*_UNREADABLE):
            processor = kind.from_pretrained(name, trust_remote_code=False) if name else None
            if isinstance(processor, transformers.ProcessorMixin):
                return [processor]
            found += [processor] * (not isinstance(processor, transformers.PreTrainedTokenizerBase))
    return [each for each in found if each is not None]


def _class_for(config: PreTrainedConfig) -> Any:
    """A checkpoint names its class, with its head. Old ones name classes that are gone."""
    for name in config.architectures or ():
        if hasattr(transformers, name):
            return getattr(transformers, name)
    for mapping in (transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING, transformers.MODEL_MAPPING):
        if type(config) in mapping:
            return mapping[type(config)]
    raise ValueError(f"transformers has no class for a model of the type '{config.model_type}'.")
