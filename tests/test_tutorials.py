"""Runs each tutorial, and checks that what it prints bears its lesson out."""

import re
import runpy
import sys
from pathlib import Path

import pytest

from support import save_tiny_language_model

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


def test_language_model(run, tmp_path):
    answer = run(5, "--model", str(save_tiny_language_model(tmp_path))).splitlines()[-1].split()
    assert len(answer) > 100
    assert re.fullmatch(r"(an|example|why|is|the|sky|blue|[.?])+", "".join(answer))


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
    assert not re.search(r"offset: \S+ 0\.000", text)


def test_from_torchao(run):
    found = figures(run(9))
    assert len(found) == 4
    assert min(found.values()) > 90
