"""Inlines no_grad and autocast regions."""

from typing import Any

import torch
from torch.fx import GraphModule, Node, map_arg

from pt2e_quant.base.torch_internals import OpOverload
from pt2e_quant.graph import aliasing, regions
from pt2e_quant.graph.builder import Builder, replace
from pt2e_quant.graph.nodes import attribute, is_tensor, op_name, value

_AUTOCAST = "wrap_with_autocast"
_WRAPPERS = ("wrap_with_set_grad_enabled", _AUTOCAST, "tag_activation_checkpoint")


def inline_regions(module: GraphModule, *, autocast: bool = False) -> None:
    for node in list(module.graph.nodes):
        bodies = regions.bodies(node)
        if autocast and not bodies:
            _make_casts_explicit(node)
        for body, operands in bodies:
            inline_regions(body, autocast=bool(node.args[2]) if op_name(node) == _AUTOCAST else autocast)
            if op_name(node) in _WRAPPERS:
                _inline(node, body, operands)


def _inline(call: Node, body: GraphModule, operands: dict[Node, Any]) -> None:
    build, copies = Builder(call), dict(operands)
    for node in body.graph.nodes:
        if node.op == "get_attr":
            copies[node] = build.read(build.attach(attribute(node), str(node.target)), node.meta.get("val"))
        elif node.op == "call_function":
            with call.graph.inserting_before(call):
                copies[node] = call.graph.node_copy(node, copies.__getitem__)
    results: Any = map_arg(body.graph.output_node().args[0], copies.__getitem__)
    if isinstance(results, Node):
        call.replace_all_uses_with(results)
    for item in list(call.users):
        replace(item, results[item.args[1]])
    call.graph.erase_node(call)


def _make_casts_explicit(node: Node) -> None:
    """Every autocast policy casts an op's float arguments to the dtype of its result."""
    if not isinstance(node.target, OpOverload) or aliasing.viewed(node) or "dtype" in node.kwargs:
        return
    result = node.meta.get("val")
    result = result[0] if isinstance(result, tuple | list) and result else result
    if not (isinstance(result, torch.Tensor) and result.is_floating_point()):
        return
    floats = [source for source in node.all_input_nodes if is_tensor(source) and value(source).is_floating_point()]
    build = Builder(node)
    if any(value(source).dtype != result.dtype for source in floats) and _dtype_without_autocast(node) != result.dtype:
        for source in floats:
            node.replace_input_with(source, build.cast(source, result.dtype))


def _dtype_without_autocast(node: Node) -> torch.dtype | None:
    """Return None for a product, whose fake kernel may accept mixed dtypes that the real one refuses."""
    if any(word in op_name(node) for word in ("conv", "linear", "mm", "matmul", "attention", "einsum", "prelu")):
        return None
    try:
        trial = Builder(node).call(node.target, *node.args, **node.kwargs)  # type: ignore[arg-type]
    except (RuntimeError, AssertionError):
        return None
    result = trial.meta["val"]
    node.graph.erase_node(trial)
    return (result[0] if isinstance(result, tuple | list) else result).dtype
