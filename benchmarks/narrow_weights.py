"""Times one row of int8 activations against weights of each width, in a matrix that is too large for the cache."""

import statistics
import time

import torch
from torch import nn

import pt2e_quant as pq

INPUTS, OUTPUTS = 4096, 65536

if __name__ == "__main__":
    torch.set_grad_enabled(False)
    layer, x = nn.Linear(INPUTS, OUTPUTS, bias=False), torch.randn(1, INPUTS)
    dynamic = pq.preset("w8a8-dynamic").input_activation
    specs = {
        bits: pq.QuantizationSpec(f"int{bits}", (1, 32 if bits < 8 else -1), symmetric=True)
        for bits in (2, 3, 4, 5, 6, 8)
    }
    models = {
        bits: pq.quantize_weights(layer, pq.QuantizationConfig(dynamic, weight=spec)) for bits, spec in specs.items()
    }
    seconds: dict[int, list[float]] = {bits: [] for bits in models}
    for _ in range(60):
        for bits, model in models.items():
            start = time.perf_counter()
            model(x)
            seconds[bits].append(time.perf_counter() - start)
    for bits, model in models.items():
        median = statistics.median(seconds[bits])
        print(f"{bits} bits {1e3 * median:6.2f} ms {model.weight.nbytes / median / 1e9:5.1f} GB/s")
