"""Defines the x86 kernels as torch ops, with the shapes of their results. schemas.py has the signatures."""

from collections.abc import Callable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from pt2e_quant.kernels.x86 import library, schemas

x86 = getattr(torch.ops, schemas.NAMESPACE)
NO_EPILOGUE: tuple[Any, ...] = (None, [], "none", 0.0, [], [])


def _window_shape(call: SimpleNamespace, channels: int) -> list[int]:
    batch, *sizes, _ = call.input.shape
    ceil_mode = getattr(call, "ceil_mode", False)
    dilations = getattr(call, "dilation", [1] * len(sizes))
    outputs = []
    for axis, (size, kernel, stride) in enumerate(zip(sizes, call.kernel, call.stride, strict=True)):
        before, after = call.padding[axis :: len(sizes)]
        room = size + before + after - (kernel - 1) * dilations[axis] - 1
        last = (room + stride - 1) // stride if ceil_mode else room // stride
        # With ceil_mode, a last window that would start in the padding is dropped.
        outputs.append(last if ceil_mode and last * stride >= size + before else last + 1)
    return [batch, *outputs, channels]


def _joined_shape(parts: Sequence[Tensor], axis: int) -> list[int]:
    shape = list(parts[0].shape)
    shape[axis] = sum(part.shape[axis] for part in parts)
    return shape


def _resized_shape(call: SimpleNamespace) -> list[int]:
    *images, height, width, channels = call.input.shape
    scaled = zip((height, width), call.factors, strict=False)
    # A whole factor keeps a dynamic size an expression of integers.
    sizes = call.size or [size * int(by) if by.is_integer() else torch.sym_int(size * by) for size, by in scaled]
    return [*images, *sizes, channels]


def _prologue_shape(call: SimpleNamespace) -> Sequence[int]:
    sources = getattr(call, "sources", None)
    return call.input.shape if sources is None else [*sources.shape, call.input.shape[-1]]


def _reduced_shape(call: SimpleNamespace) -> list[int]:
    return [1 if call.begin <= axis < call.end else size for axis, size in enumerate(call.input.shape)]


_SHAPES: dict[str, Callable[[SimpleNamespace], Sequence[int]]] = {
    "int8_linear": lambda call: [*call.input.shape[:-1], call.outputs],
    "int8_mlp": lambda call: [*call.input.shape[:-1], call.outputs],
    "int8_conv": lambda call: _window_shape(call, call.outputs),
    "int8_depthwise_conv": lambda call: _window_shape(call, call.inputs),
    "int8_pointwise": lambda call: call.input.shape,
    "elementwise": lambda call: torch.broadcast_shapes(*(each.shape for each in call.tensors)),
    "reduce": _reduced_shape,
    "gather": lambda call: call.index.shape,
    "int8_image": lambda call: [call.input.shape[0], *call.input.shape[2:], call.input.shape[1]],
    "int8_affine": lambda call: _joined_shape(call.parts, -1),
    "int8_cat": lambda call: _joined_shape(call.parts, call.axis),
    "resize": _resized_shape,
    "grid_sample": lambda call: [*call.grid.shape[:3], call.input.shape[3]],
    "gate": lambda call: call.input.shape,
    "group_norm": lambda call: call.input.shape,
    "inner_softmax": lambda call: call.input.shape,
    "softmax": lambda call: call.input.shape,
    "prologue": _prologue_shape,
    "int8_max_pool": lambda call: _window_shape(call, call.input.shape[-1]),
    "int8_avg_pool": lambda call: _window_shape(call, call.input.shape[-1]),
    "int8_adaptive_avg_pool": lambda call: [call.input.shape[0], *call.size, call.input.shape[-1]],
    "int8_matmul": lambda call: [*call.a.shape[:-1], call.b.shape[-1]],
    "grouped_linear": lambda call: [*call.input.shape[:-1], call.weight_outputs],
    "grouped_experts": lambda call: [call.input.shape[0], call.weight_outputs // call.count],
    "int8_experts": lambda call: [call.input.shape[0], call.outputs // call.count],
    "grouped_batched": lambda call: [*call.input.shape[:-1], call.weight_outputs // call.input.shape[-2]],
    "int8_batched": lambda call: [*call.input.shape[:-1], call.outputs // call.input.shape[-2]],
    "int8_lookup": lambda call: [*call.rows.shape, call.inputs],
    "grouped_lookup": lambda call: [*call.rows.shape, call.inputs],
    "recurrent": lambda call: [
        call.from_input.shape[0] + 1,
        *(call.first_output if call.first_memory is None else call.first_memory).shape,
    ],
    "attention": lambda call: [*(call.query.shape[axis] for axis in (0, 2, 1)), call.value.shape[3]],
    "cached_attention": lambda call: [*(call.query.shape[axis] for axis in (0, 2, 1)), call.value_features],
}


def _fake(op: str, *arguments: Any) -> Tensor:
    call = SimpleNamespace(**{name: value for (_, name), value in zip(schemas.parameters(op), arguments, strict=False)})
    first = arguments[0] if isinstance(arguments[0], Tensor) else arguments[0][0]
    dtype = torch.float32 if hasattr(call, "rows") else first.dtype
    if hasattr(call, "output_qparams"):
        dtype = torch.uint8 if call.output_qparams else torch.float32
    return first.new_empty(_SHAPES[op](call), dtype=dtype)


def _load_and_call(op: str, *arguments: Any) -> Any:
    """Serve an op's first call. Loading the library registers a CPU kernel, which takes precedence from then on."""
    if devices := {str(a.device) for a in arguments if isinstance(a, Tensor) and not a.is_cpu}:
        raise RuntimeError(f"pt2e_quant's x86 kernels run on the CPU, but got tensors on {', '.join(devices)}.")
    library.instruction_set()
    return getattr(x86, op)(*arguments)


# These take any strides. Unless it may choose them, Inductor computes a shared mask anew for each attention.
_STRIDES = {
    "attention": torch.Tag.flexible_layout,
    "int8_cat": torch.Tag.flexible_layout,
    "elementwise": torch.Tag.flexible_layout,
    "grouped_linear": torch.Tag.needs_exact_strides,
    "int8_linear": torch.Tag.needs_exact_strides,
    "int8_mlp": torch.Tag.needs_exact_strides,
}
_definitions = torch.library.Library(schemas.NAMESPACE, "DEF")
for _op, _arguments in schemas.ARGUMENTS.items():
    _definitions.define(f"{_op}({_arguments}) -> Tensor", tags=(_STRIDES.get(_op, torch.Tag.needs_contiguous_strides),))
    _definitions.impl(_op, partial(_load_and_call, _op), "CompositeExplicitAutograd")
    _definitions.impl(_op, torch.library.fallthrough_kernel, "Autograd")  # results never need a gradient
    torch.library.register_fake(f"{schemas.NAMESPACE}::{_op}", partial(_fake, _op), lib=_definitions)
