"""Opens the model that a command names."""

import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram, ShapesCollection

from pt2e_quant.base.errors import QuantizationError
from pt2e_quant.base.torch_internals import pytree
from pt2e_quant.flow.batches import Call
from pt2e_quant.flow.tracing import require, trace
from pt2e_quant.graph.guard import DynamicSize, Input, InputGuard
from pt2e_quant.reporting.language import is_decoder

_EXAMPLE_TOKENS, _MOST_TOKENS = 128, 512


@dataclass(frozen=True)
class Model:
    """A float model, and what it knows about making its inputs."""

    program: ExportedProgram
    example: Call
    module: nn.Module | None = None  # what was exported
    from_picture: Callable[[Image.Image], Tensor] | None = None  # gives one sample of the only input
    from_text: Callable[[str], tuple[Tensor, ...]] | None = None  # gives a batch
    is_decoder: bool = False  # whether it predicts each next token

    @property
    def inputs(self) -> list[tuple[Input, Tensor]]:
        """Describe each tensor that the model takes, and give its example."""
        pairs = zip(InputGuard.of(self.program).inputs, pytree.tree_leaves(tuple(self.example)), strict=True)
        return [(described, example) for described, example in pairs if isinstance(example, Tensor)]

    @property
    def dynamic_shapes(self) -> ShapesCollection:
        shapes = ShapesCollection()
        for described, example in self.inputs:
            sizes = enumerate(described.shape)
            shapes[example] = {axis: Dim.AUTO(max=size.high) for axis, size in sizes if isinstance(size, DynamicSize)}
        return shapes

    def fixed_to(self, inputs: tuple[Tensor, ...]) -> ExportedProgram:
        """Export the model again, for exactly these shapes."""
        return trace(self.module or self.program.module(), inputs, None)

    def call_with(self, tensors: Iterable[Tensor]) -> Call:
        """Return the example, with other tensors in the place of its own."""
        given = iter(tensors)
        return Call(*pytree.tree_map_only(Tensor, lambda _: next(given), tuple(self.example)))


def open_model(name: str, *, for_serving: bool = False) -> Model:
    """`for_serving`, a model from a hub gets a dynamic batch and outputs with names. A saved one stays as it is."""
    hub, _, rest = name.partition(":")
    if hub == "timm" and rest:
        return _from_timm(rest, for_serving)
    if hub == "hf" and rest:
        return _from_transformers(rest, for_serving)
    if not Path(name).is_file():
        raise QuantizationError(f"There is no file '{name}'. Name a saved torch.export program, timm:NAME or hf:NAME.")
    return _from_file(Path(name))


def _from_file(path: Path) -> Model:
    try:
        with path.open("rb") as file:
            program = torch.export.load(file)
    except Exception as error:
        raise QuantizationError(
            f"'{path}' is not a program that this torch can load. Write one with torch.export.save."
        ) from error
    if program.example_inputs is None:
        raise QuantizationError(f"'{path}' has lost its example inputs. Export and save the model again.")
    return Model(program, Call(*program.example_inputs))


def _from_timm(name: str, for_serving: bool) -> Model:
    timm = require("timm", "timm")
    if not (timm.is_model(name) or name.startswith(("hf-hub:", "local-dir:"))):
        raise QuantizationError(f"timm has no model '{name}'. timm.list_models(pretrained=True) lists those it has.")
    module = timm.create_model(name, pretrained=True).eval()
    config = timm.data.resolve_model_data_config(module)
    example = (torch.randn(1, *config["input_size"]),)
    program = _traced(module, example, {}, for_serving)
    return Model(program, Call.of(example), module, from_picture=timm.data.create_transform(**config))


def _traced(module: nn.Module, example: tuple[Tensor, ...], axes: dict[int, Any], any_batch: bool) -> ExportedProgram:
    axes = {0: Dim.AUTO, **axes} if any_batch else axes
    return trace(module, example, (axes,) * len(example) if axes else None)


class _Transformer(nn.Module):
    """A transformers model with positional inputs. Its outputs are plain tensors, in a dict if they are `named`."""

    def __init__(self, model: nn.Module, *, named: bool) -> None:
        super().__init__()
        self.model, self.named = model, named

    def call(self, **inputs: Tensor) -> Any:
        outputs = self.model(**inputs)
        if self.named:
            return dict(outputs)
        return outputs[0] if len(outputs) == 1 else outputs.to_tuple()


class _OnPictures(_Transformer):
    def forward(self, pixel_values: Tensor) -> Any:
        return self.call(pixel_values=pixel_values)


class _OnText(_Transformer):
    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Any:
        return self.call(input_ids=input_ids, attention_mask=attention_mask)


def _from_transformers(name: str, for_serving: bool) -> Model:
    hf = require("transformers", "hf")
    if not sys.stderr.isatty():
        hf.logging.disable_progress_bar()
    config = hf.AutoConfig.from_pretrained(name, trust_remote_code=False)
    kind = getattr(hf, (config.architectures or ["AutoModel"])[0], None)
    if kind is None or config.is_encoder_decoder:
        raise _unsupported(name)
    config.use_cache = False
    module = kind.from_pretrained(name, config=config, dtype=torch.float32, trust_remote_code=False).eval()
    if module.main_input_name == "pixel_values":
        return _on_pictures(module, hf.AutoImageProcessor.from_pretrained(name, trust_remote_code=False), for_serving)
    if module.main_input_name == "input_ids":
        return _on_text(module, hf.AutoTokenizer.from_pretrained(name, trust_remote_code=False), for_serving)
    raise _unsupported(name)


def _on_pictures(module: nn.Module, processor: Any, for_serving: bool) -> Model:
    def from_picture(picture: Image.Image) -> Tensor:
        return processor(picture, return_tensors="pt")["pixel_values"][0]

    example = (from_picture(Image.new("RGB", (256, 256)))[None],)
    program = _traced(module := _OnPictures(module, named=for_serving).eval(), example, {}, for_serving)
    return Model(program, Call.of(example), module, from_picture=from_picture)


def _on_text(module: Any, tokenizer: Any, for_serving: bool) -> Model:
    names = ["input_ids", "attention_mask"]
    positions = getattr(module.config, "max_position_embeddings", _MOST_TOKENS)
    most = min(_MOST_TOKENS, tokenizer.model_max_length, positions)

    def from_text(text: str, length: int = most) -> tuple[Tensor, ...]:
        encoded = tokenizer(text, truncation=True, max_length=length, return_attention_mask=True, return_tensors="pt")
        return tuple(encoded[name] for name in names)

    example = from_text("An example. " * _EXAMPLE_TOKENS, min(most, _EXAMPLE_TOKENS))
    module = _OnText(module, named=for_serving).eval()
    program = _traced(module, example, {1: Dim.AUTO(max=most)}, for_serving)
    return Model(program, Call.of(example), module, from_text=from_text, is_decoder=is_decoder(module.model))


def _unsupported(name: str) -> QuantizationError:
    return QuantizationError(
        f"hf: takes transformers' own models of text or of pictures, without a separate decoder, and '{name}' is "
        "none. Export it with torch.export, and pass the saved program."
    )
