"""Rounding to, and reading from, floating-point formats of 8 bits and fewer."""

import torch
from torch import Tensor

from pt2e_quant.numerics.formats import Format


def encode(values: Tensor, format: Format) -> Tensor:
    """Round float32 values to the nearest code, ties to even. Values past the range saturate."""
    values = values.clamp(format.min, format.max)
    if format.dtype != torch.uint8:
        return values.to(format.dtype)
    mantissa_bits, lowest_exponent = _layout(format)
    size = values.abs()
    exponent = ((size.view(torch.int32) >> 23) - 127).clamp(min=lowest_exponent)
    # Counting steps from the start of the binade lets a mantissa that rounds up carry into the exponent.
    steps = (size * torch.exp2((mantissa_bits - exponent).float())).round().int()
    magnitude = ((exponent - lowest_exponent) << mantissa_bits) + steps
    return (magnitude | (values.signbit().int() << (format.bits - 1))).to(torch.uint8)


def decode(codes: Tensor, format: Format) -> Tensor:
    """Return the float32 values of codes."""
    if format.dtype != torch.uint8:
        return codes.float()
    mantissa_bits, lowest_exponent = _layout(format)
    magnitude = codes.int() & (2 ** (format.bits - 1) - 1)
    binade = ((magnitude >> mantissa_bits) - 1).clamp(min=0)
    size = (magnitude - (binade << mantissa_bits)) * torch.exp2((binade + lowest_exponent - mantissa_bits).float())
    return torch.where(codes >= 2 ** (format.bits - 1), -size, size)


def _layout(format: Format) -> tuple[int, int]:
    """Return the number of mantissa bits, and the exponent of the smallest normal value."""
    assert format.mantissa_bits is not None
    exponent_bits = format.bits - 1 - format.mantissa_bits
    return format.mantissa_bits, 2 - 2 ** (exponent_bits - 1)
