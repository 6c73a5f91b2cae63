"""The beginnings of a graph, as models of their own. The shortest that goes wrong ends in the op at fault."""

import operator

from torch.fx import GraphModule, Node

from pt2e_quant.base.torch_internals import call_signature, pytree, set_call_signature
from pt2e_quant.graph import ops
from pt2e_quant.graph.constants import ancestors, find_constants
from pt2e_quant.graph.modules import editable_copy, finish
from pt2e_quant.graph.nodes import is_tensor, op_of, operand, sole_user
from pt2e_quant.qdq.ops import CHOOSE, DEQUANTIZE, QUANTIZE, standard


def steps(model: GraphModule) -> list[Node]:
    """Return the tensors after which a graph may be cut. Quantize and dequantize nodes stay with their ops."""
    constants = find_constants(model.graph)
    return [
        node
        for node in model.graph.nodes
        if node.op == "call_function"
        and is_tensor(node)
        and node not in constants
        and op_of(maker(node)) not in CHOOSE | QUANTIZE | DEQUANTIZE
    ]


def maker(step: Node) -> Node:
    """Return the op that computes a step, which may be one of several results."""
    return operand(step) if step.target is operator.getitem else step


def prefix(model: GraphModule, length: int) -> GraphModule:
    """Return a model that takes the first steps, and gives all that the later ones would read."""
    module = editable_copy(model)
    graph, taken = module.graph, steps(module)[:length]
    needed = ancestors(taken)
    read_later = (step for step in taken if step is taken[-1] or step.users.keys() - needed)
    outputs = list(dict.fromkeys(map(_as_rounded, read_later)))
    needed |= ancestors(outputs)
    for node in reversed(graph.nodes):
        if node > taken[-1] and node not in needed:
            graph.erase_node(node)
    graph.output(outputs)
    signature = call_signature(graph)
    assert signature is not None
    set_call_signature(graph, *signature[:2], pytree.tree_structure([0] * len(outputs)))
    return finish(module)


def _as_rounded(step: Node) -> Node:
    """Runtimes pick an integer kernel by the quantize that follows an op, so a cut comes after that."""
    user = sole_user(step)
    last = user if user is not None and op_of(user) in ops.CLAMPS else step
    quantizers = (each for each in last.users if each.target is standard.quantize_per_tensor.default)
    return next((each for codes in quantizers for each in codes.users if op_of(each) in DEQUANTIZE), step)
