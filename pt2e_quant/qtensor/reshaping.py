"""QTensor's ops that copy, move or cut it. None of them changes a value.

Packing looks at the scales' values, which a compiler does not have. There, cutting and joining give plain tensors.
"""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pt2e_quant.base.torch_internals import is_fake
from pt2e_quant.numerics.affine import QParams
from pt2e_quant.qtensor import gemm
from pt2e_quant.qtensor.layouts import ROWS, Description
from pt2e_quant.qtensor.tensor import CUT, QTensor, alias_of, axes_of, from_codes, implements, marked, stored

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
        activations = stored(x)[1].activations
        description = Description(x.format.name, tuple(self.codes.shape), self.block, activations=activations)
        return from_codes(self.codes, QParams(*(values.contiguous() for values in self.qparams)), description, x.dtype)


implements(aten.detach, aten.alias)(alias_of)


@implements(aten.clone.default, aten._to_copy.default)
def _copy(
    x: QTensor, *, dtype: torch.dtype | None = None, device: Any = None, memory_format: Any = None, **_: Any
) -> Any:
    repacks = memory_format == torch.contiguous_format and list(axes_of(x)) != sorted(axes_of(x))
    if (dtype is not None and not dtype.is_floating_point) or (repacks and is_fake(x)):
        return NotImplemented
    if repacks:
        x = _Unpacked.of(x).packed_like(x)
    return QTensor(*gemm.moved(*stored(x), torch.device(device or x.device)), dtype or x.dtype, axes_of(x))


@implements(aten.permute)
def _permute(x: QTensor, dims: Sequence[int]) -> QTensor:
    return alias_of(x, tuple(axes_of(x)[axis] for axis in dims))


@implements(aten.transpose, aten.t)
def _transpose(x: QTensor, dim0: int = 0, dim1: int = -1) -> QTensor:
    order = list(range(x.dim()))
    if order:
        order[dim0], order[dim1] = order[dim1], order[dim0]
    return _permute(x, order)


@implements(aten.expand)
def _expand(x: QTensor, size: Sequence[int], **_: Any) -> Any:
    """matmul expands a batch of matrices even to its own shape."""
    return alias_of(x) if tuple(size) == x.shape else NotImplemented


@implements(aten.slice)
def _slice(x: QTensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Any:
    is_fixed = not any(isinstance(bound, torch.SymInt) for bound in (start, end, step))
    if is_fixed and range(x.shape[dim])[start:end:step] == range(x.shape[dim]):
        return alias_of(x)
    parts, description = stored(x)
    if description.layout == ROWS and axes_of(x)[dim] == 0 and step == 1:
        rows = {name: part[start:end] for name, part in parts.items()}
        shape = (len(rows["packed"]), description.shape[1])
        return QTensor(rows, description._replace(shape=shape), x.dtype, axes_of(x))
    if is_fake(x):
        return NotImplemented
    return marked(_sliced(_Unpacked.of(x), dim % x.dim(), slice(start, end, step)).packed_like(x), CUT)


def _sliced(x: _Unpacked, axis: int, part: slice) -> _Unpacked:
    start, end, step = part.indices(x.codes.shape[axis])
    codes, size = aten.slice(x.codes, axis, start, end, step), x.block[axis]
    if size == -1:
        return x._replace(codes=codes)
    size = math.gcd(size, start) if step == 1 else 1
    x = x.with_block(axis, size)
    last = -(-end // size) if end > start else 0
    qparams = QParams(*(aten.slice(values, axis, start // size, last, step) for values in x.qparams))
    return _Unpacked(codes, qparams, x.block)


@implements(aten.select)
def _select(x: QTensor, dim: int, index: int) -> Any:
    if is_fake(x):
        return NotImplemented
    axis, position = dim % x.dim(), range(x.shape[dim])[index]
    codes, qparams, block = _sliced(_Unpacked.of(x), axis, slice(position, position + 1))
    squeezed = QParams(*(values.squeeze(axis) for values in qparams))
    return marked(_Unpacked(codes.squeeze(axis), squeezed, block[:axis] + block[axis + 1 :]).packed_like(x), CUT)


@implements(aten.split.Tensor, aten.split_with_sizes)
def _split(x: QTensor, sizes: int | Sequence[int], dim: int = 0) -> Any:
    if is_fake(x):
        return NotImplemented
    lengths = [part.shape[dim] for part in torch.empty(x.shape, device="meta").split(sizes, dim)]
    whole, ends = _Unpacked.of(x), accumulate(lengths)
    return [
        marked(_sliced(whole, dim % x.dim(), slice(end - n, end)).packed_like(x), CUT)
        for n, end in zip(lengths, ends, strict=True)
    ]


@implements(aten.cat.default)
def _cat(tensors: Sequence[Tensor], dim: int = 0) -> Any:
    quantized = [x for x in tensors if isinstance(x, QTensor)]
    if len(quantized) < len(tensors) or is_fake(tensors[0]):
        return NotImplemented
    first, axis = quantized[0], dim % quantized[0].dim()
    if len({(x.format, x.dtype, x.block[:axis], x.block[axis + 1 :]) for x in quantized}) > 1:
        return NotImplemented
    parts = [_Unpacked.of(x) for x in quantized]
    codes = torch.cat([part.codes for part in parts], axis)
    if all(part.block[axis] == -1 and all(map(torch.equal, part.qparams, parts[0].qparams)) for part in parts):
        return parts[0]._replace(codes=codes).packed_like(first)
    # The largest block that has a boundary wherever one of the parts has.
    lengths = (x.shape[axis] for x in quantized[:-1])
    size = math.gcd(*lengths, *(x.block[axis] for x in quantized if x.block[axis] > 0)) or 1
    parts = [part.with_block(axis, size) for part in parts]
    qparams = QParams(*(torch.cat(values, axis) for values in zip(*(part.qparams for part in parts), strict=True)))
    return _Unpacked(codes, qparams, parts[0].block).packed_like(first)
