"""Which device a graph computes on. Export writes it into the nodes, where `module.to()` does not change it."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_aggregate

from pt2e_quant.base.torch_internals import fake_mode_of, inferring_shapes, pytree
from pt2e_quant.graph.nodes import all_nodes, attribute, graphs, is_tensor, value

CPU = torch.device("cpu")


def home_of(module: GraphModule) -> torch.device:
    """Return the device of a module's tensors. Those on the CPU count only if all are, since scalars may stay there."""
    stored = (attribute(node) for node in all_nodes(module) if node.op == "get_attr")
    return next((each.device for each in stored if isinstance(each, Tensor) and not each.is_cpu), CPU)


def follow_tensors(module: GraphModule) -> None:
    """If all of a module's tensors are on one device, and some were moved there, make its graph compute there."""
    reads = [node for node in all_nodes(module) if node.op == "get_attr" and isinstance(attribute(node), Tensor)]
    if len(places := {attribute(node).device for node in reads}) == 1:
        (device,) = places
        if {value(node).device for node in reads if is_tensor(node)} != places:  # a loaded model has no values
            retarget(module, device)


def retarget(module: GraphModule, device: torch.device) -> None:
    """Put a device in the place of each that the graph names, as in `torch.arange(n, device=x.device)`."""
    for node in all_nodes(module):
        _replace_devices(node, lambda named: device)
        if mode := fake_mode_of(node.meta.get("val")):
            with inferring_shapes(mode):
                node.meta["val"] = pytree.tree_map_only(Tensor, lambda fake: fake.to(device), node.meta["val"])
    for inner in graphs(module):
        inner.recompile()


def follow_buffer(graph: Graph, path: str, home: torch.device) -> None:
    """Where a graph names the device `home`, make it ask a buffer for its device on each call."""

    @cache
    def asked() -> Node:
        with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
            return graph.call_function(getattr, (graph.create_node("get_attr", path), "device"))

    for node in list(graph.nodes):
        _replace_devices(node, lambda named: asked() if named == home else named)


def _replace_devices(node: Node, replace: Callable[[torch.device], Any]) -> None:
    node.args, node.kwargs = map_aggregate(
        (node.args, node.kwargs), lambda given: replace(given) if isinstance(given, torch.device) else given
    )
