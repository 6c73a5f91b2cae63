"""2:4 sparsity: of each four weights in a row, two are zero."""

import itertools
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pt2e_quant.base import ranks
from pt2e_quant.base.errors import QuantizationError
from pt2e_quant.base.torch_internals import constant_when_compiled
from pt2e_quant.flow.batches import Batch, feed
from pt2e_quant.numerics.affine import ELEMENTS_AT_ONCE
from pt2e_quant.numerics.packing import TWO_OF_FOUR
from pt2e_quant.training.linears import Linear, MultiheadAttention, Product, compute_dtype, with_products

# The 90 masks of a 4×4 tile that keep two of each row and of each column.
_TILES = [
    sum(rows, ())
    for rows in itertools.product(TWO_OF_FOUR, repeat=4)
    if all(sum(column) == 2 for column in zip(*rows, strict=True))
]
_KERNEL_MULTIPLE = 16  # of both sizes of a 16-bit matrix, for cuSPARSELt


def prune_2_4(model: nn.Module, batches: Iterable[Batch] | None = None, *, skip: Collection[str] = ()) -> nn.Module:
    """Return a copy of an eager model whose linear layers keep the two largest of each four weights.

    With batches, a weight counts by its magnitude times the norm of its input (Wanda). Pruned weights stay zero in
    training. Modules whose names match a glob of `skip` stay as they are.
    """
    recorders: list[_Recorder] = []

    def record(name: str, weight: Tensor, earlier: Product | None) -> Product:
        _check(name, weight, earlier, transposable=False)
        recorders.append(_Recorder(weight.detach(), earlier or F.linear))
        return recorders[-1]

    pruned = with_products(model, skip, record)
    _require_untied(pruned)
    if batches is not None:
        _measure(pruned, batches, recorders)
    for recorder in recorders:
        recorder.prune()
    for layer in pruned.modules():
        if isinstance(layer, Linear | MultiheadAttention) and isinstance(layer.products[0], _Recorder):
            layer.products = [SparseProduct(transposable=False)] * len(layer.products)
    return pruned


def prepare_sparse_training(model: nn.Module, *, skip: Collection[str] = ()) -> nn.Module:
    """Return a copy of an eager model whose linear layers choose a 2:4 mask on each call.

    The mask holds for the weight and its transpose. Weights stay dense and all get a gradient, so that a pruned
    one can return. Modules whose names match a glob of `skip` stay as they are.
    """

    def make(name: str, weight: Tensor, earlier: Product | None) -> Product:
        _check(name, weight, earlier, transposable=True)
        return SparseProduct(transposable=True)

    return with_products(model, skip, make)


@dataclass(frozen=True)
class SparseProduct:
    transposable: bool

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if isinstance(weight, torch.sparse.SparseSemiStructuredTensor):
            return F.linear(x, weight, bias)
        weight, dtype = self.masked(weight), compute_dtype(x)
        if torch.compiler.is_exporting() or not x.numel() or not has_sparse_kernel(weight, dtype):
            return F.linear(x, weight, bias)
        y: Tensor = _Multiply.apply(x.reshape(-1, x.shape[-1]).to(dtype), weight.to(dtype), self.transposable)
        return (y if bias is None else y + bias.to(dtype)).reshape(*x.shape[:-1], -1)

    def masked(self, weight: Tensor) -> Tensor:
        mask = two_of_four(weight.detach(), self.transposable)
        return weight - weight.detach().masked_fill(mask, 0) if self.transposable else weight.masked_fill(~mask, 0)


def has_sparse_kernel(weight: Tensor, dtype: torch.dtype) -> bool:
    fits = dtype in (torch.float16, torch.bfloat16) and not any(size % _KERNEL_MULTIPLE for size in weight.shape)
    return fits and weight.is_cuda and _has_cusparselt(weight.device)


