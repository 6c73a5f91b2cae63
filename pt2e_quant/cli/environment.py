"""What this machine has, and what each backend and exporter still lacks."""

import platform
from collections.abc import Callable
from functools import partial
from importlib import metadata
from typing import Any

import torch

from pt2e_quant.api import BACKENDS, DEFAULT_BACKEND
from pt2e_quant.base.compilers import compiler
from pt2e_quant.base.errors import QuantizationError
from pt2e_quant.cli.formats import require_modules
from pt2e_quant.export.table import EXPORTERS

_PACKAGES = ("pt2e_quant", "torch", "triton", "executorch", "onnx", "onnxruntime", "timm", "transformers")


def describe() -> dict[str, Any]:
    installed = {each.name.lower().replace("-", "_"): each.version for each in metadata.distributions()}
    checks: dict[str, Callable[[], Any]] = {
        name: partial(each.require, each.default_device()) for name, each in BACKENDS.items()
    }
    checks |= {each.needs[0]: partial(require_modules, each) for each in EXPORTERS.values() if each.needs}
    missing = {name: _objection(check) for name, check in checks.items()}
    return {
        "versions": {"python": platform.python_version(), **{name: installed.get(name) for name in _PACKAGES}},
        "instruction_set": None if missing[DEFAULT_BACKEND] else checks[DEFAULT_BACKEND](),
        "compiler": None if _objection(compiler) else " ".join(compiler()),
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
        "missing": missing,
    }


def _objection(check: Callable[[], Any]) -> str | None:
    try:
        check()
    except (QuantizationError, ImportError) as error:
        return str(error).splitlines()[0]
    return None
