"""Folds BatchNorm, and any other scale or shift per channel, into the formulas of the layer before it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from pt2e_quant.flow.normalize import folding
from pt2e_quant.graph.builder import replace
from pt2e_quant.graph.nodes import arguments, op_of, operand
from pt2e_quant.training.qat.formulas import Formulas
from pt2e_quant.training.qat.modes import RUNNING, Running

aten = torch.ops.aten

FOLD = "pt2e_quant_fold"  # in a layer's meta


@dataclass(frozen=True)
class Fold:
    """What a layer needs to normalize with a batch's own statistics. The nodes are formulas."""

    factor: Node
    own_bias: Node | None
    gain: Node | None
    shift: Node | None
    running: Running
    eps: float


def fold_into_formulas(model: GraphModule, formulas: Formulas) -> None:
    for layer, followers in folding.layers_with_affines(model):
        _fold_layer(layer, followers, formulas)


def _fold_layer(layer: Node, followers: Iterator[Node], formulas: Formulas) -> None:
    name, groups = folding.name_for(operand(layer, 1)), folding.transposed_groups(layer)
    own = weight, bias = [formulas.keep(arguments(layer)[each]) for each in ("weight", "bias")]
    norm: dict[str, Any] = {}  # the arguments of a BatchNorm, whose gain and shift take in what follows it
    for node in followers:
        if op_of(node) is not aten.batch_norm:
            other = formulas.keep(node.args[node.args[0] is layer])
            affine = (op_of(node).__name__, other, folding.channel_count(layer), own[0])
            scales = op_of(node) in (aten.mul, aten.div)
            if norm and scales:
                norm["weight"] = formulas.call(apply_to_channels, norm["weight"], 1.0, *affine)
            elif scales:
                factor = formulas.call(apply_to_channels, None, 1.0, *affine)
                weight = formulas.call(scale_outputs, weight, factor, groups)
            if norm:
                norm["bias"] = formulas.call(apply_to_channels, norm["bias"], 0.0, *affine)
            elif bias is not None or not scales:
                bias = formulas.call(apply_to_channels, bias, 0.0, *affine)
        elif norm:
            break
        else:
            norm = {key: formulas.keep(each) for key, each in arguments(node).items() if each is not layer}
            running = node.meta.get(RUNNING)
        replace(node, layer)
    if norm:
        factor = formulas.call(norm_factor, norm["weight"], norm["running_var"], norm["eps"])
        if running is not None:
            layer.meta[FOLD] = Fold(factor, bias, norm["weight"], norm["bias"], running, norm["eps"])
        bias = formulas.call(folded_bias, bias, factor, norm["running_mean"], norm["bias"], own[0])
        weight = formulas.call(scale_outputs, weight, factor, groups)
    if weight is not own[0]:
        layer.update_arg(1, formulas.stand_in(weight, layer, name))
    if bias is not own[1]:
        stand_in = formulas.stand_in(bias, layer, name.removesuffix("weight") + "bias")
        layer.args = (*layer.args[:2], stand_in, *layer.args[3:])


def apply_to_channels(
    values: Tensor | None, default: float, op: str, other: Tensor | float, channels: int, weight: Tensor
) -> Tensor:
    """Return `op(values, other)` as a vector like a bias of the weight's."""
    values = weight.new_full((channels,), default) if values is None else values
    result: Tensor = getattr(torch, op)(values, other.flatten() if isinstance(other, Tensor) else other)
    return result.to(weight.dtype)


def scale_outputs(weight: Tensor, factor: Tensor, transposed_groups: int) -> Tensor:
    return (weight * folding.for_each_weight(factor, weight, transposed_groups)).to(weight.dtype)


def norm_factor(gain: Tensor | None, variance: Tensor, eps: float) -> Tensor:
    return (1.0 if gain is None else gain.float()) / (variance.float() + eps).sqrt()


def folded_bias(bias: Tensor | None, factor: Tensor, mean: Tensor, shift: Tensor | None, weight: Tensor) -> Tensor:
    centred = -mean.float() if bias is None else bias - mean.float()
    return (centred * factor if shift is None else centred * factor + shift).to(weight.dtype)
