"""Measures how much QAT wins back of the accuracy that rounding loses, on scikit-learn's handwritten digits.

Each seed draws its own split and initial weights. Quantized models are scored on the x86 kernels.
"""

import argparse
import copy
import statistics

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn

import pt2e_quant as pq
from pt2e_quant.quantizers import X86Quantizer

BATCH, EPOCHS, TEST_IMAGES = 64, 20, 600


def perceptron():
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 10))


def convolutional():
    def block(inputs, outputs, stride):
        return nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()

    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(0.1), nn.Linear(32, 10)
    return nn.Sequential(*block(1, 16, 1), *block(16, 16, 2), *block(16, 32, 1), *head)


W2A4 = pq.QuantizationConfig(
    pq.QuantizationSpec("uint4", observer=pq.HistogramObserver),
    weight=pq.QuantizationSpec("int2", (1, -1), symmetric=True),
    name="w2a4, per channel",
)
TASKS = [(perceptron, pq.preset("w2a8-dynamic")), (perceptron, pq.preset("w1.58a8-dynamic")), (convolutional, W2A4)]


def train(model, images, labels, before_epoch=lambda epoch: None):
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS)
    model.train()
    for epoch in range(EPOCHS):
        before_epoch(epoch)
        for batch in torch.randperm(len(images)).split(BATCH):
            optimizer.zero_grad()
            F.cross_entropy(model(images[batch]), labels[batch]).backward()
            optimizer.step()
        schedule.step()
    return model.eval()


def measure(make, config, images, labels):
    """Return the accuracy in float, after post-training quantization, and after QAT."""
    test, training = torch.randperm(len(images)).tensor_split([TEST_IMAGES])
    data, batches = (images[training], labels[training]), images[training].split(BATCH)
    model = train(make(), *data)
    program = torch.export.export(model, batches[:1], dynamic_shapes=({0: torch.export.Dim("batch")},))
    rounded = pq.calibrate(pq.prepare_pt2e(program, X86Quantizer(config)), batches)
    trained = pq.calibrate(pq.prepare_qat_pt2e(program, X86Quantizer(config), learn_scales=True), batches)
    train(trained, *data, lambda epoch: pq.freeze(trained, observers=True, batch_norm=epoch >= EPOCHS // 2))

    @torch.no_grad()
    def accuracy(model):
        return 100 * (model(images[test]).argmax(1) == labels[test]).float().mean().item()

    # QAT trains for longer, so the float model may too.
    in_float = max(accuracy(model), accuracy(train(copy.deepcopy(model), *data)))
    return in_float, *(accuracy(pq.lower(pq.convert_pt2e(each), "x86", strict=True)) for each in (rounded, trained))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    seeds, digits = range(parser.parse_args().seeds), load_digits()
    images, labels = torch.tensor(digits.images).float()[:, None] / 16, torch.tensor(digits.target)
    for make, config in TASKS:
        runs = []
        for seed in seeds:
            torch.manual_seed(seed)
            runs.append(measure(make, config, images, labels))
        in_float, rounded, trained = map(statistics.mean, zip(*runs, strict=True))
        print(
            f"{make.__name__:14} {config.name:18} float {in_float:.1f}  rounded {rounded:.1f}  QAT {trained:.1f}  "
            f"won back {(trained - rounded) / (in_float - rounded):.0%}"
        )
