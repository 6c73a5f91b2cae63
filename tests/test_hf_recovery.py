"""Recovery methods, mixed widths and scores on a decoder."""

import pytest
import torch
import torch.nn.functional as F
from hf_support import VOCABULARY, tiny

import pt2e_quant as pq
from pt2e_quant import hf


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    decoder = tiny("llama")
    with torch.no_grad():
        decoder.get_input_embeddings().weight[:, ::16] *= 12  # as trained models have a few huge channels
    return decoder


def texts(seed, count=4):
    generator = torch.Generator().manual_seed(seed)
    return [{"input_ids": each} for each in torch.randint(3, VOCABULARY, (count, 2, 48), generator=generator)]


def divergence(quantized, model):
    tokens = torch.cat([each["input_ids"] for each in texts(1)])
    actual, exact = (each(input_ids=tokens).logits[:, :-1].flatten(0, 1).log_softmax(1) for each in (quantized, model))
    return float(F.kl_div(actual, exact, log_target=True, reduction="batchmean"))


@pytest.fixture(scope="module")
def plain(model):
    return hf.quantize(model, config="lut4a8-dynamic")


@pytest.mark.parametrize(("algorithms", "calibration"), [("fast", None), ("best", texts(0))], ids=["fast", "best"])
def test_methods_come_closer_on_text_that_they_have_not_seen(model, plain, algorithms, calibration):
    recovered = hf.quantize(model, config="lut4a8-dynamic", algorithms=algorithms, calibration=calibration)
    assert divergence(recovered, model) < 0.7 * divergence(plain, model)


def test_rotations_help_static_int8(model):
    plain, rotated = (hf.quantize(model, config="w8a8", calibration=texts(0), algorithms=x) for x in (None, "rotate"))
    assert divergence(rotated, model) < 0.7 * divergence(plain, model)
    assert min(layer.own_sqnr or 99 for layer in pq.report(rotated, model, texts(1, 1)).layers) > 20


def test_mixed_widths_fit_their_mean_and_beat_even_ones(model, plain):
    recipe = hf.allocate_bits(model, bits=4, config="lut4a8-dynamic")
    sizes = {name: each.weight.numel() for name, each in model.named_modules() if isinstance(each, torch.nn.Linear)}
    spent = sum(size * int(recipe.layers.get(name, "w4")[1]) for name, size in sizes.items())
    assert 3.9 < spent / sum(sizes.values()) <= 4
    assert divergence(hf.quantize(model, config=recipe), model) < divergence(plain, model)


@pytest.mark.parametrize("is_eager", [False, True])
def test_the_report_scores_the_unpadded_tokens(model, plain, is_eager):
    quantized = pq.quantize_weights(model, "nf4") if is_eager else plain
    tokens, mask = texts(2)[0]["input_ids"], torch.arange(48) < torch.tensor([[48], [20]])
    report = pq.report(quantized, model, iter([{"input_ids": tokens, "attention_mask": mask.long()}]))
    actual, exact = (each(tokens).logits[:, :-1][mask[:, 1:]].log_softmax(1) for each in (quantized, model))
    expected = {
        "perplexity": F.nll_loss(actual, tokens[:, 1:][mask[:, 1:]]).exp(),
        "float_perplexity": F.nll_loss(exact, tokens[:, 1:][mask[:, 1:]]).exp(),
        "kl_divergence": F.kl_div(actual, exact, log_target=True, reduction="batchmean"),
        "top_token_agreement": (actual.argmax(1) == exact.argmax(1)).float().mean(),
    }
    for name, value in expected.items():
        assert getattr(report, name) == pytest.approx(float(value), rel=0.03)
    assert f"The KL divergence is {report.kl_divergence:.4f}" in str(report)
    assert pq.report(quantized).perplexity is None
