"""QTensor as the weight of a linear layer or an embedding, on the kernels that lowered graphs call."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from pt2e_quant.errors import QuantizationError
from pt2e_quant.kernels.cuda import packing as cuda_packing
from pt2e_quant.kernels.x86 import grouped, packing
from pt2e_quant.kernels.x86.ops import NO_EPILOGUE, x86
from pt2e_quant.numerics import affine, blocks
from pt2e_quant.numerics.formats import as_format
from pt2e_quant.qtensor import gpu, layouts
from pt2e_quant.qtensor.layouts import Description, Parts
from pt2e_quant.qtensor.tensor import QTensor, axes_of, implements, stored

aten = torch.ops.aten

_kernel_forms = WeakTensorKeyDictionary()  # of flat weights, by their packed codes


def for_kernels(codes: Tensor, qparams: affine.QParams, description: Description) -> tuple[Parts, Description]:
    """Store a matrix in the layout that its kernel reads, on the device that the codes are on."""
    format, block = description.format, description.block
    can_pack = cuda_packing.can_pack if gpu.serves(codes.device) else grouped.can_pack
    if not can_pack(format, block, description.shape[-1]):
        if format.scale_format and len(block) == 2:
            return layouts.store(codes, qparams, description._replace(layout=layouts.NO_KERNEL))
        raise QuantizationError(
            f"No kernel takes {format} weights in blocks of {block}. Use a matrix of at most 8 bits, in groups of "
            f"a multiple of {grouped.BLOCK} inputs."
        )
    if gpu.serves(codes.device):
        return layouts.store(codes, qparams, description._replace(layout=gpu.layout_for(qparams, description)))
    int8 = description.activations == format.name == "int8" and block == (1, -1) and not qparams.zero_point.any()
    return layouts.store(
        codes,
        qparams,
        description._replace(layout=layouts.X86_INT8 if int8 and packing.sums_fit(codes) else layouts.X86_GROUPED),
    )


def moved(parts: Parts, description: Description, device: torch.device) -> tuple[Parts, Description]:
    """Copy parts to a device. Between the CPU and a GPU, they are laid out anew for the kernels there."""
    copies = {name: part.to(device, copy=True) for name, part in parts.items()}
    stays = device.type == "meta" or description.layout in (layouts.FLAT, layouts.ROWS)
    if stays or gpu.serves(device) == (description.layout in layouts.CUDA):
        return copies, description
    return for_kernels(layouts.codes_of(copies, description), layouts.qparams_of(copies, description), description)


def forget_kernel_form(parts: Parts) -> None:
    if "packed" in parts:
        _kernel_forms.pop(parts["packed"], None)


@implements(F.linear)
def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Left to itself, torch would expand the weight for an input that is not contiguous."""
    rows = input.reshape(-1, input.shape[-1])
    output = torch.mm(rows, weight.t()) if bias is None else torch.addmm(bias, rows, weight.t())
    return output.reshape(*input.shape[:-1], output.shape[-1])


@implements(aten.addmm)
def _addmm(bias: Tensor, rows: Tensor, matrix: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    return torch.add(bias if beta == 1 else bias * beta, _mm(rows, matrix), alpha=alpha)


@implements(aten.mm)
def _mm(rows: Tensor, matrix: Tensor) -> Tensor:
    if isinstance(rows, QTensor) or not isinstance(matrix, QTensor):
        raise NotImplementedError(
            "QTensor implements aten.mm only as the weight of a linear layer. Call .dequantize() first."
        )
    if axes_of(matrix) == (0, 1):  # a linear layer's backward pass, which sums over the outputs and their scales
        return rows @ matrix.dequantize()
    if rows.dtype != matrix.dtype:
        raise RuntimeError(
            f"The input is {rows.dtype}, but the QTensor stands for {matrix.dtype}. Cast one with .to()."
        )
    return _apply(rows.contiguous(), *stored(matrix))


@implements(aten.embedding)
def _embedding(table: QTensor, indices: Tensor, *_: Any) -> Tensor:
    parts, description = stored(table if axes_of(table) == (0, 1) else table.contiguous())  # type: ignore[arg-type]
    return _apply(indices, parts, description).to(table.dtype)


def _apply(x: Tensor, parts: Parts, description: Description) -> Tensor:
    """Multiply float rows by a matrix, which keeps their dtype, or look integer indices up in it, as float32."""
    format, (outputs, inputs) = description.format, description.shape
    if description.layout == layouts.ROWS:  # gathered for one call, so its kernel's layout is not worth keeping
        codes, qparams = layouts.codes_of(parts, description), layouts.qparams_of(parts, description)
        return _apply(x, *for_kernels(codes, qparams, description))
    if description.layout == layouts.FLAT:
        tensors = (parts["packed"], parts["scales"], parts.get("zero_points"))
        result: Tensor = _apply_flat(
            x,
            *tensors,
            format.name,
            [outputs, inputs],
            list(description.block),
            description.zero,
            description.activations,
            parts.get("factor"),
        )
        return result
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
    if description.activations and description.layout == layouts.CUDA_NARROW:
        x = _rounded_per_token(x, description.activations).to(x.dtype)
    return gpu.multiply(x, parts, description)


def _apply_x86(x: Tensor, parts: Parts, description: Description) -> Tensor:
    format, (outputs, inputs) = description.format, description.shape
    if description.layout == layouts.X86_INT8:
        if not x.is_floating_point():
            return F.embedding(x, parts["scales"][:outputs, None]) * grouped.gather_codes(
                parts["weight"], x, inputs, format
            )
        return x86.int8_linear.default(
            x, 0, *parts.values(), torch.zeros_like(parts["scales"]), inputs, outputs, *NO_EPILOGUE
        )
    packed = layouts.grouped_arguments(parts, description)
    if not x.is_floating_point():
        return grouped.gather(packed, x, inputs, format)
    in_integers = description.activations == "int8" and packed.multiplies_in_integers(format)
    if description.activations and not in_integers:
        x = _rounded_per_token(x, description.activations)
    return x86.grouped_linear.default(x, in_integers, inputs, *packed, *NO_EPILOGUE)


def _rounded_per_token(rows: Tensor, format_name: str) -> Tensor:
    format, block = as_format(format_name), (1, -1)
    qparams = affine.choose_qparams(*blocks.extremes(rows, block), format, symmetric=False)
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
        _kernel_forms[packed] = for_kernels(layouts.codes_of(parts, flat), layouts.qparams_of(parts, flat), flat)
    return _apply(x, *_kernel_forms[packed])


@_apply_flat.register_fake
def _(x: Tensor, packed: Tensor, scales: Tensor, zero_points: Any, format: str, shape: list[int], *_: Any) -> Tensor:
    return x.new_empty(x.shape[0], shape[0]) if x.is_floating_point() else x.new_empty(*x.shape, shape[1]).float()
