"""The pt2e-quant command."""

import io
import json
import signal
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest
import safetensors.torch
import timm
import torch
import transformers
from PIL import Image
from torch import nn

import pt2e_quant as pq
from pt2e_quant import hf
from pt2e_quant.cli import main
from pt2e_quant.export.table import EXPORTERS, Exporter
from pt2e_quant.reporting import stopwatch
from support import op_counts, save_tiny_language_model, small_resnet, sqnr

TUTORIALS = Path(__file__).parents[1] / "tutorials"


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Runs a command in a folder that holds a saved program, and tensors for it."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(stopwatch, "latencies", partial(stopwatch.latencies, seconds=1e-3, pause=0))
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(8 * 14 * 14, 4)).eval()
    torch.export.save(torch.export.export(model, (torch.randn(2, 3, 16, 16),)), "model.pt2")
    np.savez("inputs.npz", torch.randn(9, 3, 16, 16).numpy())

    def run(line):
        monkeypatch.setattr(sys, "argv", ["pt2e-quant", *line.split()])
        with pytest.raises(SystemExit) as exit:
            main.main()
        printed = capsys.readouterr()
        data = json.loads(printed.out) if "--json" in line and not exit.value.code else None
        return SimpleNamespace(code=exit.value.code or 0, out=printed.out, err=printed.err, data=data)

    handler = signal.getsignal(signal.SIGTERM)
    yield run
    signal.signal(signal.SIGTERM, handler)


def quantized_with(cli, calibration, model="model.pt2"):
    result = cli(f"quantize {model} --calibration {calibration} -o out.safetensors")
    assert result.code == 0, result.err
    return {name: tensor.tolist() for name, tensor in pq.load("out.safetensors").state_dict().items()}, pq.load(
        "out.safetensors"
    ).code


@pytest.mark.parametrize("suffix", ["pt2", "pte", "onnx", "safetensors"])
def test_each_kind_of_file_is_written_run_and_compared(cli, suffix):
    result = cli(f"quantize model.pt2 --calibration inputs.npz -o out.{suffix} --json")
    assert result.code == 0, result.err
    assert result.data["quantized"]["bytes"] == Path(f"out.{suffix}").stat().st_size
    assert 25 < result.data["quantized"]["sqnr"] < 60
    assert result.data["layers_in_float"] == {}
    assert {path.name for path in Path().iterdir()} == {"model.pt2", "inputs.npz", f"out.{suffix}"}


def test_a_file_that_does_not_run_is_written_only_without_its_check(cli, monkeypatch):
    monkeypatch.setattr("onnxruntime.InferenceSession", None)
    torch.export.save(torch.export.export(nn.Linear(32, 8), (torch.randn(2, 32),)), "model.pt2")
    line = "quantize model.pt2 --config w8 -o out.onnx"
    assert "--no-check" in cli(line).err
    assert not Path("out.onnx").exists()
    assert cli(f"{line} --no-check --json").data["quantized"] == {"bytes": Path("out.onnx").stat().st_size}


def test_tensors_give_the_same_model_however_they_are_stored(cli):
    samples = torch.from_numpy(np.load("inputs.npz")["arr_0"])
    np.savez("doubles.npz", anything=samples.double().numpy())
    safetensors.torch.save_file({"input": samples}, "named.safetensors")
    torch.save(samples, "plain.PT")
    expected = quantized_with(cli, "inputs.npz")
    for name in ("doubles.npz", "named.safetensors", "plain.PT"):
        assert quantized_with(cli, name) == expected


def test_inputs_are_matched_by_name(cli):
    class Pair(nn.Linear):
        def forward(self, b, *, a):
            return super().forward(b) + a

    model, b, a = Pair(8, 4).eval(), torch.randn(12, 8), torch.randn(12, 4)
    torch.export.save(torch.export.export(model, (b[:3].clone(),), {"a": a[:3].clone()}), "pair.pt2")
    torch.save([{"a": a, "b": b, "labels": a}], "batches.pt")
    quantized_with(cli, "batches.pt", "pair.pt2")
    assert sqnr(pq.load("out.safetensors")(b[:3], a=a[:3]), model(b[:3], a=a[:3])) > 30
    np.savez("wrong.npz", x=b, y=a)
    assert "['b', 'a']" in cli("quantize pair.pt2 --calibration wrong.npz -o out.onnx").err


