"""What the tutorials share: a small network, trained in seconds on scikit-learn's handwritten digits."""

import functools

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn

_DIGITS = load_digits()
_IMAGES, _LABELS = torch.tensor(_DIGITS.images).float()[:, None] / 16, torch.tensor(_DIGITS.target)

BATCH = 50
TRAINING = list(zip(_IMAGES[:1400].split(BATCH), _LABELS[:1400].split(BATCH), strict=True))
TEST = list(zip(_IMAGES[1400:1750].split(BATCH), _LABELS[1400:1750].split(BATCH), strict=True))
CALIBRATION = [images for images, _ in TRAINING[:16]]
EXAMPLE = (CALIBRATION[0],)


def train(model, epochs, rate=1e-2):
    optimizer = torch.optim.Adam(model.train().parameters(), rate)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)
    for _ in range(epochs):
        for images, labels in TRAINING:
            optimizer.zero_grad()
            with torch.enable_grad():
                F.cross_entropy(model(images), labels).backward()
            optimizer.step()
        schedule.step()
    return model.eval()


@functools.cache
def trained_model():
    def block(inputs, outputs, stride):
        return nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()

    torch.manual_seed(0)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)
    return train(nn.Sequential(*block(1, 32, 1), *block(32, 32, 2), *block(32, 64, 1), *head), epochs=5)


@torch.no_grad()
def accuracy(model):
    """In percent, on digits that training has not seen."""
    return 100 * float(torch.cat([model(images).argmax(1) == labels for images, labels in TEST]).float().mean())
