"""Pools in the forms that ONNX Runtime computes as torch does.

Its integer kernel divides a window that overhangs the input by the whole window's size. ONNX's shapes keep a last
window that starts past the input, which torch drops. And torch's exporter ignores `divisor_override`.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import GraphModule, Node

from pt2e_quant.graph import ops
from pt2e_quant.graph.builder import Builder, replace
from pt2e_quant.graph.nodes import arguments, op_name, op_of, operand, per_axis, set_argument, value

aten = torch.ops.aten


class _Windows(NamedTuple):
    kernel: list[int]
    stride: list[int]
    dilation: list[int]
    before: list[int]
    after: list[int]  # with this much padding after the input, the whole windows are those that torch computes
    drops_last: bool  # on some sizes

    @classmethod
    def of(cls, pool: Node) -> "_Windows":
        given, axes = arguments(pool), int(op_name(pool)[-2])
        kernel, padding = per_axis(given["kernel_size"], axes), per_axis(given["padding"], axes)
        stride, dilation = per_axis(given["stride"] or kernel, axes), per_axis(given.get("dilation", 1), axes)
        reach = [p + (s - 1) * given["ceil_mode"] for p, s in zip(padding, stride, strict=True)]
        after = [min(far, (k - 1) * d) for far, k, d in zip(reach, kernel, dilation, strict=True)]
        return cls(kernel, stride, dilation, padding, after, after != reach)


def respell(model: GraphModule) -> None:
    for node in list(model.graph.nodes):
        if op_of(node) in ops.AVERAGE_POOL | ops.MAX_POOL:
            _respell_windows(node)
        elif op_of(node) is aten.adaptive_avg_pool3d and (sizes := arguments(node)["output_size"]) != [1, 1, 1]:
            replace(node, Builder(node).inline(_adaptive_average, operand(node), sizes))


def _respell_windows(pool: Node) -> None:
    given = arguments(pool)
    if not given["ceil_mode"] and not given.get("divisor_override"):
        return
    windows = _Windows.of(pool)
    if op_of(pool) in ops.MAX_POOL:
        if windows.drops_last and value(pool).is_floating_point():
            replace(pool, Builder(pool).inline(_maximum, operand(pool), pool.target, windows))
    elif windows.drops_last or given.get("divisor_override") or (given["count_include_pad"] and any(windows.before)):
        options = (given["count_include_pad"], given.get("divisor_override"))
        replace(pool, Builder(pool).inline(_average, operand(pool), pool.target, windows, *options))
    else:
        set_argument(pool, "count_include_pad", False)  # which changes nothing in torch, and keeps the integer kernel


def _maximum(x: Tensor, pool: Any, windows: _Windows) -> Any:
    padded = _padded(x, windows.before, windows.after, -math.inf)
    return pool(padded, windows.kernel, windows.stride, 0, windows.dilation)


def _average(x: Tensor, pool: Any, windows: _Windows, counts_padding: bool, divisor: int | None) -> Any:
    def mean(tensor: Tensor, before: Sequence[int], after: Sequence[int]) -> Any:
        return pool(_padded(tensor, before, after), windows.kernel, windows.stride)

    means, before, after = mean(x, windows.before, windows.after), windows.before, windows.after
    if divisor:
        return means * (math.prod(windows.kernel) / divisor)
    counted = x.new_ones(1, 1, *x.shape[-len(before) :])
    if counts_padding:
        counted = _padded(counted, before, before, 1.0)
        before, after = [0] * len(before), [far - near for far, near in zip(after, before, strict=True)]
    return means / mean(counted, before, after)[0]


def _adaptive_average(x: Tensor, sizes: list[int]) -> Tensor:
    """torch's exporter has no rule for three axes, so the planes are pooled first, and then the depth."""
    pooled = F.adaptive_avg_pool2d(x.flatten(0, -3), (sizes[1], sizes[2]))
    planes = pooled.reshape(-1, x.shape[-3], math.prod(sizes[1:]))
    return F.adaptive_avg_pool2d(planes, (sizes[0], None)).reshape(*x.shape[:-3], *sizes)


def _padded(x: Tensor, before: Sequence[int], after: Sequence[int], fill: float = 0.0) -> Tensor:
    return F.pad(x, [side for pair in zip(before[::-1], after[::-1], strict=True) for side in pair], value=fill)
