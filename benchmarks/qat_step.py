"""Times a training step of ResNet-18: in float, with our QAT and with torchao's."""

import argparse
import statistics
import time

import torch
import torch.nn.functional as F
from executorch.backends.xnnpack.quantizer import xnnpack_quantizer
from torchao.quantization.pt2e.quantize_pt2e import prepare_qat_pt2e
from torchvision.models import resnet18

import pt2e_quant as pq
from pt2e_quant.quantizers import X86Quantizer


def theirs():
    config = xnnpack_quantizer.get_symmetric_quantization_config(is_per_channel=True, is_qat=True)
    return xnnpack_quantizer.XNNPACKQuantizer().set_global(config)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--size", type=int, default=224, help="of the images")
    options = parser.parse_args()
    images, labels = torch.randn(options.batch, 3, options.size, options.size), torch.randint(1000, (options.batch,))

    def exported():
        return torch.export.export(resnet18(), (images,)).module()

    models = {
        "float": resnet18(),
        "ours, X86Quantizer": pq.prepare_qat_pt2e(exported(), X86Quantizer()),
        "ours, X86Quantizer, learned scales": pq.prepare_qat_pt2e(exported(), X86Quantizer(), learn_scales=True),
        "ours, ExecuTorch's quantizer": pq.prepare_qat_pt2e(exported(), theirs()),
        "torchao, ExecuTorch's quantizer": prepare_qat_pt2e(exported(), theirs()),
    }
    optimizers = {name: torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9) for name, model in models.items()}
    seconds = {name: [] for name in models}
    for _ in range(1 + options.steps):
        for name, model in models.items():
            start = time.perf_counter()
            optimizers[name].zero_grad()
            F.cross_entropy(model(images), labels).backward()
            optimizers[name].step()
            seconds[name].append(time.perf_counter() - start)
    medians = {name: statistics.median(each[1:]) for name, each in seconds.items()}
    for name, median in medians.items():
        print(f"{name:36} {median:6.2f} s {median / medians['float']:5.2f} float steps")