def test_pictures_as_people_keep_them_give_the_same_model_as_clean_ones(cli):
    colours = Image.fromarray(np.random.default_rng(0).integers(256, size=(24, 40, 3), dtype=np.uint8))
    grey, turned = colours.convert("L"), Image.Exif()
    turned[0x0112] = 6
    for folder in ("clean", "kept/nested/deeper"):
        Path(folder).mkdir(parents=True)
    colours.save("kept/a.JPG")
    grey.save("kept/nested/b.png")
    Image.fromarray(np.array(grey).astype(np.uint16) * 257).save("kept/nested/deeper/c.png")
    colours.convert("CMYK").save("kept/d.tiff")
    colours.convert("RGBA").save("kept/e.png")
    colours.rotate(90, expand=True).save("kept/f.png", exif=turned)
    for index, picture in enumerate([Image.open("kept/a.JPG"), grey, grey, colours, colours, colours]):
        picture.convert("RGB").save(f"clean/{index}.png")
    for stray in ("notes.txt", ".DS_Store", "._a.JPG", "broken.png"):
        Path("kept", stray).write_bytes(b"\x00\x01")
    assert quantized_with(cli, "kept") == quantized_with(cli, "clean")
    notes = cli("report model.pt2 --calibration kept").err
    assert notes.count("Skipping") == 1
    assert "broken.png" in notes
    assert "--mean" in notes


def test_a_transformers_model_on_text_with_any_line_ends(cli):
    save_tiny_language_model("tiny")
    Path("clean.txt").write_bytes(b"why is the sky blue ?\nan example .\n")
    Path("windows.txt").write_bytes(b"\xef\xbb\xbfwhy is the sky blue ?\r\n\r\n \r\nan example .")
    assert quantized_with(cli, "windows.txt", "hf:tiny") == quantized_with(cli, "clean.txt", "hf:tiny")
    assert pq.load("out.safetensors")(*torch.ones(2, 1, 7, dtype=torch.long)).shape == (1, 7, 11)


def test_an_onnx_file_has_a_dynamic_batch_the_models_names_and_its_data(cli, monkeypatch):
    monkeypatch.setattr("pt2e_quant.export.onnx_blocks._LARGEST_FILE", 0)
    save_tiny_language_model("tiny")
    result = cli("quantize hf:tiny --config w8a8-dynamic -o out.onnx --json")
    assert result.code == 0, result.err
    assert result.data["quantized"]["bytes"] == sum(Path(name).stat().st_size for name in ("out.onnx", "out.onnx.data"))
    assert b"MatMulInteger" in Path("out.onnx").read_bytes()
    inputs = {"input_ids": torch.randint(11, (3, 5)), "attention_mask": torch.ones(3, 5, dtype=torch.long)}
    (logits,) = onnxruntime.InferenceSession("out.onnx").run(["logits"], {k: v.numpy() for k, v in inputs.items()})
    assert sqnr(torch.from_numpy(logits), transformers.LlamaForCausalLM.from_pretrained("tiny")(**inputs).logits) > 25


def test_a_model_with_code_of_its_own_is_refused(cli):
    Path("remote").mkdir()
    Path("remote/config.json").write_text('{"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}')
    Path("remote/own.py").write_text("open('ran', 'w')")
    assert cli("report hf:remote --config w8").code == 1
    assert not Path("ran").exists()


def test_a_timm_model(cli):
    timm.models.save_for_hf(timm.create_model("test_resnet"), "tiny", safe_serialization=True)
    Path("photos").mkdir()
    Image.radial_gradient("L").save("photos/one.png")
    result = cli("report timm:local-dir:tiny --calibration photos --json")
    assert result.data["integer_share"] == 1
    assert result.data["sqnr"] > 20


