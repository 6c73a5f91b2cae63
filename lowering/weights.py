"""A layer's quantized weights, as a lowering rule packs them."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from pt2e_quant.flow.unlower import Ledger
from pt2e_quant.graph.builder import Builder
from pt2e_quant.graph.constants import evaluate, identity
from pt2e_quant.graph.nodes import arguments, attribute
from pt2e_quant.numerics import blocks
from pt2e_quant.numerics.affine import QParams
from pt2e_quant.numerics.formats import Format
from pt2e_quant.qdq.read import Quantized, dequantized

Move = Callable[[Tensor], Tensor]  # puts each value somewhere else, and zeros in the gaps


class Origin(NamedTuple):
    """The converted model's tensors that some weights were read from, each by its `identity`."""

    codes: Hashable
    qparams: tuple[Hashable, Hashable]
    shape: torch.Size  # of the codes
    rows: slice = slice(None)  # of the weights, if those join several layers
    moves: tuple[Move, ...] = ()


class Weights(NamedTuple):
    codes: Tensor  # [outputs, inputs per group, *kernel]
    qparams: QParams  # [outputs, groups of inputs]
    format: Format
    group_size: int  # inputs to a scale, or 0 for all of them
    bias: Tensor
    name: str
    packed_forms: dict[str, Any]  # shared by the layers that use these codes
    groups: int = 1  # of a convolution
    origins: tuple[Origin, ...] = ()

    @property
    def block(self) -> tuple[int, int]:
        return 1, self.group_size or -1

    @property
    def is_plain_int8(self) -> bool:
        """Whether a weight is its code times its output's scale."""
        return self.format.name == "int8" and not self.group_size and not self.qparams.zero_point.any()

    def moved(self, move: Move) -> "Weights":
        origins = tuple(origin._replace(moves=(*origin.moves, move)) for origin in self.origins)
        return self._replace(codes=move(self.codes), origins=origins)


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
    _, stored_scale, stored_zero_point, *_ = arguments(weight).values()
    return Weights(
        codes,
        QParams(scale.float(), zero_point),
        quantized.format,
        quantized.block[1] if scale.shape[1] > 1 else 0,
        torch.zeros(outputs, device=codes.device) if bias is None else evaluate(bias).float().expand(outputs),
        name,
        quantized.codes.meta.setdefault("packed_forms", {}),
        groups,
        (Origin(_stored(quantized.codes), (_stored(stored_scale), _stored(stored_zero_point)), codes.shape),),
    )


def concatenated(parts: Sequence[Weights], packed_forms: dict[str, Any]) -> Weights:
    """Join the outputs of matrices that have the same inputs, format and groups."""
    bounds = pairwise(accumulate((len(part.codes) for part in parts), initial=0))
    return parts[0]._replace(
        origins=tuple(part.origins[0]._replace(rows=slice(*rows)) for part, rows in zip(parts, bounds, strict=True)),
        codes=torch.cat([part.codes.view(torch.uint8) for part in parts]).view(parts[0].codes.dtype),
        qparams=QParams(*map(torch.cat, zip(*(part.qparams for part in parts), strict=True))),
        bias=torch.cat([part.bias for part in parts]),
        name=f"{parts[0].name}_merged",
        packed_forms=packed_forms,
    )


def stored_once(
    build: Builder,
    weights: Weights,
    form: str,
    pack: Callable[[], Sequence[Any]],
    unpack: Callable[[Tensor], Tensor] | None,
) -> list[Any]:
    """Store the tensors among what `pack` returns, unless another layer with the same codes has done so.

    `unpack` gives the codes back from the first of them. It is pickled with the model, so it must hold no tensor.
    """
    if form not in weights.packed_forms:
        packed = pack()
        weights.packed_forms[form] = [
            build.constant(part, f"{weights.name}_packed") if isinstance(part, Tensor) else part for part in packed
        ]
        if unpack is not None:
            for origin in weights.origins:
                Ledger.of(build).packed(origin.codes, partial(_original_codes, unpack, origin), packed[:1])
    stored: list[Any] = weights.packed_forms[form]
    return [build.read(str(part.target), part.meta["val"]) if isinstance(part, Node) else part for part in stored]


def note_packed_qparams(build: Builder, weights: Weights, unpack: Callable[..., QParams], *packed: Any) -> None:
    """Say how the parameters of groups come back from stored tensors. Those of whole rows are few enough to copy."""
    given = [attribute(each) if isinstance(each, Node) else each for each in packed]
    for origin in weights.origins if weights.group_size else ():
        for index, key in enumerate(origin.qparams):
            Ledger.of(build).packed(key, partial(_original_qparam, unpack, origin, index), given)


def _stored(argument: Any) -> Hashable:
    return identity(attribute(argument)) if isinstance(argument, Node) and argument.op == "get_attr" else None


def _original_codes(unpack: Callable[[Tensor], Tensor], origin: Origin, packed: Tensor) -> Tensor:
    codes = unpack(packed)[origin.rows]
    if not origin.moves:
        return codes
    # Moving the codes' numbers in the same way says where each belongs. The gaps all get the number 0.
    numbers = torch.arange(1, origin.shape.numel() + 1, device=codes.device).view(origin.shape)
    for move in origin.moves:
        numbers = move(numbers)
    original = codes.new_empty(1 + origin.shape.numel(), dtype=torch.uint8)
    original[numbers] = codes.view(torch.uint8)
    return original[1:].view(codes.dtype)


def _original_qparam(unpack: Callable[..., QParams], origin: Origin, index: int, *packed: Any) -> Tensor:
    return unpack(*packed)[index][origin.rows]
