"""Lays weights out as the kernels load them. These are plain torch functions, which run on any device.

Low-bit weights are [steps, padded outputs, 16 × bits] bytes, so a tile's step of 128 inputs is one contiguous piece.
A code is cut into planes of 4, 2 and 1 bits, low bits first, and a line holds its planes one after another. A step
is four runs of 32 inputs. A plane is 16 words: word i has input 2i of each run in its low half, and input 2i + 1 in
its high half. So one mask gives two neighbouring codes, each where a 16-bit float has its mantissa.

Group scales and zeros are [groups, padded outputs] words of 32 bits, because nothing smaller can be loaded ahead of
its step. Scales are float32 or, for groups of 32 and 64, int32 that hold two groups' bfloat16, the first one low.
Where groups of 16 or 32 small floats have scales that e4m3 can hold, as in NVFP4 and MXFP4, a word is four such
bytes, along a third axis, and each stands for 1/256 of its value. Zeros are int32, or float32 if they are offsets.
"""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pt2e_quant.numerics import affine, block_scales, blocks
from pt2e_quant.numerics.affine import QParams
from pt2e_quant.numerics.formats import Format
from pt2e_quant.numerics.packing import from_unsigned, to_unsigned

SMALLEST_GROUP = 16
RUN = 32
STEP = 4 * RUN
PANEL = 128  # outputs are padded to whole panels, so that no load of weights needs a mask
FP8_BLOCK = 128
LONGEST_INT8_SUM = 2**31 // (255 * 128)
_PLANES = {1: (1,), 2: (2,), 3: (2, 1), 4: (4,), 5: (4, 1), 6: (4, 2), 7: (4, 2, 1), 8: (4, 4)}
_SCALE_BITS = {torch.float32: 32, torch.int32: 16, torch.uint8: 8}
_CODES_AT_ONCE = 2**24


class Line(NamedTuple):
    """What a kernel loads for one output and one step."""

    bits: int  # of a code
    table_bytes: int  # of scales and zeros


