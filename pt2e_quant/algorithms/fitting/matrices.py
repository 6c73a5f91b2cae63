"""Any layer as a product of matrices: [groups, rows, inputs] times the transpose of [groups, outputs, inputs].

A convolution's rows are the patches of its input, and their taps run fastest.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from pt2e_quant.graph import ops
from pt2e_quant.graph.nodes import arguments, op_of, per_axis, value

_LARGEST_ROW = 4  # times the median


def groups_of(layer: Node) -> int:
    return int(arguments(layer).get("groups", 1))


def channel_axis(layer: Node) -> int:
    """Return the axis of the channels, in a layer's input and in its output."""
    return value(layer).dim() - 1 if op_of(layer) in ops.LINEAR else 1


def as_matrices(layer: Node, weight: Tensor) -> Tensor:
    """Rearrange a tensor that is shaped like the layer's weight."""
    grouped = weight.unflatten(0, (groups_of(layer), -1))
    return (grouped.transpose(1, 2) if op_of(layer) in ops.TRANSPOSED_CONVOLUTION else grouped).flatten(2)


def as_weight(layer: Node, matrices: Tensor, shape: torch.Size) -> Tensor:
    """Undo `as_matrices`."""
    if op_of(layer) in ops.TRANSPOSED_CONVOLUTION:
        matrices = matrices.unflatten(2, (-1, math.prod(shape[2:]))).transpose(1, 2)
    return matrices.reshape(shape).contiguous()


def by_channel(layer: Node, weight: Tensor) -> Tensor:
    """Return the weight as [groups, outputs, input channels, taps]."""
    return as_matrices(layer, weight).unflatten(2, (-1, math.prod(weight.shape[2:])))


def at_positions(layer: Node, x: Tensor) -> Tensor:
    """View a layer's input or output as [*positions, channels]."""
    return torch.atleast_2d(x.movedim(channel_axis(layer), -1))


def patches(layer: Node, x: Tensor) -> Tensor:
    """View a layer's input as [*positions of the output, channels, *taps]."""
    if op_of(layer) in ops.LINEAR:
        return at_positions(layer, x)
    given, count = arguments(layer), x.dim() - 2
    kernel = value(given["weight"]).shape[2:]
    stride, padding, dilation = (per_axis(given[name], count) for name in ("stride", "padding", "dilation"))
    reach = [step * (size - 1) for step, size in zip(dilation, kernel, strict=True)]
    margins = [(size, size) for size in padding]
    if transposed := op_of(layer) in ops.TRANSPOSED_CONVOLUTION:
        # It equals a plain convolution, with its taps reversed, of an input that has zeros between its values.
        spread = x.new_zeros(*x.shape[:2], *((n - 1) * step + 1 for n, step in zip(x.shape[2:], stride, strict=True)))
        spread[tuple(slice(None, None, step) for step in (1, 1, *stride))] = x
        extra = per_axis(given["output_padding"], count)
        margins = [(r - p, r - p + e) for r, p, e in zip(reach, padding, extra, strict=True)]
        x, stride = spread, [1] * count
    x = F.pad(x, [side for both in reversed(margins) for side in both])
    for axis in range(count):
        x = x.unfold(2 + axis, reach[axis] + 1, stride[axis])[..., :: dilation[axis]]
    x = x.movedim(1, 1 + count)
    return x.flip(list(range(-count, 0))) if transposed else x


def row_weights(rows: Tensor) -> Tensor:
    """Return a factor for each row, on the last axis but one, that shrinks the huge ones and leaves the rest.

    Language models have a few tokens that are thousands of times larger than the rest. They would drown them out.
    """
    norms = torch.linalg.vector_norm(rows, dim=[*range(rows.dim() - 2), -1])
    return (_LARGEST_ROW * norms[norms > 0].median() / norms).nan_to_num(1).clamp(max=1)[:, None]
