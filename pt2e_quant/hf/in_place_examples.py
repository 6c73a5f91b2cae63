"""Inputs that show which calls a transformers model makes of its submodules."""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

Inputs = dict[str, Any]

_TOKENS = 12
_SAMPLES = 8000  # of sound
_FRAMES = 96  # of features of sound


def guesses(model: PreTrainedModel) -> Iterator[Inputs]:
    """Yield batches of two, by the names of the model's arguments. The model may refuse all but one."""
    config, names = model.config, inspect.signature(model.forward).parameters
    generator = torch.Generator().manual_seed(0)

    def size(*keys: str, default: Any = None) -> Any:
        configs = [config, *filter(None, (getattr(config, name, None) for name in config.sub_configs))]
        return next(filter(None, (getattr(each, key, None) for key in keys for each in configs)), default)

    def noise(*shape: int) -> Tensor:
        return torch.randn(2, *shape, generator=generator)

    known: Inputs = {}
    if "input_ids" in names:
        tokens = torch.randint(
            3, max(min(size("vocab_size", default=32) // 2, 1000), 4), (2, _TOKENS), generator=generator
        )
        if isinstance(end := size("eos_token_id"), int) and end < size("vocab_size", default=0):
            tokens[:, -1] = end  # some heads look for it
        known["input_ids"] = tokens
    if "decoder_input_ids" in names:
        known["decoder_input_ids"] = torch.full((2, 5), 3)
    side, channels = size("image_size", default=224), size("num_channels", default=3)
    picture = (channels, *side[:2]) if isinstance(side, list | tuple) else (channels, side, side)
    video = (size("num_frames", "frames_per_clip", default=2), *picture)
    bins = size("num_mel_bins", "feature_projection_input_dim", "input_feat_per_channel", default=80)
    shapes = {
        "pixel_values": [picture, video],
        "pixel_values_videos": [video],
        "input_values": [(_SAMPLES,), (size("max_length", default=_FRAMES), bins), (1, _SAMPLES)],
        "input_features": [(bins, 2 * size("max_source_positions", default=_FRAMES)), (_FRAMES, bins)],
    }
    # A language model wants its pictures and sounds marked in the text, which only its processor can do.
    if not (model.can_generate() and model.main_input_name == "input_ids"):
        yield from (known | {name: noise(*shape)} for name in shapes if name in names for shape in shapes[name])
    if known:
        yield known
        yield {name: tokens for name, tokens in known.items() if name == "input_ids"}
        yield {name: tokens[:, None] for name, tokens in known.items()}  # of multiple choice


def variations(model: PreTrainedModel, batch: Mapping[str, Any]) -> Iterator[Inputs]:
    """Yield a batch with other sizes, with padding and without. The model may refuse some."""
    names = inspect.signature(model.forward).parameters
    batch = {name: given for name, given in batch.items() if name != "labels" and not name.startswith("output_")}
    main = next((batch[name] for name in ("input_ids", "input_values", "input_features") if name in batch), None)
    takes_mask = "attention_mask" in batch or (
        main is not None and "attention_mask" in names and ("input_ids" in batch or main.dim() == 2)
    )
    # One token may take a path of its own. A larger picture shows which sizes vary, even after many strides.
    extreme = 0.0 if "input_ids" in batch else 1.6 if "pixel_values" in batch else 1.0
    for rows, share in ((2, 1.0), (3, 0.75), (1, 1.0), (1, extreme)):
        varied = _resized(batch, rows, share)
        if not takes_mask:
            yield varied
            continue
        like: Any = varied.pop("attention_mask", None)
        like = varied.get("input_ids", varied.get("input_values")) if like is None else like
        mask = torch.ones_like(like, dtype=torch.int64)
        mask[0, ..., mask.shape[-1] * 3 // 4 :] = rows == 1
        yield varied | {"attention_mask": mask}
        if rows == 2:
            yield varied


def _resized(batch: Inputs, rows: int, share: float) -> Inputs:
    """Take or repeat some rows, and a share of each text, sound or picture: at least one token."""
    count = next((len(each) for each in batch.values() if isinstance(each, Tensor) and each.dim()), 1)

    def last(x: Tensor, axis: int, size: int) -> Tensor:
        return x.index_select(axis, torch.arange(-max(size, 1), 0, device=x.device) % x.shape[axis])

    def resized(name: str, x: Any) -> Any:
        if not (isinstance(x, Tensor) and x.dim() and len(x) == count):
            return x
        is_picture = name.startswith("pixel")
        for axis in range(1, x.dim())[-2:] if is_picture else range(1, x.dim())[:1]:
            x = last(x, axis, round(x.shape[axis] * (share or is_picture)))
        return last(x, 0, rows)

    return {name: resized(name, x) for name, x in batch.items()}
