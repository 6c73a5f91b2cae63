"""The ways in which a QTensor stores its codes and parameters. Their names are part of the saved state."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pt2e_quant.kernels.cuda import packing as cuda_packing
from pt2e_quant.kernels.cuda.packing import LowBitWeights
from pt2e_quant.kernels.x86 import grouped, packing
from pt2e_quant.kernels.x86.grouped import GroupedWeights
from pt2e_quant.numerics import block_scales, blocks
from pt2e_quant.numerics.affine import QParams
from pt2e_quant.numerics.blocks import Sizes
from pt2e_quant.numerics.formats import Format, as_format
from pt2e_quant.numerics.packing import pack, unpack

FLAT = "flat-v1"  # one stream of bits, for any shape and block
ROWS = "rows-v1"  # a stream of bits and a line of scales for each row of a matrix, as FSDP2 shards it
NO_KERNEL = "no-kernel-v1"  # as FLAT, for a weight that is dequantized on each call until it moves to a GPU
X86_GROUPED = "x86-grouped-v1"  # as grouped_linear reads a matrix
X86_INT8 = "x86-int8-v1"  # as int8_linear does
CUDA_LOW_BIT = "cuda-narrow-v1"  # as narrow_linear does
CUDA_BYTES = "cuda-bytes-v1"  # as scaled_linear does
CUDA = (CUDA_LOW_BIT, CUDA_BYTES)
X86 = (X86_GROUPED, X86_INT8)
STACK = "stack-of-"  # and a kernel's layout: each of its parts has one more axis, which lists the matrices
_STACK_AXES = {"channels": 1}  # where that axis is not the first, so that x86 can read a stack as one matrix
CHOSEN = "chosen"  # a part that makes a stack stand for the matrices of these numbers
ALL = frozenset((FLAT, ROWS, NO_KERNEL, *X86, *CUDA, *(STACK + layout for layout in X86 + CUDA)))
# For each kernel's layout: the multiple that outputs are padded to, and the parts that list them on their second axis.
_PANELS = {
    X86_GROUPED: (packing.PANEL, ("channels",)),
    X86_INT8: (packing.PANEL, ("weight", "limits")),
    CUDA_LOW_BIT: (cuda_packing.PANEL, ("weight", "group_scales", "group_zeros")),
    CUDA_BYTES: (16, ()),  # which keeps their addresses aligned
}

Parts = dict[str, Tensor]
_ROWS_AT_ONCE = 1024


class Description(NamedTuple):
    """What a QTensor holds, in plain values. `shape` and `block` are those of the stored, unpermuted tensor."""

    format_name: str
    shape: tuple[int, ...]
    block: Sizes
    layout: str = FLAT
    zero: float = 0.0  # the zero point of all blocks, if no part holds them
    activations: str | None = None  # the format that a linear layer's input is quantized to on each call

    @property
    def format(self) -> Format:
        return as_format(self.format_name)

    @property
    def is_stack(self) -> bool:
        return self.layout.startswith(STACK)

    @property
    def of_matrix(self) -> "Description":
        """That of each matrix of a stack."""
        return self._replace(shape=self.shape[-2:], block=self.block[-2:], layout=self.layout.removeprefix(STACK))


def store(codes: Tensor, qparams: QParams, description: Description) -> tuple[Parts, Description]:
    format, scale = description.format, qparams.scale
    if description.is_stack:
        return _store_stack(codes, qparams, description)
    if description.layout == X86_INT8:
        return packing.pack(codes)._asdict() | {"scales": packing.pad_channels(scale.flatten())}, description
    if description.layout == CUDA_BYTES:
        sums = {"weight_sums": cuda_packing.weight_sums(codes)} if format.is_integer else {}
        return {"weight": codes.contiguous(), "scales": scale.contiguous(), **sums}, description._replace(zero=0.0)
    if description.layout in (X86_GROUPED, CUDA_LOW_BIT):
        pack_matrix: Any = grouped.pack if description.layout == X86_GROUPED else cuda_packing.pack_low_bit
        packed = pack_matrix(codes, qparams, format, description.block)
        parts = {name: part for name, part in packed._asdict().items() if isinstance(part, Tensor)}
        return parts, description._replace(zero=packed.zero + format.lowest_code)
    if format.scale_format and (encoded := block_scales.encode(scale, format)):
        factor = {"factor": encoded[1]} if format.scale_format == "e4m3" else {}
        return {"packed": pack(codes, format), "scales": encoded[0], **factor}, description._replace(zero=0.0)
    if scale.numel():  # joined tensors may have had different factors
        description = description._replace(format_name=format.elements.name)
    parts, description = compact(qparams, description)
    return {"packed": pack(codes, format), **parts}, description


def _store_stack(codes: Tensor, qparams: QParams, description: Description) -> tuple[Parts, Description]:
    """Packing looks at the values, and matrices that come out unlike each other cannot be stacked."""
    matrices = [store(own, QParams(*rest), description.of_matrix) for own, *rest in zip(codes, *qparams, strict=True)]
    kinds = {(own.zero, *((name, x.dtype, x.shape) for name, x in parts.items())) for parts, own in matrices}
    if len(kinds) != 1:
        return store(codes, qparams, description._replace(layout=NO_KERNEL))
    first, own = matrices[0]
    stacked = {name: torch.stack([parts[name] for parts, _ in matrices], _STACK_AXES.get(name, 0)) for name in first}
    return stacked, description._replace(zero=own.zero)


def matrix_at(parts: Parts, description: Description, index: int) -> tuple[Parts, Description]:
    """Return one matrix of a stack."""
    axes = {name: _STACK_AXES.get(name, 0) for name in parts if name != CHOSEN}
    if CHOSEN in parts:
        number = parts[CHOSEN][index, None]  # as a tensor, which a compiler need not read
        parts, index = {name: parts[name].index_select(axis, number) for name, axis in axes.items()}, 0
    return {name: parts[name].select(axis, index).contiguous() for name, axis in axes.items()}, description.of_matrix


def as_one_matrix(parts: Parts, description: Description) -> tuple[Parts, Description]:
    """View an x86 stack as one tall matrix, in which each of its own is padded to whole panels."""
    matrix, count = description.of_matrix, len(parts["weight"])
    panel, on_second_axis = _PANELS[matrix.layout]
    joined = {}
    for name, part in parts.items():
        if name in on_second_axis:
            joined[name] = part.flatten(1) if name in _STACK_AXES else part.view(1, -1, *part.shape[3:])
        elif name != CHOSEN:
            joined[name] = part.flatten(0, 1)
    outputs, inputs = matrix.shape
    return joined, matrix._replace(shape=(count * -(-outputs // panel) * panel, inputs))


def equal_runs(parts: Parts, description: Description, count: int) -> list[tuple[Parts, Description]]:
    """Cut a matrix into runs of rows without unpacking it, or return none if its layout does not allow that."""
    panel, on_second_axis = _PANELS.get(description.layout, (0, ()))
    outputs, inputs = description.shape
    if not panel or outputs % (count * panel):
        return []
    cut = {name: part.chunk(count, int(name in on_second_axis)) for name, part in parts.items()}
    own = description._replace(shape=(outputs // count, inputs))
    return [({name: runs[index].contiguous() for name, runs in cut.items()}, own) for index in range(count)]


def compact(qparams: QParams, description: Description) -> tuple[Parts, Description]:
    """Store parameters in the narrowest dtypes that lose nothing."""
    format, (scale, zero_point) = description.format, qparams
    parts = {"scales": scale.bfloat16() if torch.equal(scale.bfloat16().float(), scale) else scale}
    if zero_point.is_floating_point():
        return parts | {"zero_points": zero_point.float()}, description
    if zero_point.numel() and (zero_point != zero_point.flatten()[0]).any():
        return parts | {"zero_points": zero_point.to(format.dtype)}, description
    return parts, description._replace(zero=float(zero_point.flatten()[0]) if zero_point.numel() else 0.0)


def row_bytes(description: Description) -> int:
    """In the layout ROWS, a row is padded to a multiple of 8 codes, which fills whole bytes."""
    return -(-description.shape[1] // 8) * description.format.bits


def pack_rows(codes: Tensor, description: Description) -> Tensor:
    if description.format.bits >= 8:
        packed = pack(codes, description.format).view(len(codes), codes.shape[1] * codes.itemsize)
        return F.pad(packed, (0, row_bytes(description) - packed.shape[1]))
    return pack(F.pad(codes, (0, -codes.shape[1] % 8)), description.format).view(len(codes), row_bytes(description))


def codes_of(parts: Parts, description: Description) -> Tensor:
    if description.is_stack:
        return torch.stack([codes_of(*matrix) for matrix in _matrices(parts, description)])
    if description.layout == ROWS:
        rows, columns = description.shape
        return unpack(parts["packed"], description.format, (rows, -(-columns // 8) * 8))[:, :columns].contiguous()
    if description.layout in (FLAT, NO_KERNEL):
        return unpack(parts["packed"], description.format, description.shape)
    weight, (outputs, inputs) = parts["weight"], description.shape
    if description.layout == CUDA_BYTES:
        return weight.clone()
    gather = cuda_packing.gather_codes if description.layout == CUDA_LOW_BIT else grouped.gather_codes
    rows = torch.arange(outputs, device=weight.device).split(_ROWS_AT_ONCE)
    return torch.cat([gather(weight, some, inputs, description.format) for some in rows])


def qparams_of(parts: Parts, description: Description) -> QParams:
    if description.is_stack:
        each = (qparams_of(*matrix) for matrix in _matrices(parts, description))
        return QParams(*map(torch.stack, zip(*each, strict=True)))
    if description.layout == CUDA_LOW_BIT:
        rows = torch.arange(description.shape[0], device=parts["weight"].device)
        packed = low_bit_arguments(parts, description)
        return cuda_packing.gather_qparams(packed, rows, description.shape[1], description.format)
    zero_point = parts.get("zero_points")
    if description.layout == X86_GROUPED:
        rows = torch.arange(description.shape[0], device=parts["weight"].device)
        scale = grouped.gather_groups(parts["group_scales"], rows) * parts["channels"][0, : len(rows), None]
        if "group_zeros" in parts:
            zero_point = grouped.gather_groups(parts["group_zeros"], rows) + description.format.lowest_code
    elif parts["scales"].dtype == torch.uint8:
        scale = block_scales.decode(parts["scales"], parts.get("factor"), description.format)
    else:
        grid = blocks.grid(description.shape, description.block)
        scale = (parts["scales"][: grid[0]] if description.layout == X86_INT8 else parts["scales"]).float().view(grid)
    if zero_point is None:
        dtype = torch.int32 if description.zero.is_integer() else None
        return QParams(scale, torch.full_like(scale, description.zero, dtype=dtype))
    return QParams(scale, zero_point if zero_point.is_floating_point() else zero_point.int())


def _matrices(parts: Parts, description: Description) -> Iterator[tuple[Parts, Description]]:
    return (matrix_at(parts, description, index) for index in range(description.shape[0]))


def grouped_arguments(parts: Parts, description: Description) -> GroupedWeights:
    format, (outputs, inputs), size = description.format, description.shape, description.block[1]
    return GroupedWeights(
        parts["weight"],
        parts["group_scales"],
        parts.get("group_zeros"),
        parts["channels"],
        outputs,
        size if 0 < size < inputs else -(-inputs // grouped.BLOCK) * grouped.BLOCK,
        grouped.mantissa_bits_of(format),
        description.zero - format.lowest_code,
    )


def low_bit_arguments(parts: Parts, description: Description) -> LowBitWeights:
    format = description.format
    return LowBitWeights(
        parts["weight"],
        parts["channel_scales"],
        parts.get("group_scales"),
        parts.get("group_zeros"),
        description.block[1] if "group_scales" in parts else 0,
        -1 if format.mantissa_bits is None else format.mantissa_bits,
        description.zero - format.lowest_code,
    )
