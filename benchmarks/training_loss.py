"""Trains a small transformer on the bytes of a text: in float, in fp8 with each scaling, and with 2:4 sparsity.

All runs start from the same weights and see the same batches. The text is Python's language reference by default.
"""

import argparse
import copy
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import nn

import pt2e_quant as pq

LENGTH, WIDTH, BATCH = 32, 64, 16


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.positions = nn.Embedding(256, WIDTH), nn.Parameter(torch.randn(LENGTH, WIDTH))
        layer = nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, 0.0, batch_first=True, norm_first=True)
        self.layers = nn.TransformerEncoder(layer, 2, nn.LayerNorm(WIDTH), enable_nested_tensor=False)
        self.head = nn.Linear(WIDTH, 256)
        self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(LENGTH))

    def forward(self, text):
        logits = self.head(self.layers(self.table(text[:, :-1]) + self.positions, self.mask, is_causal=True))
        return F.cross_entropy(logits.flatten(0, 1), text[:, 1:].flatten())


def held_out_loss(model, batches, held_out):
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=len(batches), pct_start=0.1)
    for batch in batches:
        optimizer.zero_grad()
        model(batch.to(held_out.device)).backward()
        optimizer.step()
        schedule.step()
    with torch.no_grad():
        return torch.stack([model.eval()(batch) for batch in held_out.split(BATCH)]).mean().item()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path)
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    torch.manual_seed(0)
    text = options.text.read_bytes() if options.text else "".join(topics.values()).encode()
    windows = torch.tensor(list(text)).unfold(0, LENGTH + 1, LENGTH + 1)
    held_out, training = windows[torch.randperm(len(windows))].tensor_split([512])
    batches = training[torch.randint(len(training), (options.steps, BATCH))]
    start, held_out = LanguageModel().to(options.device), held_out.to(options.device)
    in_float = held_out_loss(copy.deepcopy(start), batches, held_out)
    print(f"{'float':12} {in_float:.4f}")
    variants = {f"fp8, {scaling}": pq.prepare_fp8_training(start, scaling) for scaling in ("tensor", "axis", "block")}
    for name, model in (variants | {"2:4": pq.prepare_sparse_training(start)}).items():
        loss = held_out_loss(model, batches, held_out)
        print(f"{name:12} {loss:.4f} {loss / in_float - 1:+.1%}", flush=True)
