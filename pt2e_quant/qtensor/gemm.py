"""QTensor as the weight of a linear layer or an embedding, on the kernels that lowered graphs call."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from pt2e_quant.base.errors import QuantizationError
from pt2e_quant.kernels.cuda import packing as cuda_packing
from pt2e_quant.kernels.x86 import grouped, packing
from pt2e_quant.numerics import affine
from pt2e_quant.qtensor import gpu, layouts, x86
from pt2e_quant.qtensor.layouts import Description, Parts
from pt2e_quant.qtensor.rounding import input_encoding, rounded
from pt2e_quant.qtensor.tensor import QTensor, axes_of, implements, stored

aten = torch.ops.aten

_kernel_forms = WeakTensorKeyDictionary()  # of flat weights, by their packed codes
_KERNELS = {
    layouts.X86_INT8: "pt2e_quant_x86.int8_linear",
    layouts.X86_GROUPED: "pt2e_quant_x86.grouped_linear",
    layouts.STACK + layouts.X86_INT8: "pt2e_quant_x86.int8_experts",
    layouts.STACK + layouts.X86_GROUPED: "pt2e_quant_x86.grouped_experts",
    layouts.CUDA_BYTES: "pt2e_quant_cuda.scaled_linear",
    layouts.CUDA_LOW_BIT: "pt2e_quant_cuda.narrow_linear",
}


def for_kernels(codes: Tensor, qparams: affine.QParams, description: Description) -> tuple[Parts, Description]:
    """Store a matrix, or a stack of them, in the layout that its kernel reads, on the device that the codes are on."""
    is_stack = len(description.block) == 3 and description.block[0] == 1
    matrix = description.of_matrix if is_stack else description
    format, block = matrix.format, matrix.block
    if not _has_kernel(matrix, codes.device):
        if (format.scale_format or format.table) and len(block) == 2:
            return layouts.store(codes, qparams, description._replace(layout=layouts.NO_KERNEL))
        raise QuantizationError(
            f"No kernel takes {format} weights in blocks of {block}. Use a matrix of at most 8 bits, in groups of "
            f"{grouped.BLOCK // 2} or a multiple of {grouped.BLOCK} inputs."
        )
    layout_for = gpu.layout_for if gpu.serves(codes.device) else _x86_layout_for
    layout = layout_for(codes.flatten(0, -2), qparams, matrix)
    return layouts.store(codes, qparams, description._replace(layout=layouts.STACK + layout if is_stack else layout))


def _x86_layout_for(codes: Tensor, qparams: affine.QParams, description: Description) -> str:
    format, block = description.format, description.block
    suits = description.activations == "int8" and packing.suits_int8_gemm(format, block, qparams)
    return layouts.X86_INT8 if suits and packing.sums_fit(codes) else layouts.X86_GROUPED


def moved(parts: Parts, description: Description, device: torch.device) -> tuple[Parts, Description]:
    """Copy parts to a device. Between the CPU and a GPU, they are laid out anew for the kernels there."""
    copies = {name: part.to(device, copy=True) for name, part in parts.items()}
    stays = device.type == "meta" or description.layout in (layouts.FLAT, layouts.ROWS)
    if stays or gpu.serves(device) == (description.of_matrix.layout in layouts.CUDA):
        return copies, description
    return for_kernels(layouts.codes_of(copies, description), layouts.qparams_of(copies, description), description)


def kernel_for(parts: Parts, description: Description) -> tuple[str | None, bool]:
    """Name the op that multiplies with a matrix, if any does, and say whether it does so in integers."""
    layout = description.layout
    if description.is_stack:
        parts, description = layouts.matrix_at(parts, description, 0)
    if description.layout in (layouts.FLAT, layouts.ROWS):
        parts, description = _laid_out(parts, description)
    if description.layout in layouts.X86:
        in_integers = x86.multiplies_in_integers(parts, description)
    else:
        in_integers = description.layout == layouts.CUDA_BYTES and description.format.is_integer
    return _KERNELS.get(layout) or _KERNELS.get(description.layout), in_integers


def _laid_out(parts: Parts, description: Description) -> tuple[Parts, Description]:
    """Lay a flat matrix out for its kernel. One that no kernel takes is dequantized on each call."""
    codes, qparams = layouts.codes_of(parts, description), layouts.qparams_of(parts, description)
    if _has_kernel(description, codes.device):
        return for_kernels(codes, qparams, description)
    return layouts.store(codes, qparams, description._replace(layout=layouts.NO_KERNEL))


def _has_kernel(description: Description, device: torch.device) -> bool:
    can_pack = cuda_packing.can_pack if gpu.serves(device) else grouped.can_pack
    return can_pack(description.format, description.block, description.shape[-1])


def forget_kernel_form(parts: Parts) -> None:
    if "packed" in parts:
        _kernel_forms.pop(parts["packed"], None)


@implements(F.linear)
def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    """Left to itself, torch would expand the weight for an input that is not contiguous."""
    if not isinstance(weight, QTensor) or len(axes_of(weight)) != 2 or (bias is not None and bias.dim() > 1):
        return NotImplemented
    rows = input.reshape(-1, input.shape[-1])
    output = torch.mm(rows, weight.t()) if bias is None else torch.addmm(bias, rows, weight.t())
    return output.reshape(*input.shape[:-1], output.shape[-1])


@implements(aten.addmm.default)
def _addmm(bias: Tensor, rows: Tensor, matrix: Tensor, *, beta: float = 1, alpha: float = 1) -> Any:
    if not beta or (product := _mm(rows, matrix)) is NotImplemented:
        return NotImplemented
    return torch.add(bias if beta == 1 else bias * beta, product, alpha=alpha)


@implements(aten.mm.default)
def _mm(rows: Tensor, matrix: Tensor) -> Any:
    """The kernels sum over a weight's inputs. A linear layer's backward pass sums over its outputs and their scales."""
    if isinstance(rows, QTensor) or not isinstance(matrix, QTensor) or axes_of(matrix) == (0, 1):
        return NotImplemented
    if rows.dtype != matrix.dtype:
        raise RuntimeError(
            f"The input is {rows.dtype}, but the QTensor stands for {matrix.dtype}. Cast one with .to()."
        )
    return apply(rows, *stored(matrix))


@implements(aten.embedding.default)
def _embedding(table: QTensor, indices: Tensor, *_: Any) -> Any:
    return apply(indices, *stored(table)).to(table.dtype) if axes_of(table) == (0, 1) else NotImplemented


@implements(aten.index.Tensor)
def _index(table: QTensor, indices: Sequence[Tensor | None]) -> Any:
    """Whole rows are read without unpacking the rest."""
    rows = indices[0] if len(indices) == 1 else None
    if rows is None or rows.dtype not in (torch.int32, torch.int64) or stored(table)[1].layout == layouts.FLAT:
        return NotImplemented
    return _embedding(table, torch.where(rows < 0, rows + len(table), rows).to(table.device))


@implements(aten.index_select.default)
def _index_select(table: QTensor, dim: int, index: Tensor) -> Any:
    by_rows = dim in (0, -2) and index.dim() == 1 and stored(table)[1].layout != layouts.FLAT
    return _embedding(table, index) if by_rows else NotImplemented


def apply(x: Tensor, parts: Parts, description: Description) -> Tensor:
    """Multiply float rows by a matrix, which keeps their dtype, or look integer indices up in it, as float32."""
    x = x.contiguous()
    if description.layout in layouts.X86:
        if x.is_floating_point():
            return x86.linear(parts, description)(x.float()).to(x.dtype)
        return x86.lookup(parts, description)(x)
    format, (outputs, inputs) = description.format, description.shape
    if description.layout == layouts.ROWS:  # gathered for one call, so its kernel's layout is not worth keeping
        return apply(x, *_laid_out(parts, description))
    if description.layout == layouts.FLAT:
        tensors = (parts["packed"], parts["scales"], parts.get("zero_points"))
        settings = (format.name, [outputs, inputs], list(description.block), description.zero, description.activations)
        return _apply_flat(x, *tensors, *settings, parts.get("factor"))
    if description.layout == layouts.NO_KERNEL:
        codes, qparams = layouts.codes_of(parts, description), layouts.qparams_of(parts, description)
        weight = affine.dequantize(codes, qparams, format, description.block)
        if not x.is_floating_point():
            return F.embedding(x, weight)
        return F.linear(rounded(x, input_encoding(description)).float(), weight).to(x.dtype)
    if not x.is_floating_point():
        return gpu.look_up(x, parts, description)
    if description.layout == layouts.CUDA_LOW_BIT:
        x = rounded(x, input_encoding(description)).to(x.dtype)
    return gpu.multiply(x, parts, description)


@torch.library.custom_op("pt2e_quant::apply_flat", mutates_args=())
def _apply_flat(
    x: Tensor,
    packed: Tensor,
    scales: Tensor,
    zero_points: Tensor | None,
    format: str,
    shape: list[int],
    block: list[int],
    zero: float,
    activations: str | None,
    factor: Tensor | None = None,
) -> Tensor:
    """A flat weight is laid out for the kernels on first use. As an op, this stays once under torch.compile too."""
    if packed not in _kernel_forms:
        given = {"packed": packed, "scales": scales, "zero_points": zero_points, "factor": factor}
        parts = {name: part for name, part in given.items() if part is not None}
        flat = Description(format, tuple(shape), tuple(block), layouts.FLAT, zero, activations)
        _kernel_forms[packed] = _laid_out(parts, flat)
    return apply(x, *_kernel_forms[packed])


@_apply_flat.register_fake
def _(x: Tensor, packed: Tensor, scales: Tensor, zero_points: Any, format: str, shape: list[int], *_: Any) -> Tensor:
    return x.new_empty(x.shape[0], shape[0]) if x.is_floating_point() else x.new_empty(*x.shape, shape[1]).float()
