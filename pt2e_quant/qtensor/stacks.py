"""QTensor as a stack of matrices, such as a layer's experts. A product reads only those that its rows go to."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from pt2e_quant.base.torch_internals import GROUPED_MM
from pt2e_quant.layers.kinds.experts import by_expert, can_read, own_outputs
from pt2e_quant.qtensor import gemm, layouts, x86
from pt2e_quant.qtensor.layouts import CHOSEN, Description, Parts
from pt2e_quant.qtensor.tensor import CUT, QTensor, axes_of, bound, implements, marked, stored

aten = torch.ops.aten

_OUTPUTS_FIRST, _INPUTS_FIRST = (0, 1, 2), (0, 2, 1)  # the axes of a product's first operand, and of its second


def is_stack(x: Tensor) -> bool:
    return isinstance(x, QTensor) and axes_of(x)[:1] == (0,) and bound(x, _has_stack_layout)


def _has_stack_layout(_: Parts, description: Description) -> bool:
    return description.is_stack


@implements(aten.select)
def _matrix(stack: QTensor, dim: int, index: int) -> Any:
    if not is_stack(stack) or dim % 3:
        return NotImplemented
    axes = tuple(axis - 1 for axis in axes_of(stack)[1:])
    return marked(QTensor(*layouts.matrix_at(*stored(stack), index), stack.dtype, axes), CUT)


@implements(aten.index.Tensor)
def chosen(stack: QTensor, indices: Sequence[Tensor | None]) -> Any:
    """`stack[numbers]` copies no matrix. It keeps the stack's parts, and the numbers beside them."""
    numbers = indices[0] if len(indices) == 1 else None
    if not is_stack(stack) or numbers is None or numbers.dim() != 1 or numbers.dtype not in (torch.int32, torch.int64):
        return NotImplemented
    parts, description = stored(stack)
    own = parts[CHOSEN] if CHOSEN in parts else torch.arange(stack.shape[0], device=stack.device)
    description = description._replace(shape=(numbers.shape[0], *description.shape[1:]))
    return marked(QTensor(parts | {CHOSEN: own[numbers]}, description, stack.dtype, axes_of(stack)), CUT)


@implements(aten.bmm.default)
def bmm(left: Tensor, right: Tensor) -> Any:
    if left.dim() != 3 or right.dim() != 3 or left.shape[0] != right.shape[0]:
        return NotImplemented
    if _is_product(left, right, _INPUTS_FIRST):
        return _batched(left, right)  # type: ignore[arg-type]
    if not isinstance(right, QTensor) and _is_product(rows := right.mT, left, _OUTPUTS_FIRST):
        return _batched(rows, left).mT.contiguous()  # type: ignore[arg-type]
    return NotImplemented


def _batched(rows: Tensor, stack: QTensor) -> Tensor:
    (count, each, inputs), numbers = rows.shape, getattr(stack, CHOSEN, None)
    if numbers is None or not (numbers.is_cpu or can_read(numbers)):
        return torch.stack([gemm.apply(rows[i], *layouts.matrix_at(*stored(stack), i)) for i in range(count)])
    numbers = numbers if each == 1 else numbers.repeat_interleave(each)
    return _by_expert(rows.reshape(-1, inputs), numbers, stack).view(count, each, -1)


@implements(*GROUPED_MM)
def grouped_mm(rows: Tensor, stack: Tensor, offs: Tensor | None = None, bias: Any = None, out_dtype: Any = None) -> Any:
    """The rows are sorted by their matrices, and `offs` says where those of each end."""
    if not _is_product(rows, stack, _INPUTS_FIRST) or rows.dim() != 2 or bias is not None or out_dtype is not None:
        return NotImplemented
    if offs is None or hasattr(stack, CHOSEN) or offs.shape != stack.shape[:1]:
        return NotImplemented
    numbers = torch.arange(rows.shape[0], device=rows.device, dtype=offs.dtype)
    return _by_expert(rows, torch.searchsorted(offs, numbers, right=True), stack)  # type: ignore[arg-type]


def _is_product(rows: Tensor, stack: Tensor, axes: tuple[int, ...]) -> bool:
    """Say whether the kernels can multiply these. torch has its own errors for operands that do not fit."""
    sums_over_inputs = isinstance(stack, QTensor) and axes_of(stack) == axes and is_stack(stack)
    fits = sums_over_inputs and rows.dtype == stack.dtype and rows.shape[-1] == stack.shape[axes.index(2)]
    return fits and not isinstance(rows, QTensor) and (not isinstance(size := rows.numel(), int) or size > 0)


def _by_expert(rows: Tensor, experts: Tensor, stack: QTensor) -> Tensor:
    is_real = type(rows) is Tensor  # a tracer's views of the parts must not be kept
    multiply = bound(stack, _experts) if is_real else _experts(*stored(stack))
    return multiply(rows.contiguous(), experts)


def _experts(parts: Parts, description: Description) -> Callable[[Tensor, Tensor], Tensor]:
    parts, count = {name: part for name, part in parts.items() if name != CHOSEN}, len(parts["weight"])
    if description.of_matrix.layout in layouts.X86:
        kernel = x86.experts(parts, description)
        return lambda x, experts: (
            kernel(x, experts) if x.dtype is torch.float32 else kernel(x.float(), experts).to(x.dtype)
        )

    def one(rows: Tensor, expert: int) -> Tensor:
        return gemm.apply(rows, *layouts.matrix_at(parts, description, expert))

    def multiply(rows: Tensor, experts: Tensor) -> Tensor:
        if can_read(experts):
            return by_expert(rows, experts, count, description.shape[1], one)
        return own_outputs(torch.cat([one(rows, expert) for expert in range(count)], 1), experts, count)

    return multiply
