"""Times transformers models that are quantized in place against float32, on one thread and random inputs."""

import argparse
from functools import partial

import torch
import transformers
from eager import median_seconds

from pt2e_quant import hf

CASES = {
    "minilm": ("sentence-transformers/all-MiniLM-L6-v2", [(1, 16), (32, 64)]),
    "bert": ("google-bert/bert-base-uncased", [(1, 16), (8, 128)]),
    "vit": ("google/vit-base-patch16-224", [(1, 3, 224, 224)]),
    "wav2vec2": ("facebook/wav2vec2-base-960h", [(1, 80_000)]),
    "detr": ("facebook/detr-resnet-50", [(1, 3, 480, 640)]),
}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=CASES)
    name, shapes = CASES[parser.parse_args().case]
    torch.set_num_threads(1)
    model = transformers.AutoModel.from_pretrained(name)
    fast = hf.quantize(model)
    for shape in shapes:
        x = torch.randint(1000, 9000, shape) if model.main_input_name == "input_ids" else torch.randn(shape)
        before, after = median_seconds([partial(model, x), partial(fast, x)], rounds=5)
        print(f"{name} {list(shape)}: {before * 1e3:.1f} ms, quantized {after * 1e3:.1f} ms, {before / after:.1f}x")


if __name__ == "__main__":
    main()
