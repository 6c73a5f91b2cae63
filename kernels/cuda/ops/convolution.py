"""An int8 convolution in one to three dimensions, with channels last."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from triton import cdiv

from pt2e_quant.base.errors import QuantizationError
from pt2e_quant.kernels.cuda import launching, tiles
from pt2e_quant.kernels.cuda.device.convolution import int8_conv_kernel, int8_depthwise_kernel
from pt2e_quant.kernels.cuda.launching import example, wrap_triton
from pt2e_quant.kernels.cuda.library import EPILOGUE_SCHEMA, Epilogue
from pt2e_quant.kernels.cuda.tiles import Tiles

_DEPTHWISE_TILE = 32


def int8_conv(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    weight_sums: Tensor,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    groups: int,
    dtype: torch.dtype,
    *fused: Any,
) -> Tensor:
    """Convolve [images, *sizes, channels] with [outputs, *kernel, channels per group].

    The input has one scale and zero point, or one for each image, and the weight a scale for each output.
    `padding` has the amounts before each axis, then those after each.
    """
    operands = launching.contiguous(x, x_scale, x_zero, weight, weight_scale, weight_sums)
    out = _result(*operands, stride, padding, dilation, groups, dtype, *fused)
    pixels, outputs, channels = launching.rows_of(out), len(weight), int(weight.shape[-1]) * groups
    if x.shape[-1] != channels:
        raise QuantizationError(f"The convolution takes {channels} channels, but got {x.shape[-1]}.")
    common = {
        **launching.epilogue_arguments(out, Epilogue(*fused)),
        **_axes("IN_", x.shape[1:-1]),
        **_axes("OUT_", out.shape[1:-1]),
        **_axes("K", [int(size) for size in weight.shape[1:-1]]),
        **_axes("S", stride),
        **_axes("P", padding[: len(stride)], missing=0),
        **_axes("D", dilation),
        "M": pixels,
        "N": outputs,
        "scale_rows": x_scale.numel(),
    }

    def run(t: Tiles) -> None:
        grid = ((pixels + t.rows - 1) // t.rows * cdiv(outputs // groups, t.outputs), groups)
        wrap_triton(int8_conv_kernel)[grid](
            *operands, **common, C=channels, GROUPS=groups,
            BLOCK_M=t.rows, BLOCK_N=t.outputs, BLOCK_K=t.depth, num_warps=t.warps, num_stages=t.stages,
        )  # fmt: skip

    with launching.running_on(*operands, *fused) as card:
        if not example(out.numel()):
            return out
        if channels == outputs == groups:
            size = _DEPTHWISE_TILE
            grid = ((pixels + size - 1) // size, cdiv(outputs, size))
            wrap_triton(int8_depthwise_kernel)[grid](*operands[:-1], **common, BLOCK_M=size, BLOCK_N=size)
        else:
            choices = tiles.for_convolution(example(pixels), outputs // groups, channels // groups, card)
            launching.run_tuned(run, choices, card, x, weight)
    return out


def _axes(prefix: str, values: Sequence[Any], missing: int = 1) -> dict[str, Any]:
    return {prefix + axis: size for axis, size in zip("DHW", [missing, missing, *values][-3:], strict=True)}


def _result(x: Tensor, x_scale: Tensor, x_zero: Tensor, weight: Tensor, *rest: Any) -> Tensor:
    _, _, stride, padding, dilation, _, dtype, *fused = rest
    sizes = [
        (size + sum(padding[axis :: len(stride)]) - (weight.shape[1 + axis] - 1) * dilation[axis] - 1) // stride[axis]
        + 1
        for axis, size in enumerate(x.shape[1:-1])
    ]
    return launching.new_result(x, [x.shape[0], *sizes, len(weight)], dtype, Epilogue(*fused))


launching.define(
    int8_conv,
    "(Tensor x, Tensor x_scale, Tensor x_zero, Tensor weight, Tensor weight_scale, Tensor weight_sums, int[] stride, "
    f"int[] padding, int[] dilation, int groups, ScalarType dtype, {EPILOGUE_SCHEMA}) -> Tensor",
    _result,
)
