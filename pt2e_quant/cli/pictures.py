"""Reads a folder of pictures as a viewer shows them. Pillow alone decides what is a picture."""

import os
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from pt2e_quant.base.errors import QuantizationError
from pt2e_quant.cli.models import Model
from pt2e_quant.cli.sampling import Sample, draw
from pt2e_quant.flow.batches import progress

_IMAGENET = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
_NAMES_SHOWN = 5  # of the files that have one suffix and one reason


def read_pictures(folder: Path, most: int, prepare: Callable[[Image.Image], Tensor]) -> list[Sample]:
    """Draw pictures from any depth of a folder, and name the files that were drawn but could not be read."""
    skipped: dict[Path, str] = {}  # with the reason
    paths = sorted(_visible_files(folder, skipped))
    samples: dict[str, Sample] = {}  # by real path, so that a link repeats no picture
    for path in progress(draw(paths, len(paths)), "Reading", "picture", min(len(paths), most)):
        try:
            picture = _decode(path)
        except Image.UnidentifiedImageError:
            skipped[path] = "no picture that Pillow reads"
        except Exception as error:  # each of Pillow's decoders has errors of its own
            skipped[path] = str(error)
        else:
            samples[os.path.realpath(path)] = (prepare(picture),)
        if len(samples) == most:
            break
    if skipped:
        note = f"Skipping {_listed(skipped)}. To use a picture among them, save it as PNG or JPEG."
        if not samples:
            raise QuantizationError(f"'{folder}' holds no samples. {note}")
        warnings.warn(note, stacklevel=1)
    return list(samples.values())


def plain_preparation(
    model: Model, mean: Sequence[float] | None, std: Sequence[float] | None
) -> Callable[[Image.Image], Tensor]:
    """Return what crops, scales and normalizes a picture for a model that has no way of its own."""
    (_, example), *others = model.inputs
    if others or example.dim() != 4 or example.shape[1] not in (1, 3) or not example.is_floating_point():
        raise QuantizationError(
            "Pictures need a model whose only input is [batch, 1 or 3 channels, height, width]. Save this one's "
            "inputs as .npy, .npz, .safetensors or .pt."
        )
    _, channels, height, width = example.shape
    usual_mean, usual_std = _IMAGENET if channels == 3 else ((0.0,), (1.0,))
    shift, spread = torch.tensor(mean or usual_mean), torch.tensor(std or usual_std)
    if not {len(shift), len(spread)} <= {1, channels} or not (shift / spread).isfinite().all():
        raise QuantizationError(f"--mean and --std take one finite number or {channels}, and no --std may be zero.")
    if not (mean or std):
        warnings.warn(
            f"A saved program does not say how to prepare pictures. Using mean {usual_mean} and std {usual_std} on "
            "values from 0 to 1; --mean and --std change that.",
            stacklevel=1,
        )

    def prepare(picture: Image.Image) -> Tensor:
        fitted = ImageOps.fit(picture.convert("RGB" if channels == 3 else "L"), (width, height))
        return ((torch.tensor(np.array(fitted)).view(height, width, -1) / 255 - shift) / spread).permute(2, 0, 1)

    return prepare


def _visible_files(root: Path, skipped: dict[Path, str]) -> Iterator[Path]:
    """Hidden files and folders hold thumbnails, backups and AppleDouble metadata, but no samples."""

    def skip(error: OSError) -> None:
        skipped[Path(error.filename)] = str(error.strerror)

    visited = set()
    for folder, subfolders, names in os.walk(root, onerror=skip, followlinks=True):
        if (real := os.path.realpath(folder)) in visited:
            subfolders.clear()
            continue
        visited.add(real)
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        yield from (Path(folder, name) for name in names if not name.startswith("."))


def _decode(path: Path) -> Image.Image:
    """Return a picture upright, in RGB, and on white where it is transparent."""
    if not path.is_file():  # opening a pipe would wait for ever
        raise ValueError("not a file, or a link that leads nowhere")
    with Image.open(path) as opened:
        picture = ImageOps.exif_transpose(opened)
    if picture.mode.startswith(("I", "F")):
        picture = _in_8_bits(picture, opened.format)
    return Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA")).convert("RGB")


def _in_8_bits(picture: Image.Image, format: str | None) -> Image.Image:
    """Scale deeper grays, which Pillow's `convert` would clip."""
    if picture.mode == "I" and format not in ("PNG", "PPM"):  # which have 16 bits at most
        raise ValueError("signed or 32-bit integers, which do not say what is white")
    white = 1 if picture.mode == "F" else 2**16 - 1
    levels = (np.asarray(picture, np.float32) * (255 / white)).round()
    if not 0 <= levels.min() <= levels.max() <= 255:
        raise ValueError(f"values outside of 0 to {white}")
    return Image.fromarray(levels.astype(np.uint8))


def _listed(skipped: dict[Path, str]) -> str:
    """Name a few files of each kind, so that a thousand label files hide no photo."""
    kinds = defaultdict(list)
    for path, reason in sorted(skipped.items()):
        kinds[path.suffix.lower(), reason].append(f"'{path}'")
    return "; ".join(
        ", ".join(names[:_NAMES_SHOWN])
        + (f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else "")
        + f" ({reason})"
        for (_, reason), names in kinds.items()
    )
