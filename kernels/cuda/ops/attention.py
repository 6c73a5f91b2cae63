"""Attention of one new token to a KV cache.

The kernel reads the cache's length and addresses from tensors, so one captured launch serves any cache. That hides
from torch what it writes to, and so this is a plain function, for no compiler to see.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from pt2e_quant.kernels.cuda import launching
from pt2e_quant.kernels.cuda.device.attention import attend_kernel, join_kernel

_MOST_SPLITS = 32
_BLOCK_BYTES = 16384  # of the keys, and of the values, that a program loads at once


def addresses_of(unpadded: Tensor, tensors: Sequence[Tensor]) -> list[int]:
    """Describe a cache: its [batch, capacity] bools, and each layer's contiguous keys and then values."""
    return [unpadded.shape[1], unpadded.data_ptr(), *(tensor.data_ptr() for tensor in tensors)]


def append_and_attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    position: Tensor,
    addresses: Tensor,
    layer: int,
    scale: float,
    window: int,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
) -> Tensor:
    """Take [batch, heads, 1, width], write the key and value at `position`, and return [batch, 1, heads, width].

    `addresses` holds `addresses_of` a cache that has room, and this batch, these heads and this dtype. With `cos`
    and `sin`, as [batch or 1, 1, 1, width], the query and the key first get their rotary embedding.
    """
    query, key, value = (each if each.stride(3) == 1 else each.contiguous() for each in (query, key, value))
    (batch, heads, _, key_width), value_width = key.shape, value.shape[3]
    angles = launching.contiguous(*(each if each is None else each.expand(batch, 1, 1, -1) for each in (cos, sin)))
    rows, group = batch * query.shape[1], query.shape[1] // heads
    block_group, block_key, block_value = (max(next_power_of_2(size), 16) for size in (group, key_width, value_width))
    # float32 is multiplied without tensor cores, from registers, which hold fewer keys.
    line_bytes = max(block_key, block_value) * (2 if query.element_size() == 2 else 8)
    out = query.new_empty(batch, 1, query.shape[1], value_width)
    with launching.running_on(query, key, value, position, addresses) as card:
        splits = min(cdiv(2 * card.multiprocessors, batch * heads), _MOST_SPLITS)
        parts = query.new_empty(rows, splits, value_width, dtype=torch.float32) if splits > 1 else out
        log_totals = query.new_empty(rows, splits, dtype=torch.float32)
        shared = {"VALUE_WIDTH": value_width, "BLOCK_VALUE": block_value, "SPLITS": splits}
        shared |= launching.overlap(query, card)
        attend_kernel[batch * heads, splits](
            *(query, key, value, *angles, parts, log_totals, position, addresses, layer),
            *(stride for each in (query, key, value) for stride in each.stride()[:2]),
            **shared,
            SCALE=scale * math.log2(math.e),
            WINDOW=window,
            HEADS=heads,
            GROUP=group,
            KEY_WIDTH=key_width,
            BLOCK_GROUP=block_group,
            BLOCK_KEY=block_key,
            BLOCK_TOKENS=min(max(_BLOCK_BYTES // line_bytes, 16), 64),
            num_warps=4,
            num_stages=3 if card.shared_bytes > 8 * _BLOCK_BYTES else 2,
        )
        if splits > 1:
            join_kernel[(rows,)](parts, log_totals, out, **shared, BLOCK_SPLITS=next_power_of_2(splits), num_warps=4)
    return out
