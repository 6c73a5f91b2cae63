"""Searches for the scales that round a weight with the least error."""

from collections.abc import Callable

import torch
from torch import Tensor

from pt2e_quant.algorithms.fitting.layer import Layer, Rows, row_weights_of
from pt2e_quant.numerics import affine, block_scales, blocks, tables
from pt2e_quant.numerics.affine import QParams
from pt2e_quant.numerics.formats import Format

_NARROWEST = {1: 0.2, 2: 0.35, 3: 0.55, 4: 0.7, 5: 0.8}  # by bits, as a share of the whole range


def storable(values: Tensor, layer: Layer) -> Tensor:
    return storing(layer)(values)


def storing(layer: Layer) -> Callable[[Tensor], Tensor]:
    """Kernels and files keep the parameters of groups in 16 bits, and the scales of a block-scaled format in 8."""
    if (format := layer.encoding.format).scale_format:
        present = block_scales.encode(layer.qparams.scale, format)  # whose factor the others have to share
        return lambda values: block_scales.nearest(values, format, present[1] if present else None)
    return lambda values: values.bfloat16().float() if blocks.group_size(layer.block) else values


def spanning_scales(low: Tensor, high: Tensor, zero_point: Tensor, format: Format) -> Tensor:
    """Return the finest scales that clip nothing. They are 0 for blocks of zeros."""
    if format.table:
        return affine.choose_qparams(low, high, format, symmetric=True).scale * (high > low)
    return torch.stack([high / (format.max - zero_point), low / (format.min - zero_point)]).nan_to_num(0, 0, 0).amax(0)


def shares_to_try(layer: Layer, count: int) -> list[float]:
    """Return multiples of the spanning scales."""
    if (format := layer.encoding.format).table:
        return tables.shares_to_try(format, count)
    # Blocks that are longer than groups have rarer extremes, which are cheaper to clip.
    narrowest = _NARROWEST.get(format.bits, 0.9) ** (1 if blocks.group_size(layer.block) else 2)
    widest = 1.55 if format.scale_format else 1.05  # e2m1 has finer steps if a block ends at 4, and not at 6
    return torch.linspace(narrowest, widest, count).tolist()


def per_weight(values: Tensor, layer: Layer) -> Tensor:
    """Give each weight the value of its block."""
    like = blocks.split(layer.weight, layer.block)
    return blocks.join(blocks.spread(values.float()).expand(like.shape), layer.weight.shape)


def least_error_scales(layer: Layer, importance: Tensor | None = None, candidates: int = 20) -> QParams:
    """Try each block's present scale, and a range of others. `importance` weighs each weight's squared error."""
    format, axes, (present, zero_point) = layer.encoding.format, blocks.inner_axes(len(layer.block)), layer.qparams
    spanning = spanning_scales(*blocks.extremes(layer.weight, layer.block), zero_point, format)
    spanning = spanning.where(spanning.abs() > affine.SMALLEST_SCALE, present)
    nearest, stored = affine.rounder(format, present.device), storing(layer)
    values, zeros = blocks.split(layer.weight, layer.block), blocks.spread(zero_point)
    weights = blocks.split(torch.ones_like(layer.weight) if importance is None else importance, layer.block)
    best, least = present, torch.full_like(present, torch.inf)
    for scale in (present, *(stored(spanning * share) for share in shares_to_try(layer, candidates))):
        steps = torch.addcmul(zeros.float(), values, blocks.spread(1 / scale))
        error = nearest(steps).sub_(steps).square_().mul_(weights).sum(axes) * (scale / spanning).square()
        best, least = scale.where(error < least, best), torch.minimum(error, least)
    return QParams(best, zero_point)


def clip_by_activations(layer: Layer) -> None:
    """Observers clip low-bit weights by their own error, and so would clip just those that rescaling has enlarged."""
    if layer.encoding.format.bits < 8 and (sums := layer.total(_energies)) and sums["energy"].max() > 0:
        importance = (sums["energy"] / sums["energy"].max())[:, None].expand(layer.as_matrices(layer.weight).shape)
        layer.qparams = least_error_scales(layer, layer.as_weight(importance))


def _energies(rows: Rows) -> dict[str, Tensor]:
    return {"energy": rows.weights @ (rows.inputs * row_weights_of(rows)).square_()}
