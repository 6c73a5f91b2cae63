"""Quantization-aware training, for formats so narrow that rounding a finished model breaks it."""

import digits
import torch

import pt2e_quant as pq
from pt2e_quant.quantizers import X86Quantizer

# Four values for each weight, and sixteen for each activation.
config = pq.QuantizationConfig(
    pq.QuantizationSpec("uint4", observer=pq.HistogramObserver),
    weight=pq.QuantizationSpec("int2", (1, -1), symmetric=True),
)
model = digits.trained_model()
print(f"float: {digits.accuracy(model):.1f}%")
print(f"rounded: {digits.accuracy(pq.quantize(model, digits.EXAMPLE, digits.CALIBRATION, config=config)):.1f}%")

# The prepared model rounds in its forward pass, and lets gradients through as if it did not.
trained = pq.prepare_qat_pt2e(torch.export.export(model, digits.EXAMPLE), X86Quantizer(config), learn_scales=True)
# Start from calibrated ranges, and from then on leave them to the optimizer.
pq.calibrate(trained, digits.CALIBRATION)
pq.freeze(trained, observers=True, batch_norm=False)
digits.train(trained, epochs=5)

# From here on it is a calibrated model like any other.
print(f"after QAT: {digits.accuracy(pq.lower(pq.convert_pt2e(trained), 'x86')):.1f}%")
