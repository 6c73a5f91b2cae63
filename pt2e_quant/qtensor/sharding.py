"""What FSDP2 does to a parameter, for a QTensor.

FSDP2 makes a matrix of zeros for each rank's rows, and copies the rank's chunk into it. That matrix has the layout
in which each row has bytes of its own, so that a run of rows is a view, and gathered shards are the whole matrix.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pt2e_quant.base.errors import QuantizationError
from pt2e_quant.base.torch_internals import AFTER_GATHERING, ALL_GATHER, all_gather, called_by_fsdp
from pt2e_quant.numerics import blocks
from pt2e_quant.qtensor import layouts
from pt2e_quant.qtensor.tensor import QTensor, alias_of, axes_of, implements, stored

aten = torch.ops.aten


@implements(aten.new_zeros)
def _new_shard(x: QTensor, size: Sequence[int], **_: Any) -> Any:
    """The parts' dtypes come from the whole matrix, so that they are the same on every rank."""
    if not called_by_fsdp():
        return NotImplemented
    if len(size) != 2 or axes_of(x) != (0, 1) or size[1] != x.shape[1]:
        raise QuantizationError(
            f"A QTensor can be sharded only as a matrix, by rows, but {x!r} is to become {list(size)}. "
            "Leave it to FSDP2's ignored_params, or place it with Shard(0)."
        )
    parts, description = stored(x)
    if description.layout != layouts.ROWS:
        qparams, description = layouts.compact(layouts.qparams_of(parts, description), description)
        packed = torch.empty(0, layouts.row_bytes(description), dtype=torch.uint8, device=x.device)
        parts = {"packed": packed, **qparams}
    description = description._replace(shape=tuple(size), block=(1, x.block[1]), layout=layouts.ROWS)
    return QTensor({name: part.new_zeros(size[0], part.shape[1]) for name, part in parts.items()}, description, x.dtype)


@implements(aten.view.default)
def _view(x: QTensor, size: Sequence[int]) -> Any:
    """FSDP2 keeps a flat view of each shard, but never reads it if the shard gathers itself."""
    if tuple(size) == x.shape:
        return alias_of(x)
    if stored(x)[1].layout == layouts.ROWS and list(size) == [-1] and called_by_fsdp():
        return torch.empty(x.numel(), dtype=x.dtype, device="meta")
    return NotImplemented


@implements(aten.as_strided)
def _without_padding(x: QTensor, size: Sequence[int], stride: Sequence[int], storage_offset: int | None = None) -> Any:
    is_first_rows = not storage_offset and tuple(stride) == x.stride() and tuple(size[1:]) == x.shape[1:]
    return x[: size[0]] if is_first_rows and size and size[0] <= len(x) else NotImplemented


@implements(aten.is_pinned)
def _is_pinned(x: QTensor, device: Any = None) -> bool:
    """A distributed checkpoint asks."""
    return all(part.is_pinned() for part in stored(x)[0].values())


def copy_into_shard(target: QTensor, source: QTensor) -> None:
    """Write in place, because the shard may be a view of the padded one that is gathered."""
    parts, description = stored(target)
    if (source.shape, source.format, source.block[1]) != (target.shape, target.format, target.block[1]):
        raise QuantizationError(f"Cannot copy {source!r} into the shard {target!r}. Quantize both alike.")
    scale, zero_point = (
        blocks.for_each_row(values, source.block[0], len(source))
        for values in (source.q_scale(), source.q_zero_point())
    )
    fits = torch.equal(scale.to(parts["scales"].dtype).float(), scale) and (
        torch.equal(zero_point.to(parts["zero_points"].dtype).float(), zero_point.float())
        if "zero_points" in parts
        else bool((zero_point == description.zero).all())
    )
    if not fits:
        raise QuantizationError(f"The scales of {source!r} do not fit the shard's. Quantize both alike.")
    new = {"packed": layouts.pack_rows(source.int_repr(), description), "scales": scale, "zero_points": zero_point}
    for name, part in parts.items():
        part.copy_(new[name])


@implements(aten.constant_pad_nd)
def _with_more_rows(x: QTensor, pad: Sequence[int], value: float = 0) -> Any:
    """DTensor pads a short shard before gathering it, and cuts the padding off afterwards."""
    if len(pad) != 4 or any(pad[:3]) or value:
        return NotImplemented
    return _by_part(x, lambda part: F.pad(part, list(pad)))


@implements(ALL_GATHER)
def _gathered(x: QTensor, *group: Any) -> Any:
    """For DTensor's `full_tensor`."""
    return _by_part(x, lambda part: all_gather(part.view(torch.uint8), *group).view(part.dtype))


implements(*AFTER_GATHERING)(alias_of)


def _by_part(x: QTensor, change_rows: Callable[[Tensor], Tensor]) -> Any:
    parts, description = stored(x)
    if description.layout != layouts.ROWS or axes_of(x) != (0, 1):
        return NotImplemented
    changed = {name: change_rows(part) for name, part in parts.items()}
    return QTensor(changed, description._replace(shape=(len(changed["packed"]), x.shape[1])), x.dtype)
