"""Mixed widths under a mean number of bits."""

import pytest
from torch import nn

import pt2e_quant as pq
from support import Net, batches, mlp, sqnr

GAINS = {"loud": 16, "usual": 1, "faint": 1 / 16}


def branches():
    def forward(m, x):
        return sum(gain * getattr(m, name)(x) for name, gain in GAINS.items())

    return Net(forward, **{name: nn.Linear(64, 64) for name in GAINS})


def widths(model):
    return {layer.name: int(layer.weights[3]) for layer in pq.report(model).layers}


@pytest.mark.parametrize("config", ["w4a8-dynamic", "lut4a8-dynamic", "w4"])
def test_bits_go_where_the_outputs_need_them(config, tmp_path):
    model, data = branches(), batches(16, 64)
    pq.allocate_bits(model, data[0], iter(data[1:]), bits=4, config=config).save(tmp_path / "recipe")
    mixed, even = (pq.quantize(model, data[0], config=each) for each in (pq.Recipe.load(tmp_path / "recipe"), config))
    found = widths(mixed)
    assert found["loud"] > found["usual"] >= found["faint"]
    assert 11 <= sum(found.values()) <= 12
    assert sqnr(mixed(*data[0]), model(*data[0])) > sqnr(even(*data[0]), model(*data[0])) + 6


def test_the_ends_of_the_range():
    model, data = branches(), batches(16, 64, count=2)
    for bits in (2, 8):
        assert pq.allocate_bits(model, data[0], data, bits=bits).layers == dict.fromkeys(GAINS, f"w{bits}a8-dynamic")


def test_a_layer_that_no_gradient_reaches_keeps_four_bits():
    model = Net(lambda m, x: (m.a(x), m.b(x).argmax(1)), a=nn.Linear(32, 32), b=nn.Linear(32, 32))
    data = batches(4, 32, count=2)
    assert pq.allocate_bits(model, data[0], data, bits=3).layers == {"a": "w2a8-dynamic"}
    with pytest.raises(pq.QuantizationError, match="No gradient reaches 'b'"):
        pq.allocate_bits(model, data[0], data, bits=2.5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bits": 1.5}, "from 2 to 8"),
        ({"bits": "3"}, "from 2 to 8"),
        ({"bits": 3, "backend": "xnnpack"}, "from 4 to 8"),
        ({"bits": 4, "config": "w8a8"}, "preset of 4 bits"),
        ({"bits": 4, "calibration": None}, "needs calibration data"),
        ({"bits": 4, "model": nn.Conv1d(2, 2, 3)}, "no matrix of 4 bits"),
    ],
)
def test_what_cannot_be_allocated_is_refused(options, message):
    data = batches(2, 32, count=1)
    with pytest.raises(pq.QuantizationError, match=message):
        pq.allocate_bits(**{"model": mlp(), "example_args": data[0], "calibration": data} | options)
