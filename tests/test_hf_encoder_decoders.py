"""hf.quantize of models that generate from an encoder's output."""

import pickle
from functools import cache

import pytest
import torch
from hf_support import generated, sources, tiny_encoder_decoder

import pt2e_quant as pq
from pt2e_quant import hf
from support import sqnr

pytestmark = pytest.mark.filterwarnings("error:.*keeps transformers' own")
FAMILIES = ["t5", "whisper", "bart"]


@cache
def models(family):
    original = tiny_encoder_decoder(family)
    return original, hf.quantize(original, strict=True)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_padded_batch_follows_the_float_model(family):
    (original, quantized), batch = models(family), sources(family)
    sequences, logits = generated(quantized, batch, 6, min_new_tokens=6)
    assert 25 < sqnr(logits, original(**batch, decoder_input_ids=sequences[:, :-1]).logits) < 60


def test_a_pickled_model_generates_the_same():
    quantized, batch = models("t5")[1], sources("t5")
    assert torch.equal(generated(pickle.loads(pickle.dumps(quantized)), batch, 2)[1], generated(quantized, batch, 2)[1])


@pytest.mark.parametrize("family", ["t5", "bart"])
def test_beams_keep_their_own_past_and_source(family):
    (original, quantized), batch = models(family), sources(family)
    options = {"num_beams": 3, "min_new_tokens": 5, "length_penalty": 0.0, "forced_eos_token_id": None}
    output = quantized.generate(**batch, max_new_tokens=5, **options, return_dict_in_generate=True, output_scores=True)
    chances = original(**batch, decoder_input_ids=output.sequences[:, :-1]).logits.log_softmax(-1)
    expected = chances.gather(2, output.sequences[:, 1:, None]).sum((1, 2))
    torch.testing.assert_close(output.sequences_scores, expected, rtol=0, atol=0.15)


@pytest.mark.parametrize("family", FAMILIES)
def test_labels_give_the_loss(family):
    (original, quantized), batch = models(family), sources(family)
    batch["labels"] = torch.tensor([[5, 6, 7, 8], [9, 4, -100, -100]])
    assert quantized(**batch).loss.item() == pytest.approx(original(**batch).loss.item(), rel=0.01)


def test_sources_alone_calibrate_both_sides():
    original, batches = models("t5")[0], [sources("t5") for _ in range(4)]
    quantized = hf.quantize(original, config="w8a8", calibration=batches)
    report = pq.report(quantized, original, batches[:1])
    linears = [each for each in report.layers if each.op == "linear"]
    assert {each.name.split(".")[0] for each in linears if each.in_integers} == {"encoder", "decoder", "lm_head"}
    assert all(each.own_sqnr > 20 for each in linears)
    assert report.sqnr > 20


@pytest.mark.parametrize("family", ["t5", "whisper"])
def test_a_saved_model_generates_the_same(family, tmp_path):
    quantized, batch = models(family)[1], sources(family)
    quantized.save_pretrained(tmp_path)
    torch.testing.assert_close(generated(hf.load(tmp_path), batch, 4), generated(quantized, batch, 4), rtol=0, atol=0)


def test_attention_weights_are_refused():
    with pytest.raises(pq.QuantizationError, match="does not support `output_attentions`"):
        models("whisper")[1].generate(**sources("whisper"), output_attentions=True, return_dict_in_generate=True)
