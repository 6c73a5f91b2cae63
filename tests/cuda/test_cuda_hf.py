"""Language models on the CUDA backend. On a GPU, each step after the prompt is a replay of a CUDA graph."""

import copy

import pytest
import torch
from cuda_support import BF16, DECIBELS, DEVICE, ON_GPU, decibels, needs_fp8, needs_gpu, randn, runs_kernels

pytest.importorskip("transformers")
pytest.importorskip("triton")

from hf_support import generated, logits_alone, prompts, tiny, without_interpreting

import pt2e_quant as pq
from pt2e_quant import hf
from pt2e_quant.kernels.cuda import cards

pytestmark = runs_kernels

DTYPE = torch.bfloat16 if ON_GPU else torch.float32
SAME = 25 if ON_GPU else 80  # the least SQNR between two ways to compute one model


def on_gpu(*values):
    return pytest.param(*values, marks=needs_gpu)


def shrink_card(monkeypatch, multiprocessors):
    card = cards.card_for(DEVICE)._replace(multiprocessors=multiprocessors)
    monkeypatch.setattr(cards, "_describe", lambda device: card)


@pytest.fixture(autouse=True)
def _few_programs(request, monkeypatch):
    """The interpreter takes as long for an idle program as for a busy one."""
    if not ON_GPU and "kernel" not in request.node.name:
        shrink_card(monkeypatch, 1)


def quantized(family, config="w8", dtype=DTYPE, **options):
    model = tiny(family, **options).to(DEVICE, dtype)
    return model, hf.quantize(model, config=config, backend="cuda", strict=True)


@pytest.fixture(scope="module")
def llama():
    return quantized("llama", pq.preset("w4", group_size=32), num_hidden_layers=2 if ON_GPU else 1)[1]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, BF16], ids=str)
@pytest.mark.parametrize(
    ("batch", "heads", "group", "widths", "past", "window"),
    [
        (1, 1, 4, (128, 128), 200, 0),
        (2, 1, 3, (24, 40), 70, 9),
        (1, 1, 1, (16, 16), 0, 0),
        on_gpu(1, 8, 4, (128, 128), 5000, 0),
        on_gpu(3, 4, 2, (256, 256), 1500, 512),
        on_gpu(40, 8, 20, (96, 96), 300, 0),
    ],
    ids=str,
)
def test_the_attention_kernel(batch, heads, group, widths, past, window, dtype):
    check_attention(batch, heads, group, widths, past, window, dtype)


@pytest.mark.parametrize("multiprocessors", [1, 3])
def test_a_program_of_the_attention_kernel_takes_many_blocks(monkeypatch, multiprocessors):
    shrink_card(monkeypatch, multiprocessors)
    check_attention(2, 1, 2, (32, 32), 450, 0, torch.float16)


@pytest.mark.parametrize("dtype", [torch.float16, BF16], ids=str)
def test_the_attention_kernel_rotates_as_transformers_does(monkeypatch, dtype):
    from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

    from pt2e_quant.kernels.cuda.ops.attention import addresses_of, append_and_attend

    shrink_card(monkeypatch, 4)
    query, key, value, keys, values = (
        randn(2, *size, 24, dtype=dtype) for size in [(4, 1), *[(2, 1)] * 2, *[(2, 9)] * 2]
    )
    cos, sin = randn(2, 2, 1, 24, dtype=dtype)
    unpadded = torch.ones(2, 9, dtype=torch.bool, device=DEVICE)
    state = [torch.tensor(each, device=DEVICE) for each in (8, addresses_of(unpadded, [keys, values]))]
    result = append_and_attend(query, key, value, *state, 0, 0.2, 0, cos[:, None], sin[:, None])
    query, key = apply_rotary_pos_emb(*(each.double() for each in (query, key, cos, sin)))
    assert decibels(keys[:, :, 8:], key) > DECIBELS[dtype]
    keys, values = (each.double().repeat_interleave(2, 1) for each in (keys, values))
    assert decibels(result, ((query @ keys.mT * 0.2).softmax(-1) @ values).transpose(1, 2)) > DECIBELS[dtype]


