"""save_pretrained and hf.load."""

import errno
import os
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers
from hf_support import generated, prompts, tiny

import pt2e_quant as pq
from pt2e_quant import hf
from support import save_tiny_language_model, sqnr

FILE = "quantized.safetensors"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return save_tiny_language_model(tmp_path_factory.mktemp("float"), initializer_range=0.2)


@pytest.fixture(scope="module")
def model(source):
    return hf.quantize(source, config="w4a8-dynamic", kv_cache=torch.int8)


@pytest.fixture
def saved(model, tmp_path):
    model.save_pretrained(tmp_path / "new" / "saved")
    return tmp_path / "new" / "saved"


def test_a_loaded_model_is_the_same_and_saves_again(model, source, saved, tmp_path):
    hf.load(saved).save_pretrained(tmp_path / "again")
    loaded, tokenizer = hf.load(tmp_path / "again"), transformers.AutoTokenizer.from_pretrained(tmp_path / "again")
    batch = {"input_ids": tokenizer("why is the sky blue", return_tensors="pt").input_ids}
    torch.testing.assert_close(generated(loaded, batch, 6), generated(model, batch, 6), rtol=0, atol=0)
    assert isinstance(loaded, transformers.LlamaForCausalLM)
    assert pq.report(loaded).layers == pq.report(model).layers
    reference = transformers.AutoModelForCausalLM.from_pretrained(source)
    assert pq.report(loaded, reference, [batch]).sqnr == pq.report(model, reference, [batch]).sqnr


@pytest.mark.parametrize(("config", "bits"), [("w4a8-dynamic", 4), ("w2", 2), ("mxfp4", 4)])
@pytest.mark.filterwarnings("ignore:.*float")
def test_weights_take_their_true_width(config, bits, tmp_path):
    original, batch = tiny("llama", hidden_size=256, intermediate_size=512, num_hidden_layers=1), prompts(5)
    (quantized := hf.quantize(original, config=config)).save_pretrained(tmp_path)
    (loaded := hf.load(tmp_path)).save_pretrained(tmp_path)
    stored = sum(each.nbytes for each in safetensors.torch.load_file(tmp_path / FILE).values())
    assert 8 * stored / original.num_parameters() < bits + 1.6  # with scales, and a wider embedding
    assert torch.equal(loaded(**batch).logits, quantized(**batch).logits)


def test_the_first_format_opens():
    folder = Path(__file__).with_name("saved") / "hf_version_1"
    expected = safetensors.torch.load_file(folder / "expected.safetensors")
    model, tokens = hf.load(folder), expected["sequences"]
    prompt = model(tokens[:, :6], logits_to_keep=3)
    step = model(tokens[:, 6:7], past_key_values=prompt[1])
    assert sqnr(torch.cat([prompt.logits, step.logits], 1), expected["logits"]) > 30


def test_settings_of_generation_and_the_users_tokenizer_stay(model, source, tmp_path, monkeypatch):
    monkeypatch.setattr(model.generation_config, "top_k", 3)
    transformers.AutoTokenizer.from_pretrained(source, padding_side="left").save_pretrained(tmp_path)
    model.save_pretrained(tmp_path, safe_serialization=True)
    assert hf.load(tmp_path).generation_config.top_k == 3
    assert transformers.AutoTokenizer.from_pretrained(tmp_path).padding_side == "left"


def test_a_failed_save_changes_nothing(model, source, saved, tmp_path, monkeypatch):
    before = {file: file.read_bytes() for folder in (source, saved) for file in folder.iterdir()}
    for folder, options, message in [
        (source, {}, "holds a float checkpoint"),
        (saved / FILE / "below", {}, "is a file"),
        (saved, {"push_to_hub": True}, "Leave `push_to_hub` out"),
    ]:
        with pytest.raises(pq.QuantizationError, match=message):
            model.save_pretrained(folder, **options)

    def fill_disk(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(safetensors.torch, "save_file", fill_disk)
    for folder in (saved, tmp_path / "other"):
        with pytest.raises(OSError, match="No space"):
            model.save_pretrained(folder)
    assert {file: file.read_bytes() for folder in (source, saved) for file in folder.iterdir()} == before
    assert [each.name for each in tmp_path.iterdir()] == ["new"]


def test_each_kind_of_folder_is_refused_by_the_others_reader(source, saved):
    with pytest.raises(pq.QuantizationError, match=r"float checkpoint goes to hf\.quantize"):
        hf.load(source)
    with pytest.raises(pq.QuantizationError, match=r"Open it with hf\.load"):
        hf.quantize(saved)
    with pytest.raises(pq.QuantizationError, match="Pass a file that pt2e_quant.save wrote"):
        pq.load(saved / FILE)
    with pytest.raises(OSError, match="no file named"):
        transformers.AutoModelForCausalLM.from_pretrained(saved)


def test_a_damaged_folder_is_refused(saved):
    whole = (saved / FILE).read_bytes()
    for damaged, message in [(whole[:-9], "truncated"), (whole[:-1] + bytes([whole[-1] ^ 1]), "checksum")]:
        (saved / FILE).write_bytes(damaged)
        with pytest.raises(pq.QuantizationError, match=message):
            hf.load(saved)
    (saved / FILE).write_bytes(whole)
    (saved / "config.json").unlink()
    with pytest.raises(pq.QuantizationError, match="Copy all of it"):
        hf.load(saved)
