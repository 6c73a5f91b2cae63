import errno
import hashlib
import json
import os
import resource
from collections import namedtuple
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn

import pt2e_quant as pq
from support import Net, batches, converted, mlp, prepared, run_python, sqnr, tensor_bytes
from test_model_kinds import KINDS, run


@pytest.mark.parametrize(
    "name",
    [
        "nested_branches",
        "containers",
        "kv_cache",
        "bfloat16",
        "stacked_bidirectional_lstm",
        "mask_of_minus_infinity",
        "transposed_convolutions",
    ],
)
def test_a_loaded_model_is_the_saved_one_bit_for_bit(name, tmp_path):
    build, inputs = KINDS[name]
    data = [inputs(step) for step in range(4)]
    saved = converted(build(), data)
    pq.save(saved, tmp_path / "model")
    loaded = pq.load(tmp_path / "model")
    assert str(pq.report(loaded)) == str(pq.report(saved))
    assert sqnr(run(pq.lower(loaded, "x86", strict=True), data), run(pq.lower(saved, "x86"), data)) == torch.inf
    assert sqnr(run(loaded, data), run(saved, data)) == torch.inf


@pytest.mark.parametrize(
    ("config", "bits"), [("w1", 1), ("w3a8-dynamic", 3), ("w4", 4), ("fp6", 6), ("fp8", 8), ("w8a16", 8)]
)
def test_weights_take_their_true_width(config, bits, tmp_path):
    model, data = mlp(512, 512, 512), batches(2, 512)
    saved = converted(model, data, config)
    pq.save(saved, tmp_path / "model")
    assert (tmp_path / "model").stat().st_size < tensor_bytes(model) * (bits + (1.3 if bits == 1 else 0.75)) / 32
    assert torch.equal(pq.load(tmp_path / "model")(*data[0]), saved(*data[0]))


def test_a_new_process_loads_it_without_the_source_and_with_its_dynamic_sizes(tmp_path):
    model = Net(lambda m, x: {"y": m.layer(x).reshape(x.shape[0] * 2, -1)}, layer=nn.Linear(8, 8))
    saved = converted(model, batches(4, 8), dynamic_shapes=(({0: torch.export.Dim("batch", max=9)},),))
    pq.save(saved, tmp_path / "model")
    torch.save((x := torch.randn(7, 8), saved(x)["y"]), tmp_path / "expected")
    code = """
import sys, pytest, torch, pt2e_quant as pq
model, (x, y) = pq.load(sys.argv[1] + "/model"), torch.load(sys.argv[1] + "/expected")
assert torch.equal(model(x)["y"], y)
torch.testing.assert_close(pq.lower(model, "x86")(x)["y"], y)
with pytest.raises(pq.QuantizationError, match="exported for"):
    model(torch.ones(10, 8))
"""
    run_python(code, tmp_path)


def test_version_1_opens():
    """The file holds relu(x @ W.T + b), saved as w4 with weights that 4 bits hold exactly."""
    weight, x = (torch.arange(64.0).view(2, 32) % 15 - 7) / 8, torch.linspace(-1, 1, 32)[None]
    loaded = pq.load(Path(__file__).with_name("saved") / "version_1.safetensors")
    torch.testing.assert_close(loaded(x), (x @ weight.T + torch.tensor([3.0, 1.0])).relu())


def test_version_2_opens():
    """The file holds two layers. The first is ternary, and the second is int8 with 2:4 sparsity."""
    ternary, x = (torch.arange(128.0).view(4, 32) % 3 - 1), torch.linspace(-1, 2, 32)[None]
    sparse = torch.tensor([[1.0, 0, -1, 0], [0, 0, 2, 2]])
    loaded = pq.load(Path(__file__).with_name("saved") / "version_2.safetensors")
    assert sqnr(loaded(x), x @ (ternary * ternary.abs().mean()).T @ sparse.T) > 100


@pytest.fixture
def file(tmp_path):
    pq.save(converted(mlp(), batches(2, 32), "w4"), tmp_path / "model")
    return tmp_path / "model"


def rewrite(file, change, version="1"):
    """Edit a file's description, and give it the checksum that docs/file-format.md describes."""
    with safetensors.safe_open(file, "pt") as opened:
        description, tensors = (
            json.loads(opened.metadata()["model"]),
            {name: opened.get_tensor(name).clone() for name in sorted(opened.keys())},
        )
    change(description)
    text = json.dumps(description)
    digest = hashlib.sha256(f"{version}\n{text}".encode())
    for name, tensor in tensors.items():
        digest.update(
            f"\n{name} {tensor.dtype} {list(tensor.shape)}\n".encode()
            + bytes(tensor.flatten().view(torch.uint8).tolist())
        )
    safetensors.torch.save_file(
        tensors, file, {"format": "pt2e_quant", "version": version, "model": text, "sha256": digest.hexdigest()}
    )


