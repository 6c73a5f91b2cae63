"""Rounding a tensor to the values that its codes can stand for, with a straight-through gradient."""

from typing import Any

import torch
from torch import Tensor

from pt2e_quant.numerics import affine, blocks
from pt2e_quant.numerics.affine import QParams
from pt2e_quant.numerics.blocks import Sizes
from pt2e_quant.numerics.formats import Format
from pt2e_quant.qdq.ops import standard
from pt2e_quant.qdq.write import is_standard_per_tensor, is_standard_per_token
from pt2e_quant.specs import Encoding


def rounded(x: Tensor, qparams: QParams, format: Format, sizes: Sizes, *, clips: bool) -> Tensor:
    """Return what quantizing and dequantizing give. The parameters are on the grid of blocks.

    With `clips`, a value beyond the range gets no gradient. A scale's gradient is that of learned step size
    quantization (LSQ), which always clips.
    """
    grouped = blocks.group_size(sizes) > 0  # other grids broadcast as they are, which keeps the memory format
    scale, zero_point = map(blocks.spread, qparams) if grouped else qparams
    values = blocks.split(x, sizes) if grouped else x
    tracked = torch.is_grad_enabled()
    learns = tracked and scale.requires_grad
    result: Tensor = _Round.apply(values, scale, zero_point, format, learns or (clips and tracked), learns)
    if not grouped:
        return result
    padded = any(length % size for length, size in zip(x.shape, sizes, strict=True))
    return blocks.join(result, x.shape) if padded else result.reshape(x.shape)


def rounded_dynamically(x: Tensor, encoding: Encoding, *, as_converted: bool) -> Tensor:
    """Round with scales that span the tensor's own blocks.

    torch's ops, which a converted graph calls, are slower and break a few ties differently. `as_converted` uses them.
    """
    format, block, symmetric, _ = encoding
    limits = (format.min, format.max, format.dtype)
    values = x.detach()
    if as_converted and is_standard_per_token(encoding, x.dim()):
        chosen = standard.choose_qparams_per_token_asymmetric(values, format.dtype)
        codes = standard.quantize_per_token(values, *chosen, *limits)
        return straight_through(x, standard.dequantize_per_token(codes, *chosen, *limits, x.dtype))
    if as_converted and is_standard_per_tensor(encoding):
        chosen = standard.choose_qparams.tensor(values, *limits[:2], affine.SMALLEST_DYNAMIC_SCALE, format.dtype)
        codes = standard.quantize_per_tensor.tensor(values, *chosen, *limits)
        return straight_through(x, standard.dequantize_per_tensor.tensor(codes, *chosen, *limits, out_dtype=x.dtype))
    sizes = blocks.resolve(block, x.dim())
    qparams = affine.choose_dynamic_qparams(values, sizes, format, symmetric=symmetric)
    return rounded(x, qparams, format, sizes, clips=False)


def straight_through(x: Tensor, replacement: Tensor) -> Tensor:
    """Return the replacement's values, with the gradient of x."""
    return replacement.detach() + (x - x.detach())


class _Round(torch.autograd.Function):
    """The arithmetic of `affine.quantize` and `affine.dequantize`, in as few passes over memory as it allows."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, scale: Tensor, zero_point: Tensor, format: Format, clips: bool, learns: bool
    ) -> Tensor:
        exact = torch.float64 if format.bits > 16 else torch.float32
        steps = x.to(exact) * (1.0 / scale.to(exact))
        if format.is_integer:
            low, high = (limit - zero_point.to(exact) for limit in (format.min, format.max))
            if zero_point.is_floating_point():
                kept = (steps + zero_point).round_().sub_(zero_point)
            else:
                kept = steps.round() if learns else steps.round_()
            beyond = (kept < low).logical_or_(kept > high) if clips else None
            kept.clamp_min_(low).clamp_max_(high)
        else:
            kept = affine.nearest(steps, format)
            beyond = (steps < format.min).logical_or_(steps > format.max) if clips else None
        # How fast each value falls as the scale grows.
        fall = steps.masked_fill_(beyond, 0).sub_(kept) if learns and beyond is not None else None
        ctx.save_for_backward(beyond, fall)
        ctx.grid = scale.shape
        return kept.mul_(scale).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        beyond, fall = ctx.saved_tensors
        # A loss that is not finite must not reach a learned scale.
        for_scale = None if fall is None else -(gradient * fall).sum_to_size(ctx.grid).float().nan_to_num(0, 0, 0)
        return gradient if beyond is None else torch.where(beyond, 0, gradient), for_scale, None, None, None, None
