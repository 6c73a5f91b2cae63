"""Attention to a KV cache, in the x86 kernel and in plain torch, against float64."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import pt2e_quant as pq
from pt2e_quant.decoding.cache import KVCache, PlainAttention
from pt2e_quant.lowering.x86.cache import CachedAttention
from support import sqnr

DECIBELS = {torch.float32: 100, torch.float16: 58, torch.int8: 33}
KINDS = [(CachedAttention, dtype) for dtype in DECIBELS] + [(PlainAttention, torch.float16)]


@pytest.fixture(autouse=True)
def _restore_threads():
    count = torch.get_num_threads()
    yield
    torch.set_num_threads(count)


def reference(query, key, value, seen, bias=None, softcap=0.0, sinks=None):
    key, value = (each.double().repeat_interleave(query.shape[1] // key.shape[1], 1) for each in (key, value))
    scores = query.double() @ key.mT * query.shape[3] ** -0.5
    scores = (scores / softcap).tanh() * softcap if softcap else scores
    weights = (scores if bias is None else scores + bias).exp() * seen
    total = weights.sum(3, keepdim=True) + (0 if sinks is None else sinks.exp()[:, None, None])
    return (weights / total @ value).transpose(1, 2).float()


def turned(x, angles):
    half = angles.shape[3]
    pairs = torch.complex(x[..., :half], x[..., half : 2 * half]) * torch.polar(torch.ones_like(angles), angles)
    return torch.cat([pairs.real, pairs.imag, x[..., 2 * half :]], 3)


def heads_of(batch, tokens, *shapes):
    """Return slices of one tensor, as a merged linear layer gives them."""
    parts = torch.randn(batch, tokens, sum(heads * width for heads, width in shapes))
    parts = parts.split([heads * width for heads, width in shapes], 2)
    return [part.unflatten(2, shape).transpose(1, 2) for part, shape in zip(parts, shapes, strict=True)]


@settings(max_examples=60)
@given(
    kind=st.sampled_from(KINDS),
    heads=st.tuples(st.integers(1, 3), st.sampled_from([1, 3, 14])),
    widths=st.sampled_from([(64, 64), (6, 3), (24, 80)]),
    counts=st.lists(st.sampled_from([1, 1, 2, 15, 47, 255]), min_size=1, max_size=4),
    batch=st.integers(1, 2),
    window=st.sampled_from([0, 0, 3, 260]),
    extras=st.sets(st.sampled_from(["padding", "bias", "softcap", "sinks", "beams", "crop"])),
    rotated=st.sampled_from([0, 4, None]),
    threads=st.integers(1, 3),
)
def test_causal_attention(kind, heads, widths, counts, batch, window, extras, rotated, threads):
    torch.manual_seed(sum(counts)), torch.set_num_threads(threads)
    attention, cache, length = kind[0](1), KVCache(kind[1]), sum(counts) + 1
    shapes = (heads[0] * heads[1], widths[0]), (heads[0], widths[0]), (heads[0], widths[1])
    whole = heads_of(batch, length, *shapes)
    angles = torch.randn(1, 1, length, (widths[0] if rotated is None else rotated) // 2)
    unpadded = torch.rand(batch, length) > 0.3 * ("padding" in extras)
    softcap, sinks = 2.0 * ("softcap" in extras), torch.randn(shapes[0][0]) if "sinks" in extras else None
    for count in [*counts, 1]:
        new, end = slice(cache.length, cache.length + count), cache.length + count
        bias = torch.randn(1, shapes[0][0], count, end) if "bias" in extras else None
        turns = [each[:, :, new].repeat(1, 1, 1, 2) if rotated != 0 else None for each in (angles.cos(), angles.sin())]
        options = widths[0] ** -0.5, window, bias, softcap, sinks, *turns
        for factor in [torch.nan, 1] if "crop" in extras and kind[0] is CachedAttention else [1]:
            cache.length = new.start
            with cache.appending(torch.empty(batch, count), unpadded[:, :end] if "padding" in extras else None):
                attention.load(cache)
                result = attention.attend(
                    0, *(each[:, :, new] * factor if factor != 1 else each[:, :, new] for each in whole), *options
                )
        distance = torch.arange(end)[new, None] - torch.arange(end)
        seen = (distance >= 0) & (distance < (window or end)) & unpadded[:, None, None, :end]
        query, key = (turned(each, angles) for each in whole[:2])
        expected = reference(query[:, :, new], key[:, :, :end], whole[2][:, :, :end], seen, bias, softcap, sinks)
        assert result.isfinite().all()
        assert not (kept := unpadded[:, new]).any() or sqnr(result[kept], expected[kept]) > DECIBELS[kind[1]]
        if "beams" in extras:
            chosen = torch.randint(batch, (batch := 3 - batch,))
            cache.select(chosen)
            whole, unpadded = [each[chosen] for each in whole], unpadded[chosen]


@pytest.mark.parametrize(("attender", "dtype"), KINDS)
def test_cross_attention_follows_its_beams(attender, dtype):
    source, attention, cache = torch.tensor([0, 0, 1]), attender(1), KVCache(dtype)
    key, value = (each[source] for each in heads_of(2, 300, (1, 20), (1, 8)))
    cache.source_unpadded = unpadded = (torch.arange(300) < torch.tensor([[300], [7]]))[source]
    for count, chosen in ((20, [1, 0, 2]), (1, [2, 2, 0]), (1, [1]), (1, [0])):
        [query], bias = heads_of(len(key), count, (2, 20)), torch.randn(len(key), 2, count, 300)
        with cache.appending(torch.empty(len(key), count), None):
            attention.load(cache)
            if not cache.length:
                cache.note_sources([source])
                attention.keep_source(0, key, value)
            result = attention.attend_to_source(0, query, 20**-0.5, bias)
        assert sqnr(result, reference(query, key, value, unpadded[:, None, None], bias)) > DECIBELS[dtype]
        before = cache.source_tensors
        cache.select(torch.tensor(chosen))
        assert (cache.source_tensors is before) == (chosen in ([1, 0, 2], [0]))
        key, value, unpadded = key[chosen], value[chosen], unpadded[chosen]


def attended(attender, dtype, query, key, value):
    attention, cache = attender(1), KVCache(dtype)
    with cache.appending(query[:, 0], None):
        attention.load(cache)
        return attention.attend(0, query, key, value, query.shape[3] ** -0.5, 0, None, 0.0, None, None, None)


@pytest.mark.parametrize("dtype", DECIBELS)
def test_the_kernel_has_the_range_of_float32_and_keeps_nan(dtype):
    query, key, value = torch.ones(3, 1, 1, 300, 128)  # equal values and weights make the largest sums
    value[:, :, 1] = 0
    result = attended(CachedAttention, dtype, query * 1e-20, key * 1e20, value * 1e25)
    assert sqnr(result / 1e25, reference(query, key, value, torch.ones(300, 300).tril())) > 60
    for spoiled in (key, value):
        spoiled[0, 0, 5, 0] = torch.inf
        assert not attended(CachedAttention, dtype, query, key, value)[0, 5:, 0, 0].isfinite().any()
        spoiled[0, 0, 5, 0] = 1


def test_plain_torch_refuses_what_it_cannot_keep():
    ones = torch.ones(1, 1, 2, 4)
    for dtype, message in ((torch.float16, "too large"), (torch.int8, "needs .* x86"), (torch.int32, "cannot be")):
        with pytest.raises(pq.QuantizationError, match=message):
            attended(PlainAttention, dtype, ones, ones * 1e5, ones)


def test_a_huge_channel_of_the_keys_spares_the_others_in_int8():
    query, key, value = torch.randn(3, 1, 1, 200, 64)
    key[..., 3] += 60
    query[..., 3] = 0
    expected = reference(query, key, value, torch.ones(200, 200).tril())
    step = key.abs().amax(3, keepdim=True) / 127
    plainly_rounded = reference(query, (key / step).round() * step, value, torch.ones(200, 200).tril())
    assert (
        sqnr(attended(CachedAttention, torch.int8, query, key, value), expected) > sqnr(plainly_rounded, expected) + 10
    )
