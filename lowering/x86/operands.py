"""Activations as the kernels take them: float32, or uint8 with a scale and a zero point."""

from typing import NamedTuple

import torch
from torch.fx import GraphModule, Node

from pt2e_quant.base.errors import QuantizationError
from pt2e_quant.graph import aliasing, ops
from pt2e_quant.graph.builder import Builder, replace
from pt2e_quant.graph.nodes import (
    arguments,
    attribute,
    describe,
    is_stored,
    is_tensor,
    is_written,
    notes,
    op_of,
    operand,
    value,
)
from pt2e_quant.kernels.x86 import instruction_set, schemas
from pt2e_quant.lowering.layout import with_channels_last
from pt2e_quant.numerics.formats import FORMATS
from pt2e_quant.qdq.ops import standard
from pt2e_quant.qdq.read import Quantized, dequantized

aten = torch.ops.aten


class Operand(NamedTuple):
    tensor: Node
    qparams: list[float]  # empty for floats


def require_kernels(model: GraphModule) -> None:
    """Fail now, not at the model's first call, if the kernels cannot be built or cannot reach its tensors."""
    instruction_set()
    for node in model.graph.nodes:
        if is_tensor(node) and value(node).device.type != "cpu":
            raise QuantizationError(
                f"The x86 backend runs on the CPU, but {describe(node)} is on {value(node).device}. "
                "Export the model on the CPU."
            )


def make_bytes_unsigned(model: GraphModule) -> None:
    """Shift every static int8 activation to uint8. The values that the codes stand for stay the same."""
    for node in model.graph.find_nodes(op="call_function", target=standard.quantize_per_tensor.default):
        pairs_up = all(user.target is standard.dequantize_per_tensor.default for user in node.users)
        if node.args[5] == torch.int8 and pairs_up and not is_stored(operand(node)):
            node.meta["val"] = Builder(node).fake_like(value(node), torch.uint8)
            for each in (node, *node.users):
                tensor, scale, *integers, _ = each.args
                each.args = (tensor, scale, *(integer + 128 for integer in integers), torch.uint8)


def as_bytes(node: Node) -> Quantized | None:
    """Describe a node's codes, if it dequantizes bytes with one static scale."""
    quantized = dequantized(node)
    is_byte = quantized is not None and quantized.per_tensor and quantized.format.dtype in (torch.uint8, torch.int8)
    return quantized if is_byte and quantized is not None and quantized.format.is_integer else None


def to_kernel(build: Builder, x: Node, *, channels_last: bool) -> Node:
    """Lay a tensor out for a kernel, as float32 or as the codes that it holds."""
    if channels_last:
        x = with_channels_last(build, x)
    if value(x).is_floating_point():
        x = build.cast(x, torch.float32)
    return x if getattr(x.target, "namespace", None) == schemas.NAMESPACE else build.call(aten.contiguous.default, x)


def drop_idle_ops(model: GraphModule) -> None:
    """Remove the copies of what is known to be contiguous, and the pads that add nothing."""
    aliasing.mark_written(model.graph)
    known = {
        node for node in model.graph.nodes if is_stored(node) and is_tensor(node) and attribute(node).is_contiguous()
    }
    returned = aliasing.returned(model.graph)
    for node in list(model.graph.nodes):
        op = op_of(node)
        is_idle = op is aten.contiguous and not node.kwargs and len(node.args) == 1 and operand(node) in known
        is_idle |= op is aten.pad and not any(arguments(node)["pad"]) and operand(node) in known
        if is_idle and not (is_written(node) or is_written(operand(node)) or "tap" in notes(node) or node in returned):
            replace(node, operand(node))
        elif getattr(node.target, "namespace", None) == schemas.NAMESPACE or (
            op in ops.RESHAPES and operand(node) in known
        ):
            known.add(node)


def as_indices(build: Builder, x: Node) -> Node:
    return build.call(aten.contiguous.default, x if value(x).dtype == torch.int32 else build.cast(x, torch.int64))


def operand_for(build: Builder, node: Node, *, channels_last: bool = False, contiguous: bool = True) -> Operand:
    """Return a node's bytes if it has them, and its floats otherwise."""
    if (quantized := as_bytes(node)) is None:
        return Operand(to_kernel(build, node, channels_last=channels_last), [])
    codes, zero_point = quantized.codes, quantized.zero_point
    if quantized.format.dtype == torch.int8:  # only constants are still signed
        shifted = build.call(aten.add.Tensor, build.cast(codes, torch.int16), 128)
        codes, zero_point = build.cast(shifted, torch.uint8), zero_point + 128
    if contiguous:
        codes = to_kernel(build, codes, channels_last=channels_last)
    return Operand(codes, [quantized.scale, float(zero_point)])


def is_dynamic_int8(node: Node, block: tuple[int, ...] | None = None) -> bool:
    """Say whether a node is quantized as the kernels do it on the fly: per token, or else per `block`."""
    quantized = dequantized(node)
    if quantized is None or not quantized.dynamic or quantized.symmetric or quantized.format != FORMATS["int8"]:
        return False
    return quantized.block == (block or (*[1] * (value(node).dim() - 1), -1))
