"""The x86 backend's recorded steps, against the same graph run op by op."""

import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import pt2e_quant as pq
from pt2e_quant.api import BACKENDS
from pt2e_quant.decoding.attention import CAUSAL_ATTENTION, CROSS_ATTENTION
from pt2e_quant.decoding.cache import KVCache, with_cache
from support import Net, op_counts, sqnr

VOCABULARY, WIDTH = 50, 64


def small_ops(m, x):
    x = F.layer_norm(x.sin() - x.cos() / 3, [WIDTH], 1 + m.factor)
    x = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1) + F.gelu(x) * F.gelu(x**3, approximate="tanh").tanh()
    x = torch.cat([-F.silu(x[..., 5:]), x[..., :5].relu()], -1) + x.bfloat16().sigmoid().sqrt().float()
    x = torch.stack(x.chunk(2, -1), -1).flatten(2) + x.unflatten(2, (4, -1)).transpose(2, 3).flatten(2)
    shares, chosen = F.linear(x.flatten(0, 1), m.router).softmax(-1).topk(2)
    shares /= shares.sum(-1, keepdim=True)
    rows = x.flatten(0, 1).repeat_interleave(2, 0) + m.shifts[chosen.flatten()]
    gate, factor = torch.bmm(m.up[chosen.flatten()], rows[..., None]).squeeze(2).chunk(2, -1)
    rows = torch.bmm(m.down[chosen.flatten()], (F.silu(gate) * factor)[..., None]).view(-1, 2, WIDTH)
    return (rows * shares[..., None]).sum(1).view(x.shape)


def odd_ops(m, x):
    total = torch.zeros_like(x)
    total[..., ::2] += x.cumsum(-1).sort().values[..., 1::2].erf()
    return torch.cond(x.sum() > 0, torch.sin, torch.cos, (total + x,))


def sizes_from_data(m, x):
    return x + x[x > 0].sum() / 100


def lowered(between, *, with_source=False, config="w8"):
    def forward(m, tokens, positions, kept, past, *source):
        x, bias = m.embedding(tokens) + (positions[..., None] * m.factor).sin(), None
        if source:
            keys = torch.arange(past.shape[0])
            bias = (keys - keys[past.shape[0] - tokens.shape[1] :, None])[None, None] * m.factor[:4, None, None]
        for layer in m.layers:
            bias = bias * 2 if source else None  # each feeds both attention and the next
            query, key, value = layer(x).unflatten(2, (3, 4, -1)).permute(2, 0, 3, 1, 4)
            x = x + between(m, CAUSAL_ATTENTION(query, key, value, 0.25, 0, bias).flatten(2))
            if source:
                _, key, value = layer(*source).unflatten(2, (3, 4, -1)).permute(2, 0, 3, 1, 4)
                x = x + CROSS_ATTENTION(query, key, value, 0.25).flatten(2)
        return m.head(x[:, kept])

    torch.manual_seed(0)
    model = Net(
        forward,
        embedding=nn.Embedding(VOCABULARY, WIDTH),
        layers=nn.ModuleList(nn.Linear(WIDTH, 3 * WIDTH) for _ in range(2)),
        head=nn.Linear(WIDTH, 4000),  # enough for several threads
        factor=torch.rand(WIDTH),
        shifts=torch.randn(4, WIDTH),
        router=nn.Parameter(torch.randn(4, WIDTH)),
        up=nn.Parameter(torch.randn(4, 2 * WIDTH, WIDTH) / 8),
        down=nn.Parameter(torch.randn(4, WIDTH, WIDTH) / 8),
    )
    both, first = {0: Dim.AUTO, 1: Dim.AUTO}, {0: Dim.AUTO}
    example = inputs(torch.zeros(2, 3, dtype=torch.int64), 4, [torch.randn(2, 6, WIDTH)] * with_source)
    example[2] = torch.tensor([0, 1])
    shapes = (both, both, first, first, both) if with_source else (both, both, first, None)
    return pq.quantize(model, tuple(example), config=config, dynamic_shapes=(shapes,))


def inputs(tokens, past, source):
    length = past + tokens.shape[1]
    positions = torch.arange(past, length).expand_as(tokens).contiguous()
    return [tokens, positions, torch.tensor([-1]), torch.empty(length) if source else torch.tensor(past), *source]


