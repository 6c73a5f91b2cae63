"""What every exporter does first: check what it was given, and call torch.export."""

import importlib
from types import ModuleType
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram
from torch.fx import GraphModule

from pt2e_quant.calibration import Batch, Call
from pt2e_quant.errors import QuantizationError
from pt2e_quant.graph.nodes import all_nodes
from pt2e_quant.observers import Observer
from pt2e_quant.torch_internals import recurrent_layers_of_any_length


def trace(model: nn.Module | ExportedProgram, example_args: Batch, dynamic_shapes: Any) -> ExportedProgram:
    if isinstance(model, ExportedProgram):
        return model
    if not isinstance(model, nn.Module):
        raise QuantizationError(f"Expected a torch.nn.Module, but got a {type(model).__name__}.")
    if any(isinstance(module, Observer) for module in model.modules()):
        raise QuantizationError("This model still has its observers, and computes in float. Call convert_pt2e first.")
    with torch.no_grad(), recurrent_layers_of_any_length():
        return torch.export.export(model, *Call.of(example_args), dynamic_shapes=dynamic_shapes)


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"This needs {module.partition('.')[0]}. Install it with: pip install 'pt2e_quant[{extra}]'"
        ) from error


def require_not_lowered(model: GraphModule, destination: str) -> None:
    if any(getattr(node.target, "namespace", "").startswith("pt2e_quant_") for node in all_nodes(model)):
        raise QuantizationError(
            f"A lowered model calls kernels that {destination} cannot hold. Pass the result of convert_pt2e, "
            "or ship the lowered model with export_aoti."
        )
