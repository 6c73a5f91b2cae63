"""The window that a convolution slides over its input."""

from typing import NamedTuple

import torch
from torch.fx import Node

from pt2e_quant.graph.builder import Builder

aten = torch.ops.aten


class Window(NamedTuple):
    kernel: list[int]
    stride: list[int]
    padding: list[int]  # before each axis, then after each
    dilation: list[int]


def patches(build: Builder, x: Node, window: Window) -> Node:
    """Turn [batch, channels, *sizes] into [batch, *output sizes, channels × taps]."""
    count = len(window.kernel)
    x = build.permute(x, [0, *range(2, count + 2), 1])
    if any(window.padding):
        sides = [side for axis in reversed(range(count)) for side in window.padding[axis::count]]
        x = build.call(aten.constant_pad_nd.default, x, [0, 0, *sides])
    for axis, (size, stride, dilation) in enumerate(zip(window.kernel, window.stride, window.dilation, strict=True), 1):
        x = build.call(aten.unfold.default, x, axis, (size - 1) * dilation + 1, stride)
        x = build.call(aten.slice.Tensor, x, -1, None, None, dilation)
    return build.call(aten.flatten.using_ints, x, count + 1)
