"""Ops such as as_strided read memory, not values. Any rewrite may change strides, so they get a copy of their own."""

import operator

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from pt2e_quant.base.torch_internals import size_range
from pt2e_quant.graph import aliasing
from pt2e_quant.graph.builder import Builder
from pt2e_quant.graph.nodes import is_tensor, op_of, operand, value

aten = torch.ops.aten

_READ_MEMORY = frozenset(
    {aten.as_strided, aten.as_strided_, aten.as_strided_copy, aten.as_strided_scatter}
    | {aten.sym_stride, aten.sym_storage_offset}
)


def pin(module: GraphModule) -> None:
    """Put a copy with the exported strides between each tensor and the views through which its memory is read."""
    chains = _chains(module.graph)
    written = aliasing.written(module.graph) if chains else set()
    for base in dict.fromkeys(chain[-1] for chain in chains):
        is_pinned = op_of(base) is aten.clone and base.kwargs.get("memory_format") == torch.contiguous_format
        is_state = base in written and base.op != "call_function"  # whose strides no step changes
        if not (is_pinned or is_state) and axis_order(value(base)) is not None:
            readers = list(base.users) if base in written else [chain[-2] for chain in chains if chain[-1] is base]
            copy = as_recorded(Builder(min(readers), base), base, always_copy=True)
            for reader in readers:
                reader.replace_input_with(base, copy)


def pinned(graph: Graph) -> set[Node]:
    """Return the ops that read memory, and the views that lead to them. No copy may come between those."""
    return {node for chain in _chains(graph) for node in chain[:-1]}


def as_recorded(build: Builder, x: Node, *, always_copy: bool = False) -> Node:
    """Give a tensor the strides that it was traced with, or contiguous ones if those left gaps."""
    order = axis_order(value(x)) or list(range(value(x).dim()))
    if always_copy:  # a slice can be contiguous, and yet start in the middle of its memory
        dense = build.call(aten.clone.default, build.permute(x, order), memory_format=torch.contiguous_format)
    else:
        dense = build.call(aten.contiguous.default, build.permute(x, order))
    return build.permute(dense, inverse(order))


def inverse(order: list[int]) -> list[int]:
    """Return the permutation that undoes another."""
    return sorted(range(len(order)), key=order.__getitem__)


def axis_order(tensor: Tensor) -> list[int] | None:
    """Return the axes as they lie in memory, outermost first, if the tensor fills that memory from its start."""
    sizes, strides = ([_example(each) for each in values] for values in (tensor.shape, tensor.stride()))
    for order in (list(range(len(sizes))), sorted(range(len(sizes)), key=lambda axis: -strides[axis])):
        dense = torch.empty([sizes[axis] for axis in order], device="meta").stride()
        if all(sizes[axis] == 1 or strides[axis] == stride for axis, stride in zip(order, dense, strict=True)):
            return None if _example(tensor.storage_offset()) else order
    return None


def memory_order(tensor: Tensor) -> list[int]:
    """Return the axes from the outermost in memory to the innermost, with or without gaps between the values."""
    axes = list(range(tensor.dim()))
    if tensor.is_contiguous():
        return axes
    return sorted(axes, key=lambda axis: (tensor.shape[axis] > 1, -tensor.stride()[axis]))


def _chains(graph: Graph) -> list[list[Node]]:
    """Return each op that reads memory, then the views that lead to it, and last the tensor that owns the memory."""
    chains = [[node, operand(node)] for node in graph.nodes if op_of(node) in _READ_MEMORY]
    for chain in chains:
        while _is_view(chain[-1]):
            chain.append(aliasing.viewed(chain[-1])[0])
    return chains


def _is_view(node: Node) -> bool:
    if node.target is operator.getitem:
        return _is_view(operand(node))
    return op_of(node) is not aten.einsum and any(map(is_tensor, aliasing.viewed(node)))


def _example(size: int | torch.SymInt) -> int:
    return size if isinstance(size, int) else size_range(size)[0]
