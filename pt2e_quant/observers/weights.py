"""Observers for low-bit weights. They see the whole tensor at once, and fit each block's scale to its values."""

import torch
from torch import Tensor

from pt2e_quant.numerics import affine, blocks, tables
from pt2e_quant.numerics.affine import QParams
from pt2e_quant.numerics.formats import Format
from pt2e_quant.observers.base import Observer
from pt2e_quant.observers.min_max import MinMaxObserver
from pt2e_quant.specs import EncodedSpec, Encoding

_TABLE_CANDIDATES = 10


class _FittingObserver(MinMaxObserver):
    scale: Tensor

    def __init__(self, spec: EncodedSpec | Encoding) -> None:
        super().__init__(spec)
        self.register_buffer("scale", torch.zeros(()))

    def update(self, x: Tensor) -> None:
        super().update(x)
        sizes = blocks.resolve(self.encoding.block, x.dim(), weight=True)
        rows = max(1, affine.ELEMENTS_AT_ONCE // x[0].numel()) if sizes[0] == 1 else len(x)
        starts = super().qparams().scale.reshape(blocks.grid(x.shape, sizes)).split(rows)
        fitted = [self.fit(part.float(), sizes, start) for part, start in zip(x.split(rows), starts, strict=True)]
        self.scale = _wider(self.scale, torch.cat(fitted))

    def merge(self, other: Observer) -> None:
        assert isinstance(other, _FittingObserver)
        super().merge(other)
        self.scale = _wider(self.scale, other.scale)

    def reset(self) -> None:
        super().reset()
        self.scale = self.scale.new_zeros(())

    def fit(self, x: Tensor, sizes: tuple[int, ...], start: Tensor) -> Tensor:
        """Return the scales of some rows, given those that span their whole range."""
        raise NotImplementedError


def _wider(scale: Tensor, other: Tensor) -> Tensor:
    return torch.where(scale.abs() > other.abs(), scale, other)


class LeastErrorObserver(_FittingObserver):
    """Tries a range of scales for each block of a symmetric weight, and keeps the one with the least squared error."""

    def fit(self, x: Tensor, sizes: tuple[int, ...], start: Tensor) -> Tensor:
        format, axes = self.encoding.format, blocks.inner_axes(x.dim())
        # With a column for each block, every pass runs along long rows, which is twice as fast as along short blocks.
        values = blocks.split(x, sizes).movedim(axes, list(range(x.dim()))).reshape(-1, start.numel()).contiguous()
        if format.table:
            return _fitted_to_table(values, start.flatten(), format).view(start.shape)
        narrowest = {2: 0.4, 3: 0.6, 4: 0.8}.get(format.bits, 0.9)
        factors = torch.tensor([1.0, *torch.linspace(narrowest, 1.08, 14).tolist()], device=x.device)[:, None]
        scales = (factors * start.flatten()).bfloat16().float()
        steps, codes, errors = torch.empty_like(values), torch.empty_like(values), []
        for reciprocal in 1 / scales:
            torch.round(torch.mul(values, reciprocal, out=steps), out=codes)
            errors.append(codes.clamp_(format.min, format.max).sub_(steps).square_().sum(0))
        best = (torch.stack(errors) * factors**2).min(0, keepdim=True).indices
        return scales.gather(0, best).view(start.shape)

    def qparams(self) -> QParams:
        format = self.encoding.format
        if not (format.table or (self.encoding.symmetric and format.is_integer and format.min < 0)):
            return super().qparams()
        return QParams(self.scale.reshape(self.low.shape), torch.zeros_like(self.low, dtype=torch.int32))


def _fitted_to_table(columns: Tensor, start: Tensor, format: Format) -> Tensor:
    """Round with a few scales, regress the values on each result, and keep the regression that explains most."""
    nearest, steps = affine.rounder(format, columns.device), columns / start
    candidates = [nearest(steps / share) for share in tables.shares_to_try(format, _TABLE_CANDIDATES)]
    products = torch.stack([(codes * steps).sum(0) for codes in candidates])
    slopes = (products / torch.stack([codes.square_().sum(0) for codes in candidates])).nan_to_num(1)
    return (start * slopes.gather(0, (products * slopes).max(0, keepdim=True).indices)).bfloat16().float()


class MeanMagnitudeObserver(_FittingObserver):
    """For ternary weights, as in BitNet b1.58: a block's step is its mean magnitude."""

    def fit(self, x: Tensor, sizes: tuple[int, ...], start: Tensor) -> Tensor:
        total = blocks.split(x.abs(), sizes).sum(blocks.inner_axes(x.dim()))
        if not blocks.group_size(sizes):
            return (total / (x.numel() // total.numel())).clamp(min=affine.SMALLEST_SCALE)
        count = blocks.split(torch.ones_like(x), sizes).sum(blocks.inner_axes(x.dim()))  # the last may be short
        return (total / count).clamp(min=affine.SMALLEST_SCALE).bfloat16().float()

    def zero_point_for(self, scale: Tensor) -> Tensor:
        return torch.zeros_like(scale, dtype=torch.int32)

    def qparams(self) -> QParams:
        return QParams(self.scale, self.zero_point_for(self.scale))


class SignObserver(MeanMagnitudeObserver):
    """For one bit: each weight becomes plus or minus its block's mean magnitude."""

    def fit(self, x: Tensor, sizes: tuple[int, ...], start: Tensor) -> Tensor:
        return 2 * super().fit(x, sizes, start)

    def zero_point_for(self, scale: Tensor) -> Tensor:
        return torch.full_like(scale, 0.5)
