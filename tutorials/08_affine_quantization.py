"""Affine quantization: a value is (code - zero point) * scale."""

import torch

import pt2e_quant as pq
from pt2e_quant.numerics.formats import FORMATS, Format


def decibels(quantized, exact):
    return 20 * (exact.norm() / (quantized.dequantize() - exact).norm()).log10()


x = torch.tensor([-0.4, 0.0, 0.3, 1.0])
q = pq.quantize_tensor(x, "uint3")
print(f"codes {q.int_repr().tolist()}, scale {float(q.q_scale()):.2f}, zero point {int(q.q_zero_point())}")

# A block is the part of a tensor that shares one scale. -1 stands for a whole axis. Smaller blocks follow the values
# more closely, and spend more bytes on scales.
torch.manual_seed(0)
weight = torch.randn(256, 256) * torch.rand(256, 1) * torch.rand(1, 256).pow(4)
for name, block in {"tensor": None, "tile": (64, 64), "row": (1, -1), "group": (1, 32)}.items():
    q = pq.quantize_tensor(weight, "uint4", block)
    print(f"per {name}: {decibels(q, weight):.1f} dB in {q.nbytes:,} bytes")

# An integer zero point is itself a code, so zero stays exactly zero, as padding and ReLU need. tinygemm adds a float
# offset instead. That puts a code on each end of the range, but none on zero.
x = torch.tensor([-0.37, 0.0, 0.5, 1.0])
for name, float_offset in {"zero point": False, "offset": True}.items():
    print(f"{name}:", *(f"{v:.3f}" for v in pq.quantize_tensor(x, "uint3", float_offset=float_offset).dequantize()))

# A format is only a description. This one has a sign, 2 bits of exponent and 2 of mantissa. Its steps grow with the
# values, which suits weights with long tails. To keep it, add it to the table in numerics/formats.py.
FORMATS["fp5_e2m2"] = Format("fp5_e2m2", bits=5, min=-7.0, max=7.0, dtype=torch.uint8, mantissa_bits=2)
for format in ("int5", "fp5_e2m2"):
    print(f"{format}: {decibels(pq.quantize_tensor(weight, format, (1, -1), symmetric=True), weight):.1f} dB")
