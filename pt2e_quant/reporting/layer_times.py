"""How long each layer of a model takes, with whatever is fused into it."""

from collections import defaultdict

from torch.fx import GraphModule, Node

from pt2e_quant.flow.batches import Call
from pt2e_quant.graph.nodes import all_nodes, notes
from pt2e_quant.layers import is_layer
from pt2e_quant.reporting.stopwatch import Stopwatch

_RUNS = 3


def layer_seconds(opened: GraphModule, call: Call) -> dict[str, float]:
    """Return the time of each layer of a lowered or a normalized model, by its origin."""
    stopwatch = Stopwatch(opened, call, _RUNS)
    users: dict[Node, list[Node]] = defaultdict(list)  # merged layers share a kernel
    for node in all_nodes(opened):
        if node in stopwatch.seconds and (notes(node).get("tap") or is_layer(node)):
            users[_kernel_before(node)].append(node)
    return {
        (notes(node).get("tap") or notes(node)).get("origin", ""): stopwatch.seconds[kernel]
        * stopwatch.sizes[node]
        / sum(stopwatch.sizes[each] for each in nodes)
        for kernel, nodes in users.items()
        for node in nodes
    }


def _kernel_before(output: Node) -> Node:
    """Look through the ATen ops that slice or rearrange a kernel's result."""
    node = output
    while not is_layer(node) and getattr(node.target, "namespace", "aten") == "aten":
        sources = [source for source in node.all_input_nodes if source.op == "call_function"]
        if not sources or notes(sources[0]).get("tap"):
            return output
        node = sources[0]
    return node
