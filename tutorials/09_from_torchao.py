"""Moving from torchao."""

import digits
import torch
from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as theirs

import pt2e_quant as pq

# This line was: from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
from pt2e_quant import convert_pt2e, prepare_pt2e
from pt2e_quant.quantizers import X86Quantizer

model = digits.trained_model()

# The rest of a torchao program stays as it is, with its quantizer and that one's observers.
quantizer = theirs.XNNPACKQuantizer().set_global(theirs.get_symmetric_quantization_config(is_per_channel=True))
prepared = prepare_pt2e(torch.export.export(model, digits.EXAMPLE).module(), quantizer)
for images in digits.CALIBRATION:
    prepared(images)
converted = convert_pt2e(prepared)
print(f"their quantizer: {digits.accuracy(converted):.1f}%")

# In the place of torch.compile with freezing, lower the graph. strict makes sure that no layer stays in float.
print(f"on our kernels: {digits.accuracy(pq.lower(converted, 'x86', strict=True)):.1f}%")

# Our quantizers take a preset's name for a config. They have no reduce_range, because the kernels do not saturate.
quantizer = X86Quantizer("w8a8").set_module_type(torch.nn.Linear, "w8a8-dynamic")
print(
    f"our quantizer: {digits.accuracy(pq.quantize(model, digits.EXAMPLE, digits.CALIBRATION, config=quantizer)):.1f}%"
)

# torchao's quantize_ changes a model in place. quantize_weights returns a copy.
print(f"without export: {digits.accuracy(pq.quantize_weights(model, 'w8')):.1f}%")
