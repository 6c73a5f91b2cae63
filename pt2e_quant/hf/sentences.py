"""Models of sentence-transformers: a transformers model, in a sequence of modules that the library saves itself."""

import contextlib
import importlib.util
import json
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers.utils import cached_file

from pt2e_quant.base.errors import QuantizationError
from pt2e_quant.flow.batches import Call
from pt2e_quant.flow.tracing import require
from pt2e_quant.hf.calibration import require_any, require_iterable

_LIBRARY = "sentence_transformers"


def is_one(model: Any) -> bool:
    return any(kind.__module__.startswith(f"{_LIBRARY}.") for kind in type(model).__mro__)


def can_open(name: str) -> bool:
    return importlib.util.find_spec(_LIBRARY) is not None and has_modules(name)


def has_modules(name: str) -> bool:
    return _read(name, "modules.json") is not None


def float_model(name: str) -> Any:
    return _class_for(name)(name, device="cpu")


def calls(model: Any, batches: Iterable[Any]) -> list[Call]:
    """Return the model's arguments for each text, list of texts, or batch of features."""
    require_iterable(batches)
    prompt = model.prompts.get(model.default_prompt_name)

    def features(batch: Any) -> dict[str, Any]:
        if isinstance(batch, Mapping) and any(isinstance(each, torch.Tensor) for each in batch.values()):
            return dict(batch)
        return dict(model.preprocess([batch] if model.is_singular_input(batch) else batch, prompt=prompt))

    return require_any([Call((features(batch),), {}) for batch in batches])


def serving(model: Any) -> Any:
    model.calls_to_report = partial(calls, model)
    return model


def load(folder: str, inner: Any) -> Any:
    """Let the library build its modules, around the transformers model that was loaded."""
    library = require(f"{_LIBRARY}.base.modules", "sentence-transformers")

    class Transformer(library.Transformer):  # type: ignore[name-defined]
        def _load_model(self, *_: Any, **__: Any) -> Any:
            return inner

    classes = {f"{library.Transformer.__module__}.Transformer": Transformer}
    model = _class_for(folder)._load_with_module_classes(folder, classes, device=str(inner.device))
    del model._module_classes
    for module in model.modules():
        if isinstance(module, Transformer):
            module.__class__ = library.Transformer  # saving writes the name of the class
    return serving(model.eval())


def _class_for(name: str) -> Any:
    kind = (_read(name, "config_sentence_transformers.json") or {}).get("model_type", "SentenceTransformer")
    found = getattr(importlib.import_module(_LIBRARY), kind, None)
    if not (isinstance(found, type) and issubclass(found, torch.nn.Module)):
        raise QuantizationError(f"sentence-transformers has no {kind}. Load '{name}' yourself, and pass the model.")
    return found


def _read(name: str, file: str) -> Any:
    with contextlib.suppress(OSError, ValueError):
        return json.loads(Path(cached_file(name, file) or "").read_text(encoding="utf-8"))
    return None
