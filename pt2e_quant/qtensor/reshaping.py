"""QTensor's ops that copy, move or cut it. None of them changes a value."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pt2e_quant.errors import QuantizationError
from pt2e_quant.numerics.affine import QParams
from pt2e_quant.qtensor import layouts, products, sharding
from pt2e_quant.qtensor.layouts import Description
from pt2e_quant.qtensor.tensor import QTensor, axes_of, from_codes, implements, stored

aten = torch.ops.aten


class _Unpacked(NamedTuple):
    codes: Tensor
    qparams: QParams
    block: tuple[int, ...]

    @classmethod
    def of(cls, x: QTensor) -> "_Unpacked":
        return cls(x.int_repr(), QParams(x.q_scale(), x.q_zero_point()), x.block)

    def with_block(self, axis: int, size: int) -> "_Unpacked":
        """Cut an axis into smaller blocks, each of which lies within an old one."""
        old = self.block[axis]
        starts = torch.arange(0, self.codes.shape[axis], size, device=self.codes.device)
        owners = starts // old if old > 0 else starts * 0
        qparams = QParams(*(values.index_select(axis, owners) for values in self.qparams))
        return _Unpacked(self.codes, qparams, (*self.block[:axis], size, *self.block[axis + 1 :]))

    def packed_like(self, x: QTensor) -> QTensor:
        description = Description(
            x.format.name, tuple(self.codes.shape), self.block, activations=stored(x)[1].activations
        )
        return from_codes(self.codes, QParams(*(values.contiguous() for values in self.qparams)), description, x.dtype)


@implements(aten.detach, aten.alias)
def _alias(x: QTensor) -> QTensor:
    return QTensor(*stored(x), x.dtype, axes_of(x))


@implements(aten.clone, aten._to_copy)
def _copy(
    x: QTensor, *, dtype: torch.dtype | None = None, device: Any = None, memory_format: Any = None, **_: Any
) -> QTensor:
    if dtype is not None and not dtype.is_floating_point:
        raise NotImplementedError(
            f"A QTensor stands for floats, and cannot become {dtype}. Call .int_repr() or .dequantize()."
        )
    if memory_format == torch.contiguous_format and list(axes_of(x)) != sorted(axes_of(x)):
        x = _Unpacked.of(x).packed_like(x)
    return QTensor(*products.moved(*stored(x), torch.device(device or x.device)), dtype or x.dtype, axes_of(x))


@implements(aten.copy_)
def _copy_into(target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    if not (isinstance(target, QTensor) and isinstance(source, QTensor)):
        raise NotImplementedError(
            "aten.copy_ needs a QTensor on both sides. Quantize both models, or load the state with assign=True."
        )
    if stored(target)[1].layout == layouts.ROWS:
        sharding.copy_into_shard(target, source)
        return target
    if (target.shape, target.format, target.block, axes_of(target)) != (
        source.shape,
        source.format,
        source.block,
        axes_of(source),
    ):
        raise QuantizationError(
            f"Cannot copy {source!r} into {target!r}. Quantize both alike, or load the state with assign=True."
        )
    (old, kept), (new, description) = stored(target), stored(source)
    if description.layout != kept.layout:
        new, description = layouts.store(layouts.codes_of(new, description), layouts.qparams_of(new, description), kept)
    products.forget_kernel_form(old)
    fits = [(name, part.dtype) for name, part in old.items()] == [(name, part.dtype) for name, part in new.items()]
    parts = {name: old[name].copy_(part) if fits else part.to(target.device, copy=True) for name, part in new.items()}
    QTensor.__init__(target, parts, description, target.dtype, axes_of(target))
    return target


@implements(aten.permute)
def _permute(x: QTensor, dims: Sequence[int]) -> QTensor:
    return QTensor(*stored(x), x.dtype, tuple(axes_of(x)[axis] for axis in dims))


@implements(aten.transpose, aten.t)
def _transpose(x: QTensor, dim0: int = 0, dim1: int = -1) -> QTensor:
    order = list(range(x.dim()))
    if order:
        order[dim0], order[dim1] = order[dim1], order[dim0]
    return _permute(x, order)


@implements(aten.slice)
def _slice(x: QTensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> QTensor:
    if range(x.shape[dim])[start:end:step] == range(x.shape[dim]):
        return _alias(x)
    parts, description = stored(x)
    if description.layout == layouts.ROWS and axes_of(x)[dim] == 0 and step == 1:
        rows = {name: part[start:end] for name, part in parts.items()}
        return QTensor(
            rows, description._replace(shape=(len(rows["packed"]), description.shape[1])), x.dtype, axes_of(x)
        )
    return _sliced(_Unpacked.of(x), dim % x.dim(), slice(start, end, step)).packed_like(x)


def _sliced(x: _Unpacked, axis: int, part: slice) -> _Unpacked:
    start, end, step = part.indices(x.codes.shape[axis])
    codes, size = aten.slice(x.codes, axis, start, end, step), x.block[axis]
    if size == -1:
        return x._replace(codes=codes)
    size = math.gcd(size, start) if step == 1 else 1
    x = x.with_block(axis, size)
    last = -(-end // size) if end > start else 0
    return _Unpacked(
        codes, QParams(*(aten.slice(values, axis, start // size, last, step) for values in x.qparams)), x.block
    )


@implements(aten.select)
def _select(x: QTensor, dim: int, index: int) -> QTensor:
    axis, position = dim % x.dim(), range(x.shape[dim])[index]
    codes, qparams, block = _sliced(_Unpacked.of(x), axis, slice(position, position + 1))
    squeezed = QParams(*(values.squeeze(axis) for values in qparams))
    return _Unpacked(codes.squeeze(axis), squeezed, block[:axis] + block[axis + 1 :]).packed_like(x)


@implements(aten.split.Tensor, aten.split_with_sizes)
def _split(x: QTensor, sizes: int | Sequence[int], dim: int = 0) -> list[QTensor]:
    lengths = [part.shape[dim] for part in torch.empty(x.shape, device="meta").split(sizes, dim)]
    whole, ends = _Unpacked.of(x), accumulate(lengths)
    return [
        _sliced(whole, dim % x.dim(), slice(end - n, end)).packed_like(x) for n, end in zip(lengths, ends, strict=True)
    ]


@implements(aten.cat)
def _cat(tensors: Sequence[Tensor], dim: int = 0) -> QTensor:
    quantized = [x for x in tensors if isinstance(x, QTensor)]
    first, axis = quantized[0], dim % quantized[0].dim()
    kinds = {(x.format, x.block[:axis], x.block[axis + 1 :]) for x in quantized}
    if len(quantized) < len(tensors) or len(kinds) > 1:
        raise QuantizationError(
            "aten.cat needs QTensors of one format, with the same blocks along the other axes. Quantize them alike."
        )
    parts = [_Unpacked.of(x) for x in quantized]
    codes = torch.cat([part.codes for part in parts], axis)
    if all(part.block[axis] == -1 and all(map(torch.equal, part.qparams, parts[0].qparams)) for part in parts):
        return parts[0]._replace(codes=codes).packed_like(first)
    # The largest block that has a boundary wherever one of the parts has.
    size = (
        math.gcd(*(x.shape[axis] for x in quantized[:-1]), *(x.block[axis] for x in quantized if x.block[axis] > 0))
        or 1
    )
    parts = [part.with_block(axis, size) for part in parts]
    qparams = QParams(*(torch.cat(values, axis) for values in zip(*(part.qparams for part in parts), strict=True)))
    return _Unpacked(codes, qparams, parts[0].block).packed_like(first)
