"""What this machine has, and what each backend still lacks."""

import platform
from collections.abc import Callable
from functools import partial
from importlib import metadata
from typing import Any

import torch

from pt2e_quant.base.errors import QuantizationError
from pt2e_quant.flow.tracing import require
from pt2e_quant.kernels.cuda import cards
from pt2e_quant.kernels.x86 import build, instruction_set

_PACKAGES = ("pt2e_quant", "torch", "triton", "executorch", "onnx", "onnxruntime", "timm", "transformers")


def describe() -> dict[str, Any]:
    installed = {each.name.lower().replace("-", "_"): each.version for each in metadata.distributions()}
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else None
    needs: dict[str, list[Callable[[], Any]]] = {
        "x86": [instruction_set],
        "cuda": [partial(require, "triton", "cuda"), partial(cards.card_for, torch.device("cuda" if gpu else "cpu"))],
        "xnnpack": [partial(require, "executorch", "executorch")],
        "onnx": [partial(require, module, "onnx") for module in ("onnxscript", "onnxruntime")],
    }
    missing = {name: next(filter(None, map(_objection, checks)), None) for name, checks in needs.items()}
    return {
        "versions": {"python": platform.python_version(), **{name: installed.get(name) for name in _PACKAGES}},
        "instruction_set": None if missing["x86"] else instruction_set(),
        "compiler": None if _objection(build.compiler) else " ".join(build.compiler()),
        "gpu": gpu,
        "missing": missing,
    }


def _objection(check: Callable[[], Any]) -> str | None:
    try:
        check()
    except (QuantizationError, ImportError) as error:
        return str(error).splitlines()[0]
    return None