def test_report_and_bench_follow_a_recipe(cli):
    pq.Recipe("w8a8", {"3": None}).save("recipe.json")
    options = "model.pt2 --calibration inputs.npz --recipe recipe.json --algorithms clip,bias_correction --json"
    layers = cli(f"report {options} --html page.html").data["layers"]
    assert [layer["reason"] for layer in layers] == [None, "its config is None"]
    assert "<svg" in Path("page.html").read_text()
    assert {"int8_conv", "linear"} <= {layer["op"] for layer in cli(f"bench {options}").data["layers"]}


def test_a_saved_model_is_reported(cli):
    pq.save(pq.quantize(small_resnet(), x := torch.randn(1, 3, 32, 32), [x], backend="xnnpack"), "own.safetensors")
    assert "6 of 6 layers are quantized" in cli("report own.safetensors").out


def test_the_tutorials_backend_is_named_by_its_file_or_its_module(cli, monkeypatch):
    monkeypatch.syspath_prepend(TUTORIALS)
    job = "model.pt2 --calibration inputs.npz --json --backend"
    written = cli(f"quantize {job} {TUTORIALS / '04_backend.py'}:BACKEND -o out.pt2")
    assert written.code == 0, written.err
    timed = cli(f"bench {job} 04_backend:BACKEND").data
    assert [layer["op"] for layer in timed["layers"] if layer["multiply_adds"]] == ["conv2d", "linear"]
    assert 25 < timed["quantized"]["sqnr"] == pytest.approx(written.data["quantized"]["sqnr"], abs=0.1)
    assert "mine.linear" in cli(f"report {job} 04_backend:BACKEND").out
    assert "Use one of BACKEND" in cli(f"report {job} 04_backend:backend").err


def test_an_exporter_needs_only_its_entry_in_the_table(cli, monkeypatch):
    def write(model, example_args, path, **_):
        torch.save(model, path)

    exporter = Exporter(write, lambda path, device: torch.load(path, weights_only=False).forward, takes_lowered=True)
    monkeypatch.setitem(EXPORTERS, ".pickle", exporter)
    assert 25 < cli("quantize model.pt2 --calibration inputs.npz -o out.pickle --json").data["quantized"]["sqnr"] < 60
    assert op_counts(torch.load("out.pickle", weights_only=False))["int8_linear"] == 1


