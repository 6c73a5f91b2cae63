"""Rewrites what ExecuTorch and its XNNPACK delegate get wrong as other ops with the same results."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule, Node

from pt2e_quant.graph import aliasing, ops
from pt2e_quant.graph.builder import Builder, replace
from pt2e_quant.graph.modules import set_tensor
from pt2e_quant.graph.nodes import arguments, attribute, is_tensor, op_of, operand, per_axis, set_argument, value
from pt2e_quant.layers.kinds.convolution import AnyConvolution
from pt2e_quant.qdq.ops import CHOOSE, standard

aten = torch.ops.aten

# After these, the delegate keeps a tensor channels-last.
_ON_IMAGES = AnyConvolution.ops | ops.POOLS | {aten.upsample_bilinear2d, aten.prelu, aten.batch_norm}


def respell(model: GraphModule) -> None:
    model.graph.eliminate_dead_code()
    present = set(map(op_of, model.graph.nodes))
    if aten.as_strided not in present and not aliasing.written(model.graph):  # either could tell a copy from a view
        _compute_contiguously(model, is_dynamic=bool(present & CHOOSE))
    rewrites = _REWRITES | ({aten.softmax.int: _softmax_of_rows} if present & _ON_IMAGES else {})
    for node in list(model.graph.nodes):
        if rewrite := rewrites.get(node.target):
            rewrite(node, Builder(node))


def _compute_contiguously(model: GraphModule, *, is_dynamic: bool) -> None:
    """The delegate picks its own layouts, and loses track of them where tensors are channels-last already."""
    sources = [node for node in model.graph.nodes if node.op in ("placeholder", "get_attr") and is_tensor(node)]
    strided = [node for node in sources if value(node).dim() == 4 and not value(node).is_contiguous()]
    # The delegate takes a _to_copy and optimizes it away, but misplaces one ahead of a dynamic convolution.
    copy = aten.clone.default if is_dynamic else aten._to_copy.default
    for node in strided:
        if node.op == "get_attr":
            set_tensor(model, str(node.target), attribute(node).contiguous())
        elif readers := [user for user in node.users if user.op != "call_module"]:
            contiguous = Builder(min(readers)).call(copy, node, memory_format=torch.contiguous_format)
            for reader in readers:
                reader.replace_input_with(node, contiguous)
    for view in model.graph.find_nodes(op="call_function", target=aten.view.default) if strided else ():
        view.target = aten.reshape.default


def _pad(pad: Node, build: Builder) -> None:
    if arguments(pad).get("mode", "constant") == "constant":
        _crop_by_slices(pad, build)
        _quantize_after_padding(pad)


def _crop_by_slices(pad: Node, build: Builder) -> None:
    """ExecuTorch has no negative padding."""
    x, amounts = operand(pad), list(arguments(pad)["pad"])
    for index, amount in enumerate(amounts):
        if isinstance(amount, int) and amount < 0:
            ends = (None, amount) if index % 2 else (-amount, None)
            x, amounts[index] = build.call(aten.slice.Tensor, x, value(x).dim() - 1 - index // 2, *ends), 0
    pad.update_arg(0, x)
    set_argument(pad, "pad", amounts)


def _quantize_after_padding(pad: Node) -> None:
    """The delegate adds this quantize itself where zeros pad a dequantized tensor, in a form that it cannot load."""
    source = operand(pad)
    while op_of(source) in ops.COPIES | {aten.dropout}:  # which the delegate removes
        source = operand(source)
    readers = [user for user in pad.users if op_of(user) is not standard.quantize_per_tensor]
    if source.target is not standard.dequantize_per_tensor.default or arguments(pad)["value"] or not readers:
        return
    build = Builder(pad.next, pad)
    codes = build.call(standard.quantize_per_tensor.default, pad, *source.args[1:])
    for reader in readers:
        reader.replace_input_with(pad, build.call(source.target, codes, *source.args[1:], **source.kwargs))


def _softmax_of_rows(softmax: Node, build: Builder) -> None:
    """On an image that it keeps channels-last, the delegate would take the channels for the last axis."""
    if value(softmax).dim() == 4 and arguments(softmax)["dim"] % 4 == 3:
        dtype = arguments(softmax)["dtype"]
        replace(softmax, build.inline(lambda x: x.flatten(0, 1).softmax(-1, dtype).view(x.shape), operand(softmax)))


def _resize_by_factors(resize: Node, build: Builder) -> None:
    """The delegate samples by the ratio of the sizes, and torch by the factors. It leaves this overload alone."""
    given, before, after = arguments(resize), value(operand(resize)).shape[2:], value(resize).shape[2:]
    factors = given["scale_factors"]
    if not factors or given["align_corners"] or not all(isinstance(size, int) for size in before):
        return
    if any(size * factor != result for size, factor, result in zip(before, factors, after, strict=True)):
        replace(resize, build.call(aten.upsample_bilinear2d.default, operand(resize), list(after), False, *factors))


def _maximum_without_indices(maximum: Node, build: Builder) -> None:
    """The delegate takes max along any axis, and then raises on most."""
    given = arguments(maximum)
    _replace_values(maximum, lambda: build.call(aten.amax.default, given["self"], [given["dim"]], given["keepdim"]))


def _adaptive_maximum(pool: Node, build: Builder) -> None:
    """ExecuTorch has no adaptive max pool, but one with equal windows is a plain one."""
    x, counts = operand(pool), per_axis(arguments(pool)["output_size"], 2)
    sizes = value(x).shape[-2:]
    if counts == [1, 1]:
        _replace_values(pool, lambda: build.call(aten.amax.default, x, [-2, -1], True))
    elif all(isinstance(size, int) and size % count == 0 for size, count in zip(sizes, counts, strict=True)):
        kernel = list(map(operator.floordiv, sizes, counts))
        _replace_values(pool, lambda: build.call(aten.max_pool2d.default, x, kernel, kernel))


def _replace_values(node: Node, make: Callable[[], Node]) -> None:
    """Replace an op that gives values and indices, unless the indices are read."""
    if all(item.args[1] == 0 for item in node.users):
        values = make()
        for item in list(node.users):
            replace(item, values)


_REWRITES: dict[Any, Callable[[Node, Builder], None]] = {
    aten.pad.default: _pad,
    aten.constant_pad_nd.default: _pad,
    aten.upsample_bilinear2d.vec: _resize_by_factors,
    aten.max.dim: _maximum_without_indices,
    aten.adaptive_max_pool2d.default: _adaptive_maximum,
}
