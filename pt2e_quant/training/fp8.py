"""Training whose linear layers multiply in fp8, forwards and backwards."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pt2e_quant.base.errors import QuantizationError
from pt2e_quant.base.torch_internals import constant_when_compiled
from pt2e_quant.kernels import cuda
from pt2e_quant.kernels.cuda import cards
from pt2e_quant.kernels.cuda.packing import FP8_BLOCK
from pt2e_quant.numerics import affine, blocks
from pt2e_quant.numerics.affine import QParams
from pt2e_quant.numerics.blocks import Sizes
from pt2e_quant.numerics.formats import FORMATS
from pt2e_quant.training.linears import Product, compute_dtype, with_products

_FORMAT = FORMATS["fp8_e4m3"]
# The blocks of activations or gradients, and of weights. A product sums along the second axis.
_BLOCKS = {
    "tensor": ((-1, -1), (-1, -1)),
    "axis": ((1, -1), (1, -1)),
    "block": ((1, FP8_BLOCK), (FP8_BLOCK, FP8_BLOCK)),
}


def prepare_fp8_training(model: nn.Module, scaling: str = "axis", *, skip: Collection[str] = ()) -> nn.Module:
    """Return a copy of an eager model whose linear layers run their product and both of its gradients in fp8.

    `scaling` is "tensor", "axis" or "block". Modules whose names match a glob of `skip` stay as they are.
    """
    if scaling not in _BLOCKS:
        raise QuantizationError(f"There is no scaling {scaling!r}. Use one of: {', '.join(_BLOCKS)}.")

    def make(name: str, weight: Tensor, earlier: Product | None) -> Product:
        if not isinstance(earlier, Fp8Product | None):
            raise QuantizationError(f"'{name}' is sparse, and cannot also train in fp8. Name it in `skip`.")
        return Fp8Product(scaling)

    return with_products(model, skip, make)


@dataclass(frozen=True)
class Fp8Product:
    scaling: str

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if torch.compiler.is_exporting() or not x.numel():  # an exported model is for a quantizer to round
            return F.linear(x, weight, bias)
        y: Tensor = _Multiply.apply(x.reshape(-1, x.shape[-1]), weight, self.scaling, compute_dtype(x))
        return (y if bias is None else y + bias.to(y.dtype)).reshape(*x.shape[:-1], -1)


class _Multiply(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, scaling: str, dtype: torch.dtype) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.scaling = scaling
        return _product(x, weight, *_BLOCKS[scaling], dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (rows, tiles) = ctx.saved_tensors, _BLOCKS[ctx.scaling]
        for_x = _product(gradient, weight.T, rows, tiles, x.dtype) if ctx.needs_input_grad[0] else None
        for_weight = _product(gradient.T, x.T, rows, rows, weight.dtype) if ctx.needs_input_grad[1] else None
        return for_x, for_weight, None, None


def _product(a: Tensor, b: Tensor, a_block: Sizes, b_block: Sizes, dtype: torch.dtype) -> Tensor:
    """Return a × bᵀ. The same code rounds the factors on every device."""
    (a_codes, a_qparams), (b_codes, b_qparams) = _quantized(a, a_block), _quantized(b, b_block)
    if _has_kernels(a.is_cuda):
        operands = (a_codes, a_qparams.scale, None, b_codes, b_qparams.scale, None)
        return getattr(torch.ops, cuda.NAMESPACE).scaled_linear.default(*operands, dtype, *cuda.Epilogue())
    with torch.autocast(a.device.type, enabled=False):
        a = affine.dequantize(a_codes, a_qparams, _FORMAT, a_block)
        b = affine.dequantize(b_codes, b_qparams, _FORMAT, b_block)
        return (a @ b.T).to(dtype)


@constant_when_compiled  # torch.compile cannot trace an import
def _has_kernels(on_gpu: bool) -> bool:
    return (on_gpu or cards.interpreted()) and cuda.load() is not None


def _quantized(x: Tensor, block: Sizes) -> tuple[Tensor, QParams]:
    """A value that is not finite makes its scale so, and then the product, where a GradScaler can see it."""
    qparams = affine.choose_qparams(*blocks.extremes(x, block), _FORMAT, symmetric=True)
    return affine.quantize(x, qparams, _FORMAT, block), qparams
