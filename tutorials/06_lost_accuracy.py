"""Finding where accuracy is lost, and mending it."""

import copy

import digits
import torch

import pt2e_quant as pq

# Large models often have a few channels that are far larger than the rest. To get that fault in a small model, make
# one channel 2000 times as large, and the weights that read it as much smaller. In float nothing changes.
model = copy.deepcopy(digits.trained_model())
with torch.no_grad():
    model[4].weight[0] *= 2000
    model[4].bias[0] *= 2000
    model[6].weight[:, 0] /= 2000
print(f"float: {digits.accuracy(model):.1f}%")

plain = pq.quantize(model, digits.EXAMPLE, digits.CALIBRATION)
print(f"plain rounding: {digits.accuracy(plain):.1f}%")

# A layer's own error is what it adds when all before it are exact, so the lowest figure points at the cause.
# report.to_html(path) also draws the histograms.
report = pq.report(plain, model, [images for images, _ in digits.TEST])
worst = min(report.layers, key=lambda layer: layer.own_sqnr)
print(f"{report}\nThe worst is layer {worst.name}.")

# Recovery methods cost nothing at inference. "best" tries those that suit, and checks them on held-out batches.
mended = pq.quantize(model, digits.EXAMPLE, digits.CALIBRATION, algorithms="best")
print(f"with recovery: {digits.accuracy(mended):.1f}%")

# Given a way to score the model, tune goes further if it must: it widens the fewest layers that meet your budget.
tuned = pq.tune(model, digits.EXAMPLE, digits.CALIBRATION, evaluate=digits.accuracy, max_drop=1.0)
print(f"{tuned}\ntuned: {digits.accuracy(tuned.model):.1f}%")
