"""Folds constants into layers: expressions of weights, BatchNorm, and any other scale or shift per channel."""

from collections import Counter
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from pt2e_quant.graph import aliasing, ops
from pt2e_quant.graph.builder import Builder, replace
from pt2e_quant.graph.constants import evaluate, find_constants, identity
from pt2e_quant.graph.nodes import arguments, attribute, note, notes, op_of, sole_user, value

aten = torch.ops.aten

Affine = tuple[Tensor | None, Tensor | None]  # a factor and then a shift for each channel


def fold_weight_expressions(module: GraphModule) -> None:
    """Make every constant weight and bias a stored tensor. Tied weights become one node."""
    constants, graph = find_constants(module.graph), module.graph
    stored: dict[Any, Node] = {}
    for node in graph.find_nodes(op="get_attr"):
        if node in constants and (twin := stored.setdefault(identity(attribute(node)), node)) is not node:
            replace(node, twin)
    for layer in list(graph.nodes):
        if not ops.weights_of(layer):
            continue
        given = arguments(layer)
        if given.get("weight") in constants and given.get("bias") is not None and given["bias"] not in constants:
            _add_bias_separately(layer, given["bias"])
        for source in dict.fromkeys((*ops.weights_of(layer), given.get("bias"), *given.get("params", ()))):
            if source in constants and source.op != "get_attr":
                tensor = evaluate(source)
                if (known := stored.get(identity(tensor))) is None or known > source:
                    known = Builder(source).constant(tensor.contiguous(), _name_for(source))
                    note(known, source=_name_for(source))
                source.replace_all_uses_with(known)


def fold_channel_affines(module: GraphModule) -> None:
    constants, written = find_constants(module.graph), aliasing.written(module.graph)
    uses = Counter(weight for node in module.graph.nodes for weight in ops.weights_of(node))
    for layer in list(module.graph.nodes):
        if op_of(layer) not in ops.LAYERS:
            continue
        given = arguments(layer)
        if given["weight"] not in constants or not (given["bias"] is None or given["bias"] in constants):
            continue
        while (user := sole_user(layer)) and user not in written and (affine := _read_affine(layer, user, constants)):
            # A shared weight is copied to absorb a BatchNorm, but not for a mere multiplication.
            if affine[0] is not None and uses[layer.args[1]] > 1 and op_of(user) is not aten.batch_norm:
                break
            if not _absorb(layer, *affine):
                break
            constants.update(layer.all_input_nodes[1:])
            replace(user, layer)


def _add_bias_separately(layer: Node, bias: Node) -> None:
    """Kernels store their bias, so one that changes from call to call has to be added afterwards."""
    layer.update_arg(2, None)
    build = Builder(layer.next, layer)
    if op_of(layer) is not aten.linear:
        bias = build.call(aten.reshape.default, bias, [-1, *[1] * (value(layer).dim() - 2)])
    total = build.call(aten.add.Tensor, layer, bias)
    layer.replace_all_uses_with(total, lambda user: user is not total)


def _name_for(expression: Node) -> str:
    while expression.op != "get_attr" and expression.all_input_nodes:
        expression = expression.all_input_nodes[0]
    return str(notes(expression).get("source", expression.target)) if expression.op == "get_attr" else "weight"


def _read_affine(layer: Node, node: Node, constants: set[Node]) -> Affine | None:
    """Read `node` as a scale and a shift of each of the layer's output channels."""
    op, result = op_of(node), value(layer)
    axis = result.dim() - 1 if op_of(layer) is aten.linear else 1
    if op not in (aten.batch_norm, aten.add, aten.sub, aten.mul, aten.div) or node.args.count(layer) != 1:
        return None
    if any(source not in constants for source in node.all_input_nodes if source is not layer):
        return None
    given = arguments(node)
    if op is aten.batch_norm:
        return _batch_norm_affine(given) if axis == 1 and given["input"] is layer and not given["training"] else None
    if value(node).dtype != result.dtype or given.get("alpha", 1) != 1 or given.get("rounding_mode"):
        return None
    if op in (aten.sub, aten.div) and node.args[0] is not layer:
        return None
    other = node.args[node.args[0] is layer]
    other = torch.as_tensor(
        evaluate(other) if isinstance(other, Node) else other, dtype=torch.float64, device=result.device
    )
    shape = [1] * (result.dim() - other.dim()) + list(other.shape)
    if len(shape) != result.dim() or shape[axis] != other.numel() or other.numel() not in (1, result.shape[axis]):
        return None
    other = other.flatten().expand(result.shape[axis])
    return {aten.add: (None, other), aten.sub: (None, -other), aten.mul: (other, None), aten.div: (1 / other, None)}[op]


def _batch_norm_affine(given: dict[str, Any]) -> Affine:
    def values(name: str, default: float = 0.0) -> Tensor:
        return torch.tensor(default) if given[name] is None else evaluate(given[name]).double()

    factor = values("weight", 1.0) / torch.sqrt(values("running_var") + given["eps"])
    return factor, values("bias") - values("running_mean") * factor


def _absorb(layer: Node, factor: Tensor | None, shift: Tensor | None) -> bool:
    """Change the layer's weight and bias. Returns False, and changes nothing, if either would not stay finite."""
    given, build = arguments(layer), Builder(layer)
    weight, name = evaluate(given["weight"]), _name_for(given["weight"])
    bias = None if given["bias"] is None else evaluate(given["bias"]).double()
    if factor is not None:
        if op_of(layer) in ops.TRANSPOSED_CONVOLUTION:  # [groups × inputs, outputs per group, ...]
            per_weight = factor.view(given["groups"], -1).repeat_interleave(len(weight) // given["groups"], dim=0)
        else:
            per_weight = factor.view(-1, 1)
        weight = (weight * per_weight.float().view(*per_weight.shape, *[1] * (weight.dim() - 2))).to(weight.dtype)
        bias = None if bias is None else bias * factor
    if shift is not None:
        bias = shift if bias is None else bias + shift
    bias = None if bias is None else bias.to(weight.dtype).contiguous()
    if not all(tensor.abs().max().isfinite() for tensor in (weight, bias) if tensor is not None):
        return False
    weight_node = given["weight"] if factor is None else build.constant(weight, name)
    note(weight_node, source=name)
    bias_node = None if bias is None else build.constant(bias, name.removesuffix("weight") + "bias")
    layer.args = (layer.args[0], weight_node, bias_node, *layer.args[3:])
    return True
