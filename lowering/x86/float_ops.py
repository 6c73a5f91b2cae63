"""Gives the kernels the float ops that Inductor would fuse, in a graph that runs without it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter, Node

from pt2e_quant.base.torch_internals import OpOverload, fake_mode_of, pytree
from pt2e_quant.decoding.islands import is_random
from pt2e_quant.graph import aliasing, ops, strides
from pt2e_quant.graph.builder import Builder, replace
from pt2e_quant.graph.constants import find_constants
from pt2e_quant.graph.nodes import arguments, is_tensor, op_of, operand, per_axis, value
from pt2e_quant.kernels.x86.ops import x86
from pt2e_quant.lowering.layout import from_kernel, with_channels_last
from pt2e_quant.lowering.x86 import formulas
from pt2e_quant.lowering.x86.between_layers import pooled
from pt2e_quant.lowering.x86.operands import to_kernel
from pt2e_quant.quantizers.x86 import AVERAGE_POOL, MAX_POOL

aten = torch.ops.aten

_REDUCTIONS = {aten.sum: "sum", aten.mean: "mean", aten.linalg_vector_norm: "norm", aten.adaptive_avg_pool2d: "mean"}
_FEWEST_SAMPLED_CHANNELS = 8  # torch fills its vectors with points, and our kernel with channels


def lower_float_ops(model: GraphModule, inputs: Sequence[Any]) -> None:
    """The model must have no state, since it runs to show its strides. The result takes any that its guard allows."""
    _merge_repeats(model)
    left_alone, known = _left_alone(model), formulas.OPS.union(*(taken for taken, _ in _LOWERINGS))
    if not (nodes := [node for node in model.graph.nodes if op_of(node) in known and node not in left_alone]):
        return
    if fake_mode_of([node.meta.get("val") for node in model.graph.find_nodes(op="placeholder")]):
        note_values(model, inputs)
    for node in nodes:
        floats = (node, *node.all_input_nodes[: 1 if op_of(node) is aten.gather else None])
        if all(is_tensor(each) and value(each).dtype == torch.float32 for each in floats):
            results = (lower(Builder(node), node) for taken, lower in _LOWERINGS if op_of(node) in taken)
            if result := next(filter(None, results), None):
                replace(node, result)
    formulas.fuse_formulas(model, _left_alone(model))


def note_values(model: GraphModule, inputs: Sequence[Any]) -> None:
    """Run a model, and give each node meta tensors with the shapes and the strides of its results."""
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        _NotingValues(model).run(*inputs, enable_io_processing=False)


class _NotingValues(Interpreter):
    def __init__(self, module: GraphModule) -> None:
        super().__init__(module)
        self.extra_traceback = False

    def run_node(self, node: Node) -> Any:
        result = super().run_node(node)
        node.meta["val"] = pytree.tree_map_only(
            Tensor, lambda x: torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta"), result
        )
        return result


def _near_writes(model: GraphModule) -> set[Node]:
    written = aliasing.written(model.graph)
    return written.union(*(node.users for node in written))


def _left_alone(model: GraphModule) -> set[Node]:
    """A recording computes the constants once."""
    return _near_writes(model) | find_constants(model.graph)


def _merge_repeats(model: GraphModule) -> None:
    """Compute once what each block of a model computes again, such as the sum of a mask and a bias."""
    apart, returned, first = _near_writes(model), aliasing.returned(model.graph), dict[str, Node]()
    for node in list(model.graph.nodes):
        is_pure = isinstance(node.target, OpOverload) and node.target.namespace == "aten" and not is_random(node)
        may_share = node.users and node not in apart and aliasing.owner(node) not in returned
        if (is_pure or node.op == "get_attr") and may_share:
            same = first.setdefault(repr((node.target, node.args, node.kwargs)), node)
            if same is not node:
                replace(node, same)


def _lower_gather(build: Builder, node: Node) -> Node | None:
    """It reads few of its input's values, so it skips a copy of them."""
    x, axis, index, _ = arguments(node).values()
    if not value(x).dim() or value(index).dim() != value(x).dim() or (axis + 1) % value(x).dim():
        return None
    source = operand(x) if op_of(x) is aten.contiguous else x
    return build.call(x86.gather.default, source, index) if value(index).dtype == torch.int64 else None


def _lower_reduction(build: Builder, node: Node) -> Node | None:
    given, x = arguments(node), operand(node)
    if op_of(node) is aten.adaptive_avg_pool2d:
        given = {"dim": [-2, -1], "keepdim": True} if per_axis(given["output_size"], 2) == [1, 1] else {}
    if not given.get("dim") or given.get("ord", 2) != 2 or not value(x).dim():
        return None
    order, axes = strides.memory_order(value(x)), [axis % value(x).dim() for axis in given["dim"]]
    first, last = min(map(order.index, axes)), max(map(order.index, axes))
    if last - first >= len(axes):
        return None
    dense = build.call(aten.contiguous.default, build.permute(x, order))
    y = build.call(x86.reduce.default, dense, _REDUCTIONS[op_of(node)], first, last + 1)
    y = build.permute(y, strides.inverse(order))
    return y if given["keepdim"] else build.call(aten.squeeze.dims, y, axes)


def _lower_pool(build: Builder, node: Node) -> Node | None:
    x = value(operand(node))
    has_channels_last = x.dim() > 2 and x.stride(1) == 1 and x.shape[1] > 1
    if not has_channels_last or not (MAX_POOL.first | AVERAGE_POOL.first).matches(node):
        return None
    return from_kernel(build, pooled(build, node), node, channels_last=True)


def _lower_grid_sample(build: Builder, node: Node) -> Node | None:
    x, grid, interpolation, padding, at_corners = arguments(node).values()
    if value(x).dim() != 4 or value(x).shape[1] < _FEWEST_SAMPLED_CHANNELS or interpolation or padding:
        return None
    pixels = with_channels_last(build, x) if value(x).stride(1) == 1 else to_kernel(build, x, channels_last=True)
    y = build.call(x86.grid_sample.default, pixels, to_kernel(build, grid, channels_last=False), at_corners)
    return from_kernel(build, y, node, channels_last=True)


def _spell_batch_norm(build: Builder, node: Node) -> Node | None:
    given, x = arguments(node), operand(node)
    if given["training"] or given["running_mean"] is None:
        return None
    factors = build.call(aten.rsqrt.default, build.call(aten.add.Tensor, given["running_var"], given["eps"]))
    factors = build.call(aten.mul.Tensor, factors, given["weight"] or 1)
    shifts = build.call(aten.mul.Tensor, build.call(aten.neg.default, given["running_mean"]), factors)
    shifts = build.call(aten.add.Tensor, shifts, given["bias"] or 0)
    factors, shifts = (
        build.call(aten.reshape.default, each, [-1, *[1] * (value(x).dim() - 2)]) for each in (factors, shifts)
    )
    return build.call(aten.add.Tensor, build.call(aten.mul.Tensor, x, factors), shifts)


def _spell_glu(build: Builder, node: Node) -> Node:
    halves = build.call(aten.chunk.default, operand(node), 2, arguments(node)["dim"])
    return build.call(aten.mul.Tensor, build.item(halves, 0), build.call(aten.sigmoid.default, build.item(halves, 1)))


_LOWERINGS = (
    (_REDUCTIONS, _lower_reduction),
    (ops.POOLS, _lower_pool),
    ({aten.batch_norm}, _spell_batch_norm),
    ({aten.grid_sampler, aten.grid_sampler_2d}, _lower_grid_sample),
    ({aten.gather}, _lower_gather),
    ({aten.glu}, _spell_glu),
)
