"""Runs linear layers that read the same input as one, so that the input is read once and a kernel starts once."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch.fx import GraphModule, Node

from pt2e_quant.graph.builder import Builder, replace
from pt2e_quant.graph.nodes import arguments, note, notes, value

aten = torch.ops.aten


def merge_siblings(
    model: GraphModule,
    key: Callable[[Node], Hashable | None],
    join: Callable[[Builder, list[Node]], dict[str, Any]],
    needs_contiguous: Callable[[Node], bool] = lambda user: False,
) -> None:
    """Replace the kernel calls that have the same `key` by slices of one call. A call without a key stays alone.

    `join` returns the arguments in which the one call differs from the first of those that it replaces.
    """
    siblings: dict[Hashable, list[Node]] = defaultdict(list)
    for node in model.graph.nodes:
        if (common := key(node)) is not None:
            siblings[common].append(node)
    for nodes in siblings.values():
        if len(nodes) > 1:
            build = Builder(nodes[0])
            merged = build.call(nodes[0].target, *(arguments(nodes[0]) | join(build, nodes)).values())  # type: ignore[arg-type]
            _replace_by_slices(nodes, merged, needs_contiguous)


def _replace_by_slices(nodes: list[Node], merged: Node, needs_contiguous: Callable[[Node], bool]) -> None:
    note(merged, multiply_adds=sum(notes(node).get("multiply_adds", 0) for node in nodes))
    end = 0
    for node in nodes:
        start, end = end, end + int(value(node).shape[-1])
        part = Builder(node).call(aten.slice.Tensor, merged, -1, start, end)
        note(part, tap=notes(node).get("tap"))
        for user in list(filter(needs_contiguous, node.users)):
            user.replace_input_with(node, Builder(user).call(aten.contiguous.default, part))
        replace(node, part)
