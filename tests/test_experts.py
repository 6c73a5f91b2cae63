"""Stacks of experts, through every step on the CPU."""

import re
from zipfile import ZipFile

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import pt2e_quant as pq
from pt2e_quant.quantizers import X86Quantizer
from support import (
    MIXTURES,
    Net,
    converted,
    only_stacks,
    op_counts,
    prepared,
    sqnr,
    tensor_bytes,
    tiny_decoder,
    with_rounded_stacks,
)

ANY_LENGTH = [({1: torch.export.Dim.AUTO},)]
ANY_ROWS = [({0: torch.export.Dim.AUTO},)]


def mixture():
    def forward(m, x):
        x = m.before(x)
        shares, chosen = m.router(x).softmax(-1).topk(2)
        gate, up = torch.einsum("ti,tkoi->tko", x, m.up[chosen]).chunk(2, -1)
        return (torch.einsum("tki,tkio->tko", F.silu(gate) * up, m.down[chosen]) * shares[..., None]).sum(1)

    stacks = {"up": nn.Parameter(torch.randn(4, 64, 64) / 8), "down": nn.Parameter(torch.randn(4, 32, 24) / 6)}
    return Net(forward, before=nn.Linear(32, 64), router=nn.Linear(64, 4), **stacks)


def by_name(model, *measuring):
    return {layer.name: layer for layer in pq.report(model, *measuring).layers}


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.integers(1, 5), st.integers(1, 9), st.lists(st.integers(-1, 5), max_size=12), st.booleans())
def test_the_op_multiplies_each_row_by_its_own_matrix(count, outputs, numbers, traced):
    x, stack, experts = torch.randn(len(numbers), 7), torch.randn(count, outputs, 7), torch.tensor(numbers).long()
    expected = torch.zeros(len(x), outputs)
    for row, number in enumerate(numbers):
        if 0 <= number < count:
            expected[row] = stack[number] @ x[row]
    op, operands = torch.ops.pt2e_quant.expert_linear, (x, stack.flatten(0, 1), experts, count)
    if traced:
        op = torch.fx.experimental.proxy_tensor.make_fx(op.default, tracing_mode="fake")(*operands)
    torch.testing.assert_close(op(*operands), expected)


def test_no_matrix_is_copied_for_each_row():
    model = Net(lambda m, x, e: torch.bmm(m.stack[e], x[..., None]), stack=nn.Parameter(torch.randn(4, 256, 256)))
    inputs = torch.randn(512, 256), torch.randint(4, (512,))
    observed = prepared(model, [inputs], "w8")
    with torch.profiler.profile(profile_memory=True) as profile:
        observed(*inputs)
    assert 0 < max(event.cpu_memory_usage for event in profile.events()) < 8 * inputs[0].nbytes


