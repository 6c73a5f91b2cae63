"""What all ops do around their kernels."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from pt2e_quant.base.errors import QuantizationError
from pt2e_quant.base.torch_internals import is_fake, size_range, with_signature
from pt2e_quant.kernels.cuda import cards, tuning
from pt2e_quant.kernels.cuda.cards import Card
from pt2e_quant.kernels.cuda.library import NAMESPACE, Epilogue
from pt2e_quant.kernels.cuda.tiles import Tiles

_INTERPRETED = cards.interpreted()  # Triton too decides when a kernel is defined


def define(function: Callable[..., Any], schema: str, allocate: Callable[..., Any]) -> None:
    """Make an op of a function that launches kernels. `allocate` takes its arguments and returns empty results.

    Inductor opens a triton_op, and packs its kernels into what it builds. It cannot do so with interpreted ones.
    """
    kind: Any = torch.library.custom_op if _INTERPRETED else torch.library.triton_op
    op = kind(f"{NAMESPACE}::{function.__name__}", with_signature(function, schema), mutates_args=(), schema=schema)
    op.register_fake(allocate)
    op.register_autograd(lambda ctx, *_: (None,) * len(ctx.needs_input_grad), setup_context=_without_gradient)


def wrap_triton(kernel: Any) -> Any:
    """torch looks for calls of this name to find the kernels whose source belongs in its cache keys."""
    return kernel if _INTERPRETED else torch.library.wrap_triton(kernel)


@contextmanager
def running_on(x: Tensor, *others: Any, fp8: bool = False) -> Iterator[Card]:
    """Check that all tensors are on one fit device, and make it the one that Triton launches on."""
    if strays := {str(other.device) for other in others if isinstance(other, Tensor) and other.device != x.device}:
        raise QuantizationError(
            f"The input is on {x.device}, but the layer is on {', '.join(sorted(strays))}. Move both to one GPU."
        )
    card = cards.card_for(x.device, fp8=fp8)
    with torch.cuda.device(x.device) if x.is_cuda else nullcontext():
        yield card


def run_tuned(run: Callable[[Tiles], None], choices: list[Tiles], card: Card, x: Tensor, weight: Tensor) -> None:
    problem = (card, x.itemsize, example(x.numel()).bit_length(), weight.dtype, [example(n) for n in weight.shape])
    run(tuning.choose(choices, run, problem, traced=is_fake(x)))


def overlap(x: Tensor, card: Card) -> dict[str, Any]:
    """Return the options with which a kernel starts before the last one ends. Inductor has no such launch for ours."""
    can_overlap = card.capability >= (9, 0) and not _INTERPRETED and not is_fake(x)
    return {"OVERLAP": True, "launch_pdl": True} if can_overlap else {"OVERLAP": False}


def example(size: Any) -> int:
    """Return a size, or a dynamic one's example. Any tiles are right for any size, so this needs no guard."""
    return size if isinstance(size, int) else size_range(size)[0]


def rows_of(x: Tensor) -> Any:
    return math.prod(x.shape[:-1])


def contiguous(*tensors: Tensor | None) -> list[Any]:
    return [None if tensor is None else tensor.contiguous() for tensor in tensors]


def new_result(x: Tensor, shape: list[Any], dtype: torch.dtype, epilogue: Epilogue) -> Tensor:
    return x.new_empty(shape, dtype=dtype if epilogue.requantize is None else torch.int8)


def epilogue_arguments(out: Tensor, epilogue: Epilogue) -> dict[str, Any]:
    bias, residual, requantize = contiguous(epilogue.bias, epilogue.residual, epilogue.requantize)
    tensors = {"out": out, "bias": bias, "residual": residual, "requantize": requantize}
    constants = {"ACTIVATION": epilogue.activation, "SLOPE": epilogue.slope, "LOW": epilogue.low, "HIGH": epilogue.high}
    return tensors | constants


def _without_gradient(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.mark_non_differentiable(*(output if isinstance(output, tuple) else (output,)))
