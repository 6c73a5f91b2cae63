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
from pt2e_quant.kernels.x86.ops import NO_EPILOGUE, x86
from pt2e_quant.numerics import affine
from pt2e_quant.numerics.formats import as_format
from pt2e_quant.qtensor import gpu, layouts
from pt2e_quant.qtensor.layouts import Description, Parts
from pt2e_quant.qtensor.tensor import QTensor, axes_of, implements, stored

aten = torch.ops.aten

_kernel_forms = WeakTensorKeyDictionary()  # of flat weights, by their packed codes
_KERNELS = {
    layouts.X86_INT8: "pt2e_quant_x86.int8_linear",
    layouts.X86_GROUPED: "pt2e_quant_x86.grouped_linear",
    layouts.CUDA_BYTES: "pt2e_quant_cuda.scaled_linear",
    layouts.CUDA_LOW_BIT: "pt2e_quant_cuda.narrow_linear",
}


def for_kernels(codes: Tensor, qparams: affine.QParams, description: Description) -> tuple[Parts, Description]:
    """Store a matrix in the layout that its kernel reads, on the device that the codes are on."""
    format, block = description.format, description.block
    if not _has_kernel(description, codes.device):
        if format.scale_format and len(block) == 2:
            return layouts.store(codes, qparams, description._replace(layout=layouts.NO_KERNEL))
        raise QuantizationError(
            f"No kernel takes {format} weights in blocks of {block}. Use a matrix of at most 8 bits, in groups of "
            f"a multiple of {grouped.BLOCK} inputs."
        )
    layout_for = gpu.layout_for if gpu.serves(codes.device) else _x86_layout_for
    return layouts.store(codes, qparams, description._replace(layout=layout_for(codes, qparams, description)))


def _x86_layout_for(codes: Tensor, qparams: affine.QParams, description: Description) -> str:
    format, block = description.format, description.block
    suits = description.activations == "int8" and packing.suits_int8_gemm(format, block, qparams)
    return layouts.X86_INT8 if suits and packing.sums_fit(codes) else layouts.X86_GROUPED


def moved(parts: Parts, description: Description, device: torch.device) -> tuple[Parts, Description]:
    """Copy parts to a device. Between the CPU and a GPU, they are laid out anew for the kernels there."""
    copies = {name: part.to(device, copy=True) for name, part in parts.items()}
    stays = device.type == "meta" or description.layout in (layouts.FLAT, layouts.ROWS)
    if stays or gpu.serves(device) == (description.layout in layouts.CUDA):
        return copies, description
    return for_kernels(layouts.codes_of(copies, description), layouts.qparams_of(copies, description), description)


def kernel_for(parts: Parts, description: Description) -> tuple[str | None, bool]:
    """Name the op that multiplies with a matrix, if any does, and say whether it does so in integers."""
    if description.layout in (layouts.FLAT, layouts.ROWS):
        parts, description = _laid_out(parts, description)
    if description.layout == layouts.X86_GROUPED:
        packed = layouts.grouped_arguments(parts, description)
        in_integers = description.activations == "int8" and packed.multiplies_in_integers(description.format)
    else:
        in_integers = description.layout in (layouts.X86_INT8, layouts.CUDA_BYTES) and description.format.is_integer
    return _KERNELS.get(description.layout), in_integers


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
    if not isinstance(weight, QTensor) or weight.dim() != 2 or (bias is not None and bias.dim() > 1):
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
    return _apply(rows.contiguous(), *stored(matrix))


@implements(aten.embedding.default)
def _embedding(table: QTensor, indices: Tensor, *_: Any) -> Any:
    return _apply(indices, *stored(table)).to(table.dtype) if axes_of(table) == (0, 1) else NotImplemented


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


def _apply(x: Tensor, parts: Parts, description: Description) -> Tensor:
    """Multiply float rows by a matrix, which keeps their dtype, or look integer indices up in it, as float32."""
    format, (outputs, inputs) = description.format, description.shape
    if description.layout == layouts.ROWS:  # gathered for one call, so its kernel's layout is not worth keeping
        return _apply(x, *_laid_out(parts, description))
    if description.layout == layouts.FLAT:
        tensors = (parts["packed"], parts["scales"], parts.get("zero_points"))
        settings = (format.name, [outputs, inputs], list(description.block), description.zero, description.activations)
        return _apply_flat(x, *tensors, *settings, parts.get("factor"))
    if description.layout == layouts.NO_KERNEL:
        codes, qparams = layouts.codes_of(parts, description), layouts.qparams_of(parts, description)
        weight = affine.dequantize(codes, qparams, format, description.block)
        if not x.is_floating_point():
            return F.embedding(x, weight)
        rows = _rounded_per_token(x, description.activations) if description.activations else x.float()
        return F.linear(rows, weight).to(x.dtype)
    if description.layout not in layouts.CUDA:
        is_rows = x.is_floating_point()
        return _apply_x86(x.float(), parts, description).to(x.dtype) if is_rows else _apply_x86(x, parts, description)
    if not x.is_floating_point():
        return gpu.look_up(x, parts, description)
    if description.activations and description.layout == layouts.CUDA_LOW_BIT:
        x = _rounded_per_token(x, description.activations).to(x.dtype)
    return gpu.multiply(x, parts, description)


def _apply_x86(x: Tensor, parts: Parts, description: Description) -> Tensor:
    format, (outputs, inputs) = description.format, description.shape
    if description.layout == layouts.X86_INT8:
        if not x.is_floating_point():
            scales = F.embedding(x, parts["scales"][:outputs, None])
            return scales * grouped.gather_codes(parts["weight"], x, inputs, format)
        bias = torch.zeros_like(parts["scales"])
        return x86.int8_linear.default(x, 0, *parts.values(), bias, inputs, outputs, *NO_EPILOGUE)
    packed = layouts.grouped_arguments(parts, description)
    if not x.is_floating_point():
        return grouped.gather(packed, x, inputs, format)
    in_integers = description.activations == "int8" and packed.multiplies_in_integers(format)
    if description.activations and not in_integers:
        x = _rounded_per_token(x, description.activations)
    return x86.grouped_linear.default(x, in_integers, inputs, *packed, *NO_EPILOGUE)


def _rounded_per_token(rows: Tensor, format_name: str) -> Tensor:
    format, block = as_format(format_name), (1, -1)
    qparams = affine.choose_dynamic_qparams(rows, block, format, symmetric=False)
    return affine.dequantize(affine.quantize(rows, qparams, format, block), qparams, format, block)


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
    return _apply(x, *_kernel_forms[packed])


@_apply_flat.register_fake
def _(x: Tensor, packed: Tensor, scales: Tensor, zero_points: Any, format: str, shape: list[int], *_: Any) -> Tensor:
    return x.new_empty(x.shape[0], shape[0]) if x.is_floating_point() else x.new_empty(*x.shape, shape[1]).float()
