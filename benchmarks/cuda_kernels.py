"""Times the CUDA kernels beside their peers, on random weights in Llama-8B's shapes.

python benchmarks/cuda_kernels.py [int4] [int8] [fp8] [decode]
"""

import argparse
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import cuda_timing
import torch
import torch.nn.functional as F
from cuda_decoder import Decoder, Shape
from torch import Tensor

import pt2e_quant as pq
from pt2e_quant.kernels.cuda import Epilogue, load, packing
from pt2e_quant.numerics.affine import QParams

GROUP = 128
ROWS = {"int4": (1, 4, 16, 64, 256, 2048), "int8": (2048, 8192), "fp8": (2048, 8192)}
_LEAST_DECIBELS = 10  # a peer with float weights differs by the rounding to 4 bits, about 20 dB


class Call(NamedTuple):
    function: Callable[..., Tensor]
    arguments: Sequence[Any]


class Peer(NamedTuple):
    name: str
    call: Call
    target: float | None  # on an H100: its time divided by ours


class Case(NamedTuple):
    ours: Call
    peers: list[Peer]
    rate: int = 1  # of the tensor cores, relative to fp16


def int4_case(x: Tensor, weight: Tensor) -> Case:
    q = pq.quantize_tensor(weight, "int4", (1, GROUP), symmetric=True)
    packed = packing.pack_narrow(q.int_repr(), QParams(q.q_scale(), q.q_zero_point()), q.format, q.block)
    target = 2.7 if len(x) <= 16 else 0.9 if len(x) >= 256 else None
    peers = [Peer("fp16 cuBLAS", Call(F.linear, (x.half(), weight.half())), target)]
    if len(x) <= 16:
        peers.append(Peer("_weight_int4pack_mm", _tinygemm(x.bfloat16(), q), 1.0))
    return Case(Call(load().narrow_linear, (x.half(), weight.shape[1], *packed, *Epilogue())), peers)


def int8_case(x: Tensor, weight: Tensor) -> Case:
    """Every side starts from bf16 activations, so quantizing them is timed too."""
    ops, q = load(), pq.quantize_tensor(weight, "int8", (1, -1), symmetric=True)
    torch.compiler.reset()  # each shape is compiled anew, and torch allows a function only a few
    scaled = _compiled(_scaled)

    def ours(x: Tensor, codes: Tensor, scale: Tensor) -> Tensor:
        x_codes, x_scale, _ = ops.quantize_dynamic(x, torch.int8, True, 0)
        return ops.scaled_linear(x_codes, x_scale, None, codes, scale, None, x.dtype, *Epilogue())

    def int_mm(x: Tensor, codes: Tensor, scale: Tensor) -> Tensor:
        x_codes, x_scale, _ = ops.quantize_dynamic(x, torch.int8, True, 0)
        return scaled(torch._int_mm(x_codes, codes.T), x_scale, scale)

    arguments = (x.bfloat16(), q.int_repr(), q.q_scale())
    peers = [
        Peer("bf16 cuBLAS", Call(F.linear, (x.bfloat16(), weight.bfloat16())), 1.5),
        Peer("_int_mm and scaling", Call(int_mm, arguments), 1.0),
    ]
    return Case(Call(ours, arguments), peers, rate=2)


def fp8_case(x: Tensor, weight: Tensor) -> Case:
    a, b = (pq.quantize_tensor(each, "fp8_e4m3", (1, -1)) for each in (x, weight))
    ours = (a.int_repr(), a.q_scale(), None, b.int_repr(), b.q_scale(), None, torch.bfloat16, *Epilogue())
    theirs = (a.int_repr(), b.int_repr().T, a.q_scale(), b.q_scale().view(1, -1))
    peer = Peer("_scaled_mm", Call(partial(torch._scaled_mm, out_dtype=torch.bfloat16), theirs), 1.0)
    return Case(Call(load().scaled_linear, ours), [peer], rate=2)


CASES = {"int4": int4_case, "int8": int8_case, "fp8": fp8_case}


def kernel_lines(kind: str, shape: Shape, device: torch.device, limits: cuda_timing.Limits | None) -> Iterator[str]:
    for name, (outputs, inputs) in shape.matrices.items():
        weight = torch.randn(outputs, inputs, device=device) / inputs**0.5
        for rows in ROWS[kind]:
            case = CASES[kind](torch.randn(rows, inputs, device=device), weight)
            result, seconds = case.ours.function(*case.ours.arguments), cuda_timing.seconds(*case.ours)
            moved = sum(each.nbytes for each in (result, *case.ours.arguments) if isinstance(each, Tensor))
            share = _share(seconds, moved, 2 * rows * outputs * inputs / case.rate, limits)
            line = f"{kind:<5}{name:<8}{rows:>5} rows {seconds * 1e6:9.1f} us  {share}"
            for peer in case.peers:
                _require_agreement(result, peer.call.function(*peer.call.arguments), f"{kind} {name} and {peer.name}")
                line += _beside(peer.name, cuda_timing.seconds(*peer.call), seconds, peer.target)
            yield line


