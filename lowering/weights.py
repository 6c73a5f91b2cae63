"""A layer's quantized weights, as a lowering rule packs them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from pt2e_quant.graph.builder import Builder
from pt2e_quant.graph.constants import evaluate
from pt2e_quant.numerics import blocks
from pt2e_quant.numerics.affine import QParams
from pt2e_quant.numerics.formats import Format
from pt2e_quant.qdq.read import Quantized, dequantized


class Weights(NamedTuple):
    codes: Tensor  # [outputs, inputs per group, *kernel]
    qparams: QParams  # [outputs, groups of inputs]
    format: Format
    group_size: int  # inputs to a scale, or 0 for all of them
    bias: Tensor
    name: str
    packed_forms: dict[str, Any]  # shared by the layers that use these codes
    groups: int = 1  # of a convolution

    @property
    def block(self) -> tuple[int, int]:
        return 1, self.group_size or -1

    @property
    def is_plain_int8(self) -> bool:
        """Whether a weight is its code times its output's scale."""
        return self.format.name == "int8" and not self.group_size and not self.qparams.zero_point.any()


def by_output(weight: Quantized, output_axis: int = 0) -> bool:
    """Say whether each output has its own scales, and only a matrix has more than one."""
    others = [size for axis, size in enumerate(weight.block) if axis != output_axis]
    return len(weight.block) == 2 or (set(others) == {-1} and weight.block[output_axis] in (1, -1))


def read_weights(weight: Node, bias: Node | None, name: str, *, output_axis: int = 0, groups: int = 1) -> Weights:
    """Read a dequantize node for which `by_output` holds."""
    quantized = dequantized(weight)
    assert quantized is not None
    codes, size = quantized.int_repr(), quantized.block[output_axis]
    rows = codes.shape[output_axis]
    outputs = rows * groups if output_axis else rows  # a transposed convolution's groups share their scales
    scale, zero_point = (
        blocks.for_each_row(values.movedim(output_axis, 0).flatten(1), size, rows).repeat(outputs // rows, 1)
        for values in (each.to(codes.device) for each in quantized.qparams)  # a single scale is read onto the CPU
    )
    return Weights(
        codes,
        QParams(scale.float(), zero_point),
        quantized.format,
        quantized.block[1] if scale.shape[1] > 1 else 0,
        torch.zeros(outputs, device=codes.device) if bias is None else evaluate(bias).float().expand(outputs),
        name,
        quantized.codes.meta.setdefault("packed_forms", {}),
        groups,
    )


def concatenated(parts: Sequence[Weights], packed_forms: dict[str, Any]) -> Weights:
    """Join the outputs of matrices that have the same inputs, format and groups."""
    return parts[0]._replace(
        codes=torch.cat([part.codes.view(torch.uint8) for part in parts]).view(parts[0].codes.dtype),
        qparams=QParams(*map(torch.cat, zip(*(part.qparams for part in parts), strict=True))),
        bias=torch.cat([part.bias for part in parts]),
        name=f"{parts[0].name}_merged",
        packed_forms=packed_forms,
    )


def stored_once(build: Builder, weights: Weights, form: str, pack: Callable[[], Sequence[Any]]) -> list[Any]:
    """Store the tensors among what `pack` returns, unless another layer with the same codes has done so."""
    if form not in weights.packed_forms:
        weights.packed_forms[form] = [
            build.constant(part, f"{weights.name}_packed") if isinstance(part, Tensor) else part for part in pack()
        ]
    stored: list[Any] = weights.packed_forms[form]
    return [build.read(str(part.target), part.meta["val"]) if isinstance(part, Node) else part for part in stored]
