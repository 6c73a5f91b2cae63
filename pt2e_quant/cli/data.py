"""Reads calibration data as a model's batches."""

import itertools
import os
import random
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from PIL import Image, ImageOps
from torch import Tensor

from pt2e_quant.batches import Call, progress
from pt2e_quant.cli.models import Model
from pt2e_quant.errors import QuantizationError

_IMAGENET = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
_TENSOR_READERS: dict[str, Callable[[Path], Any]] = {
    ".npz": lambda path: {name: torch.from_numpy(array) for name, array in np.load(path).items()},
    ".safetensors": safetensors.torch.load_file,
    ".pt": lambda path: torch.load(path, map_location="cpu", weights_only=True, mmap=True),
}


@dataclass(frozen=True)
class Data:
    path: Path
    samples: int  # at most so many are drawn
    mean: Sequence[float] | None = None  # for the pictures of a saved program
    std: Sequence[float] | None = None

    def batches_for(self, model: Model) -> list[Call]:
        read = (
            self._pictures if self.path.is_dir() else self._tensors if self._suffix in _TENSOR_READERS else self._text
        )
        if batches := list(read(model)):
            return batches
        raise QuantizationError(f"'{self.path}' holds no samples. Name a folder of pictures, a text file or tensors.")

    @property
    def _suffix(self) -> str:
        return self.path.suffix.lower()

    def _pictures(self, model: Model) -> Iterator[Call]:
        prepare = model.from_picture or self._plain_preparation(model)
        paths = sorted(
            Path(folder, name) for folder, _, names in os.walk(self.path, followlinks=True) for name in names
        )
        pictures = itertools.islice(filter(None, map(_read_picture, _shuffled(paths))), self.samples)
        if samples := [
            prepare(each) for each in progress(pictures, "Reading", "picture", min(len(paths), self.samples))
        ]:
            yield from _in_batches(model, [torch.stack(samples)], range(len(samples)))

    def _plain_preparation(self, model: Model) -> Callable[[Image.Image], Tensor]:
        (_, example), *others = model.inputs
        if others or example.dim() != 4 or example.shape[1] not in (1, 3) or not example.is_floating_point():
            raise QuantizationError(
                "Pictures need a model whose only input is [batch, 1 or 3 channels, height, width]. Save this one's "
                "inputs as .npz, .safetensors or .pt."
            )
        _, channels, height, width = example.shape
        usual = _IMAGENET if channels == 3 else ((0.0,), (1.0,))
        mean, std = (
            torch.tensor(given or default) for given, default in zip((self.mean, self.std), usual, strict=True)
        )
        if not {len(mean), len(std)} <= {1, channels} or not std.all():
            raise QuantizationError(f"--mean and --std take one number or {channels}, and no --std may be zero.")
        if not (self.mean or self.std):
            warnings.warn(
                f"A saved program does not say how to prepare pictures. Using mean {usual[0]} and std {usual[1]} on "
                "values from 0 to 1; --mean and --std change that.",
                stacklevel=1,
            )

        def prepare(picture: Image.Image) -> Tensor:
            fitted = ImageOps.fit(picture.convert("RGB" if channels == 3 else "L"), (width, height))
            return ((torch.tensor(np.array(fitted)).view(height, width, -1) / 255 - mean) / std).permute(2, 0, 1)

        return prepare

    def _text(self, model: Model) -> Iterator[Call]:
        if model.from_text is None:
            raise QuantizationError(
                f"'{self.path}' would be read as text, but only an hf: model of text has a tokenizer. Pass a folder of "
                "pictures, or tensors as .npz, .safetensors or .pt."
            )
        try:
            with self.path.open(encoding="utf-8-sig") as file:
                lines = list(filter(None, map(str.strip, file)))
        except UnicodeDecodeError:
            raise QuantizationError(f"'{self.path}' is not UTF-8 text. Save it as UTF-8.") from None
        return (model.call_with(model.from_text(line)) for line in _shuffled(lines)[: self.samples])

    def _tensors(self, model: Model) -> Iterator[Call]:
        try:
            held = _TENSOR_READERS[self._suffix](self.path)
        except Exception as error:
            raise QuantizationError(
                f"'{self.path}' is damaged, or holds more than plain tensors. Save the model's inputs again."
            ) from error
        one_for_each_input = len(model.inputs) > 1 and isinstance(held, Sequence) and all(map(torch.is_tensor, held))
        parts = held if isinstance(held, Sequence) and not one_for_each_input else [held]
        for part in parts[: self.samples]:
            columns = self._columns(model, part)
            yield from _in_batches(model, columns, _shuffled(range(len(columns[0])))[: self.samples // len(parts) or 1])

    def _columns(self, model: Model, held: Any) -> list[Tensor]:
        """Return a tensor for each of the model's inputs, with the samples along its first axis."""
        names = model.input_names or [described.name for described, _ in model.inputs]
        if isinstance(held, Mapping):
            unnamed = [f"arr_{index}" for index in range(len(names))]  # as numpy.savez calls them
            keys = next((keys for keys in (names, unnamed) if set(keys) <= held.keys()), None)
            if keys is None and not len(held) == len(names) == 1:
                raise QuantizationError(f"'{self.path}' holds {list(held)}. Name them as the model's inputs: {names}.")
            held = [held[key] for key in keys or held]
        tensors = held if isinstance(held, Sequence) else [held]
        if len(tensors) != len(names) or not all(map(torch.is_tensor, tensors)):
            raise QuantizationError(
                f"'{self.path}' needs a tensor for each of the model's inputs, and no labels: {names}."
            )
        columns = []
        for name, tensor, (_, example) in zip(names, tensors, model.inputs, strict=True):
            if tensor.is_floating_point() != example.is_floating_point():
                raise QuantizationError(
                    f"'{self.path}' has {tensor.dtype} for '{name}', which takes {example.dtype}. Convert it."
                )
            extra_axes = tensor.dim() - example.dim()
            columns.append(tensor.flatten(0, extra_axes) if extra_axes >= 0 and tensor.dim() else tensor[None])
        if len(set(map(len, columns))) > 1:
            raise QuantizationError(f"The tensors in '{self.path}' differ in their number of samples. Make them equal.")
        return columns


def _in_batches(model: Model, columns: Sequence[Tensor], order: Sequence[int]) -> Iterator[Call]:
    """Cut samples into batches of the example's size. The first samples fill the last batch."""
    examples = [example for _, example in model.inputs]
    for start in range(0, len(order), size := len(examples[0])):
        taken = [order[index % len(order)] for index in range(start, start + size)]
        yield model.call_with(
            column[taken].to(example).contiguous() for column, example in zip(columns, examples, strict=True)
        )


def _shuffled(items: Sequence[Any]) -> list[Any]:
    """People sort their data by class, so its start is no fair sample."""
    return random.Random(0).sample(items, len(items))


def _read_picture(path: Path) -> Image.Image | None:
    """Return a picture as a viewer shows it, in RGB, or None for any other file."""
    try:
        with Image.open(path) as opened:
            picture = ImageOps.exif_transpose(opened)
    except (OSError, Image.DecompressionBombError) as error:
        if path.suffix.lower() in Image.registered_extensions() and not path.name.startswith("."):
            warnings.warn(f"Skipping '{path}': {error}", stacklevel=1)
        return None
    if picture.mode.startswith("I;16"):  # converting would clip it
        picture = picture.point(lambda level: level / 257)
    return Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA")).convert("RGB")
