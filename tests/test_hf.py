"""hf.quantize of decoders on the CPU. tests/cuda has the same models on the CUDA backend."""

import copy

import pytest
import torch
import transformers
from hf_support import FAMILIES, VOCABULARY, generated, logits_alone, prompts, tiny
from tokenizers import Tokenizer, models, pre_tokenizers

import pt2e_quant as pq
from pt2e_quant import hf
from pt2e_quant.quantizers import X86Quantizer
from support import run_python, sqnr


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A checkpoint in bfloat16, whose words are the numbers."""
    path = tmp_path_factory.mktemp("checkpoint")
    tiny("llama", max_position_embeddings=200).bfloat16().save_pretrained(path)
    words = Tokenizer(models.WordLevel({str(number or "<pad>"): number for number in range(VOCABULARY)}, unk_token="2"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    options = {"pad_token": "<pad>", "padding_side": "left", "model_input_names": ["input_ids", "attention_mask"]}
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, **options).save_pretrained(path)
    return path


@pytest.fixture(scope="module")
def model(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


@pytest.fixture(scope="module")
def fast(folder):
    return hf.quantize(folder, strict=True)


@pytest.fixture(scope="module")
def nearly_float(model):
    """Only the embedding is rounded, and the float model is given the same values, so they choose the same tokens."""
    config = X86Quantizer("w8").set_module_type(torch.nn.Linear, None)
    rounded = hf.quantize(model, config=config, kv_cache=torch.float32)
    reference = copy.deepcopy(model)
    table = reference.get_input_embeddings().weight
    table.data = pq.quantize_tensor(table.data, "int8", (1, -1), symmetric=True).dequantize()
    return rounded, reference


OTHER_FAMILIES = {
    "gemma2": {"head_dim": 16, "sliding_window": 4},  # a soft cap
    "gpt_oss": {"head_dim": 16, "num_local_experts": 4, "sliding_window": 4},  # sinks
    "opt": {"ffn_dim": 96, "word_embed_proj_dim": 64},  # it counts the past by sizes
}


@pytest.mark.filterwarnings("error:.*keeps transformers' own")
@pytest.mark.parametrize("family", [*FAMILIES, *OTHER_FAMILIES])
def test_a_padded_batch_follows_the_float_model(family):
    original = tiny(family, **OTHER_FAMILIES.get(family, {}))
    before = copy.deepcopy(original.state_dict()), original.config.to_dict(), original.config._attn_implementation
    quantized, batch = hf.quantize(original, strict=True), prompts(9, 4)
    sequences, logits = generated(quantized, batch, 5)
    assert sqnr(logits, logits_alone(original, batch, sequences)) > 20
    assert sqnr(logits, logits_alone(quantized, batch, sequences)) > 30
    torch.testing.assert_close(original.state_dict(), before[0], rtol=0, atol=0)
    assert (original.config.to_dict(), original.config._attn_implementation) == before[1:]


@pytest.mark.parametrize(
    ("lengths", "options"),
    [
        ((60, 5), {}),  # the cache grows
        ((5, 3), {"do_sample": True, "top_k": 20, "num_return_sequences": 2}),
        ((5, 3), {"num_beams": 3}),
        ((5,), {"repetition_penalty": 2.0, "guidance_scale": 2.0}),
        ((60,), {"prompt_lookup_num_tokens": 3}),  # the cache is cropped
        ((9, 3), {"prefill_chunk_size": 4}),
        ((5, 3), {"use_cache": False}),
    ],
    ids=str,
)
def test_generate_chooses_the_tokens_of_the_float_model(nearly_float, lengths, options):
    batch, results = prompts(*lengths), []
    for each in nearly_float:
        torch.manual_seed(1)
        results.append(each.generate(**batch, max_new_tokens=12, **options))
    assert torch.equal(*results)


def test_forward_gives_the_loss_and_a_cache_to_go_on_from(nearly_float):
    rounded, reference = nearly_float
    tokens = prompts(8, 8)["input_ids"]
    expected = reference(tokens, labels=tokens)
    assert rounded(tokens, labels=tokens).loss.item() == pytest.approx(expected.loss.item(), rel=1e-4)
    with torch.inference_mode():
        _, cache = rounded(tokens[:, :5], return_dict=False)
    for each in (copy.deepcopy(cache), cache):
        logits = rounded(tokens[:, 5:], past_key_values=each, logits_to_keep=2).logits
        assert sqnr(logits, expected.logits[:, 6:].detach()) > 80


def test_a_pipeline_streams(fast, folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    streamer, options = transformers.TextIteratorStreamer(tokenizer), {"max_new_tokens": 4, "do_sample": False}
    pipeline = transformers.pipeline("text-generation", model=fast, tokenizer=tokenizer, device=fast.device)
    [answer] = pipeline("5 6 7", streamer=streamer, **options)
    expected = tokenizer.decode(fast.generate(torch.tensor([[5, 6, 7]]), **options)[0])
    assert "".join(streamer) == expected
    assert answer["generated_text"].replace(" ", "") == expected.replace(" ", "")


def test_texts_calibrate_as_their_tokens_do_and_the_report_names_the_layers(model, folder):
    batch = prompts(40, 25)
    texts = ["", *(" ".join(str(token) for token in row if token) for row in batch["input_ids"].tolist())]
    config = X86Quantizer("w8a8").set_module_name("model.layers.1.mlp.up_proj", None)
    from_texts, from_tokens = (hf.quantize(model, config=config, calibration=each) for each in (texts, [batch]))
    assert torch.equal(from_texts(**batch).logits, from_tokens(**batch).logits)
    report = pq.report(from_texts, model, texts)
    assert report.sqnr > 18
    assert [each.name for each in report.layers if each.op == "linear" and each.reason] == [
        "model.layers.1.mlp.up_proj"
    ]


def test_recovery_methods_lose_less():
    original, data = tiny("llama", num_hidden_layers=1), [prompts(64, 64)["input_ids"] for _ in range(3)]
    plain, recovered = (hf.quantize(original, config="w3", calibration=data, algorithms=a) for a in (None, "best"))
    expected = original(data[0]).logits.detach()
    assert sqnr(recovered(data[0]).logits, expected) > sqnr(plain(data[0]).logits, expected) + 1


def test_attention_has_the_gradients_that_recovery_methods_follow():
    inputs = [torch.randn(1, heads, 5, 4, dtype=torch.float64, requires_grad=True) for heads in (4, 2, 2)]
    with torch.enable_grad():
        assert torch.autograd.gradcheck(lambda *each: torch.ops.pt2e_quant.causal_attention(*each, 0.5, 3), inputs)


def test_frequencies_that_change_with_the_length_limit_the_context():
    factors = {"short_factor": [1.5] * 8, "long_factor": [9.0] * 8, "original_max_position_embeddings": 16}
    rope = {"rope_type": "longrope", "rope_theta": 100.0, "factor": 4.0, **factors}
    original = tiny("llama", num_hidden_layers=1, max_position_embeddings=64, rope_parameters=rope)
    original(**prompts(20))  # which leaves it with the long frequencies
    quantized, batch = hf.quantize(original), prompts(16)
    assert sqnr(quantized(**batch).logits, original(**batch).logits.detach()) > 25
    with pytest.raises(pq.QuantizationError, match="17 tokens, but the model's context holds 16"):
        quantized(**prompts(17))


@pytest.mark.parametrize(
    ("family", "options", "reason"),
    [
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, "layers of the kind conv"),
        ("bloom", {}, "no position_ids"),
    ],
)
def test_a_model_that_our_cache_cannot_serve_keeps_its_own(family, options, reason):
    original, batch = tiny(family, **options), prompts(9, 4)
    with pytest.warns(UserWarning, match=f"keeps transformers' own attention and cache, since .*{reason}"):
        quantized = hf.quantize(original)
    sequences, logits = generated(quantized, batch, 4)
    assert 20 < sqnr(logits, logits_alone(original, batch, sequences)) < 60


@pytest.mark.parametrize(
    ("family", "options", "reason"),
    [
        ("mamba", {}, "linear_attention|state-space"),
        ("bert", {}, "neither causal nor a sliding window"),
        ("doge", {}, "does not export with plain causal attention"),
        ("gpt2", {"add_cross_attention": True}, "other inputs than text"),
    ],
)
def test_such_a_model_takes_no_type_of_cache(family, options, reason):
    with pytest.raises(pq.QuantizationError, match=f"cannot use our KV cache, since .*({reason})"):
        hf.quantize(tiny(family, num_hidden_layers=1, **options), kv_cache=torch.float16)


def test_an_int8_cache_is_smaller_and_close(model, fast):
    narrow, tokens = hf.quantize(model, kv_cache=torch.int8), prompts(40)["input_ids"]
    outputs = [each(tokens) for each in (narrow, fast)]
    sizes = [sum(each.nbytes for each in output[1].tensors) for output in outputs]
    assert sizes[0] < 0.7 * sizes[1]
    assert sqnr(outputs[0].logits, model(tokens).logits) > 25


def test_the_report_names_experts_that_calibration_never_reached():
    original = tiny("mixtral", num_hidden_layers=1)
    quantized = hf.quantize(original, config="w4", calibration=[torch.tensor([[5]])], algorithms="gptq")
    assert "never reached: 2 of its experts" in str(pq.report(quantized))


def test_equal_blocks_are_exported_once_and_others_on_their_own(monkeypatch):
    exported, export = [], torch.export.export
    monkeypatch.setattr(torch.export, "export", lambda *args, **kwargs: exported.append(1) or export(*args, **kwargs))
    original, batch = tiny("llama", num_hidden_layers=4), prompts(9)
    original.model.layers[2].self_attn.scaling *= 4
    assert sqnr(hf.quantize(original)(**batch).logits, original(**batch).logits) > 20
    assert len(exported) == 3  # two kinds of block, and what lies around them


def test_other_things_are_refused(model, fast, tmp_path):
    for given, options, message in [
        (tmp_path, {}, "Cannot load"),
        (model, {"kv_cache": torch.int16}, "KV cache cannot be"),
        (torch.nn.Linear(2, 2), {}, "got a Linear"),
        (fast, {}, "quantized already"),
        (model, {"backend": "cuda"}, "runs on an NVIDIA GPU"),
        (model, {"config": "w8a8", "calibration": "one text"}, "Put a single one in a list"),
        (
            tiny("llama", num_hidden_layers=1),
            {"config": "w8a8", "calibration": ["a text"]},
            "need the model's tokenizer",
        ),
    ]:
        with pytest.raises(pq.QuantizationError, match=message):
            hf.quantize(given, **options)


def test_bad_calls_are_refused(fast, nearly_float):
    tokens = prompts(4)["input_ids"]
    for call, message in [
        (lambda: fast.generate(**prompts(201), max_new_tokens=1), "201 tokens, but the model's context holds 200"),
        (lambda: fast(tokens[0]), r"integers of shape \[batch, tokens\]"),
        (lambda: fast(tokens[:, :0]), "are empty"),
        (lambda: fast(inputs_embeds=torch.zeros(1, 4, 64)), "`inputs_embeds`"),
        (lambda: fast(tokens, output_hidden_states=True), "`output_hidden_states`"),
        (lambda: fast(tokens, torch.ones(1, 1, 4, 4)), r"attention_mask .* \[1, 4\]"),
        (lambda: fast(tokens, position_ids=torch.tensor([[0, 1, 0, 1]]), use_cache=False), "pack several texts"),
        (lambda: fast(tokens, past_key_values=transformers.DynamicCache()), "not one that this model made"),
        (lambda: fast(tokens, past_key_values=nearly_float[0](tokens)[1]), "not one that this model made"),
        (lambda: fast(tokens.repeat(2, 1), past_key_values=fast(tokens)[1]), "holds 1 sequences"),
        (lambda: fast.generate(tokens, cache_implementation="quantized"), "its own KV cache"),
        (fast.half, "cannot become torch.float16"),
    ]:
        with pytest.raises(pq.QuantizationError, match=message):
            call()


def test_transformers_is_imported_only_by_hf():
    run_python("""
