"""What a release offered keeps working, and what it wrote keeps opening. add_release.py records both."""

import io

import pytest
import torch
import torch.nn.functional as F

import interface
import pt2e_quant as pq
from add_release import SAVED, STATE_DICTS, TOKENS, float_model, output, read, waves
from support import sqnr

SAME = 40  # dB, which leaves room for a value that another CPU rounds to the next code


def cases(kind):
    found = [(path, *case) for path in sorted(SAVED.glob(f"*/{kind}.pt.gz")) for case in read(path).items()]
    assert found
    rows = [pytest.param(name, *case, id=f"{path.parent.name} {name}") for path, name, case in found]
    return pytest.mark.parametrize(("name", "file", "expected"), rows)


def test_the_interface_has_only_grown():
    released = [line for path in SAVED.glob("*/interface.txt") for line in path.read_text("utf-8").splitlines()]
    assert len(released) > 500
    assert interface.broken(released, interface.listing()) == {}


@pytest.mark.parametrize(
    ("now", "is_kept"),
    [
        ("f(a, b=1, *, c='x')", True),
        ("f(a=None, b=1, d=2, *, e=3, c='x', **rest)", True),
        ("g(a, b=1, *, c='x')", False),
        ("f", False),
        ("f(z, b=1, *, c='x')", False),
        ("f(a, d=2, b=1, *, c='x')", False),
        ("f(a, /, b=1, *, c='x')", False),
        ("f(a, *, b=1, c='x')", False),
        ("f(a, b=2, *, c='x')", False),
        ("f(a, b, *, c='x')", False),
        ("f(a, b=1)", False),
        ("f(a, b=1, *, c='x', d)", False),
    ],
)
def test_only_additions_keep_a_signature(now, is_kept):
    assert (not interface.broken(["f(a, b=1, *, c='x')"], [now])) == is_kept


def test_only_additions_keep_an_op_or_a_flag():
    released = ["op a::b(Tensor x, int n) -> Tensor", "run --n: a value, by default 1"]
    assert not interface.broken(released, ["op a::b(Tensor x, int n, int m=0) -> Tensor", released[1], "run --m"])
    changed = ["op a::b(Tensor x, int n, int m) -> Tensor", "run --n: a value, by default 2"]
    assert interface.broken(released, changed) == dict(zip(released, changed, strict=True))


@cases("qtensors")
def test_a_qtensor(name, file, expected):
    loaded = torch.load(io.BytesIO(file), weights_only=True)
    assert isinstance(loaded, pq.QTensor)
    torch.testing.assert_close(loaded.dequantize(), expected, rtol=0, atol=0)
    if name.startswith("x86"):
        x = (waves(2, 64) * 2).round()  # few levels, so that quantizing them costs little
        assert sqnr(F.linear(x, loaded), x @ expected.T) > 25


@cases("state_dicts")
def test_a_state_dict(name, file, expected):
    model = STATE_DICTS[name](float_model(phase=1))
    assert sqnr(output(model), expected) < 15
    model.load_state_dict(torch.load(io.BytesIO(file), weights_only=True))
    assert sqnr(output(model), expected) > SAME


@cases("pickled_models")
def test_a_pickled_model(name, file, expected):
    assert sqnr(output(torch.load(io.BytesIO(file), weights_only=False)), expected) > SAME


@cases("own_files")
def test_a_file_from_save(name, file, expected, tmp_path):
    (tmp_path / "model").write_bytes(file)
    loaded = pq.load(tmp_path / "model")
    assert sqnr(loaded(TOKENS), expected) > SAME
    assert sqnr(pq.lower(loaded, "x86")(TOKENS), expected) > SAME


@cases("exported_programs")
def test_an_exported_program(name, file, expected):
    assert sqnr(torch.export.load(io.BytesIO(file)).module()(TOKENS), expected) > SAME