def node_of(description, kind):
    return next(node for node in description["graph"]["nodes"] if node["kind"] == kind)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda file: file.write_bytes(file.read_bytes()[:-9]), "truncated"),
        (lambda file: file.write_bytes(b""), "truncated"),
        (lambda file: file.write_bytes(b"\xff" * 64), "truncated"),
        (lambda file: file.write_bytes(file.read_bytes()[:-4] + b"abcd"), "checksum"),
        (lambda file: file.write_bytes(file.read_bytes().replace(b"aten.relu", b"aten.tanh")), "checksum"),
        (lambda file: safetensors.torch.save_file({"weight": torch.ones(1)}, file), "no model"),
        (lambda file: rewrite(file, lambda _: None, version="3"), "version 3.*Upgrade"),
        (lambda file: rewrite(file, lambda d: node_of(d, "call").update(op="builtins.print")), "not an allowed op"),
        (
            lambda file: rewrite(file, lambda d: node_of(d, "call").update(op="aten.from_file.default")),
            "not an allowed op",
        ),
        (
            lambda file: rewrite(file, lambda d: node_of(d, "call").update(kwargs={"a=print(),b": 1})),
            "not a valid name",
        ),
        (lambda file: rewrite(file, lambda d: node_of(d, "buffer").update(path='a"+print()+"')), "not a valid name"),
        (
            lambda file: rewrite(file, lambda d: [entry.update(shape=[2**20, 2**20]) for entry in d["tensors"]]),
            "altered",
        ),
    ],
)
def test_a_bad_file_is_refused(file, damage, message):
    damage(file)
    with pytest.raises(pq.QuantizationError, match=message):
        pq.load(file)


def test_a_failed_save_leaves_the_old_file(file):
    before, data = file.read_bytes(), batches(2, 32)
    with pytest.raises(pq.QuantizationError, match="still has observers"):
        pq.save(prepared(mlp(), data), file)
    assert file.read_bytes() == before
    assert list(file.parent.iterdir()) == [file]


def with_buffers(forward, **buffers):
    return converted(Net(lambda m, x: forward(m, m.layer(x)), layer=nn.Linear(32, 8), **buffers), batches(2, 32), "w8")


def test_unusual_tensors_and_numbers_come_back(tmp_path):
    buffers = {
        "zeros": torch.zeros(10**6, dtype=torch.int32),
        "empty": torch.zeros(0, 8),
        "transposed": torch.randn(8, 2).T,
        "strided": torch.randn(4, 3)[:1, 1],
        "conjugate": torch.randn(8, dtype=torch.complex64).conj(),
        "flags": torch.arange(8) % 2 == 0,
        "special": torch.tensor([[torch.nan, -0.0, torch.inf, 0.0]]),
    }

    def forward(m, y):
        index = y.argmax(-1)
        masked = y.masked_fill(m.flags, -torch.inf).clamp(max=torch.inf), y.masked_fill(m.flags, torch.nan)
        viewed = (m.transposed + y).T.view(-1)
        return (
            m.zeros[index],
            torch.cat([y, m.empty]),
            viewed,
            y * m.strided * m.conjugate,
            m.special[index * 0],
            masked,
        )

    saved, x = with_buffers(forward, **buffers), torch.randn(2, 32)
    pq.save(saved, tmp_path / "model")
    torch.testing.assert_close(pq.load(tmp_path / "model")(x), saved(x), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda m, y: y * m.wide, "complex128"),
        (lambda m, y: y.maximum(m.gaps.as_strided((8,), (1,))), "as_strided on 'gaps'"),
        (lambda m, y: {(1, 2): y}, "keys are strings or numbers"),
        (lambda m, y: namedtuple("Result", ["class"], rename=True)(y), "would not load"),
    ],
)
def test_what_would_not_load_is_not_written(forward, message, tmp_path):
    buffers = {"wide": torch.ones(8, dtype=torch.complex128), "gaps": torch.randn(16)[::2]}
    with pytest.raises(pq.QuantizationError, match=message):
        pq.save(with_buffers(forward, **buffers), tmp_path / "model")
    assert not list(tmp_path.iterdir())


def test_a_file_follows_the_umask_and_a_full_disk_names_it(file):
    model, before, limits = pq.load(file), file.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    umask = os.umask(0o027)
    try:
        pq.save(model, other := file.with_name("other"))
        resource.setrlimit(resource.RLIMIT_FSIZE, (20, limits[1]))
        for write in (lambda path: pq.save(model, path), pq.Recipe("w8a8").save):
            with pytest.raises(OSError, match="wanted.json") as raised:
                write(file.with_name("wanted.json"))
            assert raised.value.errno == errno.EFBIG
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        os.umask(umask)
    assert other.stat().st_mode & 0o777 == 0o640
    assert sorted(file.parent.iterdir()) == [file, other]
    assert file.read_bytes() == before
