"""Spares a graph that runs in Python most of the time between its kernels."""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node, map_arg

from pt2e_quant.graph import aliasing

aten = torch.ops.aten

# A tensor's methods take a third of the time of the ops.
_METHODS = {
    aten.contiguous.default: "contiguous",
    aten.permute.default: "permute",
    aten.reshape.default: "reshape",
    aten.sym_size.int: "size",
    aten.transpose.int: "transpose",
    aten.unsqueeze.default: "unsqueeze",
    aten.view.default: "view",
}
# Each block of a transformer repeats these.
_REPEATED = (aten.slice.Tensor, aten.sym_size.int, aten.unsqueeze.default)


def direct(model: GraphModule) -> Callable[..., Any]:
    """Return a function that computes as `forward` does, with the tensors that the model has now."""
    graph, copies, earlier = Graph(), dict[Node, Node](), dict[str, Node]()
    may_share = not aliasing.written(model.graph)
    for node in model.graph.nodes:
        args, kwargs = map_arg((node.args, node.kwargs), copies.__getitem__)
        call = repr((node.target, args, kwargs)) if may_share and node.target in _REPEATED else node.name
        if call not in earlier:
            method = not kwargs and _METHODS.get(node.target)
            earlier[call] = graph.call_method(method, args) if method else graph.node_copy(node, copies.__getitem__)
        copies[node] = earlier[call]
    result = GraphModule(model, graph)
    vars(result).update(result.named_buffers(recurse=False, remove_duplicate=False))  # past Module.__getattr__
    return result.forward
