"""Runs each tutorial, and checks that what it prints bears its lesson out."""

import math
import pickle
import re
import runpy
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import pt2e_quant as pq
from pt2e_quant import hf
from support import save_tiny_language_model, sqnr

TUTORIALS = Path(__file__).parents[1] / "tutorials"


@pytest.fixture
def run(monkeypatch, capsys):
    def run(number, *arguments):
        (path,) = TUTORIALS.glob(f"{number:02}_*.py")
        monkeypatch.syspath_prepend(TUTORIALS)
        monkeypatch.setattr(sys, "argv", [path.name, *arguments])
        runpy.run_path(str(path), run_name="__main__")
        return capsys.readouterr().out

    return run


def figures(text, unit="%"):
    return {name: float(number) for name, number in re.findall(rf"^([\w ]+): ([\d.]+){unit}", text, re.MULTILINE)}


def test_first_model(run):
    assert figures(text := run(1))["int8"] > figures(text)["float"] - 1 > 90
    assert "4 of 4 layers are quantized" in text


def test_executorch(run):
    assert figures(run(2))["ExecuTorch"] > 90


def test_aotinductor_from_python_and_cpp(run):
    *_, from_cpp, from_python = (text := run(3)).splitlines()
    assert figures(text)["package"] > 90
    assert from_cpp.split()[1:] == from_python.split()[1:] != []


def test_backend(run):
    text = run(4)
    assert text.count("mine.linear") == 2
    assert "needs a multiple of 8 inputs" in text


def test_the_tools_ask_the_backend_whose_ops_a_model_calls(tmp_path):
    tutorial = runpy.run_path(str(TUTORIALS / "04_backend.py"))
    model, data = tutorial["TwoTowers"]().eval(), list(torch.randn(4, 32, 16))
    lowered = pq.quantize(model, data[0], data, backend=tutorial["BACKEND"])
    plain = pq.profile(lowered, data[0], runs=1)
    assert {each.name: each.multiply_adds for each in plain.timings if each.multiply_adds} == {
        "left": 32 * 16 * 6,
        "right": 32 * 16 * 6,
        "head": 32 * 12,
    }
    assert math.isnan(plain.ceiling)
    assert "ceiling" not in str(plain)

    def swap_sigmoid(module):
        for node in module.graph.find_nodes(op="call_function", target=torch.ops.aten.sigmoid.default):
            node.target = torch.ops.aten.zeros_like.default

    with pytest.raises(pq.QuantizationError, match="namespace="):
        replace(tutorial["BACKEND"], ceiling=lambda: 7.0)
    backend = replace(tutorial["BACKEND"], namespace="mine", ceiling=lambda: 7.0, before_packaging=[swap_sigmoid])
    copy = pickle.loads(pickle.dumps(pq.quantize(model, data[0], data, backend=backend)))
    assert "ceiling is 7 GMAC/s" in str(pq.profile(copy, data[0], runs=1))
    program = torch.export.export(copy, (data[0],))
    pq.export_aoti(program, data[0], tmp_path / "model.pt2", check=False)
    assert not pq.load_aoti(tmp_path / "model.pt2")(data[0]).any()
    assert sqnr(program.module()(data[0]), model(data[0])) > 30


def test_language_model(run, tmp_path):
    """Each word of the answer is the one that the model, without a cache, puts after those before it."""
    folder, prompt = save_tiny_language_model(tmp_path, initializer_range=0.2, eos_token_id=1), "why is the sky blue ?"
    answer = run(5, prompt, "--model", str(folder)).splitlines()[-1]
    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
    tokens, start = tokenizer(f"{prompt} {answer}", return_tensors="pt").input_ids[0], len(prompt.split())
    expected = hf.quantize(model, config="w4a8-dynamic")(tokens[None]).logits[0, start - 1 : -1].argmax(-1)
    assert len(expected) > 100
    assert expected.bincount().max() < 0.7 * len(expected), "one word over and over would pass"
    assert (tokens[start:] == expected).float().mean() > 0.95


@pytest.mark.filterwarnings("ignore:.*slower than float")
def test_lost_accuracy(run):
    found = figures(text := run(6))
    assert found["plain rounding"] < found["float"] - 5
    assert min(found["with recovery"], found["tuned"]) > found["float"] - 1.5
    assert "The worst is layer 6." in text


def test_qat(run):
    found = figures(run(7))
    assert found["float"] - found["after QAT"] < (found["float"] - found["rounded"]) / 3


def test_affine_quantization(run):
    found = figures(text := run(8), " dB")
    assert found["per tensor"] < found["per row"] < found["per group"]
    assert found["int5"] < found["fp5_e2m2"]
    assert re.search(r"zero point: \S+ 0\.000", text)
    assert "offset: -0.370 0.021 0.413 1.000" in text  # seven equal steps from the lowest value to the highest


def test_from_torchao(run):
    found = figures(run(9))
    assert len(found) == 4
    assert min(found.values()) > 90
