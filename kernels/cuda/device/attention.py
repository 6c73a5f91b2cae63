"""Attention of one new token to a KV cache, which is found through `addresses` when the kernel runs.

A program takes one key head, all the query heads that share it, and every SPLITS-th block of keys. With SPLITS above
1, a second kernel joins the programs' softmaxes in a fixed order, so results repeat bit for bit.
"""

import triton
import triton.language as tl

from pt2e_quant.kernels.cuda.device.overlap import wait_for_inputs


@triton.jit
def load_pointer(address, DTYPE: tl.constexpr):
    return tl.multiple_of(tl.load(address).to(tl.pointer_type(DTYPE)), 16)


@triton.jit
def load_rotated(lines, k, inside, cos, sin, WIDTH: tl.constexpr):
    x = tl.load(lines + k, inside, 0.0)
    if cos is not None:
        partners = tl.load(lines + (k + WIDTH // 2) % WIDTH, inside, 0.0).to(tl.float32)
        cosines, sines = (
            tl.load(cos + k, k < WIDTH, 0.0).to(tl.float32),
            tl.load(sin + k, k < WIDTH, 0.0).to(tl.float32),
        )
        x = (x.to(tl.float32) * cosines + tl.where(k < WIDTH // 2, -partners, partners) * sines).to(x.dtype)
    return x


@triton.jit(do_not_specialize=["layer"])
def attend_kernel(
    query, key, value, cos, sin, out, log_totals, position, addresses, layer,
    query_batch, query_head, key_batch, key_head, value_batch, value_head,
    SCALE: tl.constexpr, WINDOW: tl.constexpr, HEADS: tl.constexpr, GROUP: tl.constexpr,
    KEY_WIDTH: tl.constexpr, VALUE_WIDTH: tl.constexpr,
    BLOCK_GROUP: tl.constexpr, BLOCK_KEY: tl.constexpr, BLOCK_VALUE: tl.constexpr, BLOCK_TOKENS: tl.constexpr,
    SPLITS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    # SCALE includes log2(e). HEADS counts key heads.
    DTYPE: tl.constexpr = query.dtype.element_ty
    pair, split = tl.program_id(0).to(tl.int64), tl.program_id(1)
    batch, head = pair // HEADS, pair % HEADS
    g, k, v = tl.arange(0, BLOCK_GROUP)[:, None], tl.arange(0, BLOCK_KEY)[None, :], tl.arange(0, BLOCK_VALUE)[None, :]

    wait_for_inputs(OVERLAP)
    past, capacity = tl.load(position).to(tl.int32), tl.load(addresses)
    unpadded = load_pointer(addresses + 1, tl.int8) + batch * capacity
    keys = load_pointer(addresses + 2 + 2 * layer, DTYPE) + pair * capacity * KEY_WIDTH
    values = load_pointer(addresses + 3 + 2 * layer, DTYPE) + pair * capacity * VALUE_WIDTH
    if cos is not None:
        cos += batch * KEY_WIDTH
        sin += batch * KEY_WIDTH
    queries = query + batch * query_batch + (head * GROUP + g) * query_head
    q = load_rotated(queries, k, (g < GROUP) & (k < KEY_WIDTH), cos, sin, KEY_WIDTH)

    # The last program, which has the fewest blocks, starts from the new token, and appends it. None reads it back.
    is_last = split == SPLITS - 1
    new_key = load_rotated(key + batch * key_batch + head * key_head, k, is_last & (k < KEY_WIDTH), cos, sin, KEY_WIDTH)
    new_value = tl.load(value + batch * value_batch + head * value_head + v, is_last & (v < VALUE_WIDTH), 0.0)
    highest = tl.where(is_last, tl.sum(q.to(tl.float32) * new_key.to(tl.float32), 1) * SCALE, -1e30)
    total = tl.zeros((BLOCK_GROUP,), tl.float32) + is_last.to(tl.float32)
    result = tl.zeros((BLOCK_GROUP, BLOCK_VALUE), tl.float32) + new_value.to(tl.float32)

    first = tl.maximum(past + 1 - WINDOW, 0) if WINDOW > 0 else 0
    for start in range(first + split * BLOCK_TOKENS, past, SPLITS * BLOCK_TOKENS):
        t = start + tl.arange(0, BLOCK_TOKENS)
        filled = (t < past)[:, None]
        old_keys = tl.load(keys + t[:, None] * KEY_WIDTH + k, filled & (k < KEY_WIDTH), 0.0)
        old_values = tl.load(values + t[:, None] * VALUE_WIDTH + v, filled & (v < VALUE_WIDTH), 0.0)
        seen = tl.load(unpadded + t, t < past, 0)[None, :] != 0
        scores = tl.where(seen, tl.dot(q, tl.trans(old_keys), input_precision="ieee") * SCALE, -float("inf"))
        higher = tl.maximum(highest, tl.max(scores, 1))
        weights, fading = tl.exp2(scores - higher[:, None]), tl.exp2(highest - higher)
        result = tl.dot(weights.to(DTYPE), old_values, result * fading[:, None], input_precision="ieee")
        total, highest = total * fading + tl.sum(weights, 1), higher

    tl.store(keys + past * KEY_WIDTH + k, new_key, is_last & (k < KEY_WIDTH))
    tl.store(values + past * VALUE_WIDTH + v, new_value, is_last & (v < VALUE_WIDTH))
    total = tl.maximum(total, 1.0)[:, None]  # it is less only where no key was seen
    row = (pair * GROUP + g) * SPLITS + split
    tl.store(out + row * VALUE_WIDTH + v, (result / total).to(out.dtype.element_ty), (g < GROUP) & (v < VALUE_WIDTH))
    if SPLITS > 1:
        tl.store(log_totals + row, highest[:, None] + tl.log2(total), g < GROUP)


@triton.jit
def join_kernel(
    parts, log_totals, out,
    VALUE_WIDTH: tl.constexpr, BLOCK_VALUE: tl.constexpr, SPLITS: tl.constexpr, BLOCK_SPLITS: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    s, v = tl.arange(0, BLOCK_SPLITS), tl.arange(0, BLOCK_VALUE)
    wait_for_inputs(OVERLAP)
    logs = tl.load(log_totals + row * SPLITS + s, s < SPLITS, -float("inf"))
    inside = (s < SPLITS)[:, None] & (v < VALUE_WIDTH)[None, :]
    results = tl.load(parts + (row * SPLITS + s[:, None]) * VALUE_WIDTH + v[None, :], inside, 0.0)
    weights = tl.exp2(logs - tl.max(logs, 0))
    result = tl.sum(results * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(out + row * VALUE_WIDTH + v, result.to(out.dtype.element_ty), v < VALUE_WIDTH)
