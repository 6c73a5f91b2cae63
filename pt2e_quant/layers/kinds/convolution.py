"""Convolutions, plain and transposed. Their rows are the patches of the input, in which the taps run fastest."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pt2e_quant.graph.nodes import arguments, elements, per_axis, shape
from pt2e_quant.layers.kind import Affine

aten = torch.ops.aten


class AnyConvolution(Affine):
    description = "a convolution"

    @property
    def groups(self) -> int:
        return int(arguments(self.node)["groups"])

    def _per_axis(self, name: str) -> list[int]:
        return per_axis(arguments(self.node)[name], len(shape(self.weights[0])) - 2)

    def _reach(self) -> list[int]:
        """Return the distance from a patch's first tap to its last."""
        kernel = shape(self.weights[0])[2:]
        return [step * (size - 1) for step, size in zip(self._per_axis("dilation"), kernel, strict=True)]

    def _patches(self, x: Tensor, margins: list[tuple[int, int]], stride: list[int]) -> Tensor:
        x = F.pad(x, [side for both in reversed(margins) for side in both])
        for axis, (reach, dilation) in enumerate(zip(self._reach(), self._per_axis("dilation"), strict=True)):
            x = x.unfold(2 + axis, reach + 1, stride[axis])[..., ::dilation]
        return x.movedim(1, 1 + len(stride))


class Convolution(AnyConvolution, ops=[aten.conv1d, aten.conv2d, aten.conv3d]):
    @property
    def module_type(self) -> type[nn.Module]:
        return (nn.Conv1d, nn.Conv2d, nn.Conv3d)[len(self._reach()) - 1]

    def rows(self, x: Tensor) -> Tensor:
        return self._patches(x, [(size, size) for size in self._per_axis("padding")], self._per_axis("stride"))


class TransposedConvolution(AnyConvolution, ops=[aten.conv_transpose1d, aten.conv_transpose2d, aten.conv_transpose3d]):
    output_axis = 1

    @property
    def multiply_adds(self) -> int:
        return elements(self.inputs[0]) * math.prod(shape(self.weights[0])[1:])

    def as_matrices(self, weight: Tensor) -> Tensor:
        return weight.unflatten(0, (self.groups, -1)).transpose(1, 2).flatten(2)

    def as_weight(self, matrices: Tensor, shape: torch.Size) -> Tensor:
        return super().as_weight(matrices.unflatten(2, (-1, math.prod(shape[2:]))).transpose(1, 2), shape)

    def rows(self, x: Tensor) -> Tensor:
        """It equals a plain convolution, with its taps reversed, of an input that has zeros between its values."""
        stride, padding, extra = map(self._per_axis, ("stride", "padding", "output_padding"))
        spread = x.new_zeros(*x.shape[:2], *((n - 1) * step + 1 for n, step in zip(x.shape[2:], stride, strict=True)))
        spread[tuple(slice(None, None, step) for step in (1, 1, *stride))] = x
        margins = [(r - p, r - p + e) for r, p, e in zip(self._reach(), padding, extra, strict=True)]
        return self._patches(spread, margins, [1] * len(stride)).flip(list(range(-len(stride), 0)))