SPELLINGS = {
    "columns": lambda w, x, e: torch.bmm(w[e], x.unsqueeze(-1)).squeeze(-1),
    "rows": lambda w, x, e: torch.bmm(x[:, None], w.mT[e]),
    "transposed afterwards": lambda w, x, e: x[:, None] @ w.index_select(0, e.abs()).transpose(1, 2),
    "with a bias": lambda w, x, e: torch.baddbmm(w[e, :, :1], w[e], x[..., None]),
    "several rows to an expert": lambda w, x, e: torch.stack([x, -x, x * x], 1) @ w[e].permute(0, 2, 1),
    "several experts to a row": lambda w, x, e: torch.einsum("ti,tkoi->okt", x, w[torch.stack([e, e // 2], 1)]),
    "one expert for all": lambda w, x, e: F.silu(x) @ w[e[:1]].mT,
    "numbers that change": lambda w, x, e: (w[(e := e.clone())], e.zero_())[0] @ x[..., None] + e[:, None, None],
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_spelling(name):
    model = Net(lambda m, x, e: SPELLINGS[name](m.stack, x, e), stack=nn.Parameter(torch.randn(3, 20, 32)))
    example, other = ((torch.randn(rows, 32), torch.randint(-2, 3, (rows,))) for rows in (5, 9))
    shapes = [({0: torch.export.Dim.AUTO},) * 2]
    assert sqnr(prepared(model, [example], "w8", shapes)(*other), model(*other)) > 120
    lowered = pq.quantize(model, example, config="w8", dynamic_shapes=shapes, strict=True)
    assert op_counts(lowered)["grouped_experts"] == 1
    assert sqnr(lowered(*other), model(*other)) > 40


@pytest.mark.parametrize(
    ("family", "experts", "dtype"),
    [
        ("mixtral", "batched_mm", torch.float32),
        ("mixtral", "grouped_mm", torch.bfloat16),
        ("qwen3_moe", "grouped_mm", torch.float32),
    ],
)
def test_transformers(family, experts, dtype):
    model, tokens = tiny_decoder(family, dtype, experts=experts, **MIXTURES[family]), torch.randint(99, (1, 11))
    reference = converted(model, [(tokens[:, :4].clone(),)], only_stacks(X86Quantizer), ANY_LENGTH)
    lowered, expected = pq.lower(reference, "x86"), with_rounded_stacks(model, family)(tokens)
    assert op_counts(reference)["expert_linear"] == op_counts(lowered)["grouped_experts"] == 2
    for result in (reference, lowered):
        assert sqnr(result(tokens), expected) > (90 if dtype == torch.float32 else 36)
    assert [name for name, layer in by_name(lowered).items() if not layer.reason] == [
        f"lm.model.layers.0.mlp.experts.{name}_proj" for name in ("gate_up", "down")
    ]


@pytest.mark.parametrize("config", ["w8a8", "w8a16", "w8a8-dynamic", "w4a8-dynamic", "w1", "fp8"])
def test_presets(config):
    model, data = mixture(), [(torch.randn(16, 32),)]
    reference = converted(model, data, config)
    lowered = pq.lower(reference, "x86", strict=True)
    assert sqnr(lowered(*data[0]), reference(*data[0])) > 45
    assert tensor_bytes(lowered) < tensor_bytes(model) / 2


def test_report():
    model, x = mixture(), torch.randn(16, 32)
    layers = by_name(pq.quantize(model, (x,), config="w8"), model, [x])
    assert (layers["up"].kernel, layers["up"].multiply_adds) == ("pt2e_quant_x86.grouped_experts", 16 * 2 * 64 * 64)
    assert layers["up"].bytes == 4 * 64 * (64 + 4)
    assert all(40 < layers[name].own_sqnr < 55 for name in ("up", "down"))


def test_a_router_stays_in_float_unless_it_is_selected():
    model, x = mixture(), torch.randn(16, 32)
    layers = by_name(pq.quantize(model, (x,), config="w4", strict=True))
    assert [name for name, layer in layers.items() if layer.reason] == ["router"]
    assert "chooses the experts" in layers["router"].reason
    selected = X86Quantizer("w4").set_module_name("router", "w8").set_module_name("down", None)
    for config in (selected, pq.Recipe(config="w4", layers={"router": "w8", "down": None})):
        layers = by_name(pq.quantize(model, (x,), config=config))
        assert [name for name, layer in layers.items() if layer.reason] == ["down"]
    with pytest.raises(pq.QuantizationError, match="'down'.*its config is None"):
        pq.quantize(model, (x,), config=selected, strict=True)


@pytest.mark.parametrize(
    ("algorithms", "remark"),
    [(["awq", "gptq"], "not rescaled by AWQ"), ("best", None), ("hqq", None)],
)
def test_methods_that_cannot_rescale_a_stack_say_so(algorithms, remark):
    model, data = mixture(), [(torch.randn(16, 32),) for _ in range(4)]
    fitted = pq.quantize(model, data[0], data, config="w4", algorithms=algorithms)
    report = pq.report(fitted, model, data)
    assert {layer.name for layer in report.layers if layer.remark} == ({"up", "down"} if remark else set())
    assert remark is None or re.search(remark, str(report))
    assert all(layer.own_sqnr > 18 for layer in report.layers if layer.op == "expert_linear")


def test_training_reaches_the_stacks():
    model, x = mixture(), torch.randn(16, 32)
    with torch.enable_grad():
        training = pq.prepare_qat_pt2e(torch.export.export(model, (x,)), X86Quantizer("w8"))
        for each in (training, model):
            each(x).square().sum().backward()
    assert sqnr(training.up.grad, model.up.grad) > 25
    assert sqnr(pq.convert_pt2e(training)(x), training.eval()(x)) > 80


def test_save_and_load(tmp_path):
    model, x = mixture(), torch.randn(16, 32)
    reference = converted(model, [(x,)], "w4", ANY_ROWS)
    pq.save(pq.lower(reference, "x86"), tmp_path / "model.safetensors")
    loaded = pq.load(tmp_path / "model.safetensors")
    assert torch.equal(loaded(x[:5]), reference(x[:5]))
    assert sqnr(pq.lower(loaded, "x86", strict=True)(x), reference(x)) > 90


def test_aotinductor(tmp_path):
    x = torch.randn(6, 32)
    lowered = pq.quantize(mixture(), (x,), config="w4")
    pq.export_aoti(lowered, (x,), tmp_path / "model.pt2")
    assert sqnr(pq.load_aoti(tmp_path / "model.pt2")(x), lowered(x)) > 80
    with ZipFile(tmp_path / "model.pt2") as package:  # these files list the ops that are not linked in
        assert not any(b"pt2e_quant_x86" in package.read(name) for name in package.namelist() if name.endswith(".json"))


def test_onnx(tmp_path):
    import onnxruntime

    x = torch.randn(6, 32)
    reference = converted(mixture(), [(x,)], "w8")
    pq.export_onnx(reference, (x,), tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    (y,) = session.run(None, {session.get_inputs()[0].name: x.numpy()})
    assert sqnr(torch.from_numpy(y), reference(x)) > 40


def test_executorch_runs_a_stack_in_float(tmp_path):
    from executorch.runtime import Runtime

    x = torch.randn(6, 32)
    reference = pq.quantize(mixture(), (x,), backend="xnnpack", config="w8a8-dynamic")
    assert "no kernel for a stack" in by_name(reference)["up"].reason
    pq.export_executorch(reference, (x,), tmp_path / "model.pte")
    program = Runtime.get().load_program(tmp_path / "model.pte")
    assert sqnr(program.load_method("forward").execute([x])[0], reference(x)) > 35
