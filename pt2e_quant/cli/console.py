"""What every command does with its result, its warnings and its errors."""

import functools
import json
import logging
import math
import signal
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout
from pathlib import Path
from typing import Any, NamedTuple

import click
import torch

import pt2e_quant
from pt2e_quant.base.errors import QuantizationError
from pt2e_quant.base.torch_internals import pytree

takes_debug = click.option("--debug", is_flag=True, help="Show tracebacks, and the messages of other libraries.")


class Result(NamedTuple):
    text: str
    data: dict[str, Any]


def prints_result(command: Callable[..., Result]) -> Callable[..., None]:
    """Keep stdout for the result, and turn an error into one line."""

    @click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
    @takes_debug
    @functools.wraps(command)
    def run(as_json: bool, debug: bool, **options: Any) -> None:
        with running(debug):
            result = command(**options)
        finite = pytree.tree_map_only(float, lambda number: number if math.isfinite(number) else None, result.data)
        click.echo(json.dumps(finite, indent=2) if as_json else result.text)

    return run


@contextmanager
def running(debug: bool) -> Iterator[None]:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # unwinds, so that no partial file stays
    with redirect_stdout(sys.stderr), torch.no_grad(), nullcontext() if debug else _tersely():
        yield


@contextmanager
def _tersely() -> Iterator[None]:
    def show(message: Warning | str, category: type[Warning], filename: str, *_: Any, **__: Any) -> None:
        if category is UserWarning and Path(filename).is_relative_to(Path(pt2e_quant.__file__).parent):
            click.echo(f"Note: {message}", err=True)

    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = show
            yield
    except (QuantizationError, ImportError) as error:
        raise click.ClickException(" ".join(str(error).split())) from error
    except Exception as error:
        cause = " ".join(str(error).split())[:400]
        raise click.ClickException(f"{type(error).__name__}: {cause} (--debug shows more.)") from error
    finally:
        logging.disable(logging.NOTSET)