def decode_line(shape: Shape, device: torch.device, dtype: torch.dtype, limits: cuda_timing.Limits | None) -> str:
    """The weights are far larger than the cache, so one step finds them cold."""
    model = Decoder(shape, device, dtype).eval()
    config = pq.QuantizationConfig(weight=pq.QuantizationSpec("int4", (1, GROUP), symmetric=True))
    quantized = pq.quantize_weights(model, config)
    step = torch.tensor([1], device=device), torch.tensor([shape.context - 1], device=device)
    ours, theirs = (cuda_timing.seconds_in_graph(partial(_compiled(each), *step)) for each in (quantized, model))
    moved = sum(weight.nbytes for weight in quantized.parameters() if isinstance(weight, pq.QTensor))
    line = f"int4 decode {1 / ours:7.1f} tokens/s {ours * 1e6:9.1f} us  {_share(ours, moved, 0, limits)}"
    return line + _beside("compiled bf16", theirs, ours, 2.1)


def _tinygemm(x: Tensor, q: pq.QTensor) -> Call:
    """Its weights are (code - 8) × scale + offset."""
    codes = q.int_repr().int() + 8
    parameters = torch.stack([q.q_scale().T, torch.zeros_like(q.q_scale().T)], 2).bfloat16().contiguous()
    if not x.is_cuda:
        packed = torch._convert_weight_to_int4pack_for_cpu(codes, 8)
        return Call(torch._weight_int4pack_mm_for_cpu, (x, packed, GROUP, parameters))
    packed = torch._convert_weight_to_int4pack((codes[:, ::2] << 4 | codes[:, 1::2]).to(torch.uint8), 8)
    return Call(torch._weight_int4pack_mm, (x, packed, GROUP, parameters))


def _scaled(sums: Tensor, x_scale: Tensor, weight_scale: Tensor) -> Tensor:
    return (sums * x_scale * weight_scale.T).bfloat16()


def _compiled(function: Any) -> Any:
    return torch.compile(function, fullgraph=True, dynamic=False)


def _require_agreement(ours: Tensor, theirs: Tensor, what: str) -> None:
    decibels = 20 * (theirs.float().norm() / (ours.float() - theirs.float()).norm()).log10()
    if not decibels > _LEAST_DECIBELS:
        sys.exit(f"{what} disagree ({decibels:.1f} dB), so their times mean nothing. Run the GPU tests.")


def _share(seconds: float, moved: int, operations: float, limits: cuda_timing.Limits | None) -> str:
    if limits is None:
        return f"{moved / seconds / 1e9:6.0f} GB/s"
    shares = {"memory": moved / limits.bytes_per_second, "tensor cores": operations / limits.half_operations_per_second}
    bound = max(shares, key=shares.__getitem__)
    return f"{shares[bound] / seconds:4.0%} of {bound:<12}"


def _beside(name: str, theirs: float, ours: float, target: float | None) -> str:
    verdict = "" if target is None else f" ({'meets' if theirs / ours >= target else 'MISSES'} {target}x)"
    return f" | {name} {theirs * 1e6:.1f} us, {theirs / ours:.2f}x{verdict}"


@torch.no_grad()
def main() -> None:
    everything = [*CASES, "decode"]
    parser = argparse.ArgumentParser(description="Times the CUDA kernels beside their peers.")
    parser.add_argument("work", nargs="*", help=f"any of {', '.join(everything)}; all by default")
    work = parser.parse_args().work or everything
    if unknown := set(work) - set(everything):
        parser.error(f"there is no work called {', '.join(sorted(unknown))}")
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs an NVIDIA GPU, and torch finds none.")
    device, name = torch.device("cuda"), torch.cuda.get_device_name()
    limits = cuda_timing.limits_of(name)
    print(f"{name}, torch {torch.__version__}. The targets are for an H100.")
    for kind in work:
        if kind == "decode":
            print(decode_line(Shape(), device, torch.bfloat16, limits))
        elif kind == "fp8" and torch.cuda.get_device_capability() < (8, 9):
            print("fp8 is left out: this GPU has none.")
        else:
            for line in kernel_lines(kind, Shape(), device, limits):
                print(line, flush=True)


if __name__ == "__main__":
    main()
