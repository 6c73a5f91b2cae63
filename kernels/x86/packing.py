"""Lays int8 weights out for the kernels. The layout is the same on every CPU; microkernels.h describes it."""

import hashlib
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pt2e_quant.numerics.affine import ELEMENTS_AT_ONCE, QParams
from pt2e_quant.numerics.formats import Format

PANEL = 16
CHUNK = 16
_DEPTHWISE_CHANNELS = 64
_INT16_MAX = 2**15 - 1


class PackedWeights(NamedTuple):
    """The weight arguments of int8_linear and int8_conv, in their order."""

    weight: Tensor
    limits: Tensor
    weight_sums: Tensor


def suits_int8_gemm(format: Format, block: tuple[int, ...], qparams: QParams, *, low_bit_too: bool = False) -> bool:
    """Choose between the int8 kernels and grouped_linear, for weights that meet integer activations.

    grouped_linear keeps low-bit weights packed, so they become bytes only if the caller asks.
    """
    is_int8 = format.dtype == torch.int8 and (format.bits == 8 or low_bit_too)
    return is_int8 and block == (1, -1) and not qparams.zero_point.any()


def sums_fit(codes: Tensor) -> bool:
    """Say whether each output's sum fits in 32 bits on every uint8 input."""
    rows = codes.flatten(1)
    return rows.shape[1] * 128 * 255 < 2**31 or int(rows.short().abs().sum(1).max()) * 255 < 2**31


def winograd_key(codes: Tensor) -> Tensor | None:
    """Return a digest that names 3x3 weights, if Winograd's method is exact for them: each sum must stay below 2^25."""
    if codes.shape[2:] != (3, 3):
        return None
    rows = codes.flatten(1).short()
    if 255 * max(int((sign * rows).clamp(min=0).sum(1).max()) for sign in (1, -1)) >= 2**25:
        return None
    digest = hashlib.sha256(codes.contiguous().numpy().data).digest()
    return torch.frombuffer(bytearray(digest[:16]), dtype=torch.int64).clone()


