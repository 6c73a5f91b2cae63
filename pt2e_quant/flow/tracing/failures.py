"""Says in a few lines why a model does not export, and which of its parts do."""

import io
import logging
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr
from functools import partial
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch import nn

from pt2e_quant.base.errors import ExportError, QuantizationError
from pt2e_quant.flow.batches import Call, copied, run_without_trace

_NOT_THE_MODELS = {"torch", "pt2e_quant", "sympy", *sys.stdlib_module_names}
_MOST_PARTS_TO_TRY = 24
_MOST_PARTS = 6
_MOST_LINES = 6
_LONGEST_LINE = 300


@contextmanager
def quietly() -> Iterator[None]:
    """When export fails, torch prints the whole graph so far. What is printed is passed on only after a success."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with redirect_stderr(io.StringIO()) as printed:
            yield
    finally:
        logging.disable(before)
    print(printed.getvalue(), end="", file=sys.stderr)


def explain(error: Exception, model: nn.Module, call: Call, export: Callable[[nn.Module, Call], Any]) -> ExportError:
    try:
        calls = _calls_of_parts(model, call)
    except QuantizationError as refusal:
        return ExportError(str(refusal))
    except Exception as failure:
        return ExportError(
            f"The model does not run on the example. {gist(failure, 1)}\n{_places(_model_frames(failure))}"
            "Pass as example_args what you would call the model with: a tensor, a tuple or a dict of keywords."
        )
    frames = _model_frames(error)
    if not frames or isinstance(model, torch.fx.GraphModule):
        remedy = "Check dynamic_shapes, and that arguments and results hold only tensors, and no cache or other object."
        return ExportError(f"torch.export refuses the model. {gist(error, _MOST_LINES)}\n{remedy}")
    parts = _parts_that_export(model, calls, {id(frame.f_locals.get("self")) for frame, _ in frames}, export)
    remedy = "Rewrite that line for torch.export, or use quantize_weights, which needs no export."
    if parts:
        remedy = (
            f"These submodules do export: {', '.join(parts)}.\nPass their names to quantize_submodules. "
            "Or use quantize_weights, which needs no export."
        )
    return ExportError(f"The model does not export. {gist(error, 1)}\n{_places(frames)}{remedy}")


def gist(error: BaseException, lines: int) -> str:
    said = [line[:_LONGEST_LINE] for line in str(error).splitlines() if line.strip()]
    return f"{type(error).__name__}: " + "\n".join(said[:lines])


def _model_frames(error: BaseException) -> list[tuple[FrameType, int]]:
    """Return the frames of the model's own code, outermost first. torch wraps some errors in others."""
    frames = [each for each in traceback.walk_tb(error.__traceback__) if _is_the_models(each[0])]
    inner = error.__cause__ or error.__context__
    return frames or (_model_frames(inner) if inner else [])


def _is_the_models(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "torch").partition(".")[0] not in _NOT_THE_MODELS


def _places(frames: list[tuple[FrameType, int]]) -> str:
    """Show the line that failed and, if that is a library's, the user's own line that led to it."""
    libraries = sysconfig.get_path("purelib")
    own = [each for each in frames if not Path(each[0].f_code.co_filename).is_relative_to(libraries)]
    return "".join(traceback.StackSummary.extract(iter(dict.fromkeys([*own[-1:], *frames[-1:]]))).format())


def _calls_of_parts(model: nn.Module, call: Call) -> dict[nn.Module, Call]:
    calls: dict[nn.Module, Call] = {}

    def keep(part: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if part not in calls:
            calls[part] = Call(*copied((args, kwargs)))

    with ExitStack() as hooks:
        for part in model.modules():
            if part is not model and _size(part) and not isinstance(part, torch.jit.ScriptModule):
                hooks.enter_context(part.register_forward_pre_hook(keep, with_kwargs=True))
        run_without_trace(model, call)
    return calls


def _parts_that_export(
    model: nn.Module, calls: dict[nn.Module, Call], failed: set[int], export: Callable[[nn.Module, Call], Any]
) -> list[str]:
    """Try the largest parts first, and look into those that fail."""
    found: list[str] = []
    waiting, tries = list(model.named_children()), 0
    while waiting and len(found) < _MOST_PARTS and tries < _MOST_PARTS_TO_TRY:
        waiting.remove(largest := max(waiting, key=lambda each: _size(each[1])))
        name, part = largest
        is_candidate = part in calls and id(part) not in failed
        tries += is_candidate
        if is_candidate and _succeeds(partial(export, part, calls[part])):
            found.append(f"{name} ({_size(part) / _size(model):.0%} of the parameters)")
        else:
            waiting += [(f"{name}.{inner}", child) for inner, child in part.named_children() if _size(child)]
    return found


def _succeeds(attempt: Callable[[], Any]) -> bool:
    try:
        attempt()
    except Exception:
        return False
    return True


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
