"""Replaces in-place ops by their functional twins wherever nothing can tell the difference.

The rest, such as writes to a buffer or to a slice, stay. Later steps find them with `aliasing.written`.
"""

import math
from typing import Any

import torch
from torch.fx import GraphModule, Node

from pt2e_quant.base.torch_internals import OpOverload, schema
from pt2e_quant.graph import aliasing
from pt2e_quant.graph.builder import Builder, replace
from pt2e_quant.graph.nodes import is_tensor, op_name, op_of, value

aten = torch.ops.aten


class _Memory:
    """A piece of memory, and the position of the last node that reads any view of it made so far."""

    last_read: float = 0


def remove_in_place_ops(module: GraphModule) -> None:
    position = {node: index for index, node in enumerate(module.graph.nodes)}
    memory_of: dict[Node, _Memory] = {}
    for node, index in position.items():
        last_read = max((position[user] for user in node.users), default=index)
        twin = _functional_twin(node)
        if twin is not None and memory_of[node.all_input_nodes[0]].last_read <= index:
            build = Builder(node)
            result = build.cast(build.call(twin, *node.args, **node.kwargs), value(node).dtype)
            replace(node, result)
            node = result
        sources = aliasing.viewed(node)
        memory = memory_of[node] = memory_of.get(sources[0], _Memory()) if sources else _Memory()
        outlives_call = node.op in ("placeholder", "get_attr") or len(sources) > 1
        memory.last_read = math.inf if outlives_call else max(memory.last_read, last_read)


def _functional_twin(node: Node) -> Any:
    name = op_name(node)
    if not (isinstance(node.target, OpOverload) and node.target.namespace == "aten" and is_tensor(node)):
        return None
    if aliasing.written_by(node) != [node.args[0]] or op_of(node) is aten.copy_:
        return None
    packet = getattr(aten, name.replace("__i", "__") if name.startswith("__i") else name.removesuffix("_"), None)
    signature = [(p.name, str(p.type)) for p in schema(node.target).arguments][1:]
    for overload in packet.overloads() if packet else ():
        twin = getattr(packet, overload)
        if not schema(twin).is_mutable and [(p.name, str(p.type)) for p in schema(twin).arguments][1:] == signature:
            return twin
    return None
