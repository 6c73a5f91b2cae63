"""What a model that trains keeps of its inference graph, and what is done with that: converting and freezing."""

import copy
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Graph, GraphModule

from pt2e_quant.base import ranks
from pt2e_quant.base.errors import QuantizationError
from pt2e_quant.base.torch_internals import before_compile
from pt2e_quant.flow.normalize import inference
from pt2e_quant.graph.guard import InputGuard
from pt2e_quant.graph.modules import finish, held_as
from pt2e_quant.graph.nodes import describe, value
from pt2e_quant.numerics.affine import QParams
from pt2e_quant.observers.given import GivenObserver
from pt2e_quant.training.qat.fake_quantizers import FakeQuantizer, WeightQuantizer
from pt2e_quant.training.qat.modes import MODE, Mode

INFERENCE_GRAPH = "training_blueprint"  # in the model's meta


@dataclass(frozen=True)
class InferenceGraph:
    """Both graphs name the tensors and modules of the model that trains."""

    graph: Graph  # as `prepare_pt2e` would give it
    formulas: Graph  # computes the tensors of `graph` that the model does not store

    def tensors(self, model: nn.Module) -> dict[str, Tensor]:
        """Return the present value of each tensor that the graph reads. Under FSDP2, this gathers them."""

        def read(graph: Graph, known: dict[str, Tensor]) -> dict[str, Tensor]:
            names = dict.fromkeys(str(node.target) for node in graph.find_nodes(op="get_attr"))
            return {name: known[name] if name in known else _copy(attrgetter(name)(model)) for name in names}

        with torch.no_grad():
            return read(self.graph, GraphModule(read(self.formulas, {}), copy.deepcopy(self.formulas))())

    def weights(self, model: nn.Module, tensors: dict[str, Tensor]) -> dict[WeightQuantizer, Tensor]:
        calls = ((model.get_submodule(str(node.target)), node) for node in self.graph.find_nodes(op="call_module"))
        return {each: tensors[node.args[0].target] for each, node in calls if isinstance(each, WeightQuantizer)}


def trained_part(model: Any) -> GraphModule | None:
    """Return the result of `prepare_qat_pt2e`, if the model is that, or DDP or torch.compile around it."""
    while isinstance(model, nn.Module) and not isinstance(model, GraphModule):
        model = model.module if isinstance(model, nn.parallel.DistributedDataParallel) else before_compile(model)
    return model if isinstance(model, GraphModule) and INFERENCE_GRAPH in model.meta else None


@torch.no_grad()
def as_calibrated(model: GraphModule) -> GraphModule:
    """Return the prepared model whose weights and scales are those that have been trained."""
    kept: InferenceGraph = model.meta[INFERENCE_GRAPH]
    tensors = kept.tensors(model)
    weights = kept.weights(model, tensors)
    # The graph's shapes are those of the device that it was exported on, wherever the model has trained since.
    reads = kept.graph.find_nodes(op="get_attr")
    children: dict[str, Any] = {str(node.target): _on(value(node).device, tensors[str(node.target)]) for node in reads}
    for node in kept.graph.find_nodes(op="call_module"):
        child = model.get_submodule(str(node.target))
        if isinstance(child, WeightQuantizer):
            # Conversion names the layer whose weight is not finite.
            child = child.settled_for(weights[child]) if weights[child].isfinite().all() else child.new_observer()
        elif isinstance(child, FakeQuantizer):
            child = child.settled()
        if isinstance(child, GivenObserver):
            child.given = QParams(*(values.to(value(node).device) for values in child.given))
        children[str(node.target)] = InputGuard(child.inputs) if isinstance(child, InputGuard) else child
    calibrated = GraphModule(children, copy.deepcopy(kept.graph))
    calibrated.meta.update(model.meta)
    inference.remove_no_ops(calibrated)
    return finish(calibrated)


@torch.no_grad()
def freeze(prepared: nn.Module, *, observers: bool = True, batch_norm: bool = True) -> None:
    """Set whether the observed scales, and whether BatchNorm's statistics, stay as they are while a model trains.

    Learned scales go on learning. The setting is part of the model's `state_dict`.
    """
    if (model := trained_part(prepared)) is None:
        raise QuantizationError("freeze takes a model that is being trained. Pass it the result of prepare_qat_pt2e.")
    kept: InferenceGraph = model.meta[INFERENCE_GRAPH]
    if observers:
        for node in kept.graph.find_nodes(op="call_module"):
            child = model.get_submodule(str(node.target))
            if isinstance(child, FakeQuantizer) and not child.has_data():
                raise QuantizationError(
                    f"No data has reached {describe(next(iter(node.users)))}, so it has no scale to freeze. "
                    "Calibrate the model, or train it for a few steps first."
                )
        for quantizer, weight in kept.weights(model, kept.tensors(model)).items():
            quantizer.hold(weight)
    _mode(model).frozen.copy_(torch.tensor([observers, batch_norm]))
    _apply_switches(model)


def after_loading(model: GraphModule, keys: Any) -> None:
    """Take the switches from a checkpoint. One of the float model lacks all our state, which is no mistake."""
    names = [name for name, module in model.named_children() if isinstance(module, FakeQuantizer | Mode)]
    if (marker := next((key for key in keys.missing_keys if key.endswith(f"{MODE}.frozen")), None)) is not None:
        prefixes = tuple(f"{marker.removesuffix(f'{MODE}.frozen')}{name}." for name in names)
        keys.missing_keys[:] = [key for key in keys.missing_keys if not key.startswith(prefixes)]
        kept: InferenceGraph = model.meta[INFERENCE_GRAPH]
        for quantizer, weight in kept.weights(model, kept.tensors(model)).items():
            quantizer.refit(weight)
    _apply_switches(model)


def _apply_switches(model: GraphModule) -> None:
    """The graph reads plain attributes, because reading a tensor would stall a GPU and break torch.compile."""
    observers, _mode(model).statistics_frozen = map(bool, _mode(model).frozen.tolist())
    for child in model.children():
        if isinstance(child, FakeQuantizer):
            child.frozen = observers


def _mode(model: GraphModule) -> Mode:
    return getattr(model, MODE)


def _on(device: torch.device, tensor: Tensor) -> Tensor:
    return held_as(tensor, tensor.to(device))


def _copy(tensor: Tensor) -> Tensor:
    return held_as(tensor, ranks.whole(tensor).detach().clone())
