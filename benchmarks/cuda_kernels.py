"""Times the CUDA kernels beside their peers, on random weights in Llama-8B's shapes.

python benchmarks/cuda_kernels.py [int4] [int8] [fp8] [nvfp4] [mxfp4] [decode]
"""

import argparse
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import cuda_timing
import torch
import torch.nn.functional as F
from cuda_decoder import Shape
from cuda_decoding import GROUP, decoding_lines
from torch import Tensor

import pt2e_quant as pq
from pt2e_quant.kernels.cuda import Epilogue, load, packing
from pt2e_quant.numerics.affine import QParams

ROWS = {"int4": (1, 4, 16, 64, 256, 2048), "int8": (1, 16, 2048, 8192), "fp8": (1, 16, 2048, 8192), "nvfp4": (1, 16)}
ROWS["mxfp4"] = ROWS["nvfp4"]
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
    case = _low_bit_case(x, weight, q, 2.7 if len(x) <= 16 else 0.9 if len(x) >= 256 else None)
    if len(x) <= 16:
        case.peers.append(Peer("_weight_int4pack_mm", _tinygemm(x.bfloat16(), q), 1.0))
    return case


def fp4_case(format: str, group: int, x: Tensor, weight: Tensor) -> Case:
    return _low_bit_case(x, weight, pq.quantize_tensor(weight, format, (1, group)), None)


def int8_case(x: Tensor, weight: Tensor) -> Case:
    """Every side starts from bf16 activations, so quantizing them is timed too."""
    ops, q = load(), pq.quantize_tensor(weight, "int8", (1, -1), symmetric=True)
    torch.compiler.reset()  # each shape is compiled anew, and torch allows a function only a few
    scaled = cuda_timing.compiled(_scaled)

    def ours(x: Tensor, codes: Tensor, scale: Tensor) -> Tensor:
        x_codes, x_scale, _ = ops.quantize_dynamic(x, torch.int8, True, 0)
        return ops.scaled_linear(x_codes, x_scale, None, codes, scale, None, x.dtype, *Epilogue())

    def int_mm(x: Tensor, codes: Tensor, scale: Tensor) -> Tensor:
        x_codes, x_scale, _ = ops.quantize_dynamic(x, torch.int8, True, 0)
        return scaled(torch._int_mm(x_codes, codes.T), x_scale, scale)

    arguments = (x.bfloat16(), q.int_repr(), q.q_scale())
    peers = [Peer("bf16 cuBLAS", Call(F.linear, (x.bfloat16(), weight.bfloat16())), 1.5 if len(x) >= 2048 else None)]
    if len(x) > 16:  # it refuses fewer
        peers.append(Peer("_int_mm and scaling", Call(int_mm, arguments), 1.0))
    return Case(Call(ours, arguments), peers, rate=2)


def fp8_case(x: Tensor, weight: Tensor) -> Case:
    a, b = (pq.quantize_tensor(each, "fp8_e4m3", (1, -1)) for each in (x, weight))
    ours = (a.int_repr(), a.q_scale(), None, b.int_repr(), b.q_scale(), None, torch.bfloat16, *Epilogue())
    theirs = (a.int_repr(), b.int_repr().T, a.q_scale(), b.q_scale().view(1, -1))
    target = 1.0 if len(x) >= 2048 else None
    peer = Peer("_scaled_mm", Call(partial(torch._scaled_mm, out_dtype=torch.bfloat16), theirs), target)
    return Case(Call(load().scaled_linear, ours), [peer], rate=2)


CASES = {
    "int4": int4_case,
    "int8": int8_case,
    "fp8": fp8_case,
    "nvfp4": partial(fp4_case, "nvfp4", 16),
    "mxfp4": partial(fp4_case, "mxfp4", 32),
}


def cases(kind: str, shape: Shape, device: torch.device) -> Iterator[tuple[str, Case, int]]:
    """Yield each case with its name and its floating-point operations."""
    for name, (outputs, inputs) in shape.matrices.items():
        weight = torch.randn(outputs, inputs, device=device) / inputs**0.5
        for rows in ROWS[kind]:
            case = CASES[kind](torch.randn(rows, inputs, device=device), weight)
            yield f"{kind:<6}{name:<8}{rows:>5} rows", case, 2 * rows * outputs * inputs


def kernel_lines(kind: str, shape: Shape, device: torch.device, limits: cuda_timing.Limits | None) -> Iterator[str]:
    for name, case, operations in cases(kind, shape, device):
        result, seconds = case.ours.function(*case.ours.arguments), cuda_timing.seconds(*case.ours)
        moved = sum(each.nbytes for each in (result, *case.ours.arguments) if isinstance(each, Tensor))
        line = f"{name} {seconds * 1e6:9.1f} us  {cuda_timing.share(seconds, moved, operations / case.rate, limits)}"
        for peer in case.peers:
            _require_agreement(result, peer.call.function(*peer.call.arguments), f"{name} and {peer.name}")
            line += cuda_timing.beside(peer.name, cuda_timing.seconds(*peer.call), seconds, peer.target)
        yield line


def chosen_kinds(description: str, known: Sequence[str], default: Sequence[str]) -> list[str]:
    """Read the command line, and leave out what the GPU cannot run."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("kinds", nargs="*", help=f"any of {', '.join(known)}; by default {', '.join(default)}")
    kinds = parser.parse_args().kinds or default
    if unknown := set(kinds) - set(known):
        parser.error(f"there is no kind called {', '.join(sorted(unknown))}")
    cuda_timing.require_gpu()
    if "fp8" in kinds and torch.cuda.get_device_capability() < (8, 9):
        print("fp8 is left out: this GPU has none.")
        return [kind for kind in kinds if kind != "fp8"]
    return list(kinds)


def _low_bit_case(x: Tensor, weight: Tensor, q: pq.QTensor, target: float | None) -> Case:
    packed = packing.pack_low_bit(q.int_repr(), QParams(q.q_scale(), q.q_zero_point()), q.format, q.block)
    peer = Peer("fp16 cuBLAS", Call(F.linear, (x.half(), weight.half())), target)
    return Case(Call(load().narrow_linear, (x.half(), weight.shape[1], *packed, *Epilogue())), [peer])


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


def _require_agreement(ours: Tensor, theirs: Tensor, what: str) -> None:
    decibels = 20 * (theirs.float().norm() / (ours.float() - theirs.float()).norm()).log10()
    if not decibels > _LEAST_DECIBELS:
        sys.exit(f"{what} disagree ({decibels:.1f} dB), so their times mean nothing. Run the GPU tests.")


@torch.no_grad()
def main() -> None:
    everything, device = [*CASES, "decode"], torch.device("cuda")
    for kind in chosen_kinds("Times the CUDA kernels beside their peers.", everything, everything):
        limits = cuda_timing.limits_of(torch.cuda.get_device_name())
        lines = partial(decoding_lines, dtype=torch.bfloat16) if kind == "decode" else partial(kernel_lines, kind)
        for line in lines(Shape(), device, limits=limits):
            print(line, flush=True)


if __name__ == "__main__":
    main()