def test_info_says_what_is_missing(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "executorch", None)
    found = cli("info --json").data
    assert found["missing"]["x86"] is None
    assert "pt2e_quant[executorch]" in found["missing"]["xnnpack"]
    assert found["instruction_set"] in cli("info").out


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("quantize model.pt2 -o out.pt2", "needs calibration data"),
        ("quantize model.pt2 -o ./model.pt2 --config w8", "would overwrite the model"),
        ("quantize model.pt2 -o out.bin", "End it in one of"),
        ("quantize model.pt2 -o nowhere/out.pt2", "a folder that exists"),
        ("quantize model.pt2 -o out.pte --backend x86", "--backend xnnpack"),
        ("quantize model.pt2 -o out.pte --backend tensorrt", "--backend xnnpack"),
        ("quantize model.pt2 -o out.onnx --backend cuda", "--backend onnxruntime"),
        ("quantize model.pt2 -o out.pt2 --backend arm", "not one of 'x86'"),
        ("quantize model.pt2 -o out.pt2 --backend nothing.py:BACKEND", "nothing.py"),
        ("quantize model.pt2 -o out.pt2 --backend no_such_module:BACKEND", "PYTHONPATH"),
        ("report model.pt2 --backend json:loads", "no Backend called 'loads'"),
        ("bench model.pt2 --backend xnnpack", "quantize -o"),
        ("quantize model.pt2 -o out.pt2 --config w8a9", "Did you mean"),
        ("quantize model.pt2 -o out.pt2 --algorithms gtpq", "gptq"),
        ("quantize model.pt2 -o out.pt2 --calibration nothing", "does not exist"),
        ("quantize model.pt2 -o out.pt2 --calibration .", "holds no samples"),
        ("quantize model.pt2 -o out.pt2 --calibration model.pt2", "has a tokenizer"),
        ("quantize inputs.npz -o out.pt2", "torch.export.save"),
        ("quantize resnet18 -o out.pt2", "timm:NAME"),
        ("quantize timm:no_such_model -o out.pt2", "timm has no model"),
        ("quantize model.pt2", "Missing option"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_no_file(cli, line, message):
    before = {path: path.read_bytes() for path in Path().iterdir()}
    result = cli(line)
    assert result.code > 0
    assert message in result.err
    assert [line for line in result.err.splitlines() if not line.startswith("Note:")] == [result.err.splitlines()[-1]]
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_an_interrupted_run_leaves_the_old_file(cli, monkeypatch):
    Path("out.safetensors").write_bytes(b"old")
    monkeypatch.setattr(stopwatch, "latencies", lambda *_: signal.raise_signal(signal.SIGTERM))
    assert cli("quantize model.pt2 --config w8 -o out.safetensors").code == 130
    assert Path("out.safetensors").read_bytes() == b"old"
    assert len(list(Path().iterdir())) == 3


def test_save_writes_a_folder_in_the_format_that_is_asked_for(cli):
    save_tiny_language_model("tiny")
    Path("texts.txt").write_text("why is the sky blue ?\nan example .\n")
    assert cli("save tiny --config w8a8 --calibration texts.txt --format compressed-tensors -o served").code == 0
    config = json.loads(Path("served/config.json").read_text())["quantization_config"]
    assert (config["format"], config["ignore"]) == ("int-quantized", ["lm_head"])
    assert "Leave max_length out" in cli("save missing --max-length 64 -o other").err


def test_a_chat_answers_each_line_given_all_before_it(cli, monkeypatch):
    save_tiny_language_model("tiny", initializer_range=0.2, max_position_embeddings=20, eos_token_id=None)
    tokenizer = transformers.AutoTokenizer.from_pretrained("tiny")
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }} . {% endfor %}"
    tokenizer.save_pretrained("tiny")
    (model := hf.quantize("tiny")).save_pretrained("saved")
    text, answers = "", []
    for line in ("why is the sky", "an example"):
        tokens = tokenizer(text := f"{text} {line} .", return_tensors="pt").input_ids
        answers.append(tokenizer.decode(model.generate(tokens, max_new_tokens=4)[0, -4:]))
        text += f" {answers[-1]} ."
    monkeypatch.setattr(sys, "stdin", io.StringIO("why is the sky\n\nan example\nblue ?\n"))
    result = cli("generate saved --max-new-tokens 4")
    assert result.out.splitlines() == answers
    assert (result.code, "context holds 20" in result.err) == (1, True)
    assert len(cli("generate tiny why --config w4").out.split()) == 20 - 2
    assert "Leave --config out" in cli("generate saved why --config w4").err


def test_a_language_model_is_scored_on_the_users_text(cli):
    save_tiny_language_model(Path("tiny"))
    Path("mine.txt").write_text("Why is the sky blue?\nAn example.\n")
    pq.Recipe("lut4a8-dynamic", {"*.down_proj": "w8a8-dynamic"}).save("recipe.json")
    reported = cli("report hf:tiny --recipe recipe.json --calibration mine.txt --json").data
    saved = cli("save tiny --recipe recipe.json --evaluation mine.txt -o out --json").data
    texts = [torch.tensor([ids]) for ids in ([5, 6, 7, 8, 9, 10], [2, 3, 4])]
    for name, model in (
        ("float_perplexity", transformers.LlamaForCausalLM.from_pretrained("tiny")),
        ("perplexity", hf.load("out")),
    ):
        expected = float((sum(model(x, labels=x).loss * (x.numel() - 1) for x in texts) / 7).exp())
        assert saved[name] == pytest.approx(expected, rel=1e-3)
        assert reported[name] == pytest.approx(expected, rel=1e-2)
    assert 0 < saved["kl_divergence"] < 0.01
    assert 0 < reported["kl_divergence"] < 0.01
