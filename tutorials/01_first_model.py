"""A first quantized model."""

import digits
import torch

import pt2e_quant as pq
from pt2e_quant.quantizers import X86Quantizer

model = digits.trained_model()
print(f"float: {digits.accuracy(model):.1f}%")

# One call does it all. It needs an example, to export the model, and typical inputs, to see how large activations get.
fast = pq.quantize(model, digits.EXAMPLE, digits.CALIBRATION)
print(f"int8: {digits.accuracy(fast):.1f}%")

# The call takes four steps. The quantizer says what to quantize, and prepare puts an observer at each such place.
prepared = pq.prepare_pt2e(torch.export.export(model, digits.EXAMPLE), X86Quantizer("w8a8"))
# The prepared model still computes in float, while its observers watch.
pq.calibrate(prepared, digits.CALIBRATION)
# Converting rounds the weights, and spells out each rounding of an activation. This is the graph to save or export.
converted = pq.convert_pt2e(prepared)
# Lowering replaces those ops by integer kernels.
fast = pq.lower(converted, "x86")

# Never take on trust that a model was quantized. The report names each layer's kernel, or why it has none.
print(pq.report(fast, model, [images for images, _ in digits.TEST]))
