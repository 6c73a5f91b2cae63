"""The writes that a QTensor can take. Any other is refused, if it would change a value."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from pt2e_quant.base.errors import QuantizationError
from pt2e_quant.base.torch_internals import is_fake, without_torch_function
from pt2e_quant.qtensor import fallback, gemm, layouts, sharding
from pt2e_quant.qtensor.creation import quantized
from pt2e_quant.qtensor.finding import Weight
from pt2e_quant.qtensor.tensor import CUT, QTensor, axes_of, derivation, implements, stored
from pt2e_quant.specs.presets import INT8_WEIGHTS

aten = torch.ops.aten

_owners = WeakTensorKeyDictionary()  # for each `x.data`, that x


@implements(aten.copy_)
def _copy_into(target: Tensor, source: Tensor, non_blocking: bool = False) -> Any:
    if not (isinstance(target, QTensor) and isinstance(source, QTensor)) or derivation(target) == CUT:
        return NotImplemented
    if stored(target)[1].layout == layouts.ROWS:
        sharding.copy_into_shard(target, source)
        return target
    if not _are_alike(target, source):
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


def _are_alike(*tensors: QTensor) -> bool:
    return len({(x.shape, x.format, x.block, axes_of(x)) for x in tensors}) == 1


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


def _add(sign: int, x: Tensor, other: Any = None, **options: Any) -> Any:
    """Merge an adapter, as in `weight.data += update`."""
    if not isinstance(x, QTensor) or not isinstance(other, Tensor) or other.shape != x.shape or options:
        return NotImplemented
    owner, has_gradients = _owners.get(x, x), torch.is_grad_enabled()
    passes_gradient = has_gradients and other.requires_grad and owner is x
    if not _takes_floats(owner) or (has_gradients and x.requires_grad):
        return NotImplemented
    if passes_gradient and isinstance(x, torch.nn.Parameter):
        return NotImplemented
    total = owner.dequantize().add_(other, alpha=sign)
    if other.any():
        _set_data(owner, total)
        _set_data(x, owner)
    return total if passes_gradient else x  # codes cannot carry a gradient, but `+=` goes on with the result


implements(Tensor.add_)(partial(_add, 1))
implements(Tensor.sub_)(partial(_add, -1))


@implements(Tensor.copy_)
def _copy_into_data(x: Tensor, source: Any = None, *_: Any, **__: Any) -> Any:
    """`weight.data.copy_(merged)` is an assignment. `weight.copy_` is not, so that loading a wrong state fails."""
    owner = _owners.get(x)
    if owner is None or not isinstance(source, Tensor) or not _takes_floats(owner, source):
        return NotImplemented
    if isinstance(source, QTensor) and _are_alike(owner, source):
        return NotImplemented
    values = source.detach().to(x.device, x.dtype, copy=isinstance(source, QTensor))
    if isinstance(values, QTensor) or not torch.equal(values, owner.dequantize()):
        _set_data(owner, values)
        _set_data(x, owner)
    return x


@implements(Tensor.data.__get__)  # type: ignore[attr-defined]
def _get_data(x: QTensor) -> Any:
    """An update gives a weight new parts, so `.data` has to know whose it is."""
    if torch.compiler.is_compiling():
        return NotImplemented
    with without_torch_function():
        data = x.data
    _owners[data] = _owners.get(x, x)
    return data


@implements(Tensor.data.__set__)  # type: ignore[attr-defined]
def _set_data(target: Tensor, source: Tensor) -> None:
    """Left to itself, torch would take the new shape and keep the old parts."""
    if not isinstance(target, QTensor) or not (isinstance(source, QTensor) or _takes_floats(target, source)):
        raise fallback.refused_write("Assigning to .data")
    if not isinstance(source, QTensor):
        source = _in_eight_bits(source.detach(), like=target)
    with without_torch_function():
        target.data = source
    QTensor.__init__(target, *stored(source), source.dtype, axes_of(source))


def _takes_floats(x: QTensor, values: Tensor | None = None) -> bool:
    """Say whether a QTensor is a whole weight of a layer, which nothing else needs to hear about."""
    description = stored(x)[1]
    is_weight = description.layout != layouts.ROWS and description.format.bits <= 8 and x.dim() in (2, 3)
    fits = values is None or (values.shape == x.shape and values.is_floating_point())
    return is_weight and fits and not derivation(x) and not is_fake(x)


def _in_eight_bits(values: Tensor, like: QTensor) -> QTensor:
    """An adapter changes most weights by less than half a step of 4 bits, so rounding to those would undo it."""
    inputs_first = axes_of(like)[-1] < axes_of(like)[-2]
    weight = Weight("an updated QTensor", values, inputs_first=inputs_first)
    return quantized(weight, INT8_WEIGHTS, stored(like)[1].activations)
