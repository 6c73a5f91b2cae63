"""Calibration: showing a prepared model real batches."""

from collections.abc import Iterable

import torch
from torch import nn
from torch.fx import GraphModule

from pt2e_quant.algorithms.runs.recovery import Algorithms, recover
from pt2e_quant.base import ranks
from pt2e_quant.base.errors import QuantizationError
from pt2e_quant.base.files import PathLike
from pt2e_quant.flow.batches import Batch, feed
from pt2e_quant.graph import devices
from pt2e_quant.observers import Observer
from pt2e_quant.observers.gathering import gathering


def calibrate(
    prepared: GraphModule,
    batches: Iterable[Batch] | None,
    *,
    algorithms: Algorithms = None,
    checkpoint: PathLike | None = None,
) -> GraphModule:
    """Run batches through a prepared model, so that its observers see real values. Returns the same model.

    A batch is a tensor, a tuple of arguments or a dict of keywords. `algorithms` is a list of recovery methods, or
    "best". They keep their progress in the folder `checkpoint`, from which the same call resumes.
    """
    if not (isinstance(prepared, nn.Module) and any(isinstance(module, Observer) for module in prepared.modules())):
        raise QuantizationError("calibrate takes a model with observers. Pass it the result of prepare_pt2e.")
    if any(ranks.gathered(batches is not None)) and batches is None:
        batches = ()
    devices.follow_tensors(prepared)
    with torch.no_grad():
        if algorithms:
            recover(prepared, batches, algorithms, checkpoint)
        elif checkpoint is not None:
            raise QuantizationError("Only recovery methods keep a checkpoint. Pass `algorithms`, or leave it out.")
        else:
            with gathering(prepared):
                feed(prepared, () if batches is None else batches, "Calibrating", lambda call: call.on(prepared))
    return prepared
