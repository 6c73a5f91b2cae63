"""Times one row of int8 activations against weights of each width, in a matrix that is too large for the cache."""

import statistics
import time
from dataclasses import replace

import torch
from torch import nn

import pt2e_quant as pq

INPUTS, OUTPUTS = 4096, 65536


def config(bits: float) -> pq.QuantizationConfig:
    """A preset, without its search for the best scales, which takes long on so large a matrix."""
    preset = pq.preset(f"w{bits}a8-dynamic")
    return preset if bits < 2 else replace(preset, weight=replace(preset.weight, observer=None))


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    layer, x = nn.Linear(INPUTS, OUTPUTS, bias=False), torch.randn(1, INPUTS)
    models = {bits: pq.quantize_weights(layer, config(bits)) for bits in (1.58, 2, 3, 4, 5, 6, 8)}
    seconds: dict[float, list[float]] = {bits: [] for bits in models}
    for _ in range(60):
        for bits, model in models.items():
            start = time.perf_counter()
            model(x)
            seconds[bits].append(time.perf_counter() - start)
    for bits, model in models.items():
        median = statistics.median(seconds[bits])
        print(f"{bits:4} bits {1e3 * median:6.2f} ms {model.weight.nbytes / median / 1e9:5.1f} GB/s")
