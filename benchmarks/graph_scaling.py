"""Times prepare, convert and lower on graphs of about 2,000 and 20,000 nodes."""

import time

import torch
from torch import Tensor, nn

import pt2e_quant as pq
from pt2e_quant.quantizers import X86Quantizer


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.linear = nn.Linear(16, 16)

    def forward(self, x: Tensor) -> Tensor:
        return (x + self.linear(x)).tanh()


def seconds(blocks: int) -> dict[str, float]:
    x = torch.randn(4, 16)
    model = torch.export.export(nn.Sequential(*(Block() for _ in range(blocks))).eval(), (x,)).module()
    steps = {
        "prepare": lambda m: pq.prepare_pt2e(m, X86Quantizer()),
        "calibrate": lambda m: pq.calibrate(m, [x]),
        "convert": pq.convert_pt2e,
        "lower": lambda m: pq.lower(m, "x86"),
    }
    taken = {}
    for name, step in steps.items():
        start = time.process_time()
        model = step(model)
        taken[name] = time.process_time() - start
    return taken


if __name__ == "__main__":
    torch.set_num_threads(1)
    seconds(4)  # imports, and the kernels' build
    small, large = seconds(400), seconds(4000)
    for name in small:
        print(f"{name:10} {small[name]:6.1f} s {large[name]:6.1f} s {large[name] / small[name]:5.1f} times")
