"""torch.compile and AOTInductor packages."""

import json
import os
import platform
import subprocess
from zipfile import ZipFile

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import pt2e_quant as pq
from pt2e_quant.lowering.x86.unread_tokens import drop_unread_tokens
from pt2e_quant.quantizers import X86Quantizer
from support import Net, batches, converted, mlp, name_of, op_counts, run_python, small_resnet, sqnr


def every_kernel():
    def forward(m, x):
        tokens = m.wide(m.up(F.avg_pool2d(m.patches(x), 2)).flatten(2).mT)
        heads = [layer(tokens).unflatten(-1, (2, 16)).transpose(1, 2) for layer in m.projections]
        mixed = m.narrow(F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))
        return m.resnet(x), m.lstm(m.dynamic(mixed))[0], m.tail(tokens @ mixed.mT @ tokens)

    linears = {name: nn.Linear(32, 32) for name in ("wide", "narrow", "dynamic", "tail")}
    projections = nn.ModuleList(nn.Linear(32, 32) for _ in range(3))
    return Net(
        forward,
        resnet=small_resnet(),
        patches=nn.Conv2d(3, 32, 8, 8),
        up=nn.ConvTranspose2d(32, 32, 2, 2),
        projections=projections,
        lstm=nn.LSTM(32, 8, batch_first=True),
        **linears,
    )


def test_a_package_runs_in_a_new_process_without_a_compiler_or_the_kernel_cache(tmp_path):
    data, shapes = batches(2, 3, 32, 32), {0: torch.export.Dim("batch", max=8)}
    quantizer = (
        X86Quantizer()
        .set_module_name("wide", "w8a16")
        .set_module_name("narrow", "w3a8-dynamic")
        .set_module_name("dynamic", "w8a8-dynamic")
    )
    lowered = pq.quantize(every_kernel(), data[0], data, config=quantizer, dynamic_shapes=((shapes,),), strict=True)
    assert {"attention", "int8_matmul", "recurrent", "grouped_linear", "int8_avg_pool"} <= op_counts(lowered).keys()
    pq.export_aoti(lowered, data[0][0][:1], tmp_path / "model.pt2")  # it remembers the batch and its bound
    x = torch.randn(3, 3, 32, 32).contiguous(memory_format=torch.channels_last)
    torch.save(x, tmp_path / "input")
    code = """
import sys, pytest, torch, pt2e_quant as pq
model, x = pq.load_aoti(sys.argv[1] + "/model.pt2"), torch.load(sys.argv[1] + "/input")
torch.save(model(x), sys.argv[1] + "/output")
for wrong in (x[:, :, 1:], x.double(), torch.cat([x] * 3)):
    with pytest.raises(pq.QuantizationError, match="exported for"):
        model(wrong)
"""
    bare = {
        "PATH": "",
        "CXX": "no-such-compiler",
        "PT2E_QUANT_CACHE": str(tmp_path / "cache"),
        "PT2E_QUANT_ISA": "portable",
    }
    run_python(code, tmp_path, env=os.environ | bare)
    assert sqnr(torch.load(tmp_path / "output"), lowered(x)) > 45
    assert not (tmp_path / "cache").exists()


def test_a_package_computes_only_the_tokens_that_are_read(tmp_path):
    def block(m, x, **masking):
        q, k, v = m.qkv(m.norm(x)).unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        x = x + m.out(F.scaled_dot_product_attention(q, k, v, **masking).transpose(1, 2).reshape(x.shape))
        return m.norm(x + m.down(F.silu(m.gate(x)) * m.up(x)))

    def forward(m, x, mask):
        pairs = mask[:, None, None] * mask[:, None, :, None] > -1
        first = block(m, x, attn_mask=pairs) * m.gain + x.mean(1, keepdim=True)
        last, causal, both = block(m, x + 1), block(m, x + 2, is_causal=True), block(m, x + 3)
        return first[:, 0], last.transpose(1, 2)[..., -1], causal[:, 2], both[:, 0] + both[:, 1], m.up(x)[..., 3]

    layers = {name: nn.Linear(32, 32) for name in ("out", "gate", "up", "down")}
    model = Net(forward, norm=nn.LayerNorm(32), qkv=nn.Linear(32, 96), gain=torch.randn(32), **layers)
    example, other = ((torch.randn(2, length, 32), torch.randn(2, length)) for length in (9, 13))
    shapes = [{1: torch.export.Dim("length", min=4, max=64)}] * 2
    lowered = pq.quantize(model, example, config="w8a8-dynamic", dynamic_shapes=(tuple(shapes),))
    pq.export_aoti(lowered, example, tmp_path / "model.pt2", dynamic_shapes=shapes)
    assert sqnr(pq.load_aoti(tmp_path / "model.pt2")(*other), lowered(*other)) > 45

    program = torch.export.export(lowered, example, dynamic_shapes=shapes)
    drop_unread_tokens(program.graph_module)
    queries = [str(node.meta["val"].shape[1]) for node in program.graph.nodes if name_of(node) == "attention"]
    assert [count == "1" for count in queries] == [True, True, False, False]


def test_a_lowered_model_compiles_as_one_graph():
    data = batches(2, 3, 32, 32)
    lowered = pq.quantize(small_resnet(), data[0], data)
    assert torch.equal(torch.compile(lowered, fullgraph=True)(*data[0]), lowered(*data[0]))


def test_a_converted_model_ships_too(tmp_path, monkeypatch):
    commands, run = [], subprocess.run
    monkeypatch.setattr(subprocess, "run", lambda command, *a, **k: commands.append(command) or run(command, *a, **k))
    model, data = nn.Sequential(mlp(32, 40, 40), mlp(40, 32, 32)), batches(4, 32)
    quantizer = X86Quantizer().set_module_name("0.2", "mxfp4").set_module_name("1.0", "w4a8-dynamic")  # in short groups
    reference = converted(model, data, quantizer.set_module_name("1.2", "fp8"))
    pq.export_aoti(reference, data[0], tmp_path / "model.pt2")
    assert sqnr(pq.load_aoti(tmp_path / "model.pt2")(*data[0]), reference(*data[0])) > 45
    if platform.machine() == "x86_64" and torch.backends.cpu.get_cpu_capability() != "DEFAULT":
        assert {word for command in commands for word in command if str(word).startswith("-march")} == {
            "-march=x86-64-v3"
        }

    with ZipFile(tmp_path / "model.pt2") as new, ZipFile(tmp_path / "released.pt2", "w") as old:
        for name in new.namelist():
            content = new.read(name)
            if name.endswith("metadata.json"):  # the first release recorded no devices
                content = json.dumps({k: v for k, v in json.loads(content).items() if k != "pt2e_quant_devices_v1"})
            old.writestr(name, content)
    for name in ("model.pt2", "released.pt2"):
        package = pq.load_aoti(tmp_path / name)
        assert sqnr(package(*data[0]), reference(*data[0])) > 45
        with pytest.raises(pq.QuantizationError, match="is on meta, but the package takes it on cpu"):
            package(data[0][0].to("meta"))


def test_a_damaged_package_is_refused(tmp_path):
    (tmp_path / "model.pt2").write_bytes(b"PK\x03\x04")
    with pytest.raises(pq.QuantizationError, match="not a whole AOTInductor package"):
        pq.load_aoti(tmp_path / "model.pt2")
