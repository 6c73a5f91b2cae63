"""What every exporter does first: check what it was given, and call torch.export."""

import importlib
import warnings
from collections.abc import Iterable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.fx import GraphModule

from pt2e_quant.base.errors import ExportError, QuantizationError
from pt2e_quant.base.torch_internals import pytree, recurrent_layers_of_any_length
from pt2e_quant.flow.batches import Batch, Call, flattener, given_as, run_without_trace
from pt2e_quant.flow.tracing import failures, shapes
from pt2e_quant.graph import guard
from pt2e_quant.graph.modules import editable_copy
from pt2e_quant.observers import Observer

_PASSED_ON = (QuantizationError, MemoryError, torch.OutOfMemoryError)


def trace(model: nn.Module | ExportedProgram, example_args: Batch, dynamic_shapes: Any) -> ExportedProgram:
    """Export a model. `dynamic_shapes` may also be True or False. With None, an exported model keeps those it has."""
    if isinstance(model, ExportedProgram) and dynamic_shapes is None:
        return model
    module = editable_copy(model) if isinstance(model, ExportedProgram) else model
    if not isinstance(module, nn.Module):
        raise QuantizationError(f"Expected a torch.nn.Module, but got a {type(model).__name__}.")
    if any(isinstance(each, Observer) for each in module.modules()):
        raise QuantizationError("This model still has its observers, and computes in float. Call convert_pt2e first.")
    call = Call.of(example_args)
    with given_as(module, example_args):
        try:
            return _trace(model, module, call, dynamic_shapes)
        except _PASSED_ON:
            raise
        except Exception as error:
            raise failures.explain(error, module, call, export) from None


def export(model: nn.Module, call: Call, dynamic_shapes: Any = None) -> ExportedProgram:
    """Call torch.export, and let its errors through."""
    with torch.no_grad(), recurrent_layers_of_any_length(), failures.quietly():
        return torch.export.export(model, *call, dynamic_shapes=dynamic_shapes)


def _trace(model: nn.Module | ExportedProgram, module: nn.Module, call: Call, dynamic_shapes: Any) -> ExportedProgram:
    if hasattr(dynamic_shapes, "dynamic_shapes"):  # a ShapesCollection or AdditionalInputs
        dynamic_shapes = dynamic_shapes.dynamic_shapes(module, *call)
    example = shapes.Example(module, call)
    if dynamic_shapes:
        example.declare(dynamic_shapes)
    tries: Iterable[shapes.Sizes] = example.sizes_to_try()
    if isinstance(module, GraphModule) and (known := guard.guard_of(module)):
        leaves = example.call.on(flattener(module))
        if dynamic_shapes is None and known.allows(*(leaf.value for leaf in leaves)):
            tries = [shapes.remember(known.inputs, leaves)]
        elif dynamic_shapes and known.checks_export:
            known.forward(*(leaf.value for leaf in leaves))
            if not shapes.narrows(known.inputs, leaves) and isinstance(model, ExportedProgram):
                return model
    program = _first_that_exports(module, example, tries)
    if dynamic_shapes is True:
        _mention_fixed_batch(guard.InputGuard.of(program))
    return program


def _first_that_exports(model: nn.Module, example: shapes.Example, tries: Iterable[shapes.Sizes]) -> ExportedProgram:
    """The last try changes the example least, so its error is the one to show."""
    *guesses, last = tries
    for sizes in guesses:
        try:
            return _export_resized(model, example, sizes)
        except Exception:
            continue
    return _export_resized(model, example, last)


def _export_resized(model: nn.Module, example: shapes.Example, sizes: shapes.Sizes) -> ExportedProgram:
    program, call = export(model, example.resized(sizes), example.dynamic_shapes()), example.resized({})
    if sizes and not (
        guard.InputGuard.of(program).allows(*pytree.tree_leaves(tuple(call)))
        and (isinstance(model, GraphModule) or _agree(model, editable_copy(program), call))
    ):
        raise ExportError(
            "The model takes another path where a dynamic size is 1 than where it is larger, so one graph cannot "
            "serve both. Pass a larger example, or leave that axis out of dynamic_shapes."
        )
    return program


def _agree(model: nn.Module, exported: nn.Module, call: Call) -> bool:
    """Export takes a dynamic size for at least 2, and so never sees what the model's code does for 1."""
    try:
        actual = pytree.tree_leaves(run_without_trace(exported, call))
    except AssertionError:  # of torch's guard
        return False
    expected = pytree.tree_leaves(run_without_trace(model, call))
    return len(expected) == len(actual) and all(
        a.shape == b.shape and not (a.double() - b.double()).norm() > 0.01 * a.double().norm()
        for a, b in zip(expected, actual, strict=True)
        if isinstance(a, Tensor)
    )


def _mention_fixed_batch(exported: guard.InputGuard) -> None:
    first = next((each for each in exported.inputs if each.dtype and each.shape), None)
    if first and isinstance(first.shape[0], int):
        warnings.warn(
            f"dynamic_shapes=True, but the model's code fixes the first axis of '{first.name}': it takes {first}. "
            "To see why, name that axis in dynamic_shapes with torch.export.Dim.DYNAMIC.",
            stacklevel=5,
        )


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"This needs {module.partition('.')[0]}. Install it with: pip install 'pt2e_quant[{extra}]'"
        ) from error
