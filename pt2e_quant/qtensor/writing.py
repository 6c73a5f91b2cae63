"""The writes that a QTensor can take without rounding again. Any other is refused, if it would change a value."""

import math
from typing import Any

import torch
from torch import Tensor

from pt2e_quant.base.errors import QuantizationError
from pt2e_quant.base.torch_internals import is_fake, without_torch_function
from pt2e_quant.qtensor import fallback, gemm, layouts, sharding
from pt2e_quant.qtensor.tensor import CUT, QTensor, axes_of, derivation, implements, stored

aten = torch.ops.aten


@implements(aten.copy_)
def _copy_into(target: Tensor, source: Tensor, non_blocking: bool = False) -> Any:
    if not (isinstance(target, QTensor) and isinstance(source, QTensor)) or derivation(target) == CUT:
        return NotImplemented
    if stored(target)[1].layout == layouts.ROWS:
        sharding.copy_into_shard(target, source)
        return target
    if len({(x.shape, x.format, x.block, axes_of(x)) for x in (target, source)}) > 1:
        raise QuantizationError(
            f"Cannot copy {source!r} into {target!r}. Quantize both alike, or load the state with assign=True."
        )
    (old, kept), (new, description) = stored(target), stored(source)
    if description.layout != kept.layout:
        new, description = layouts.store(layouts.codes_of(new, description), layouts.qparams_of(new, description), kept)
    fits = [(name, part.dtype) for name, part in old.items()] == [(name, part.dtype) for name, part in new.items()]
    fits &= description.zero == kept.zero
    if not fits and derivation(target):
        raise fallback.refused_write("A write through .data, .detach() or a transpose")
    gemm.forget_kernel_form(old)
    parts = {name: old[name].copy_(part) if fits else part.to(target.device, copy=True) for name, part in new.items()}
    QTensor.__init__(target, parts, description, target.dtype, axes_of(target))
    return target


@implements(aten.mul_.Tensor, aten.mul_.Scalar)
def _multiply(x: Tensor, factor: Any) -> Any:
    """A positive number changes only the scales."""
    if not (isinstance(x, QTensor) and isinstance(factor, int | float) and 0 < factor < math.inf) or is_fake(x):
        return NotImplemented
    parts, description = stored(x)
    if description.layout == layouts.ROWS:
        return NotImplemented
    codes, qparams = layouts.codes_of(parts, description), layouts.qparams_of(parts, description)
    scaled = layouts.store(codes, qparams._replace(scale=qparams.scale * factor), description)
    if scaled[1].format != description.format:  # its scales have a format of their own, which lacks these
        return NotImplemented
    return _copy_into(x, QTensor(*scaled, x.dtype, axes_of(x)))


@implements(aten.div_.Tensor, aten.div_.Scalar)
def _divide(x: Tensor, divisor: Any) -> Any:
    return _multiply(x, 1 / divisor) if isinstance(divisor, int | float) and divisor else NotImplemented


@implements(Tensor.data.__set__)  # type: ignore[attr-defined]
def _set_data(target: Tensor, source: Tensor) -> None:
    """Left to itself, torch would take the new shape and keep the old parts."""
    if not (isinstance(target, QTensor) and isinstance(source, QTensor)):
        raise fallback.refused_write("Assigning to .data")
    with without_torch_function():
        target.data = source
    QTensor.__init__(target, *stored(source), source.dtype, axes_of(source))
