"""hf.quantize on transformers models that do not generate, and on those of sentence-transformers."""

import copy
import pickle

import pytest
import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling, Transformer

import pt2e_quant as pq
from pt2e_quant import hf
from support import save_tiny_language_model, sqnr, tensor_bytes

SIZES = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 96}
TEXT = SIZES | {"vocab_size": 99, "max_position_embeddings": 40, "pad_token_id": 1}
SOUND = SIZES | {"conv_dim": (32, 32), "conv_stride": (5, 2), "conv_kernel": (10, 3), "num_conv_pos_embeddings": 16}
OPTIONS = {"vit": SIZES | {"image_size": 32, "patch_size": 8}, "wav2vec2": SOUND | {"num_conv_pos_embedding_groups": 2}}


def tiny(family, head="", **options):
    config = transformers.AutoConfig.for_model(family, **OPTIONS.get(family, TEXT) | options)
    return getattr(transformers, f"AutoModel{head}").from_config(config).eval()


def tokens(*shape):
    """The first text is padded, unless it is alone."""
    mask = torch.ones(shape, dtype=torch.int64)
    mask[0, ..., shape[-1] // 2 + 1 :] = shape[0] == 1
    return {"input_ids": torch.randint(3, 99, shape), "attention_mask": mask}


def texts():
    return [tokens(5, 33), tokens(1, 7), tokens(1, 1), {"input_ids": torch.randint(3, 99, (3, 2))}]


@pytest.mark.parametrize(
    ("family", "head", "inputs"),
    [
        ("bert", "ForMaskedLM", texts),
        ("bert", "ForMultipleChoice", lambda: [tokens(3, 4, 9), tokens(1, 2, 5)]),
        ("mpnet", "ForTokenClassification", texts),
        ("modernbert", "", texts),
        ("vit", "ForImageClassification", lambda: [{"pixel_values": torch.randn(rows, 3, 32, 32)} for rows in (1, 5)]),
        ("wav2vec2", "ForCTC", lambda: [{"input_values": torch.randn(shape)} for shape in ((1, 333), (3, 2001))]),
    ],
)
def test_any_head_takes_any_batch_and_survives_a_folder(family, head, inputs, tmp_path):
    model = tiny(family, head)
    fast = hf.quantize(model, strict=True)
    fast.save_pretrained(tmp_path)
    loaded = hf.load(tmp_path)
    assert isinstance(loaded, type(model))
    assert pq.report(loaded).layers == pq.report(fast).layers
    assert tensor_bytes(fast) < 0.6 * tensor_bytes(model)
    for batch in inputs():
        actual, expected = (each(**batch, output_hidden_states=True) for each in (fast, model))
        assert 18 < sqnr([actual[0], actual.hidden_states], [expected[0], expected.hidden_states]) < 60
        assert torch.equal(loaded(**batch)[0], actual[0])


@pytest.fixture(scope="module")
@torch.no_grad()
def folder(tmp_path_factory):
    """A classifier, with a tokenizer."""
    torch.manual_seed(0)
    path = tmp_path_factory.mktemp("classifier")
    save_tiny_language_model(path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(path)
    tokenizer.pad_token = tokenizer.convert_ids_to_tokens(1)
    tokenizer.save_pretrained(path)
    tiny("roberta", "ForSequenceClassification", vocab_size=512).save_pretrained(path)
    return path


@pytest.fixture(scope="module")
def sentences(folder):
    words = sorted(transformers.AutoTokenizer.from_pretrained(folder).get_vocab())
    return [" ".join(words[start : start + count]) for start, count in ((0, 3), (2, 9), (4, 1), (1, 6))]


@pytest.fixture(scope="module")
def classifiers(folder, sentences):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    return model, hf.quantize(folder, config="w8a8", calibration=[*sentences, " ".join(sentences * 5)])


def test_a_calibrated_model_serves_in_a_pipeline(folder, sentences, classifiers):
    expected, actual = (
        transformers.pipeline("text-classification", each, tokenizer=str(folder))(sentences, batch_size=3)
        for each in classifiers
    )
    assert [each["score"] for each in actual] == pytest.approx([each["score"] for each in expected], abs=0.005)


def test_the_report_takes_texts(sentences, classifiers):
    model, fast = classifiers
    report = pq.report(fast, model, sentences)
    linear = {name for name, each in model.named_modules() if isinstance(each, torch.nn.Linear)}
    assert {layer.name for layer in report.layers if layer.op == "linear" and layer.own_sqnr > 20} == linear
    assert 15 < report.sqnr < 60


def test_a_text_past_the_limit_is_refused_by_all_copies(classifiers, tmp_path):
    (model, fast), longest = classifiers, tokens(1, 38)  # RoBERTa's positions start after that of padding
    fast.save_pretrained(tmp_path)
    assert sqnr(fast(**longest).logits, model(**longest).logits) > 10
    for twin in (copy.deepcopy(fast), pickle.loads(pickle.dumps(fast)), hf.load(tmp_path)):
        assert torch.equal(twin(**longest).logits, fast(**longest).logits)
        for given in (tokens(2, 39), {"inputs_embeds": torch.randn(1, 39, 64)}):
            with pytest.raises(pq.QuantizationError, match="39 tokens, but the model's context holds 38"):
                twin(**given)


def test_a_decoder_with_other_state_counts_the_tokens_in_its_cache():
    model = tiny("lfm2", "ForCausalLM", layer_types=["conv", "full_attention"], num_key_value_heads=1)
    with pytest.warns(UserWarning, match="keeps transformers' own attention"):
        fast = hf.quantize(model)
    assert fast.generate(**tokens(1, 38), min_new_tokens=2, max_new_tokens=2).shape == (1, 40)
    with pytest.raises(pq.QuantizationError, match="41 tokens, but the model's context holds 40"):
        fast.generate(**tokens(1, 38), min_new_tokens=9, max_new_tokens=9)


def test_a_16_bit_model_takes_inputs_of_either_width():
    model, sound = tiny("wav2vec2").bfloat16(), torch.randn(2, 900).bfloat16()
    fast = hf.quantize(model)
    assert torch.equal(fast(sound)[0], fast(sound.float())[0])
    assert sqnr(fast(sound)[0], model.float()(sound.float())[0]) > 25


@pytest.mark.parametrize(
    ("batch", "message"), [(tokens(2, 41), "context holds 40"), (torch.zeros(2, 3), "model does not run on it")]
)
def test_a_wrong_calibration_batch_is_named(batch, message):
    with pytest.raises(pq.QuantizationError, match=f"Batch 1: .*{message}"):
        hf.quantize(tiny("bert"), config="w8a8", calibration=[tokens(2, 9), batch])


def test_attention_weights_come_if_a_batch_asked_for_them():
    model, batch = tiny("bert", attn_implementation="eager"), tokens(2, 9) | {"output_attentions": True}
    fast = hf.quantize(model, calibration=[batch])
    assert sqnr(fast(**batch).attentions, model(**batch).attentions) > 30
    assert fast(**tokens(1, 4)).attentions is None


def test_sentence_transformers_encode_and_survive_a_folder(folder, sentences, tmp_path):
    model = SentenceTransformer(modules=[Transformer(str(folder)), Pooling(64), Dense(64, 16), Normalize()])
    model.save(str(tmp_path / "float"), create_model_card=False)
    fast = hf.quantize(tmp_path / "float", config="w8a8", calibration=[sentences, sentences[0]])
    actual = fast.encode(sentences, convert_to_tensor=True)
    assert 20 < sqnr(actual, model.encode(sentences, convert_to_tensor=True)) < 60
    assert pq.report(fast, model.eval(), sentences).sqnr > 20
    for name in ("first", "second"):
        fast.save_pretrained(str(tmp_path / name))
        fast = hf.load(tmp_path / name)
        assert type(fast) is SentenceTransformer
        assert torch.equal(fast.encode(sentences, convert_to_tensor=True), actual)
    fast.max_seq_length = 100
    with pytest.raises(pq.QuantizationError, match="context holds 38"):
        fast.encode(" ".join(sentences * 5))
