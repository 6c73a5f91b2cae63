"""Causal attention as one op.

A graph that mixes its tokens only through this op is quantized without a KV cache, and is given one afterwards.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def visible(past: int, tokens: int, window: int, unpadded: Tensor | None, device: torch.device) -> Tensor | None:
    """Return which keys each new token sees, as [batch or 1, 1, tokens, keys], or None if `attend` needs no mask.

    A window of 0 has no limit. Padding sees itself, so that no row of the softmax is empty.
    """
    length = past + tokens
    if unpadded is None and not 0 < window < length and (past == 0 or tokens == 1):
        return None
    distance = torch.arange(past, length, device=device)[:, None] - torch.arange(length, device=device)
    seen = ((distance >= 0) & (distance < (window or length)))[None, None]
    return seen if unpadded is None else seen & (unpadded[:, None, None, :length] | (distance == 0))


def attend(query: Tensor, key: Tensor, value: Tensor, scale: float, mask: Tensor | None) -> Tensor:
    """Take [batch, heads, tokens, width], where several query heads may share a key, and put tokens before heads."""
    batch, heads, tokens, width = query.shape
    group = heads // key.shape[1]
    if tokens == 1:  # the heads that share a key pass for tokens, so that it is read once
        result = F.scaled_dot_product_attention(query.reshape(batch, -1, group, width), key, value, mask, scale=scale)
        return result.reshape(batch, 1, heads, -1).contiguous()
    if group > 1:  # with `enable_gqa`, a mask or float32 would rule out the fused kernels of a GPU
        key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)
    result = F.scaled_dot_product_attention(query, key, value, mask, is_causal=mask is None, scale=scale)
    return result.transpose(1, 2).contiguous()


def _causal_attention(query: Tensor, key: Tensor, value: Tensor, scale: float, window: int) -> Tensor:
    return attend(query, key, value, scale, visible(0, query.shape[2], window, None, query.device))


def _result(query: Tensor, key: Tensor, value: Tensor, scale: float, window: int) -> Tensor:
    return query.new_empty(query.shape[0], query.shape[2], query.shape[1], value.shape[3])


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:3])
    ctx.options = inputs[3:]


def _gradients(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    query, key, value = (tensor.detach().requires_grad_() for tensor in ctx.saved_tensors)
    with torch.enable_grad():
        result = _causal_attention(query, key, value, *ctx.options)
    return *torch.autograd.grad(result, (query, key, value), gradient), None, None


_op = torch.library.custom_op("pt2e_quant::causal_attention", _causal_attention, mutates_args=())
_op.register_fake(_result)
_op.register_autograd(_gradients, setup_context=_remember)  # recovery methods follow gradients

CAUSAL_ATTENTION = torch.ops.pt2e_quant.causal_attention.default
