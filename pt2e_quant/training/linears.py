"""Copies of eager models whose linear layers compute their products in another way."""

import copy
import warnings
from collections.abc import Callable, Collection
from fnmatch import fnmatchcase
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pt2e_quant.base.errors import QuantizationError

Product = Callable[[Tensor, Tensor, Tensor | None], Tensor]  # takes what F.linear does
# Takes a matrix's name, the matrix, and the product that an earlier call has given it.
MakeProduct = Callable[[str, Tensor, Product | None], Product]

_FLOATS = (torch.float32, torch.float16, torch.bfloat16)


class Linear(nn.Linear):
    products: list[Product]

    def matrices(self) -> tuple[Tensor, ...]:
        return (self.weight,)

    def forward(self, input: Tensor) -> Tensor:
        return self.products[0](input, self.weight, self.bias)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, {self.products[0]}"


class MultiheadAttention(nn.MultiheadAttention):
    """torch's own computes all four projections inside one function, out of our reach."""

    products: list[Product]

    def matrices(self) -> tuple[Tensor, ...]:
        if self.in_proj_weight is None:
            return self.q_proj_weight, self.k_proj_weight, self.v_proj_weight
        return self.in_proj_weight.chunk(3)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        time_first = query.dim() == 3 and not self.batch_first
        biases = (None,) * 3 if self.in_proj_bias is None else self.in_proj_bias.chunk(3)
        projections = zip(self.products, (query, key, value), self.matrices(), biases, strict=True)
        query, key, value = (
            self._by_head(product(x, weight, bias), time_first) for product, x, weight, bias in projections
        )
        is_causal = is_causal and key_padding_mask is None and not need_weights  # otherwise attn_mask says it
        mask = None if attn_mask is None or is_causal else _additive(attn_mask, query.dtype)
        if mask is not None and mask.dim() == 3:
            mask = mask.reshape(*query.shape[:-1], -1)
        if key_padding_mask is not None:
            padding = _additive(key_padding_mask, query.dtype)[..., None, None, :]
            mask = padding if mask is None else mask + padding
        weights = None
        if need_weights:
            scores = query @ key.mT * self.head_dim**-0.5
            weights = F.dropout((scores if mask is None else scores + mask).softmax(-1), self.dropout, self.training)
            mixed, weights = weights @ value, weights.mean(-3) if average_attn_weights else weights
        else:
            mixed = F.scaled_dot_product_attention(query, key, value, mask, self.dropout * self.training, is_causal)
        mixed = mixed.transpose(-2, -3).flatten(-2)
        return self.out_proj(mixed.transpose(0, 1) if time_first else mixed), weights

    def _by_head(self, x: Tensor, time_first: bool) -> Tensor:
        return (x.transpose(0, 1) if time_first else x).unflatten(-1, (self.num_heads, -1)).transpose(-2, -3)


def with_products(model: nn.Module, skip: Collection[str], make: MakeProduct) -> nn.Module:
    """Return a copy in which each linear layer has a product of its own. `skip` has names or globs of modules."""
    if not isinstance(model, nn.Module):
        raise QuantizationError(f"Expected an eager torch.nn.Module, but got a {type(model).__name__}.")
    skipped = _skipped(model, [skip] if isinstance(skip, str) else skip)
    result, changed, unreachable = copy.deepcopy(model), False, []
    layers = [(n, m) for n, m in result.named_modules() if isinstance(m, nn.Linear | nn.MultiheadAttention)]
    for name, layer in layers:
        if name in skipped:
            continue
        if not _is_plain(layer):
            unreachable.append(name)
            skipped |= {f"{name}.out_proj".lstrip(".")}
            continue
        _give_products(layer, name or type(layer).__name__, make)
        # In inference, nn.TransformerEncoderLayer reads its layers' weights itself unless one has a hook.
        layer.register_forward_pre_hook(_no_change)
        changed = True
    if not changed:
        raise QuantizationError(
            "The model has no plain nn.Linear or nn.MultiheadAttention that is not skipped. Pass the eager model, "
            "before it is exported, and check `skip`."
        )
    if unreachable:
        warnings.warn(
            f"{', '.join(map(repr, unreachable))} are no plain nn.Linear or nn.MultiheadAttention, and stay as they "
            "are. Name them in `skip` to silence this.",
            stacklevel=3,
        )
    for module in result.modules():
        if isinstance(module, nn.TransformerEncoder):
            module.use_nested_tensor = False
    return result


def compute_dtype(x: Tensor) -> torch.dtype:
    """Return the dtype that F.linear would give."""
    device = x.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype


def _skipped(model: nn.Module, patterns: Collection[str]) -> set[str]:
    names, skipped = [name for name, _ in model.named_modules()], set()
    for pattern in patterns:
        found = {name for name in names if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")}
        if not found:
            raise QuantizationError(f"skip has {pattern!r}, which matches no module. Use a name from named_modules().")
        skipped |= found
    return skipped


def _is_plain(layer: nn.Module) -> bool:
    if isinstance(layer, nn.MultiheadAttention):
        has_extra_keys = layer.bias_k is not None or layer.add_zero_attn
        return type(layer) in (nn.MultiheadAttention, MultiheadAttention) and not has_extra_keys
    return type(layer) in (nn.Linear, nn.modules.linear.NonDynamicallyQuantizableLinear, Linear)


def _give_products(layer: Any, name: str, make: MakeProduct) -> None:
    for weight in layer.parameters(recurse=False):
        if hasattr(weight, "__tensor_flatten__") or weight.dtype not in _FLOATS:
            raise QuantizationError(
                f"'{name}' holds a {weight.dtype} {type(weight).__name__}, which cannot be trained this way. Start "
                "from a float32, float16 or bfloat16 model that is not yet sharded, or name the layer in `skip`."
            )
    layer.__class__ = Linear if isinstance(layer, nn.Linear) else MultiheadAttention
    earlier = zip(layer.matrices(), getattr(layer, "products", [None] * 3), strict=False)
    layer.products = [make(name, weight, product) for weight, product in earlier]


def _additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    if mask.is_floating_point():
        return mask.to(dtype)
    return torch.zeros_like(mask, dtype=dtype).masked_fill_(mask, -torch.inf)


def _no_change(*_: Any) -> None:
    pass