def check_attention(batch, heads, group, widths, past, window, dtype):
    from pt2e_quant.kernels.cuda.ops.attention import addresses_of, append_and_attend

    query = randn(batch, 1, heads * group, widths[0], dtype=dtype).transpose(1, 2)
    key, value = (randn(batch, heads, 1, 2 * width, dtype=dtype)[..., width:] for width in widths)
    cache = [randn(batch, heads, past + 7, width, dtype=dtype) for width in widths]
    for tensor in cache:
        tensor[:, :, past:] = torch.nan
    unpadded = torch.rand(batch, past + 7).to(DEVICE) > 0.2
    unpadded[0, : past // 2], unpadded[:, past] = False, True
    expected = [tensor.clone() for tensor in cache]
    expected[0][:, :, past], expected[1][:, :, past] = key[:, :, 0], value[:, :, 0]

    state = [torch.tensor(each, device=DEVICE) for each in (past, addresses_of(unpadded, [key, key, *cache]))]
    result = append_and_attend(query, key, value, *state, 1, 0.2, window)

    torch.testing.assert_close(cache, expected, rtol=0, atol=0, equal_nan=True)
    seen = slice(max(past + 1 - window, 0) if window else 0, past + 1)
    keys, values = (tensor[:, :, seen].double().repeat_interleave(group, 1) for tensor in expected)
    scores = (query.double() @ keys.mT * 0.2).masked_fill(~unpadded[:, None, None, seen], -torch.inf)
    assert decibels(result, (scores.softmax(-1) @ values).transpose(1, 2)) > DECIBELS[dtype]
    if ON_GPU:
        assert torch.equal(result, append_and_attend(query, key, value, *state, 1, 0.2, window))


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("gemma3_text", "w8"),
        on_gpu("qwen3_moe", "w8"),
        on_gpu("llama", "w8a8-dynamic"),
        pytest.param("llama", "fp8", marks=[needs_gpu, needs_fp8]),
        on_gpu("qwen3", "w8"),
        on_gpu("phi3", "w8"),
        on_gpu("gpt2", "w8"),
        on_gpu("mixtral", "w8"),
    ],
)
def test_steps_follow_the_float_model(family, config):
    # In 16 bits, or with rounded activations, a near tie could send a token to other experts.
    model, fast = quantized(family, config, torch.float32 if family in ("mixtral", "qwen3_moe") else DTYPE)
    batch = prompts(5, 2, device=DEVICE)
    sequences, logits = generated(fast, batch, 8 if ON_GPU else 2)
    assert decibels(logits, logits_alone(model, batch, sequences)) > (12 if config == "fp8" else 20)
    assert config != "w8" or decibels(logits, logits_alone(fast, batch, sequences)) > SAME


def test_blocks_share_their_compiled_code_and_attention_takes_over_the_rotation(monkeypatch):
    def islands(depth):
        compiled = []
        monkeypatch.setattr(torch, "compile", lambda function, **_: compiled.append(function) or function)
        with without_interpreting():
            generated(quantized("qwen3", num_hidden_layers=depth)[1], prompts(1, device=DEVICE), 2)
        return [function.__self__.code for function in compiled]

    codes = islands(3)
    assert codes == islands(2)
    assert any("aten.cos" in code for code in codes)
    assert not any("aten.neg" in code for code in codes)


def test_one_step_serves_a_growing_cache_and_two_caches_in_turn(llama):
    texts = [prompts(count, device=DEVICE)["input_ids"] for count in (66, 6)]
    outputs = [[llama(text[:, :-3])] for text in texts]
    for place in range(-3, 0):
        for text, so_far in zip(texts, outputs, strict=True):
            so_far.append(llama(text[:, place, None], past_key_values=so_far[-1][1]))
    for text, so_far in zip(texts, outputs, strict=True):
        assert decibels(torch.cat([each.logits for each in so_far[1:]], 1), llama(text).logits[:, -3:]) > SAME


@needs_gpu  # the interpreter is slow, and tests/test_hf.py reorders the same cache
def test_beams_keep_their_own_past(llama):
    options = {"num_beams": 2, "num_return_sequences": 2, "length_penalty": 0.0, "max_new_tokens": 4}
    output = llama.generate(**prompts(3, device=DEVICE), **options, return_dict_in_generate=True, output_scores=True)
    chances = llama(output.sequences[:, :-1]).logits[:, 2:].float().log_softmax(-1)
    expected = chances.gather(2, output.sequences[:, 3:, None]).sum((1, 2))
    assert decibels(output.sequences_scores, expected) > SAME + 10


@needs_gpu
def test_a_step_made_in_inference_mode_runs_outside_it_and_repeats(llama):
    fresh, batch = copy.deepcopy(llama), prompts(3, device=DEVICE)
    with torch.inference_mode():
        first = generated(fresh, batch, 2)[1]
    assert torch.equal(first, generated(fresh, batch, 2)[1])


@needs_gpu
def test_a_step_does_not_wait_for_the_gpu(llama):
    token = prompts(1, device=DEVICE)["input_ids"]
    cache = llama(token)[1]
    llama(token, past_key_values=cache)
    torch.cuda.set_sync_debug_mode("error")
    try:
        logits = llama(token, past_key_values=cache).logits
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert decibels(logits, llama(token.repeat(1, 3)).logits[:, -1:]) > SAME


@needs_gpu
def test_a_folder_is_loaded_onto_the_gpu_in_its_dtype(tmp_path):
    model = tiny("llama").bfloat16()
    model.save_pretrained(tmp_path)
    fast, batch = hf.quantize(tmp_path, config="w8", backend="cuda"), prompts(5, device=DEVICE)
    assert (fast.device.type, fast.dtype) == ("cuda", torch.bfloat16)
    assert decibels(fast(**batch).logits, model.to(DEVICE)(**batch).logits) > 20
