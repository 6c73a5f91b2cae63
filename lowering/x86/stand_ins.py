"""Adds the small ATen ops between kernels to a list of calls. Each would cost more in Python than a kernel does."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pt2e_quant.kernels.x86.calls import Calls
from pt2e_quant.kernels.x86.ops import x86

aten = torch.ops.aten

_MOST_TERMS = 64  # of a sum along another axis than the last
_MOST_PRODUCTS = 1 << 19  # of a linear layer in float. torch gives a larger one more threads.


def add_stand_in(calls: Calls, op: Any, output: Any, *args: Any, **kwargs: Any) -> bool:
    """Make the calls write an op's result to `output`, or return False. They may then have written anything there."""
    stand_in = _STAND_INS.get(op) or _STAND_INS.get(getattr(op, "overloadpacket", None))
    first = output[0] if isinstance(output, tuple | list) and output else output
    if stand_in is None or not (isinstance(first, Tensor) and first.is_floating_point()):
        return False
    return stand_in(calls, output, *args, **kwargs)


def _elementwise(function: str, calls: Calls, output: Tensor, a: Any, b: Any = None, **options: Any) -> bool:
    if options.get("alpha", 1) != 1 or options.get("rounding_mode"):
        return False
    a, b = (x if isinstance(x, Tensor) else torch.tensor(x, dtype=torch.float32) for x in (a, a if b is None else b))
    return calls.add_rowwise(function, output, a.expand_as(output), b.expand_as(output))


def _copy(calls: Calls, output: Tensor, x: Tensor, *args: Any, **kwargs: Any) -> bool:
    """Stand in for any op that keeps the values and their order."""
    if output.shape != x.shape and not (output.is_contiguous() and output.numel() == x.numel()):
        return False
    return _elementwise("copy", calls, output.view(x.shape), x)


def _index(calls: Calls, output: Tensor, x: Tensor, indices: list[Tensor | None]) -> bool:
    """Index the rows of a table, or an axis of size 1, as the choice of the tokens that get logits does."""
    if [index.dtype for index in indices if index is not None] != [torch.int64]:
        return False
    if all(index is None or size == 1 for index, size in zip(indices, x.shape, strict=False)):
        return _copy(calls, output, x)
    return indices[0] is not None and calls.add_gather(output, x, indices[0], wraps=True)


def _embedding(calls: Calls, output: Tensor, weight: Tensor, indices: Tensor, *_: Any) -> bool:
    return calls.add_gather(output, weight, indices, wraps=False)


def _cat(calls: Calls, output: Tensor, tensors: list[Tensor], dim: int = 0) -> bool:
    tensors = [each for each in tensors if each.numel()]
    parts = output.split([each.shape[dim] for each in tensors], dim) if tensors else ()
    return bool(parts) and all(map(partial(_copy, calls), parts, tensors))


def _stack(calls: Calls, output: Tensor, tensors: list[Tensor], dim: int = 0) -> bool:
    return all(map(partial(_copy, calls), output.unbind(dim), tensors))


def _repeat(calls: Calls, output: Tensor, x: Tensor, repeats: int, dim: int | None = None, **_: Any) -> bool:
    if dim is None or not output.numel():
        return False
    dim %= x.dim()
    return _elementwise("copy", calls, output.unflatten(dim, (-1, repeats)), x.unsqueeze(dim + 1))


def _power(calls: Calls, output: Tensor, x: Tensor, exponent: Any) -> bool:
    multiply = partial(_elementwise, "mul", calls, output, x)
    return (exponent == 2 and multiply(x)) or (exponent == 3 and multiply(x) and multiply(output))


def _gelu(calls: Calls, output: Tensor, x: Tensor, approximate: str = "none") -> bool:
    return _elementwise(f"gelu_{approximate}", calls, output, x)


def _sum(averages: bool, calls: Calls, output: Tensor, x: Tensor, dim: Any, keepdim: bool = False, **_: Any) -> bool:
    if len(dim or ()) != 1 or not (x.dim() and x.numel()) or output.dtype != torch.float32:
        return False
    axis, terms = dim[0] % x.dim(), x.shape[dim[0]]
    output = output if keepdim else output.unsqueeze(axis)
    if axis == x.dim() - 1:
        is_summed = calls.add_rowwise("dot", output, x, torch.ones(terms, dtype=torch.float32).expand_as(x))
    else:
        first, *others = x.split(1, axis)
        add = partial(_elementwise, "add", calls, output, output)
        is_summed = terms <= _MOST_TERMS and _copy(calls, output, first) and all(map(add, others))
    return is_summed and (not averages or _elementwise("div", calls, output, output, terms))


def _linear(calls: Calls, output: Tensor, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
    if weight.dim() != 2 or output.numel() * weight.shape[1] > _MOST_PRODUCTS:
        return False
    is_multiplied = calls.add_rowwise("dot", output[..., None], *torch.broadcast_tensors(input[..., None, :], weight))
    return is_multiplied and (bias is None or _elementwise("add", calls, output, output, bias))


def _softmax(calls: Calls, output: Tensor, x: Tensor, dim: int, dtype: Any = None) -> bool:
    return x.dim() > 0 and calls.add_rowwise("softmax", *(each.movedim(dim, -1) for each in (output, x, x)))


def _top(
    calls: Calls, outputs: Any, x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> bool:
    if not (largest and sorted and x.dim() and x.shape[dim] < 1 << 24):  # an index passes through float32
        return False
    values, indices, x = (each.movedim(dim, -1) for each in (*outputs, x))
    return calls.add_rowwise("top_values", values, x, x) and calls.add_rowwise("top_indices", indices, x, x)


def _layer_norm(
    calls: Calls,
    output: Tensor,
    x: Tensor,
    shape: Any,
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
    *_: Any,
) -> bool:
    given = [each for each in (x, weight, bias, output) if each is not None]
    fits = len(shape) == 1 and all(each.dtype == torch.float32 and each.is_contiguous() for each in given)
    return fits and calls.add_op(partial(x86.prologue.default, x, "layer_norm", weight, bias, eps), output)


_UNARY = ("neg", "relu", "sqrt", "rsqrt", "cos", "sin", "silu", "sigmoid", "tanh")
_STAND_INS: dict[Any, Callable[..., bool]] = {
    **{getattr(aten, name).default: partial(_elementwise, name) for name in _UNARY},
    **{getattr(aten, name).Tensor: partial(_elementwise, name) for name in ("add", "sub", "mul", "div")},
    **dict.fromkeys((aten.clone, aten.contiguous, aten.reshape, aten.flatten), _copy),
    **dict.fromkeys((aten.to, aten._to_copy, aten.type_as), _copy),
    aten.index.Tensor: _index,
    aten.embedding.default: _embedding,
    aten.cat.default: _cat,
    aten.stack.default: _stack,
    aten.repeat_interleave.self_int: _repeat,
    aten.pow.Tensor_Scalar: _power,
    aten.gelu.default: _gelu,
    aten.sum.dim_IntList: partial(_sum, False),
    aten.mean.dim: partial(_sum, True),
    aten.linear.default: _linear,
    aten.softmax.int: _softmax,
    aten.topk.default: _top,
    aten.layer_norm.default: _layer_norm,
}
