"""What --backend names: one of ours, or the user's own as module:NAME or file.py:NAME."""

import importlib
import runpy
from typing import Any

import click

from pt2e_quant.api import DEFAULT_BACKEND, backend_named
from pt2e_quant.base import files
from pt2e_quant.base.errors import QuantizationError
from pt2e_quant.flow.lower import Backend


class BackendChoice(click.Choice):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        """The user's code runs later, where its output and its errors are handled."""
        return value if ":" in value else super().convert(value, param, ctx)


def open_backend(text: str | None) -> Backend:
    source, _, name = (text or DEFAULT_BACKEND).rpartition(":")
    if not source:
        return backend_named(name)
    try:
        is_file = source.endswith(".py")
        defined = runpy.run_path(str(files.existing(source))) if is_file else vars(importlib.import_module(source))
    except ImportError as error:
        raise QuantizationError(
            f"Cannot import the backend from '{source}': {error}. Install that, or add its folder to PYTHONPATH."
        ) from error
    backends = {key: each for key, each in defined.items() if isinstance(each, Backend)}
    if name not in backends:
        remedy = f"Use one of {', '.join(backends)}." if backends else "Assign a pq.Backend to that name there."
        raise QuantizationError(f"'{source}' has no Backend called '{name}'. {remedy}")
    return backends[name]
