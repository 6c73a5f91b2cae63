"""Runs a list of recovery methods, or "best", on a prepared model."""

from collections.abc import Iterable, Sequence
from contextlib import closing
from difflib import get_close_matches
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule

from pt2e_quant.algorithms import (
    AWQ,
    GPTQ,
    HQQ,
    YAQA,
    AdaRound,
    Algorithm,
    AutoRound,
    BiasCorrection,
    Clip,
    Equalize,
    Rotate,
    SmoothQuant,
)
from pt2e_quant.algorithms.algorithm import having, sight_of
from pt2e_quant.algorithms.fast import Fast
from pt2e_quant.algorithms.fitting.layer import FittedObserver
from pt2e_quant.algorithms.ranges import widen_ranges
from pt2e_quant.algorithms.runs import stages
from pt2e_quant.algorithms.runs.best import best_of
from pt2e_quant.algorithms.runs.checkpoint import Checkpoint
from pt2e_quant.algorithms.statistics.data import Data, Sight, stored
from pt2e_quant.algorithms.statistics.influence import Influence
from pt2e_quant.base.errors import QuantizationError
from pt2e_quant.base.files import PathLike
from pt2e_quant.flow.batches import Batch
from pt2e_quant.flow.prepare import needs_calibration
from pt2e_quant.graph.modules import editable_copy, finish
from pt2e_quant.graph.nodes import all_nodes, note, notes
from pt2e_quant.layers.kind import Affine, Gemm

Algorithms = str | Algorithm | Sequence[str | Algorithm] | None

BEST, FAST = "best", "fast"
_BY_NAME: dict[str, type[Algorithm]] = {
    FAST: Fast,
    "equalize": Equalize,
    "smoothquant": SmoothQuant,
    "awq": AWQ,
    "rotate": Rotate,
    "clip": Clip,
    "hqq": HQQ,
    "gptq": GPTQ,
    "yaqa": YAQA,
    "adaround": AdaRound,
    "autoround": AutoRound,
    "bias_correction": BiasCorrection,
}


def methods_of(algorithms: Algorithms) -> list[Algorithm] | None:
    """Check a user's choice, and return its methods, or None for "best"."""
    listed = list(algorithms) if isinstance(algorithms, list | tuple) else [algorithms] if algorithms else []
    return None if listed == [BEST] else [_method(each) for each in listed]


def sight_for(algorithms: Algorithms) -> Sight:
    methods = methods_of(algorithms)
    return Sight.GRADIENTS if methods is None else sight_of(methods)


def recover(
    prepared: GraphModule, batches: Iterable[Batch] | None, algorithms: Algorithms, folder: PathLike | None
) -> None:
    """Work on a copy, so that an interruption leaves the prepared model as it was."""
    methods = methods_of(algorithms)
    _require_usable(prepared, methods, has_batches=batches is not None)
    with torch.inference_mode(False), torch.no_grad(), stored(prepared, batches) as data:  # some steps take gradients
        checkpoint = Checkpoint(folder, prepared, data, methods)
        if methods is None:
            model = best_of(prepared, data, checkpoint)
        else:
            model = _in_order(methods, editable_copy(prepared), data, checkpoint)
    _remark_on_stacks(model, methods or [])
    _become(prepared, finish(model))


def _remark_on_stacks(model: GraphModule, methods: list[Algorithm]) -> None:
    """Only a layer with one axis of channels can have them rescaled."""
    if skipping := [type(each).__name__ for each in having("rescale", methods) if not isinstance(each, Rotate | Fast)]:
        remark = f"not rescaled by {' and '.join(skipping)}"
        for node in all_nodes(model):
            if Gemm.of(node) and not Affine.of(node):
                note(node, remark=", ".join(filter(None, (notes(node).get("remark"), remark))))


def _in_order(methods: list[Algorithm], model: GraphModule, data: Data, checkpoint: Checkpoint) -> GraphModule:
    rescaled = {node for link in stages.rescale(model, methods, data, checkpoint) for node in link.tensors}
    stages.transform(model, methods)
    stages.observe(model, data)
    with closing(Influence(model, data, with_exposures=bool(rescaled), sight=sight_of(methods))) as influence:
        # Once all channels reach the ends of a range, new data leaves it far more often.
        widen_ranges(model, influence, among=rescaled)
        stages.fit(model, methods, data, checkpoint, influence)
    return model


def _method(choice: object) -> Algorithm:
    if isinstance(choice, Algorithm):
        return choice
    if isinstance(choice, str) and choice in _BY_NAME:
        return _BY_NAME[choice]()
    if choice == BEST:
        raise QuantizationError('"best" picks its own methods. Pass it alone, or list the methods that you want.')
    near = "".join(f" Did you mean {name!r}?" for name in get_close_matches(str(choice).lower(), _BY_NAME, 1))
    raise QuantizationError(
        f'There is no recovery method {choice!r}.{near} Pass "best", or a list of instances of Algorithm and of '
        f"these names: {', '.join(_BY_NAME)}."
    )


def _require_usable(prepared: GraphModule, methods: list[Algorithm] | None, *, has_batches: bool) -> None:
    if any(isinstance(module, FittedObserver) for module in prepared.modules()):
        raise QuantizationError(
            "Recovery methods have fitted this model already. Prepare it again, and pass all in one list."
        )
    if any(parameter.requires_grad for parameter in prepared.parameters()):
        raise QuantizationError("Recovery methods do not apply to a model in training. Prepare it with prepare_pt2e.")
    hungry = [type(method).__name__ for method in methods or () if method.needs_data]
    if not has_batches and (hungry or needs_calibration(prepared)):
        raise QuantizationError(f"{[*hungry, 'This config'][0]} needs calibration data. Pass some typical batches.")


def _become(module: GraphModule, other: GraphModule) -> None:
    def members(owner: GraphModule) -> dict[str, Any]:
        parameters = owner.named_parameters(recurse=False, remove_duplicate=False)
        buffers = owner.named_buffers(recurse=False, remove_duplicate=False)
        return dict([*parameters, *buffers, *owner.named_children()])

    for name in members(module):
        delattr(module, name)
    for name, member in members(other).items():
        is_buffer = isinstance(member, Tensor) and not isinstance(member, nn.Parameter)
        (module.register_buffer if is_buffer else module.__setattr__)(name, member)
    module.graph = other.graph
