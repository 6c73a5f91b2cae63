"""Writing a backend: a quantizer that says what the hardware wants, and a rule that calls its kernel."""

import torch
from torch import Tensor, nn

import pt2e_quant as pq

BYTES = pq.QuantizationSpec("uint8", observer=pq.HistogramObserver)
WEIGHTS = pq.QuantizationSpec("int8", block=(1, -1), symmetric=True)  # a scale for each row


class MyQuantizer(pq.Quantizer):
    def annotate(self, model):
        for match in pq.patterns.linear().find(model):
            # Derived: the bias is added to integer sums, so its scale has to be the product of their two scales.
            bias = pq.DerivedQuantizationSpec("int32", [match.input_edge, match.weight_edge], pq.product_of_scales)
            match.annotate(input=BYTES, weight=WEIGHTS, bias=bias)
        for match in pq.patterns.cat().find(model):
            # Shared: with one scale for all its inputs and its output, a concatenation only copies bytes.
            shared = pq.SharedQuantizationSpec(match.input_edge)
            match.annotate(input=[BYTES] + [shared] * (len(match.inputs) - 1), output=shared)
        for match in pq.patterns.op(torch.ops.aten.sigmoid).find(model):
            # Fixed: a sigmoid's range is known without observing it.
            match.annotate(input=BYTES, output=pq.FixedQParamsQuantizationSpec("uint8", scale=1 / 256, zero_point=0))


# The kernel is a torch op. Its fake version gives the result's shape without computing it.
@torch.library.custom_op("mine::linear", mutates_args=())
def linear(codes: Tensor, zero_point: int, weight: Tensor, bias: Tensor | None, scales: Tensor) -> Tensor:
    return ((codes.long() - zero_point) @ weight.long().T + (0 if bias is None else bias)) * scales


linear.register_fake(lambda codes, zero_point, weight, bias, scales: scales.new_empty(*codes.shape[:-1], len(weight)))


def rewrite(match, build):
    """Add the nodes that replace a match. `quantized` looks through a dequantize, to its codes and scales."""
    x, weight, bias = (match.quantized(node) for node in (match.input, match.weight, match.bias))
    scales = build.constant(x.scale * weight.scale)
    return build.call(torch.ops.mine.linear.default, x.codes, x.zero_point, weight.codes, bias and bias.codes, scales)


def check(match):
    """A rule that declines says why, and the report shows it."""
    return (
        None if match.quantized(match.weight).int_repr().shape[1] % 8 == 0 else "my kernel needs a multiple of 8 inputs"
    )


BACKEND = pq.Backend(MyQuantizer, [pq.Rule(pq.patterns.linear(), rewrite, check)])


class TwoTowers(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right, self.head = nn.Linear(16, 6), nn.Linear(16, 6), nn.Linear(12, 1)

    def forward(self, x):
        return self.head(torch.cat([self.left(x), self.right(x)], 1)).sigmoid()


if __name__ == "__main__":
    torch.manual_seed(0)
    model, batches = TwoTowers().eval(), list(torch.randn(8, 32, 16))
    print(pq.report(pq.quantize(model, batches[0], batches, backend=BACKEND), model, batches))

# profile, tune and export_aoti work with it, and the command line takes it as --backend 04_backend.py:BACKEND.
# Before you ship a backend, pq.check_quantizer(BACKEND) tries it on the kinds of model that break quantizers.
