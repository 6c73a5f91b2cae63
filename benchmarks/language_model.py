"""Measures a quantized Llama: its speed beside llama.cpp's Q4_0, and its perplexity beside float."""

import argparse
import ctypes
import math
import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F
from llama import Llama

import pt2e_quant as pq
from pt2e_quant.flow.batches import Call
from pt2e_quant.reporting.stopwatch import latencies

PREFILL, DECODE, WINDOW = 128, 64, 512  # tokens
GGUF_NAMES = {
    "layers": "blk",
    "embed_tokens": "token_embd",
    "norm": "output_norm",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "q_proj": "attn_q",
    "k_proj": "attn_k",
    "v_proj": "attn_v",
    "o_proj": "attn_output",
    "gate_proj": "ffn_gate",
    "up_proj": "ffn_up",
    "down_proj": "ffn_down",
}


def windows(name, path, count):
    """The first `count` windows of a text, as (tokens, positions)."""
    from transformers import AutoTokenizer

    text = path.read_text(encoding="utf-8-sig")
    tokens = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt", verbose=False).input_ids
    return [(window, torch.arange(WINDOW)) for window in tokens.split(WINDOW, 1)[:count] if window.numel() == WINDOW]


def ours(name, config, work):
    """Returns step(start, width), which feeds `width` tokens at position `start`, and the package's size."""
    length = torch.export.Dim("length", max=PREFILL)
    shapes, example = ({1: length}, {0: length}), (torch.arange(5, 13)[None], torch.arange(8))
    lowered = pq.quantize(Llama(name), example, backend="x86", config=config, dynamic_shapes=shapes)
    pq.export_aoti(lowered, example, work / "ours.pt2", dynamic_shapes=shapes)
    run, tokens, positions = pq.load_aoti(work / "ours.pt2"), torch.arange(5, 5 + PREFILL)[None], torch.arange(PREFILL)

    def step(start, width):
        return run(tokens[:, start : start + width].clone(), positions[start : start + width].clone())

    for start, width in ((0, 16), (16, 1), (17, 1)):  # the package that gets timed has to be right
        expected = lowered(tokens[:, start : start + width].clone(), positions[start : start + width].clone())
        assert (step(start, width) - expected).norm() < 0.1 * expected.norm(), "the package and the module differ"
    return step, (work / "ours.pt2").stat().st_size


def write_gguf(model, path):
    import gguf

    c, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_context_length(2048)
    writer.add_embedding_length(c["hidden_size"])
    writer.add_block_count(c["num_hidden_layers"])
    writer.add_feed_forward_length(c["intermediate_size"])
    writer.add_head_count(c["num_attention_heads"])
    writer.add_head_count_kv(c["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(c["rms_norm_eps"])
    writer.add_vocab_size(c["vocab_size"])
    writer.add_tokenizer_model("no_vocab")
    for key, value in model.state_dict().items():
        writer.add_tensor(".".join(GGUF_NAMES.get(part, part) for part in key.split(".")), value.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def llama_cpp(name, work):
    """The same as `ours`, with every matrix in Q4_0. For timing only: rotary halves are not reordered."""
    import llama_cpp as lc

    source, target = work / "f32.gguf", work / "q4_0.gguf"
    write_gguf(Llama(name), source)
    lc.llama_backend_init()
    options = lc.llama_model_quantize_default_params()
    options.ftype, options.pure = lc.LLAMA_FTYPE_MOSTLY_Q4_0, True
    assert lc.llama_model_quantize(bytes(source), bytes(target), ctypes.byref(options)) == 0
    options = lc.llama_context_default_params()
    options.n_ctx = 256
    options.n_threads = options.n_threads_batch = torch.get_num_threads()
    model = lc.llama_model_load_from_file(bytes(target), lc.llama_model_default_params())
    context = lc.llama_init_from_model(model, options)

    def step(start, width):
        if start == 0:
            lc.llama_memory_clear(lc.llama_get_memory(context), True)
        tokens = (lc.llama_token * width)(*range(5 + start, 5 + start + width))
        assert lc.llama_decode(context, lc.llama_batch_get_one(tokens, width)) == 0

    return step, target.stat().st_size


@torch.no_grad()
def speed(name, config="w4a8-dynamic"):
    """Prints and returns (prefill tokens/s, decode tokens/s, MB) for "ours" and "llama.cpp"."""
    with tempfile.TemporaryDirectory() as work:
        built = {"ours": ours(name, config, Path(work)), "llama.cpp": llama_cpp(name, Path(work))}

        def rates(steps, width):
            runners = {who: lambda s=step: [s(i, width) for i in range(steps)] for who, (step, _) in built.items()}
            return {who: 1e3 * steps * width / ms for who, ms in latencies(runners, Call((), {}), seconds=1).items()}

        prefill, decode = rates(1, PREFILL), rates(DECODE, 1)
    results = {who: (prefill[who], decode[who], size / 1e6) for who, (_, size) in built.items()}
    for who, figures in results.items():
        print("{:10} prefill {:6.0f} tokens/s   decode {:5.0f} tokens/s   {:6.1f} MB".format(who, *figures))
    return results


@torch.no_grad()
def perplexity(name, texts, config="w4a8-dynamic", algorithms=None):
    """Prints and returns the float model's perplexity and the lowered model's."""
    model, evaluation = Llama(name, context=WINDOW, last_only=False), windows(name, texts[1], 16)

    def score(run):
        losses = [F.cross_entropy(run(tokens, positions)[0, :-1], tokens[0, 1:]) for tokens, positions in evaluation]
        return math.exp(torch.stack(losses).mean())

    reference = score(model)
    calibration = windows(name, texts[0], 32)
    batches = calibration if algorithms else None
    quantized = score(pq.quantize(model, calibration[0], batches, backend="x86", config=config, algorithms=algorithms))
    print(f"perplexity: float {reference:.2f}, ours {quantized:.2f}")
    return reference, quantized


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("speed", "perplexity"))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--config", default="w4a8-dynamic")
    parser.add_argument("--algorithms", help="our recovery methods, for perplexity: best")
    parser.add_argument("--texts", nargs=2, type=Path, metavar=("CALIBRATION", "EVALUATION"), help="for perplexity")
    o = parser.parse_args()
    if o.what == "perplexity" and not o.texts:
        parser.error("perplexity needs --texts")
    torch.set_num_threads(2)
    speed(o.model, o.config) if o.what == "speed" else perplexity(o.model, o.texts, o.config, o.algorithms)
