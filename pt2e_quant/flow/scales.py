"""Turns a calibrated model's observers into final scales, or says what is missing."""

import torch
from torch.fx import GraphModule, Node

from pt2e_quant.base.errors import QuantizationError
from pt2e_quant.flow.prepare import observer_nodes
from pt2e_quant.graph.constants import evaluate
from pt2e_quant.graph.nodes import attribute, describe, operand, value
from pt2e_quant.layers import weights_of
from pt2e_quant.layers.kind import Affine
from pt2e_quant.numerics import affine, block_scales, blocks
from pt2e_quant.observers import Observer
from pt2e_quant.observers.given import DerivedObserver, ForeignObserver, GivenObserver, writes_own_ops

_LARGEST_BIAS_CODE = 2.0**30  # half of int32, which leaves the other half to the sum


def settle_scales(model: GraphModule) -> dict[str, Observer]:
    """Return each observer of a graph by name, in a form whose parameters are final. The observers are used up."""
    nodes = observer_nodes(model)
    node_of = {str(node.target): node for node in nodes}
    observers: dict[str, Observer] = {name: attribute(node) for name, node in node_of.items()}
    for node in nodes:
        if node.kwargs.get("constant"):
            _observe_constant(node, observers[str(node.target)])
    settled = dict(observers)
    for name, observer in observers.items():
        if writes_own_ops(observer):
            _require_data(observer, node_of[name])
        elif not (observer.encoding.dynamic or isinstance(observer, DerivedObserver)):
            settled[name] = _settle(observer, node_of[name])
    for layer in model.graph.nodes:
        if Affine.of(layer) and not _has_foreign_bias(layer, observers):
            _leave_room_for_bias(layer, settled)

    pending = [name for name, observer in settled.items() if isinstance(observer, DerivedObserver)]
    while pending:
        derived = settled[name := pending.pop()]
        if not isinstance(derived, DerivedObserver):
            continue
        if waiting := [source for source in derived.sources if isinstance(settled[source], DerivedObserver)]:
            pending += [name, *waiting]
            continue
        # A function that was written for torchao may read the statistics of its own observers.
        sources = [(observers if isinstance(observers[s], ForeignObserver) else settled)[s] for s in derived.sources]
        settled[name] = _settle(derived.resolve(sources), node_of[name])
    return settled


def _observe_constant(node: Node, observer: Observer) -> None:
    tensor = evaluate(operand(node))
    require_finite_weight(node, tensor)
    observer.observe(tensor)


def require_finite_weight(node: Node, tensor: torch.Tensor) -> None:
    """Check the constant that an observer's node reads."""
    is_weight = any(node in weights_of(user) for user in node.users)
    if is_weight and tensor.numel() and not all(extreme.isfinite() for extreme in (tensor.min(), tensor.max())):
        raise QuantizationError(
            f"The weight of {describe(next(iter(node.users)))} holds NaN or infinite values. Repair the checkpoint, "
            "or leave that layer in float with set_module_name(name, None)."
        )


def _place_of(node: Node) -> str:
    user = next(iter(node.users))
    return f"the output of {describe(operand(node))}" if user.op == "output" else f"the input of {describe(user)}"


def _require_data(observer: Observer, node: Node) -> None:
    if not observer.has_data():
        where = _place_of(node)
        if not observer.calls:
            raise QuantizationError(
                f"No calibration data has reached {where}. Call calibrate(prepared, batches) before convert_pt2e, "
                "with batches that take every branch of the model."
            )
        raise QuantizationError(
            f"Calibration gave {where} no finite value: it was always empty, NaN or infinite. Check the batches, "
            "or leave that layer in float with set_module_name(name, None)."
        )


def _settle(observer: Observer, node: Node) -> GivenObserver:
    _require_data(observer, node)
    where, (scale, zero_point) = _place_of(node), observer.qparams()
    if not affine.are_valid(scale, observer.encoding.format):
        raise QuantizationError(
            f"The scale for {where} is not a positive number. Check its observer or its derive_qparams_fn."
        )
    block_scales.require_representable(scale.float(), observer.encoding.format, where)
    return GivenObserver(observer.encoding, scale, zero_point)


def _has_foreign_bias(layer: Node, observers: dict[str, Observer]) -> bool:
    """Such a bias gets its scale from the weight's observer, and would not follow a widened one."""
    bias = observers.get(str(getattr(Affine.at(layer).bias, "target", None)))
    return isinstance(bias, DerivedObserver) and any(isinstance(observers[s], ForeignObserver) for s in bias.sources)


def _leave_room_for_bias(layer: Node, settled: dict[str, Observer]) -> None:
    """Integer kernels add the bias in steps of the two scales' product, so widen a weight scale that overflows it."""
    x, weight, bias = (*layer.args, None)[:3]
    inputs, weights = (settled.get(str(node.target)) if isinstance(node, Node) else None for node in (x, weight))
    bias = operand(bias) if isinstance(bias, Node) and bias.op == "call_module" else bias
    if not (isinstance(inputs, GivenObserver) and isinstance(weights, GivenObserver) and isinstance(bias, Node)):
        return
    if bias.op != "get_attr" or inputs.encoding.format.bits > 8 or weights.given.zero_point.any():
        return
    scale = weights.given.scale
    least = evaluate(bias).float().abs().nan_to_num(0, 0, 0) / (inputs.given.scale.min() * _LARGEST_BIAS_CODE)
    block = blocks.resolve(weights.encoding.block, value(operand(layer, 1)).dim())
    if weights.encoding.block is None or blocks.channel_axis(block) is not None:
        per_scale = least.view(scale.shape) if least.numel() == scale.numel() else least.max()
        weights.given = weights.given._replace(scale=torch.maximum(scale.abs(), per_scale).copysign(scale))
