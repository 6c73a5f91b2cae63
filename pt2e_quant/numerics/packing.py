"""Stores codes at their true bit width, as one stream with the lowest bits first."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from pt2e_quant.base.errors import QuantizationError
from pt2e_quant.numerics.formats import Format, as_format

_CODES_AT_ONCE = 2**20
# The ways to keep two of four values. Files hold indices into this.
TWO_OF_FOUR = ((1, 1, 0, 0), (1, 0, 1, 0), (1, 0, 0, 1), (0, 1, 1, 0), (0, 1, 0, 1), (0, 0, 1, 1))


def pack(codes: Tensor, format: Format | str) -> Tensor:
    """Pack codes, in row-major order, into ceil(count × bits / 8) bytes."""
    format = as_format(format)
    if codes.dtype != format.dtype:
        raise QuantizationError(f"Codes of {format.name} have dtype {format.dtype}, but got {codes.dtype}.")
    if format.bits >= 8:
        return codes.contiguous().flatten().view(torch.uint8)
    unsigned = to_unsigned(codes.flatten(), format)
    if unsigned.numel() and not torch.compiler.is_compiling() and unsigned.max() >= 2**format.bits:
        raise QuantizationError(f"Some codes lie outside {format.name}. Clamp them, or choose a wider format.")
    parts = [_regroup(part, format.bits, 8) for part in unsigned.split(_CODES_AT_ONCE)]
    return torch.cat(parts)[: packed_size(codes.numel(), format)].clone()


def unpack(packed: Tensor, format: Format | str, shape: tuple[int, ...] | torch.Size) -> Tensor:
    """Undo `pack`."""
    format, count = as_format(format), math.prod(shape)
    if packed.dtype != torch.uint8 or packed.numel() != packed_size(count, format):
        raise QuantizationError(
            f"{count} codes of {format.name} take {packed_size(count, format)} bytes of uint8, "
            f"but got {packed.numel()} of {packed.dtype}."
        )
    if format.bits >= 8:
        return packed.flatten().view(format.dtype).view(shape)
    parts = [_regroup(part, 8, format.bits) for part in packed.flatten().split(_CODES_AT_ONCE // 8 * format.bits)]
    return from_unsigned(torch.cat(parts)[:count], format).view(shape)


def packed_size(count: int, format: Format) -> int:
    return (count * format.bits + 7) // 8


def to_unsigned(codes: Tensor, format: Format) -> Tensor:
    """Return codes of up to 8 bits as uint8, counted from the format's lowest."""
    return codes.view(torch.uint8) + -format.lowest_code


def from_unsigned(unsigned: Tensor, format: Format) -> Tensor:
    if format.is_integer:
        return (unsigned.to(torch.int16) + format.lowest_code).to(format.dtype)
    return unsigned.view(format.dtype)


def _regroup(fields: Tensor, old_bits: int, new_bits: int) -> Tensor:
    """Cut a stream of bits into fields of another width, going through words that hold whole numbers of both."""
    word_bits = math.lcm(old_bits, new_bits)
    old_shifts, new_shifts = (torch.arange(0, word_bits, bits, device=fields.device) for bits in (old_bits, new_bits))
    words = (F.pad(fields, (0, -len(fields) % len(old_shifts))).view(-1, len(old_shifts)).long() << old_shifts).sum(1)
    return ((words[:, None] >> new_shifts) & (2**new_bits - 1)).to(torch.uint8).flatten()
