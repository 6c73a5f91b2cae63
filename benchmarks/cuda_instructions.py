"""Counts the instructions that the one-row kernel issues for each weight, in its SASS. It needs no GPU.

python benchmarks/cuda_instructions.py

An H100 issues about 5 in the time that its memory takes to deliver a 4-bit weight.
"""

import re
import sys
from typing import Any

import torch
from cuda_compiling import A100, Launch, compiling_for, dump
from cuda_decoder import Shape

import pt2e_quant as pq
from pt2e_quant.kernels.cuda import Epilogue, Prologue, cards, load, packing
from pt2e_quant.numerics.affine import QParams

MOST_FOR_INT4 = 4
FORMATS: dict[str, tuple[str, int, dict[str, Any]]] = {
    "int4, groups of 128": ("int4", 128, {"symmetric": True}),
    "int4, groups of 128, zero points": ("uint4", 128, {}),
    "int4, groups of 32": ("int4", 32, {"symmetric": True}),
    "mxfp4": ("mxfp4", 32, {}),
    "nvfp4": ("nvfp4", 16, {}),
}


def instructions_per_weight(launch: Launch) -> float:
    """Count the loop that multiplies. Where the compiler has unrolled it whole, all of the kernel counts."""
    sass, options = dump(launch.kernel, "--dump-sass"), launch.options
    code = [(int(at, 16), text) for at, text in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?);", sass) if text != "NOP"]
    jumps = [(int(found[1], 16), at) for at, text in code if (found := re.search(r"BRA.*0x([0-9a-f]+)", text))]
    loops = [[text for at, text in code if start <= at <= end] for start, end in jumps]
    body = next((loop for loop in loops if any("HMMA" in text for text in loop)), [text for _, text in code])
    # One HMMA takes 16 outputs by 16 inputs from a warp's 32 threads, and a narrower tile repeats its outputs.
    weights_per_thread = sum("HMMA" in text for text in body) * min(options["BLOCK_N"], 16) * 16 / 32
    return len(body) / weights_per_thread


def one_row(card: cards.Card, name: str, outputs: int, inputs: int, dtype: torch.dtype, prologue: str) -> Launch:
    format, group, options = FORMATS[name]
    q = pq.quantize_tensor(torch.randn(packing.PANEL, inputs), format, (1, group), **options)
    panel = packing.pack_low_bit(q.int_repr(), QParams(q.q_scale(), q.q_zero_point()), q.format, q.block)
    tables = [None if t is None else t.new_empty(len(t), outputs, *t.shape[2:]) for t in (panel.weight, *panel[2:4])]
    weights = (tables[0], torch.empty(outputs), *tables[1:], *panel[4:])
    x = torch.empty(1, inputs, dtype=dtype)
    factor = {"none": None, "rms_norm": x[0], "silu": x}[prologue]
    with compiling_for(card) as launches:
        load().narrow_linear(x, inputs, *weights, *Epilogue(), *Prologue(prologue, factor, 1e-5))
    return launches[0]


def main() -> None:
    prologues, worst = {"qkv": "rms_norm", "gate_up": "rms_norm", "down": "silu"}, 0.0
    print("Instructions a weight, over Llama-8B's matrices in fp16 and bf16: alone, and with their norms and gates")
    for card in (cards.H100, A100):
        for name in FORMATS:
            alone, fused = (
                [
                    instructions_per_weight(one_row(card, name, *shape, dtype, chosen.get(matrix, "none")))
                    for matrix, shape in Shape().matrices.items()
                    for dtype in (torch.float16, torch.bfloat16)
                ]
                for chosen in ({}, prologues)
            )
            print(f"{card.name}  {name:<34}{min(alone):.2f} to {max(alone):.2f}   {min(fused):.2f} to {max(fused):.2f}")
            worst = max(worst, *alone) if name.startswith("int4") else worst
    if worst > MOST_FOR_INT4:
        sys.exit(f"int4 takes up to {worst:.2f} instructions a weight, and should take at most {MOST_FOR_INT4}.")


if __name__ == "__main__":
    main()
