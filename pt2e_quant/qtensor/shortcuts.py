"""Calls a layer's kernel at once if nothing needs to see the op, since the way through the dispatcher is slow."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pt2e_quant.base.torch_internals import grouped_mm, is_transforming, without_torch_function
from pt2e_quant.qtensor import gemm, stacks, x86
from pt2e_quant.qtensor.layouts import X86, Description, Parts
from pt2e_quant.qtensor.tensor import QTensor, alias_of, axes_of, bound, implements, with_kernels_of


@implements(F.linear)
def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    is_layer = isinstance(weight, QTensor) and axes_of(weight) == (0, 1) and (bias is None or bias.dim() == 1)
    return _multiply(input, weight, bias) if is_layer else NotImplemented  # type: ignore[arg-type]


@implements(torch.addmm)
def _transposed_linear(*operands: Any, **options: Any) -> Any:
    if options or len(operands) != 3:
        return NotImplemented
    bias, rows, matrix = operands
    is_layer = isinstance(matrix, QTensor) and axes_of(matrix) == (1, 0) and rows.dim() == 2 and bias.dim() == 1
    return _multiply(rows, matrix, bias) if is_layer else NotImplemented


@implements(F.embedding)
def _embedding(input: Tensor, weight: Tensor, padding_idx: Any = None, max_norm: Any = None, **_: Any) -> Any:
    if not _is_unobserved(input) or axes_of(weight) != (0, 1) or max_norm is not None:  # type: ignore[arg-type]
        return NotImplemented
    with without_torch_function():
        dtype, needs_gradient = weight.dtype, weight.requires_grad
    if needs_gradient or input.dtype not in (torch.int64, torch.int32):
        return NotImplemented
    rows = bound(weight, _lookup)(input.contiguous())  # type: ignore[arg-type]
    return rows if rows.dtype == dtype else rows.to(dtype)


def _on_a_stack(handler: Callable[..., Any], first: Any = None, *rest: Any, **options: Any) -> Any:
    if not rest or torch.compiler.is_compiling() or is_transforming():
        return NotImplemented
    has_gradients = torch.is_grad_enabled()
    with without_torch_function():
        for x in (first, *rest):
            if isinstance(x, Tensor) and (type(x) not in (Tensor, QTensor) or (has_gradients and x.requires_grad)):
                return NotImplemented
        return handler(first, *rest, **options)


def _transposed(stack: QTensor, *dims: int, **_: Any) -> Any:
    if dims not in ((-2, -1), (-1, -2), (1, 2), (2, 1)) or not stacks.is_stack(stack):
        return NotImplemented
    return with_kernels_of(stack, alias_of(stack, (0, *axes_of(stack)[:0:-1])))


def _indexed(stack: QTensor, numbers: Any) -> Any:
    view = stacks.chosen(stack, [numbers]) if type(numbers) is Tensor else NotImplemented
    return view if view is NotImplemented else with_kernels_of(stack, view)


def _batched(*operands: Any, **options: Any) -> Any:
    return NotImplemented if options or len(operands) != 2 else stacks.bmm(*operands)


implements(Tensor.transpose)(partial(_on_a_stack, _transposed))
implements(Tensor.__getitem__)(partial(_on_a_stack, _indexed))
implements(torch.bmm)(partial(_on_a_stack, _batched))
implements(grouped_mm)(partial(_on_a_stack, stacks.grouped_mm))


def _is_unobserved(input: Tensor) -> bool:
    return type(input) is Tensor and not (torch.compiler.is_compiling() or is_transforming())


def _multiply(input: Tensor, weight: QTensor, bias: Tensor | None) -> Any:
    if not _is_unobserved(input):
        return NotImplemented
    dtype, has_gradients = input.dtype, torch.is_grad_enabled()
    with without_torch_function():
        for x in (input, weight) if bias is None else (input, weight, bias):
            if x.dtype != dtype or (has_gradients and x.requires_grad):
                return NotImplemented
    output = bound(weight, _product)(input.contiguous())
    return output if bias is None else output.add_(bias)


def _product(parts: Parts, description: Description) -> Callable[[Tensor], Tensor]:
    if description.layout in X86:  # these kernels take any rank
        kernel = x86.linear(parts, description)
        return lambda x: kernel(x) if x.dtype is torch.float32 else kernel(x.float()).to(x.dtype)
    outputs = description.shape[0]
    return lambda x: gemm.apply(x.view(-1, x.shape[-1]), parts, description).view(*x.shape[:-1], outputs)


def _lookup(parts: Parts, description: Description) -> Callable[[Tensor], Tensor]:
    if description.layout in X86:
        return x86.lookup(parts, description)
    return lambda indices: gemm.apply(indices, parts, description)
