"""An int4 language model: quantize it, save it, and stream an answer from the saved copy."""

import argparse
import tempfile
from pathlib import Path

from transformers import AutoTokenizer, TextStreamer

from pt2e_quant import hf

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("prompt", nargs="?", default="Why is the sky blue?")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
options = parser.parse_args()

# Activations are quantized for each token as it comes, so this preset needs no calibration data.
model = hf.quantize(options.model, config="w4a8-dynamic")

with tempfile.TemporaryDirectory() as folder:
    model.save_pretrained(folder)
    print(f"saved: {sum(file.stat().st_size for file in Path(folder).iterdir()) / 1e6:.1f} MB")
    model, tokenizer = hf.load(folder), AutoTokenizer.from_pretrained(folder)

# From here on, it is used as any transformers model is.
chat = [{"role": "user", "content": options.prompt}]
prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
model.generate(**prompt, max_new_tokens=128, do_sample=False, streamer=streamer)
