"""Joins the pieces of a model into one graph."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node, map_arg

from pt2e_quant.base.torch_internals import TORCH_GUARD, pytree, set_call_signature
from pt2e_quant.blockwise.cutting import Piece, Pieces
from pt2e_quant.flow.unlower import remember_pieces
from pt2e_quant.graph import guard
from pt2e_quant.graph.modules import editable_copy, finish
from pt2e_quant.graph.nodes import attribute, note, notes, operand, shape
from pt2e_quant.graph.state import Model
from pt2e_quant.layers import Reason
from pt2e_quant.layers.records import LOWERED, Layer, describe_rotation


class Flow:
    """The tensors between pieces, by their numbers. A node of the shell goes to `apply` when its value is needed."""

    def __init__(self, shell: Piece, inputs: Sequence[Any], apply: Callable[[Node, Any, Any], Any]) -> None:
        self.known: dict[int, Any] = dict(enumerate(inputs))
        self._apply, self._done = apply, dict[Node, Any]()
        self._numbers = dict(zip(shell.graph.graph.find_nodes(op="placeholder"), shell.inputs, strict=True))
        self._makers = dict(zip(shell.outputs, _outputs_of(shell), strict=True))

    def values(self, numbers: Iterable[int]) -> tuple[Any, ...]:
        return tuple(
            self.value_of(self._makers[each]) if each in self._makers else self.known[each] for each in numbers
        )

    def value_of(self, node: Node) -> Any:
        if node in self._numbers:
            return self.known[self._numbers[node]]
        if node not in self._done:
            self._done[node] = self._apply(node, *map_arg((node.args, node.kwargs), self.value_of))
        return self._done[node]


def joined(pieces: Pieces) -> GraphModule:
    """Return a graph from the model's inputs to a tuple of its output, with the records of all layers."""
    shell = pieces.shell
    copier = _Copier(shell.graph.graph.find_nodes(op="placeholder")[: pieces.input_count])
    inputs = copier.inputs
    flow = Flow(shell, inputs, partial(copier.copy, ""))
    prefixes = [f"block{index}_" for index in range(len(pieces.blocks))]
    for prefix, block in zip(prefixes, pieces.blocks, strict=True):
        copies = dict(zip(block.graph.graph.find_nodes(op="placeholder"), flow.values(block.inputs), strict=True))
        for node in _computing(block):
            copies[node] = copier.copy(prefix, node, *map_arg((node.args, node.kwargs), copies.__getitem__))
        flow.known.update(zip(block.outputs, map(copies.__getitem__, _outputs_of(block)), strict=True))
    for node in _computing(shell):
        flow.value_of(node)
    copier.graph.output(flow.values(shell.outputs[:1]))
    _cancel_rotations(copier.graph)
    structures = pytree.tree_structure(((0,) * len(inputs), {})), pytree.tree_structure((0,))
    set_call_signature(copier.graph, [node.name for node in inputs], *structures)
    model = Model(copier.children, copier.graph).eval()
    guard.add_guard(model, checks_export=True)
    model.recompile()
    model.meta[LOWERED] = _records(model, zip(["", *prefixes], [shell, *pieces.blocks], strict=True))
    remember_pieces(model, (piece.graph for piece in (shell, *pieces.blocks)))
    return model


def _cancel_rotations(graph: Graph) -> None:
    """One piece rotates its result back, and the next would rotate it again."""
    for node in [node for node in graph.nodes if notes(node).get("rotation") == "into"]:
        if notes(back := operand(node)).get("rotation") == "out of":
            node.replace_all_uses_with(operand(back))
            for each in (node, operand(node, 1), back, operand(back, 1)):
                if not each.users:
                    graph.erase_node(each)


def with_shapes(model: GraphModule) -> GraphModule:
    """Copy a joined graph, which is traced if it was loaded. That assumes sizes above 1, but the graph does not."""
    copy = editable_copy(model)
    setattr(copy, guard.GUARD, guard.guard_of(model))
    for node in copy.graph.find_nodes(op="call_module"):
        if node.target == TORCH_GUARD:
            copy.graph.erase_node(node)
    return finish(copy)


class _Copier:
    """Copies nodes, and puts their piece's prefix before the names that must be unique."""

    def __init__(self, inputs: Iterable[Node]) -> None:
        self.graph, self.children = Graph(), dict[str, Any]()
        self.inputs = list(map(self.graph.node_copy, inputs))
        self._axes = {size: (each, axis) for each in self.inputs[::-1] for axis, size in enumerate(shape(each))}

    def copy(self, prefix: str, node: Node, args: Any, kwargs: Any) -> Node:
        if node.target is torch.ops.aten.sym_size.int and (sized := node.all_input_nodes[0]).op == "placeholder":
            # Read from the model's inputs, a size is known before any block runs. The example's sizes all differ.
            args = self._axes.get(shape(sized)[args[1]], args)
        target = self._keep(prefix, node) if node.op == "get_attr" else node.target
        copy = self.graph.create_node(node.op, target, args, kwargs, prefix + node.name)
        copy.meta = dict(node.meta)
        tap = notes(node).get("tap")
        note(copy, origin=_named(prefix, notes(node).get("origin")))
        note(copy, tap=tap and tap | {"origin": _named(prefix, tap["origin"])})
        return copy

    def _keep(self, prefix: str, node: Node) -> str:
        path, child = str(node.target), attribute(node)
        if self.children.setdefault(path, child) is not child:
            self.children[path := prefix + "other_" + path] = child
        return path


def _records(model: GraphModule, pieces: Iterable[tuple[str, Piece]]) -> list[Layer]:
    noted = (notes(node).get("tap") or notes(node) for node in model.graph.nodes)
    positions = {each.get("origin"): position for position, each in enumerate(noted)}
    records, tensors, position = list[Layer](), dict[tuple[str, int], int](), 0
    for prefix, piece in pieces:
        for layer in (each for each in piece.graph.meta.get(LOWERED, ()) if each.reason != Reason.ROTATION.value):
            origin = _named(prefix, layer.origin)
            position = positions.get(origin or "", position)
            numbers = tuple(tensors.setdefault((prefix, each), len(tensors)) for each in layer.detail.tensors)
            detail = layer.detail._replace(origin=_named(prefix, layer.detail.origin), tensors=numbers)
            records.append(replace(layer, origin=origin, position=position, detail=detail))
    rotations = ((position, node) for position, node in enumerate(model.graph.nodes) if "rotation" in notes(node))
    return records + [replace(describe_rotation(node), position=position) for position, node in rotations]


def _named(prefix: str, origin: str | None) -> str | None:
    return origin and prefix + origin


def _computing(piece: Piece) -> list[Node]:
    """Leave out the checks of the inputs, which are the only modules that a piece calls."""
    return [node for node in piece.graph.graph.nodes if node.op in ("call_function", "get_attr")]


def _outputs_of(piece: Piece) -> list[Node]:
    return list(pytree.tree_leaves(piece.graph.graph.output_node().args))
