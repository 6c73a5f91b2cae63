"""The scales of MXFP4 and NVFP4, which take a byte each.

Everywhere else they are float32 like any other scale: a power of two (e8m0), or an e4m3 value times one float32
factor for the whole tensor, rounded once.
"""

import itertools
from dataclasses import replace

import torch
from torch import Tensor

from pt2e_quant.base.errors import QuantizationError
from pt2e_quant.numerics import minifloats
from pt2e_quant.numerics.formats import FORMATS, Format

_E4M3 = replace(FORMATS["fp8_e4m3"], dtype=torch.uint8)  # as bit patterns
_LARGEST_OF_EACH_MANTISSA = (448, 416, 384, 352, 320, 288, 256, 240)  # in e4m3
_SMALLEST_E8M0, _SMALLEST_FACTOR = 2.0**-127, 2.0**-100
_EXPONENT = 0x7F800000  # of a float32


def choose(peaks: Tensor, format: Format) -> Tensor:
    """Return the scales of a format's specification, given the largest magnitude of each of a tensor's blocks."""
    if not peaks.numel():
        return peaks.float()
    if format.scale_format == "e4m3":
        return nearest((peaks.double() / format.max).float(), format, _factor(peaks, format.max * _E4M3.max))
    # A block of zeros may have any scale. One like its neighbours' keeps the row's scales within a kernel's range.
    peaks = peaks.float().where(peaks > 0, peaks.float().amax(-1, keepdim=True))
    largest_binade = 2 ** (int(format.max).bit_length() - 1)
    return (_binade(peaks) / largest_binade).clamp(min=_SMALLEST_E8M0).where(peaks > 0, 1.0)


def nearest(scale: Tensor, format: Format, factor: Tensor | None = None) -> Tensor:
    """Round float32 scales to those that a format can hold. Without a factor, the largest of them sets it."""
    if format.scale_format == "e8m0":
        return _binade((scale * 2**0.5).clamp(max=2.0**127)).clamp(min=_SMALLEST_E8M0)
    factor = _factor(scale, _E4M3.max) if factor is None else factor
    return decode(_e4m3_codes(scale, factor), factor, format)


def encode(scale: Tensor, format: Format) -> tuple[Tensor, Tensor] | None:
    """Return a byte for each scale and the factor, as [1], or None unless `decode` gives the same scales back."""
    if scale.dtype != torch.float32 or not scale.numel():
        return None
    if format.scale_format == "e8m0":
        codes, factor = (scale.view(torch.int32) >> 23).to(torch.uint8), scale.new_ones(1)
        return (codes, factor) if torch.equal(decode(codes, factor, format), scale) else None
    found = as_e4m3_multiples(scale.reshape(1, -1))
    return found and (found[0].reshape(scale.shape), found[1])


def as_e4m3_multiples(scale: Tensor) -> tuple[Tensor, Tensor] | None:
    """Return e4m3 bytes and a factor for each row, if their products are exactly these float32 scales."""
    if len(scale) > 1 and as_e4m3_multiples(scale[:1]) is None:
        return None  # most scales that are not, without 24 passes over them
    largest, factors = scale.amax(1, keepdim=True).double(), torch.zeros_like(scale[:, :1])
    # The largest scale over its e4m3 value is the factor, give or take a rounding.
    for value, nudge in itertools.product(_LARGEST_OF_EACH_MANTISSA, (0, -1, 1)):
        tried = ((largest / value).float().view(torch.int32) + nudge).view(torch.float32)
        is_exact = (minifloats.decode(_e4m3_codes(scale, tried), _E4M3) * tried == scale).all(1, keepdim=True)
        factors = tried.where(is_exact & (factors == 0), factors)
        if factors.all():
            return _e4m3_codes(scale, factors), factors[:, 0]
    return None


def decode(codes: Tensor, factor: Tensor | None, format: Format) -> Tensor:
    """Return float32 scales. Those of e8m0 have no factor."""
    if format.scale_format == "e8m0":
        return (codes.int() << 23).view(torch.float32).clamp(min=_SMALLEST_E8M0)
    assert factor is not None
    return minifloats.decode(codes, _E4M3) * factor.reshape(())


def require_representable(scale: Tensor, format: Format, subject: str) -> None:
    if format.scale_format and scale.numel() and encode(scale, format) is None:
        kind = "powers of two" if format.scale_format == "e8m0" else "e4m3 values times one float32 factor"
        raise QuantizationError(
            f"The scales of {subject} are not {kind}, as those of {format} must be. Leave them to the default "
            "observer and the built-in recovery methods, or use the format 'fp4_e2m1', which takes any scales."
        )


def _binade(x: Tensor) -> Tensor:
    return (x.view(torch.int32) & _EXPONENT).view(torch.float32)


def _factor(values: Tensor, largest: float) -> Tensor:
    """Divide in float64, because a GPU multiplies by a number's reciprocal instead."""
    factor = (values.amax().double() / largest).float()
    return factor.clamp(min=_SMALLEST_FACTOR).where(factor > 0, 1.0)


def _e4m3_codes(scale: Tensor, factor: Tensor) -> Tensor:
    return minifloats.encode(scale / factor, _E4M3).clamp(min=1)  # no scale is zero