class Text:
    """Decodes random tokens twice: with the steps that it is given, and op by op."""

    def __init__(self, graph, batch=1, prompt=3, source=0):
        self.plain, self.caches = with_cache(graph), [KVCache(torch.float32) for _ in range(2)]
        self.batch, self.source = batch, [torch.randn(batch, source, WIDTH)] if source else []
        self.append(self.plain, torch.randint(VOCABULARY, (batch, prompt)))

    def append(self, steps, tokens):
        results = []
        for run, cache in zip((steps, self.plain), self.caches, strict=True):
            with torch.no_grad(), cache.appending(tokens, None):
                results += run(cache, *inputs(tokens, cache.length, self.source))
        return results

    def check(self, steps, count=3):
        pairs = [self.append(steps, torch.randint(VOCABULARY, (self.batch, 1))) for _ in range(count)]
        assert all(sqnr(*pair) > 60 for pair in pairs)  # a result outlasts the next steps

    def ops_of_a_step(self, steps):
        tokens, cache = torch.zeros(self.batch, 1, dtype=torch.int64), self.caches[0]
        given = inputs(tokens, cache.length, self.source)
        with cache.appending(tokens, None), torch.profiler.profile() as profile:
            steps(cache, *given)
        return {event.name.split("::")[-1] for event in profile.events() if event.cpu_parent is None}


steps_of = BACKENDS["x86"].decoder


@pytest.fixture(scope="module")
def graph():
    return lowered(small_ops)


@pytest.fixture(autouse=True)
def _several_threads():
    count = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(count)


def test_a_step_calls_no_op_from_python(graph):
    steps, texts = steps_of(graph), [Text(graph), Text(graph, batch=3), Text(graph, prompt=62)]  # the last cache grows
    for text in 2 * texts:
        text.check(steps)
    assert texts[1].ops_of_a_step(steps) <= {"copy_", "clone", "fill_", "resolve_conj", "resolve_neg"}


@pytest.mark.parametrize("between", [odd_ops, sizes_from_data])
def test_any_other_op_runs_in_python(between):
    graph = lowered(between)
    steps, text = steps_of(graph), Text(graph, batch=2)
    text.check(steps, 8)
    assert ("grouped_linear" in text.ops_of_a_step(steps)) == (between is sizes_from_data)


def test_a_bias_may_grow_and_sources_may_differ():
    graph = lowered(lambda m, x: x, with_source=True, config="w8a8-dynamic")
    steps, texts = steps_of(graph), [Text(graph, 2, prompt, source) for prompt, source in [(3, 5), (508, 20)]]
    for text in 2 * texts:
        text.check(steps)
    assert not {"int8_linear", "cached_attention"} & texts[0].ops_of_a_step(steps)


def test_threads_share_a_decoder(graph):
    steps, texts = steps_of(graph), [Text(graph) for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda text: text.check(steps, 10), texts))


def test_copies_outlive_the_original(graph):
    steps, text = steps_of(copy.deepcopy(graph)), Text(graph)
    text.check(steps)
    copies = [copy.deepcopy(steps), pickle.loads(pickle.dumps(steps))]
    del steps
    for each in copies:
        text.check(each)


def test_weights_may_move(graph):
    moving, text = pickle.loads(pickle.dumps(graph)), Text(graph)
    text.check(steps := steps_of(moving))
    moving.share_memory()
    text.check(steps)


def test_an_unknown_token_is_an_error_that_does_no_harm(graph):
    steps, text = steps_of(graph), Text(graph)
    for token in (-1, VOCABULARY):  # before a step is recorded, and after
        with pytest.raises(IndexError, match="has no row"):
            text.append(steps, torch.tensor([[token]]))
        text.check(steps)
    assert "grouped_linear" not in text.ops_of_a_step(steps)


def test_a_decoder_keeps_no_cache_alive(graph):
    steps, text = steps_of(graph), Text(graph)
    text.check(steps)
    keys = weakref.ref(text.caches[0].tensors[0])
    del text
    gc.collect()
    assert keys() is None


def test_a_block_as_gpt2_spells_it_is_two_kernels():
    def forward(m, x):
        y = torch.addmm(m.shift, m.norm(x).view(-1, WIDTH), m.up).view(*x.shape[:2], -1)
        y = 0.5 * y * (1.0 + torch.tanh((2 / torch.pi) ** 0.5 * (y + 0.044715 * torch.pow(y, 3.0))))
        return x + (y.view(-1, 96) @ m.down).view(x.shape)

    shapes = {"shift": (96,), "up": (WIDTH, 96), "down": (96, WIDTH)}
    weights = {name: nn.Parameter(torch.randn(shape) / 8) for name, shape in shapes.items()}
    model, x = Net(forward, norm=nn.LayerNorm(WIDTH), **weights), torch.randn(2, 5, WIDTH)
    result = pq.quantize(model, (x,), config="w8a8-dynamic")
    assert op_counts(result).keys() <= {"int8_linear", "contiguous"}
    assert sqnr(result(x), model(x)) > 35
