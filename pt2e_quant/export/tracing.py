"""Calls torch.export on a model and an example, as users give them."""

from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram

from pt2e_quant.calibration import Batch, Call
from pt2e_quant.errors import QuantizationError
from pt2e_quant.observers import Observer


def trace(model: nn.Module | ExportedProgram, example_args: Batch, dynamic_shapes: Any) -> ExportedProgram:
    if isinstance(model, ExportedProgram):
        return model
    if not isinstance(model, nn.Module):
        raise QuantizationError(f"Expected a torch.nn.Module, but got a {type(model).__name__}.")
    if any(isinstance(module, Observer) for module in model.modules()):
        raise QuantizationError("This model still has its observers, and computes in float. Call convert_pt2e first.")
    with torch.no_grad():
        return torch.export.export(model, *Call.of(example_args), dynamic_shapes=dynamic_shapes)