@torch.library.custom_op("pt2e_quant::two_of_four", mutates_args=())
def two_of_four(scores: Tensor, transposable: bool) -> Tensor:
    """Return the 2:4 mask that keeps the largest sum of magnitudes."""
    masks = torch.tensor(_TILES if transposable else TWO_OF_FOUR, dtype=torch.bool, device=scores.device)
    (outputs, inputs), height = scores.shape, 4 if transposable else 1
    tiles = scores.reshape(outputs // height, height, inputs // 4, 4).transpose(1, 2).reshape(-1, 4 * height)
    with torch.autocast(scores.device.type, enabled=False):
        best = [(part.abs().float() @ masks.T.float()).argmax(1) for part in tiles.split(ELEMENTS_AT_ONCE)]
    return masks[torch.cat(best)].view(outputs // height, inputs // 4, height, 4).transpose(1, 2).reshape(scores.shape)


@two_of_four.register_fake
def _(scores: Tensor, transposable: bool) -> Tensor:
    return scores.new_empty(scores.shape, dtype=torch.bool)


class _Multiply(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, transposable: bool) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.transposable = transposable
        return _sparse_linear(x, weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        multiply = _sparse_linear if ctx.transposable else F.linear
        for_x = multiply(gradient, weight.T) if ctx.needs_input_grad[0] else None
        return for_x, gradient.T @ x if ctx.needs_input_grad[1] else None, None


def _sparse_linear(x: Tensor, weight: Tensor) -> Tensor:
    with torch.autocast(x.device.type, enabled=False):
        sparse = torch.sparse.to_sparse_semi_structured(weight.detach().contiguous())
        return F.linear(x.contiguous(), sparse).contiguous()


@constant_when_compiled
def _has_cusparselt(device: torch.device) -> bool:
    return torch.backends.cusparselt.is_available() and torch.cuda.get_device_capability(device) >= (8, 0)


class _Recorder:
    """Sums the squares of each input of a matrix."""

    def __init__(self, weight: Tensor, product: Product) -> None:
        self.weight, self.product = weight, product
        self.squares = weight.new_zeros(weight.shape[1], dtype=torch.float64)

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        self.squares += x.reshape(-1, x.shape[-1]).double().nan_to_num(0, 0, 0).square().sum(0)
        return self.product(x, weight, bias)

    def prune(self) -> None:
        if isinstance(self.product, SparseProduct):
            self.weight.copy_(self.product.masked(self.weight))
        # Among inputs that were always zero, or if there were no batches, magnitude decides.
        norms = (self.squares / self.squares.max().clamp(min=1e-300)).sqrt().float().clamp(min=1e-6)
        self.weight.masked_fill_(~two_of_four(self.weight.float() * norms, False), 0)


@torch.no_grad()
def _measure(model: nn.Module, batches: Iterable[Batch], recorders: list[_Recorder]) -> None:
    modes = {module: module.training for module in model.modules()}
    model.eval()
    feed(model, batches, "Measuring", lambda call: call.on(model))
    for module, training in modes.items():
        module.training = training
    for recorder in recorders:
        recorder.squares = ranks.mean(recorder.squares)


def _check(name: str, weight: Tensor, earlier: Product | None, *, transposable: bool) -> None:
    if not isinstance(earlier, SparseProduct | None):
        raise QuantizationError(f"'{name}' trains in fp8, and cannot also be sparse. Name it in `skip`.")
    for count, what in [(weight.shape[1], "inputs"), (weight.shape[0] * transposable, "outputs")]:
        if count % 4:
            raise QuantizationError(
                f"2:4 sparsity cannot hold '{name}': its {count} {what} are no multiple of 4. Name it in `skip`."
            )


def _require_untied(model: nn.Module) -> None:
    pruned = {id(m.weight): name for name, m in model.named_modules() if isinstance(m, Linear)}
    for name, module in model.named_modules():
        for weight in () if isinstance(module, Linear) else module.parameters(recurse=False):
            if id(weight) in pruned:
                raise QuantizationError(
                    f"'{pruned[id(weight)]}' shares its weight with '{name}', which would be pruned too. "
                    "Name it in `skip`, or untie the two."
                )
