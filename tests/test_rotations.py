"""Rotations change no float result, and spread outliers."""

import pytest
import torch
from torch import nn

import pt2e_quant as pq
from pt2e_quant.algorithms import Rotate
from support import Net, batches, op_counts, prepared, small_resnet, sqnr, tiny_decoder


def tokens():
    return [(torch.randint(99, (2, 12)),) for _ in range(2)]


def residual(between, width=32):
    def forward(m, x):
        x = m.first(x)
        return m.last(m.final(between(m, x + m.down(m.up(m.norm(x)).relu()))))

    layers = {name: nn.Linear(width, width) for name in ("first", "up", "down", "last")}
    norms = {"norm": nn.RMSNorm(width), "final": nn.RMSNorm(width)}
    for each in norms.values():
        each.weight.uniform_(0.5, 2)
    return Net(forward, **layers, **norms, shift=torch.randn(width)), batches(4, width, count=2)


MODELS = {
    "llama": lambda: (tiny_decoder("llama"), tokens()),
    "gemma": lambda: (tiny_decoder("gemma3_text"), tokens()),
    "convolutions": lambda: (small_resnet(), batches(2, 3, 16, 16, count=2)),
    "a layer norm": lambda: (nn.TransformerEncoderLayer(32, 2, 64, norm_first=True).eval(), batches(5, 2, 32, count=2)),
    "a plain stream": lambda: residual(lambda m, x: x),
    "a shifted stream": lambda: residual(lambda m, x: x + m.shift),
    "a stream through an activation": lambda: residual(lambda m, x: x.tanh()),
    "a norm that is used twice": lambda: residual(lambda m, x: m.norm(x)),
    "a stream whose channels move": lambda: residual(lambda m, x: x.flip(1)),
}


@pytest.mark.parametrize("name", MODELS)
def test_the_float_result_stays(name):
    model, data = MODELS[name]()
    rotated = pq.calibrate(prepared(model, data, "w8a8-dynamic"), data, algorithms=[Rotate(online=True)])
    assert sqnr(rotated(*data[0]), model(*data[0])) > 90


def test_a_stream_with_huge_channels_is_rotated_in_the_weights_alone():
    model, data = residual(lambda m, x: x, 256)
    model.first.bias[7] += 100
    plain, rotated = (pq.quantize(model, data[0], config="w8a8-dynamic", algorithms=each) for each in (None, "rotate"))
    assert sqnr(rotated(*data[1]), model(*data[1])) > sqnr(plain(*data[1]), model(*data[1])) + 2
    assert not {"matmul", "linear"} & set(op_counts(rotated))