def pack(codes: Tensor, groups: int = 1) -> PackedWeights:
    """Pack int8 weights of shape [outputs, inputs per group, *kernel]."""
    outputs, depth = len(codes) // groups, codes[0].numel()
    shape = (groups, -(-outputs // PANEL), -(-depth // CHUNK))
    weight, limits = torch.empty(*shape, PANEL * CHUNK, dtype=torch.int8), torch.empty(*shape, 4, dtype=torch.uint8)
    sums = torch.zeros(groups, shape[1] * PANEL, dtype=torch.int32)
    for panels, some in in_parts(outputs, groups * depth):
        rows = codes.unflatten(0, (groups, -1))[:, some].movedim(2, -1).flatten(2)
        sums[:, some] = rows.sum(2, dtype=torch.int32)
        steps = as_words(F.pad(rows, (0, -depth % CHUNK, 0, -rows.shape[1] % PANEL)))
        weight[:, panels].view(torch.int32).unflatten(3, (4, PANEL)).copy_(
            steps.view(groups, -1, PANEL, shape[2], 4).movedim(2, -1)
        )
        limits[:, panels] = _limits(weight[:, panels].reshape(-1, PANEL * CHUNK)).view(groups, -1, shape[2], 4)
    return PackedWeights(weight, limits, sums.flatten())


def unpack(weight: Tensor, shape: torch.Size) -> Tensor:
    """Undo `pack`, for codes of the given shape."""
    groups, panels = weight.shape[:2]
    rows = weight.reshape(groups, panels, -1, PANEL, 4).transpose(2, 3).reshape(groups, panels * PANEL, -1)
    return rows[:, : shape[0] // groups, : shape[1:].numel()].reshape(shape[0], *shape[2:], shape[1]).movedim(-1, 1)


def in_parts(outputs: int, inputs: int) -> Iterator[tuple[slice, slice]]:
    """Cut a matrix into a few panels at a time, so that packing needs little memory. Yields (panels, rows)."""
    count = max(1, ELEMENTS_AT_ONCE // (inputs * PANEL))
    for first in range(0, -(-outputs // PANEL), count):
        yield slice(first, first + count), slice(first * PANEL, min((first + count) * PANEL, outputs))


def as_words(codes: Tensor) -> Tensor:
    """Join each four bytes, in row-major order. torch moves a word as fast as it moves a byte."""
    return codes.flatten().view(torch.int32)


def pad_channels(values: Tensor, groups: int = 1) -> Tensor:
    """Pad one value per output channel as `pack` pads the channels."""
    return F.pad(values.reshape(groups, -1), (0, -(len(values) // groups) % PANEL)).flatten()


def pack_depthwise(codes: Tensor) -> tuple[Tensor, Tensor]:
    """Pack int8 weights of shape [channels, 1, *kernel] as TapPair describes, and sum each channel's."""
    taps = pad_depthwise_channels(codes.flatten(1).T).short()
    high = (taps + 8) >> 4
    halves = F.pad(torch.stack([high, taps - 16 * high]), (0, 0, 0, len(taps) % 2)).char()
    # [half, pair, tap, tile, 16 channels, 8 channels, channel]
    cut = halves.view(2, halves.shape[1] // 2, 2, -1, _DEPTHWISE_CHANNELS // 16, 2, 8)
    return cut.permute(3, 1, 5, 0, 4, 6, 2).flatten(2).contiguous(), taps.sum(0, dtype=torch.int32)


def unpack_depthwise(weight: Tensor, shape: torch.Size) -> Tensor:
    """Undo `pack_depthwise`, for codes of the given shape."""
    cut = weight.unflatten(2, (2, 2, _DEPTHWISE_CHANNELS // 16, 8, 2)).permute(3, 1, 6, 0, 4, 2, 5)
    high, low = cut.flatten(3).flatten(1, 2).short()
    return (16 * high + low)[: shape[1:].numel(), : shape[0]].T.char().reshape(shape)


def pad_depthwise_channels(values: Tensor) -> Tensor:
    """Pad the last axis as `pack_depthwise` pads the channels."""
    return F.pad(values, (0, -values.shape[-1] % _DEPTHWISE_CHANNELS)).contiguous()


def merge_groups(codes: Tensor, groups: int) -> tuple[Tensor, int]:
    """Join groups that are narrower than a panel into block-diagonal ones, which waste fewer lanes."""
    outputs, inputs, *kernel = codes.shape
    width = outputs // groups
    joined = max(n for n in range(1, PANEL + 1) if groups % n == 0 and (n == 1 or n * width <= PANEL))
    diagonal = torch.eye(joined, dtype=codes.dtype).view(joined, 1, joined, 1)
    blocks = codes.reshape(groups // joined, joined, width, 1, -1) * diagonal
    return blocks.reshape(outputs, joined * inputs, *kernel), groups // joined


def _limits(chunks: Tensor) -> Tensor:
    """Find how large activations may be without a sum leaving 16 bits, as Limits in microkernels.h lists it."""
    pairs = chunks.view(torch.int16).view(-1, 4, 2 * PANEL)
    first, second = pairs.char().short(), pairs >> 8
    # A 16-bit lane sums one pair from each step. It is at its extremes when only one sign's activations are set.
    positive = first.clamp(min=0) + second.clamp(min=0)
    one_step = torch.stack([positive, positive - first - second], dim=1)
    two_steps = one_step[:, :, 0::2] + one_step[:, :, 1::2]
    four_steps = two_steps[:, :, 0] + two_steps[:, :, 1]
    reach = torch.stack([sums.flatten(1).amax(1) for sums in (four_steps, two_steps, one_step)], dim=1)
    return F.pad((_INT16_MAX // reach.clamp(min=1)).clamp(max=255).byte(), (0, 1))