import sys, pytest, pt2e_quant
assert "transformers" not in sys.modules
sys.modules["transformers"] = None
with pytest.raises(ImportError, match=r"pip install 'pt2e_quant\\[hf\\]'"):
    from pt2e_quant import hf
""")


def test_by_default_huge_channels_reach_a_tied_head_unrounded():
    original, batch = tiny("gpt2", num_hidden_layers=1), prompts(9)
    original.transformer.ln_f.bias[0], original.lm_head.weight[:, 0] = 500, 0
    default, stated = hf.quantize(original), hf.quantize(original, config="w8a8-dynamic")
    errors = [sqnr(each(**batch).logits, original(**batch).logits) for each in (default, stated)]
    assert errors[0] > 28 > errors[1] + 10


def test_weights_that_a_checkpoint_lacks_are_named(tmp_path):
    (original := tiny("llama", num_hidden_layers=1)).model.save_pretrained(tmp_path)
    original.config.architectures = ["LlamaForCausalLM"]
    original.config.save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="no weights for lm_head.weight"):
        hf.quantize(tmp_path)


def test_experts_that_a_checkpoint_stores_apart_are_stacked_when_their_block_is_read(tmp_path):
    tiny("mixtral", num_hidden_layers=1).bfloat16().save_pretrained(tmp_path)
    original, batch = transformers.AutoModelForCausalLM.from_pretrained(tmp_path), prompts(9)
    assert torch.equal(hf.quantize(tmp_path)(**batch).logits, hf.quantize(original)(**batch).logits)