class LowBitWeights(NamedTuple):
    """narrow_linear's arguments for a matrix. A weight is (code - zero) × group scale × channel scale."""

    weight: Tensor
    channel_scales: Tensor  # [outputs]
    group_scales: Tensor | None  # below 2, which suits fp16 whatever the weights' size
    group_zeros: Tensor | None
    group_size: int  # 0 if a channel is one group
    mantissa_bits: int  # -1 for integers
    zero: float  # of all groups, if there is no group_zeros. Zeros count from the lowest code.

    @property
    def scale_bits(self) -> int:
        return 32 if self.group_scales is None else _SCALE_BITS[self.group_scales.dtype]

    @property
    def line(self) -> Line:
        spans = [(self.group_scales, self.group_size * 32 // self.scale_bits), (self.group_zeros, self.group_size)]
        words = sum(STEP // math.gcd(span, STEP) for table, span in spans if table is not None)
        return Line(int(self.weight.shape[2]) // 16, 4 * words)


def suits_scaled_gemm(
    activations: Format, format: Format, block: tuple[int, ...], qparams: QParams, inputs: int
) -> bool:
    """Choose between scaled_linear, which multiplies bytes by bytes, and the low-bit kernel."""
    if activations.dtype != format.dtype or qparams.zero_point.any():
        return False
    if format.dtype == torch.int8:
        return block == (1, -1) and inputs <= LONGEST_INT8_SUM
    return format.dtype == torch.float8_e4m3fn and block in ((1, -1), (1, FP8_BLOCK))


def can_pack(format: Format, block: tuple[int, ...], inputs: int) -> bool:
    if format.table:
        return False
    return format.bits <= 8 and len(block) == 2 and (not 0 < block[1] < inputs or block[1] % SMALLEST_GROUP == 0)


def pack_low_bit(codes: Tensor, qparams: QParams, format: Format, block: tuple[int, ...]) -> LowBitWeights:
    outputs, inputs = codes.shape
    scale, zeros = (blocks.for_each_row(values, block[0], outputs) for values in qparams)
    rows_at_once = max(1, _CODES_AT_ONCE // inputs)
    lines = torch.cat([_lines(to_unsigned(rows, format), format.bits) for rows in codes.split(rows_at_once)])
    weight = F.pad(lines, (0, 0, 0, 0, 0, -outputs % PANEL)).transpose(0, 1).contiguous()

    channel_scales, group_scales = scale[:, 0].float().contiguous(), None
    if scale.shape[1] > 1:
        fits_bytes = not format.is_integer and block[1] <= RUN
        channel_scales, group_scales = (fits_bytes and _as_bytes(scale.float())) or _as_words(scale.float(), block[1])

    zeros = zeros - format.lowest_code
    uniform = bool((zeros == zeros[0, 0]).all()) and 0 <= zeros[0, 0] < 2**format.bits
    whole = not zeros.is_floating_point() and bool(((zeros >= 0) & (zeros < 2**format.bits)).all())
    return LowBitWeights(
        weight,
        channel_scales,
        group_scales,
        None if uniform else _by_group(zeros.to(torch.int32 if whole else torch.float32)),
        block[1] if scale.shape[1] > 1 else 0,
        -1 if format.mantissa_bits is None else format.mantissa_bits,
        float(zeros[0, 0]) if uniform else 0.0,
    )


def gather_codes(weight: Tensor, rows: Tensor, inputs: int, format: Format) -> Tensor:
    """Return [rows, inputs] codes of low-bit weights, for a vector of row numbers."""
    lines, planes, position = weight.index_select(1, rows).transpose(0, 1), [], 0
    for width in _PLANES[format.bits]:
        shifts = torch.arange(0, 8, width, dtype=torch.uint8, device=weight.device)
        fields = (lines[..., 16 * position : 16 * (position + width), None] >> shifts) & (2**width - 1)
        planes.append(fields.flatten(2) << position)
        position += width
    unsigned = sum(planes[1:], planes[0]).unflatten(2, (RUN, -1)).transpose(2, 3).flatten(1)
    return from_unsigned(unsigned[:, :inputs].contiguous(), format)


def gather_qparams(packed: LowBitWeights, rows: Tensor, inputs: int, format: Format) -> QParams:
    """Return [rows, groups] parameters of low-bit weights."""
    scale = F.embedding(rows, packed.channel_scales[:, None])  # this refuses a row that is only padding
    if packed.group_scales is not None:
        relative = packed.group_scales.index_select(1, rows).transpose(0, 1)
        if packed.scale_bits == 8:
            relative = (relative.flatten(1).int() << 20).view(torch.float32) * 2.0**112
        elif packed.scale_bits == 16:
            relative = torch.stack([relative << 16, relative & -0x10000], 2).flatten(1).view(torch.float32)
        scale = scale * relative[:, : -(-inputs // packed.group_size)]
    if packed.group_zeros is None:
        zeros = torch.full_like(scale, packed.zero, dtype=torch.int32 if packed.zero.is_integer() else None)
    else:
        zeros = packed.group_zeros.index_select(1, rows).T
    return QParams(scale, zeros + format.lowest_code)


def gather(packed: LowBitWeights, indices: Tensor, inputs: int, format: Format) -> Tensor:
    """Look rows of low-bit weights up, as an embedding does, and return their float32 values."""
    rows = indices.flatten()
    qparams = gather_qparams(packed, rows, inputs, format)
    codes = gather_codes(packed.weight, rows, inputs, format)
    return affine.dequantize(codes, qparams, format, (1, packed.group_size or -1)).reshape(*indices.shape, inputs)


def unpack_codes(weight: Tensor, shape: torch.Size, format: Format) -> Tensor:
    """Return all codes of low-bit weights, in the given shape."""
    inputs = shape[1:].numel()
    parts = torch.arange(shape[0], device=weight.device).split(max(1, _CODES_AT_ONCE // inputs))
    return torch.cat([gather_codes(weight, rows, inputs, format) for rows in parts]).view(shape)


def unpack_qparams(*fields: Any, inputs: int, format: Format) -> QParams:
    """Return all parameters of low-bit weights, given their fields."""
    packed = LowBitWeights(*fields)
    return gather_qparams(packed, torch.arange(len(packed.channel_scales), device=packed.weight.device), inputs, format)


def weight_sums(codes: Tensor) -> Tensor:
    """Return the sum of each output's int8 codes, with which a kernel takes the input's zero point out."""
    rows_at_once = max(1, _CODES_AT_ONCE // codes[0].numel())
    return torch.cat([rows.flatten(1).sum(1, dtype=torch.int32) for rows in codes.split(rows_at_once)])


def rounding(scale: float, zero_point: int, format: Format, device: torch.device) -> Tensor:
    """Describe a static quantization. As a tensor, it does not make each layer a kernel of its own to compile."""
    return torch.tensor([1 / scale, zero_point, format.min, format.max], dtype=torch.float32, device=device)


def _lines(unsigned: Tensor, bits: int) -> Tensor:
    """Turn [outputs, inputs] into [outputs, steps, 16 × bits]."""
    padded = F.pad(unsigned, (0, -unsigned.shape[1] % STEP))
    fields, planes = padded.unflatten(1, (-1, STEP // RUN, RUN)).transpose(2, 3).flatten(2), []
    for width in _PLANES[bits]:
        shifts = torch.arange(0, 8, width, dtype=torch.uint8, device=unsigned.device)
        planes.append(((fields & (2**width - 1)).unflatten(2, (-1, len(shifts))) << shifts).sum(3, dtype=torch.uint8))
        fields = fields >> width
    return torch.cat(planes, 2)


def _as_words(scale: Tensor, group_size: int) -> tuple[Tensor, Tensor]:
    """Return channel scales and group scales."""
    exponent = torch.frexp(scale.amax(1)).exponent
    channel_scales = ((exponent + 127) << 23).view(torch.float32)  # a power of two divides exactly
    relative = scale / channel_scales[:, None]
    if group_size in (RUN, 2 * RUN) and torch.equal(relative.bfloat16().float(), relative):
        relative = F.pad(relative.bfloat16(), (0, relative.shape[1] % 2)).contiguous().view(torch.int32)
    return channel_scales, _by_group(relative)


def _as_bytes(scale: Tensor) -> tuple[Tensor, Tensor] | None:
    """The same, if each row's scales are exactly e4m3 values times one factor."""
    if (found := block_scales.as_e4m3_multiples(scale)) is None:
        return None
    codes, factors = found
    words = F.pad(codes, (0, -codes.shape[1] % 4)).contiguous().view(torch.int32)
    return factors * 256, _by_group(words).view(torch.uint8).unflatten(1, (-1, 4))


def _by_group(values: Tensor) -> Tensor:
    return F.pad(values.T, (0, -len(values) % PANEL)).contiguous()
