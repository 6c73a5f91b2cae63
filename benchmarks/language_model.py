"""Measures transformers models through their own `generate`, beside llama.cpp and CTranslate2."""

import argparse
import ctypes
import json
import re
import resource
import tempfile
import time
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

from pt2e_quant import hf, report
from pt2e_quant.flow.batches import Call
from pt2e_quant.reporting.stopwatch import latencies

NEW, WINDOW, PROMPTS = 64, 512, (128, 2048)  # tokens
SHAPES = {"1b": (2048, 8192, 16, True), "8b": (4096, 14336, 32, False)}  # hidden, intermediate, layers, tied
GGUF_NAMES = {
    "layers": "blk",
    "embed_tokens": "token_embd",
    "lm_head": "output",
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


def checkpoint(name):
    """Return the name, or for "1b" and "8b" a folder with random bfloat16 weights in the shapes of that Llama 3."""
    if name not in SHAPES:
        return name
    folder = Path(tempfile.gettempdir(), f"llama-{name}")
    if not (folder / "config.json").exists():
        hidden, inner, layers, tied = SHAPES[name]
        sizes = {"hidden_size": hidden, "intermediate_size": inner, "num_hidden_layers": layers, "vocab_size": 128256}
        config = transformers.LlamaConfig(**sizes, num_key_value_heads=8, tie_word_embeddings=tied, dtype="bfloat16")
        config.architectures, config.max_position_embeddings = ["LlamaForCausalLM"], 8192
        with torch.device("meta"):
            shapes = {key: each.shape for key, each in transformers.LlamaForCausalLM(config).named_parameters()}
        folder.mkdir(exist_ok=True)
        files = {key: f"model-{index // 36:05}.safetensors" for index, key in enumerate(shapes)}
        for file in sorted(set(files.values())):
            shard = {key: torch.empty(shapes[key], dtype=torch.bfloat16) for key in files if files[key] == file}
            save_file({key: x.normal_(x.dim() == 1, 0.02) for key, x in shard.items()}, folder / file, {"format": "pt"})
        (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
        config.save_pretrained(folder)
    return str(folder)


def greedy(model, count, **inputs):
    return model.generate(**inputs, min_new_tokens=count, max_new_tokens=count, do_sample=False, num_beams=1)


def write_gguf(model, path):
    import gguf

    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_context_length(8192)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("no_vocab")
    for key, value in model.named_parameters():
        name = ".".join(
            GGUF_NAMES.get(part, part) for part in re.sub(r"^model\.|self_attn\.|mlp\.", "", key).split(".")
        )
        writer.add_tensor(name, (value if value.dim() > 1 else value.float()).numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def llama_cpp(name, work):
    """Return generate(prompt, count, tick), with each matrix in Q4_0. For timing only: rotary halves are not moved."""
    import llama_cpp as lc
    import numpy as np

    source, target = work / "f16.gguf", work / "q4_0.gguf"
    write_gguf(transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float16), source)
    lc.llama_backend_init()
    options = lc.llama_model_quantize_default_params()
    options.ftype, options.pure = lc.LLAMA_FTYPE_MOSTLY_Q4_0, True
    assert lc.llama_model_quantize(bytes(source), bytes(target), ctypes.byref(options)) == 0
    options = lc.llama_context_default_params()
    options.n_ctx = options.n_batch = max(PROMPTS) + 256
    options.n_threads = options.n_threads_batch = torch.get_num_threads()
    model = lc.llama_model_load_from_file(bytes(target), lc.llama_model_default_params())
    state, words = lc.llama_init_from_model(model, options), transformers.AutoConfig.from_pretrained(name).vocab_size

    def generate(prompt, count, tick):
        lc.llama_memory_clear(lc.llama_get_memory(state), False)
        tokens = prompt[0].tolist()
        for _ in range(count):
            array = (lc.llama_token * len(tokens))(*tokens)
            assert lc.llama_decode(state, lc.llama_batch_get_one(array, len(tokens))) == 0
            tokens = [int(np.ctypeslib.as_array(lc.llama_get_logits_ith(state, -1), (words,)).argmax())]
            tick()

    return generate


def speed(name, options):
    """Print the best of three rounds, in which the two take turns on a new prompt."""
    model = hf.quantize(name, config=options.config or "w4a8-dynamic")

    def ours(prompt, count, tick):
        noting = [lambda tokens, scores: tick() or scores]
        greedy(model, count, input_ids=prompt, attention_mask=torch.ones_like(prompt), logits_processor=noting)

    def rates(generate, prompt):
        time.sleep(0.25)  # the other's threads stop spinning
        ticks = [time.perf_counter()]
        generate(prompt, NEW + 1, lambda: ticks.append(time.perf_counter()))
        return prompt.shape[1] / (ticks[1] - ticks[0]), NEW / (ticks[-1] - ticks[1])

    with tempfile.TemporaryDirectory() as work:
        runners = {"pt2e_quant": ours, "llama.cpp": llama_cpp(name, Path(work))}
        for length in PROMPTS:
            rounds = [[rates(run, x) for run in runners.values()] for x in torch.randint(10, 20000, (3, 1, length))]
            for who, (prefill, decode) in zip(runners, torch.tensor(rounds).amax(0), strict=True):
                print(f"{who:12}prompt of {length:5}   prefill {prefill:7.1f} tokens/s   decode {decode:6.1f} tokens/s")


def encoder_decoder(name, options):
    """Time 64 tokens: from 30 s of noise for a speech model, and from 64 tokens for the others."""
    import ctranslate2

    model = hf.quantize(name, config=options.config or "w8a8-dynamic")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    with tempfile.TemporaryDirectory() as work:
        folder = ctranslate2.converters.TransformersConverter(name).convert(f"{work}/model", quantization="int8")
        kind = ctranslate2.Translator if model.main_input_name == "input_ids" else ctranslate2.models.Whisper
        peer = kind(folder, compute_type="int8", intra_threads=torch.get_num_threads())
    if kind is ctranslate2.Translator:
        inputs, source = {"input_ids": torch.arange(100, 164)[None]}, tokenizer.convert_ids_to_tokens(range(100, 164))
        settings = {"beam_size": 1, "min_decoding_length": NEW, "max_decoding_length": NEW}

        def theirs():
            return peer.translate_batch([source], **settings)[0].hypotheses[0]
    else:
        noise = 0.3 * torch.randn(1, model.config.num_mel_bins, 3000)
        inputs = {"input_features": noise, "language": "en", "task": "transcribe", "force_unique_generate_call": True}
        first = tokenizer.convert_tokens_to_ids(
            ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
        )
        # It writes half of max_length.
        settings = {"beam_size": 1, "max_length": 2 * NEW, "suppress_tokens": [-1, tokenizer.eos_token_id]}

        def theirs():
            return peer.generate(ctranslate2.StorageView.from_array(noise.numpy()), [first], **settings)[0].sequences[0]

    assert abs(len(theirs()) - NEW) <= 2
    runners = {"pt2e_quant": lambda: greedy(model, NEW, **inputs), "CTranslate2": theirs}
    for who, milliseconds in latencies(runners, Call((), {}), seconds=3).items():
        print(f"{who:12}{milliseconds:8.0f} ms")


def start(name, options):
    """Time a checkpoint's way to its first tokens, and then a saved copy's. The kernels must be built."""
    prompt, begin = torch.arange(10, 42)[None], time.perf_counter()
    greedy(model := hf.quantize(name, config=options.config or "w4a8-dynamic"), 2, input_ids=prompt)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(f"hf.quantize: {time.perf_counter() - begin:.0f} s to the first tokens, in {peak:.1f} GB")
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        del model
        size, begin = Path(folder, "quantized.safetensors").stat().st_size, time.perf_counter()
        greedy(hf.load(folder), 2, input_ids=prompt)
        print(f"hf.load: {time.perf_counter() - begin:.1f} s to the first tokens, from {size / 1e6:.0f} MB")


def perplexity(name, options):
    def windows(path, count):
        text, tokenizer = path.read_text(encoding="utf-8-sig"), transformers.AutoTokenizer.from_pretrained(name)
        return tokenizer(text, return_tensors="pt", verbose=False).input_ids.split(WINDOW, 1)[:count]

    calibration = windows(options.texts[0], 32) if options.algorithms else None
    settings = {"config": options.config or "w4a8-dynamic", "algorithms": options.algorithms}
    reference = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model = hf.quantize(name, calibration=calibration, **settings)
    print(str(report(model, reference, windows(options.texts[1], 16))).splitlines()[-1])


if __name__ == "__main__":
    commands = {each.__name__: each for each in (speed, encoder_decoder, start, perplexity)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=commands)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name, a folder, 1b or 8b")
    parser.add_argument("--config")
    parser.add_argument("--algorithms", help="recovery methods, for perplexity: fast or best")
    parser.add_argument("--texts", nargs=2, type=Path, metavar=("CALIBRATION", "EVALUATION"), help="for perplexity")
    given = parser.parse_args()
    if given.what == "perplexity" and not given.texts:
        parser.error("perplexity needs --texts")
    torch.set_num_threads(2)
    transformers.logging.set_verbosity_error()
    with torch.no_grad():
        commands[given.what](checkpoint(given.model), given)
