"""Runs a file in its own runtime before it is handed over, and finds the op at fault if it is wrong."""

import importlib
import logging
import textwrap
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor
from torch.fx import GraphModule, Node

from pt2e_quant.base.errors import QuantizationError
from pt2e_quant.export import prefixes
from pt2e_quant.export.comparison import Difference, Reference
from pt2e_quant.export.isolation import RuntimeFailure, run_apart
from pt2e_quant.export.other_sizes import OtherSizesError, neighbours
from pt2e_quant.flow.batches import Batch, Call, flattener
from pt2e_quant.graph import devices
from pt2e_quant.graph.guard import GUARD
from pt2e_quant.graph.modules import written_buffers
from pt2e_quant.graph.nodes import describe, op_name

_SEARCH_SECONDS = 300  # each try exports a part of the model again
_logger = logging.getLogger(__name__)


class Runtime(NamedTuple):
    name: str
    write: Callable[[GraphModule, Path], Any]
    load: Callable[[Path], Callable[..., Any]]  # what it returns takes the flattened inputs
    may_grow: bool = True  # whether a size without an upper bound may exceed the example's
    remedy: str = ""  # one more to suggest


def prove(file: Path, model: GraphModule, example: Batch, runtime: Runtime) -> None:
    """Raise unless a file that was written from a model gives the model's results on the example."""
    try:
        reference = Reference(model, Call.of(example).on(flattener(model)))
    except Exception as error:  # export never looks at an example's values, so they may be any
        warn_untried(f"the model itself does not run on the example ({str(error).splitlines()[0]})", stacklevel=5)
        return
    if (fault := _fault(file, reference, runtime)) is None:
        _prove_other_sizes(file, reference, runtime)
        return
    if fault.call:
        advice = (
            f"The likely cause is the writing to {', '.join(map(repr, written_buffers(model)))}, which the file does "
            "not keep between calls. Make that state an input and an output of the model."
        )
    else:
        advice = _advice(_suspects(file, reference, runtime))
    skipping = "To write the file as it is, pass check=False, or --no-check on the command line."
    remedies = " ".join(filter(None, (advice, runtime.remedy, skipping)))
    raise QuantizationError(f"The file was not written, because in {runtime.name} {fault.text}\n{remedies}")


@contextmanager
def converting(destination: str) -> Iterator[None]:
    """Shorten a converter's report to its first cause, which names the op."""
    try:
        yield
    except OSError:
        raise
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise QuantizationError(
            f"The model cannot be written for {destination}: {textwrap.shorten(str(cause), 400)}\n"
            "Compute that part with other ops, or outside the model, or ship the model with export_aoti."
        ) from error


def can_import(runtime: str) -> bool:
    """Import a runtime, or warn that it is missing."""
    try:
        importlib.import_module(runtime)
    except ImportError as error:
        warn_untried(f"{runtime} cannot be imported ({error})", stacklevel=5)
        return False
    return True


def warn_untried(reason: str, stacklevel: int = 4) -> None:
    warnings.warn(
        f"The file was not tried, because {reason}. Compare it with the model where it is to run.",
        stacklevel=stacklevel,
    )


def _prove_other_sizes(file: Path, example: Reference, runtime: Runtime) -> None:
    for inputs in neighbours(getattr(example.model, GUARD).inputs, example.inputs, may_grow=runtime.may_grow):
        try:
            reference = Reference(example.model, inputs)
        except Exception:  # the model wants multiples, say
            continue
        if fault := _fault(file, reference, runtime):
            shapes = ", ".join(str(list(x.shape)) for x in inputs if isinstance(x, Tensor))
            raise OtherSizesError(f"on inputs of shape {shapes} in {runtime.name} {fault.text}")
        return


def _fault(file: Path, reference: Reference, runtime: Runtime) -> Difference | None:
    places = [devices.home_of(reference.model), *(x.device for x in reference.inputs if isinstance(x, Tensor))]
    try:
        results = run_apart(
            lambda: reference.results_of(runtime.load(file)), on_cpu=all(place.type == "cpu" for place in places)
        )
    except RuntimeFailure as failure:
        return Difference(0, f"it does not run:\n{failure}")
    found = reference.difference(results)
    return found and found._replace(text=f"it differs from the model: {found.text}.")


def _suspects(file: Path, reference: Reference, runtime: Runtime) -> list[Node]:
    """Bisect for the shortest beginning of the model that goes wrong too. One op is left, unless time runs out."""
    steps, deadline = prefixes.steps(reference.model), time.monotonic() + _SEARCH_SECONDS
    good, bad, cuts = 0, len(steps), list(range(1, len(steps)))
    _logger.warning("The file is wrong in %s. Exporting parts of the model, to find the op at fault.", runtime.name)
    while (cuts := [cut for cut in cuts if good < cut < bad]) and time.monotonic() < deadline:
        middle = cuts.pop(len(cuts) // 2)
        part = prefixes.prefix(reference.model, middle)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                runtime.write(part, file)
        except Exception:  # a cut that the exporter cannot take says nothing
            continue
        good, bad = (good, middle) if _fault(file, Reference(part, reference.inputs), runtime) else (middle, bad)
    return [prefixes.maker(step) for step in steps[good:bad]]


def _advice(suspects: list[Node]) -> str:
    if not suspects:
        return "The model only quantizes and dequantizes, so choose another format for that."
    cause = f"{op_name(suspects[0])} in {describe(suspects[0])}"
    if len(suspects) > 1:
        kinds = ", ".join(dict.fromkeys(map(op_name, suspects)))
        cause = f"among the ops from {describe(suspects[0])} to {describe(suspects[-1])} ({kinds})"
    return (
        f"The likely cause is {cause}. If it is quantized, leave it in float with set_module_name or "
        "set_operator_type. Otherwise compute it with other ops, or in float32."
    )
