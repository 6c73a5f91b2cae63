"""Binds the x86 kernels to a QTensor's parts. Each result takes contiguous tensors, and gives float32.

It holds only the parts and views of them, so it stays right when they are written to.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from pt2e_quant.kernels.x86.ops import NO_EPILOGUE, x86
from pt2e_quant.qtensor import layouts
from pt2e_quant.qtensor.layouts import Description, Parts
from pt2e_quant.qtensor.rounding import input_encoding, rounded
from pt2e_quant.specs import Encoding


def multiplies_in_integers(parts: Parts, description: Description) -> bool:
    if description.layout == layouts.X86_INT8:
        return True
    packed = layouts.grouped_arguments(parts, description)
    return description.activations == "int8" and packed.multiplies_in_integers(description.format)


def linear(parts: Parts, description: Description) -> Callable[[Tensor], Tensor]:
    if description.layout == layouts.X86_INT8:
        return _bound(x86.int8_linear.default, (0, *_int8_arguments(parts, description), *NO_EPILOGUE))
    arguments, rounds_to = _grouped_arguments(parts, description)
    return _bound(x86.grouped_linear.default, (*arguments, *NO_EPILOGUE), rounds_to)


def experts(parts: Parts, description: Description) -> Callable[[Tensor, Tensor], Tensor]:
    """The result takes rows, and the number of each one's matrix."""
    count, outputs = len(parts["weight"]), description.shape[1]
    matrix = layouts.as_one_matrix(parts, description)
    if matrix[1].layout == layouts.X86_INT8:
        op, arguments, rounds_to = x86.int8_experts.default, _int8_arguments(*matrix), None
    else:
        op, (arguments, rounds_to) = x86.grouped_experts.default, _grouped_arguments(*matrix)
    is_padded = matrix[1].shape[0] != count * outputs

    def multiply(rows: Tensor, numbers: Tensor) -> Tensor:
        output = op(rounded(rows, rounds_to), *arguments, numbers, count)
        return output[:, :outputs].contiguous() if is_padded else output

    return multiply


def lookup(parts: Parts, description: Description) -> Callable[[Tensor], Tensor]:
    outputs, inputs = description.shape
    if description.layout == layouts.X86_INT8:
        return _bound(x86.int8_lookup.default, (parts["weight"], parts["scales"][:outputs], inputs))
    return _bound(x86.grouped_lookup.default, (inputs, *layouts.grouped_arguments(parts, description)))


def _int8_arguments(parts: Parts, description: Description) -> tuple[object, ...]:
    return *parts.values(), torch.zeros_like(parts["scales"]), *reversed(description.shape)


def _grouped_arguments(parts: Parts, description: Description) -> tuple[tuple[object, ...], Encoding | None]:
    """Also give the encoding of the activations, if the kernel cannot round them itself."""
    in_integers = multiplies_in_integers(parts, description)
    arguments = (in_integers, description.shape[1], *layouts.grouped_arguments(parts, description))
    return arguments, None if in_integers else input_encoding(description)


def _bound(
    op: Callable[..., Tensor], arguments: tuple[object, ...], rounds_to: Encoding | None = None
) -> Callable[[Tensor], Tensor]:
    return lambda x: op(rounded(x, rounds_to), *arguments)
