"""Which results share memory, and which memory a graph writes to."""

import operator
from collections.abc import Iterable

import torch
from networkx.utils import UnionFind
from torch.fx import Graph, Node

from pt2e_quant.base.torch_internals import OpOverload, pytree, schema
from pt2e_quant.graph import regions
from pt2e_quant.graph.nodes import arguments, is_written, op_of

aten = torch.ops.aten

# These may return their first argument, though their schemas do not say so.
_UNDECLARED_VIEWS = frozenset({operator.getitem, aten._unsafe_view, aten.type_as, aten.dropout, aten.einsum})


def viewed(node: Node) -> list[Node]:
    """Return the arguments whose memory a node's result may share."""
    if op_of(node) in _UNDECLARED_VIEWS and not _is_own_result(node):
        return node.all_input_nodes[:1]
    return _annotated_arguments(node, only_written=False)


def owner(node: Node) -> Node:
    """Return the node whose memory a view shares, through any number of views."""
    while sources := viewed(node):
        node = sources[0]
    return node


def returned(graph: Graph) -> set[Node]:
    """Return the nodes whose memory the caller gets, and may write to."""
    return set(map(owner, graph.output_node().all_input_nodes))


def written_by(node: Node) -> list[Node]:
    """Return the arguments that a node writes to."""
    inside = (
        outer
        for body, operands in regions.bodies(node)
        for inner in written(body.graph)
        if (outer := operands.get(inner)) is not None
    )
    return [*_annotated_arguments(node, only_written=True), *inside]


def written(graph: Graph) -> set[Node]:
    """Return every node whose memory is written to at some point, through any view of it."""
    targets = [target for node in graph.nodes for target in written_by(node)]
    if not targets:
        return set()
    memory = UnionFind()
    for node in graph.nodes:
        memory.union(node, *([node.target] if node.op == "get_attr" else viewed(node)))
    roots = {memory[target] for target in targets}
    return {node for node in graph.nodes if memory[node] in roots}


def leave_state(written: Iterable[Node]) -> bool:
    """Say whether the writes to these nodes outlast a call, in a buffer or an input."""
    return any(node.op in ("get_attr", "placeholder") for node in written)


def mark_written(graph: Graph) -> None:
    """Let patterns ask `is_written` and `write_between` of single nodes."""
    found, writes = written(graph), 0
    for node in graph.nodes:
        node.meta.update(pt2e_quant_written=node in found, pt2e_quant_writes_before=writes)
        writes += bool(found and written_by(node))


def inherit_mark(new: Node, old: Node) -> None:
    """What was written to through a node is now written to through the one that replaces it."""
    if is_written(old):
        new.meta["pt2e_quant_written"] = True


def _is_own_result(node: Node) -> bool:
    """The values and the indices that `topk` returns, for example, share memory with nothing."""
    source = node.args[0]
    is_ranking = node.target is operator.getitem and op_of(source) in (aten.topk, aten.sort)
    return is_ranking and isinstance(source, Node) and sum(user.args == node.args for user in source.users) == 1


def _annotated_arguments(node: Node, *, only_written: bool) -> list[Node]:
    if not isinstance(node.target, OpOverload):
        return []
    names = [
        p.name for p in schema(node.target).arguments if p.alias_info and (p.alias_info.is_write or not only_written)
    ]
    leaves = pytree.tree_leaves([arguments(node)[name] for name in names]) if names else []
    return [leaf for leaf in leaves if isinstance(leaf, Node)]
