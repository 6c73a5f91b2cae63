"""Activations as the byte kernels take them: int8 or fp8 codes, with tensors of scales and zero points."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from pt2e_quant.graph.builder import Builder
from pt2e_quant.graph.nodes import attribute, is_written, value
from pt2e_quant.kernels.cuda import load, packing
from pt2e_quant.lowering.layout import with_channels_last
from pt2e_quant.qdq.read import Quantized, dequantized

aten = torch.ops.aten


class Bytes(NamedTuple):
    codes: Node
    scale: Node
    zero_point: Node | None  # None for fp8


def as_bytes(x: Node, *, images: bool) -> Quantized | None:
    """Describe a node's codes, if the kernels can make and multiply them."""
    quantized, rank = dequantized(x), value(x).dim()
    if quantized is None:
        return None
    is_fp8 = str(quantized.format) == "fp8_e4m3" and not images
    if not quantized.dynamic:
        fits = quantized.per_tensor and isinstance(quantized.zero_point, int)
        return quantized if fits and (is_fp8 or quantized.format.dtype == torch.int8) else None
    spans = (-1, packing.FP8_BLOCK) if is_fp8 else (-1,)
    blocks = [(1, *[-1] * (rank - 1))] if images else [(*[1] * (rank - 1), span) for span in spans]
    return quantized if quantized.block in blocks and (is_fp8 or str(quantized.format) == "int8") else None


def bytes_for(quantized: Quantized, *, images: bool) -> Bytes:
    """Add the nodes that quantize a tensor where the graph does, because it may be written to afterwards."""
    source, format, device = quantized.source, quantized.format, value(quantized.codes).device
    build = Builder(quantized.codes if source else quantized.codes.next, quantized.codes)
    x = source or quantized.codes
    x = with_channels_last(build, x) if images else x
    if quantized.dynamic:
        rows = build.call(aten.flatten.using_ints, x, 1) if images else x
        group = max(quantized.block[-1], 0)
        chosen = _call_once(build, load().quantize_dynamic.default, rows, format.dtype, quantized.symmetric, group)
        codes, scale, zero_point = (build.item(chosen, index) for index in range(3))
        codes = build.call(aten.view_as.default, codes, x) if images else codes
    else:
        codes = x
        if source is not None:
            rounding = packing.rounding(quantized.scale, quantized.zero_point, format, device)
            codes = _call_once(build, load().quantize_static.default, x, rounding, format.dtype)
        scale, zero_point = (
            build.constant(torch.full((1, 1), number, dtype=dtype, device=device), f"{quantized.codes.name}_qparam")
            for number, dtype in ((quantized.scale, torch.float32), (quantized.zero_point, torch.int32))
        )
    return Bytes(codes, scale, zero_point if format.is_integer else None)


def _call_once(build: Builder, op: Any, x: Node, *options: Any) -> Node:
    """Layers that read the same tensor, as queries, keys and values do, share one call."""

    def same(given: Any, wanted: Any) -> bool:
        return torch.equal(attribute(given), wanted) if isinstance(wanted, Tensor) else bool(given == wanted)

    for user in () if is_written(x) else x.users:
        if user.target is op and user < build.before and all(map(same, user.args[1:], options)):
            return user
    stored = (build.constant(each, f"{x.name}_rounding") if isinstance(each, Tensor) else each for each in options)
    return build.call(op, x, *stored)
