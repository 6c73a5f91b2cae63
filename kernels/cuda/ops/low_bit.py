"""Linear layers and experts with float activations and weights of 1 to 8 bits."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import cdiv

from pt2e_quant.base.errors import QuantizationError
from pt2e_quant.kernels.cuda import launching, tiles
from pt2e_quant.kernels.cuda.bands import Band, bands_of
from pt2e_quant.kernels.cuda.cards import Card
from pt2e_quant.kernels.cuda.device.low_bit import add_splits_kernel, low_bit_matrix_kernel, low_bit_sliced_kernel
from pt2e_quant.kernels.cuda.launching import example, wrap_triton
from pt2e_quant.kernels.cuda.library import EPILOGUE_SCHEMA, PROLOGUE_SCHEMA, Epilogue, Prologue
from pt2e_quant.kernels.cuda.ops.inputs import Inputs, apply_prologue, inputs_of
from pt2e_quant.kernels.cuda.packing import LowBitWeights
from pt2e_quant.kernels.cuda.tiles import Tiles

_OUTPUTS_TO_ADD = 512  # to a program
_WEIGHTS, _EPILOGUE = len(LowBitWeights._fields), len(Epilogue._fields)
_WEIGHTS_SCHEMA = (
    "int inputs, Tensor weight, Tensor channel_scales, Tensor? group_scales, Tensor? group_zeros, int group_size, "
    "int mantissa_bits, float zero"
)


class _Routes(NamedTuple):
    """Which rows go to which of the `stacked` experts, as device/routing.py describes."""

    experts: Tensor | None = None
    order: Tensor | None = None
    stacked: int = 0


def narrow_linear(x: Tensor, inputs: int, *rest: Any) -> Tensor:
    """Multiply [..., inputs]. The other arguments are the fields of LowBitWeights, Epilogue and Prologue."""
    packed, epilogue = LowBitWeights(*rest[:_WEIGHTS]), Epilogue(*rest[_WEIGHTS:][:_EPILOGUE])
    out, rows = _linear_result(x, inputs, *rest), _checked_inputs(x, inputs, rest[_WEIGHTS + _EPILOGUE :])

    def run(band: Band, t: Tiles) -> None:
        _launch(rows, packed, _Routes(), out, epilogue, band, card, t)

    with launching.running_on(x, *rest) as card:
        for band in bands_of(launching.rows_of(x)) if out.shape[-1] else ():
            shape = (band.typical, int(out.shape[-1]), inputs)
            choices = tiles.for_low_bit(*shape, packed.line, x.element_size(), epilogue.is_light, card)
            launching.run_tuned(partial(run, band), choices, card, x, packed.weight)
    return out


def narrow_experts(x: Tensor, experts: Tensor, count: int, inputs: int, *rest: Any) -> Tensor:
    """Multiply each of [rows, inputs] by the matrix of its expert. A row whose expert is not there gives zeros.

    The other arguments are the fields of LowBitWeights, for `count` matrices on top of each other, and of Prologue.
    """
    packed, rows = LowBitWeights(*rest[:_WEIGHTS]), _checked_inputs(x, inputs, rest[_WEIGHTS:])
    _check_routes(x, experts, count, packed)
    out = _experts_result(x, experts, count, inputs, *rest)
    with launching.running_on(x, experts, *rest) as card:
        shape = (count, int(out.shape[1]), inputs, packed.line, x.element_size())
        plans = [(band, tiles.for_experts(band.typical, *shape, card)) for band in bands_of(x.shape[0])]
        one_by_one = grouped = _Routes(experts.contiguous(), None, count)
        if any(t.rows > 1 for _, t in plans):
            ascending, order = experts.long().sort()
            starts = torch.searchsorted(ascending, torch.arange(count + 1, device=x.device))
            grouped, out = _Routes(starts, order, count), torch.zeros_like(out)
        for band, t in plans:
            _launch(rows, packed, one_by_one if t.rows == 1 else grouped, out, Epilogue(), band, card, t)
    return out


def _launch(
    rows: Inputs,
    packed: LowBitWeights,
    routes: _Routes,
    out: Tensor,
    epilogue: Epilogue,
    band: Band,
    card: Card,
    t: Tiles,
) -> None:
    outputs, overlap = int(out.shape[-1]), launching.overlap(out, card)
    if t.rows > 1 and (rows.PROLOGUE != "none" or t.slices == 1):
        rows = apply_prologue(rows, band, card)
    last = first = launching.epilogue_arguments(out, epilogue)
    if t.splits > 1:
        parts = out.new_empty(t.splits * band.most * outputs, dtype=torch.float32)
        first = launching.epilogue_arguments(parts, Epilogue())
    part_tiles = 0 if routes.order is None else routes.stacked * torch.sym_min(band.rows, 1)
    grid = (((band.rows + t.rows - 1) // t.rows + part_tiles) * cdiv(outputs, t.outputs), t.splits)
    common = {
        **_weight_arguments(packed), **first, **overlap, "experts": routes.experts, "EXPERTS": routes.stacked,
        "M": band.rows, "N": outputs, "K": int(rows.x.shape[1]),
        "BLOCK_M": t.rows, "BLOCK_N": t.outputs, "SPLITS": t.splits, "num_warps": t.warps, "num_stages": t.stages,
        "AHEAD": t.ahead if overlap["OVERLAP"] else 0,
    }  # fmt: skip
    if t.slices > 1:
        wrap_triton(low_bit_sliced_kernel)[grid](**rows._asdict(), **common, SLICES=t.slices, STAGES=t.stages)
    else:
        wrap_triton(low_bit_matrix_kernel)[grid](rows.x, **common, order=routes.order)
    if t.splits > 1:
        wrap_triton(add_splits_kernel)[(band.rows * cdiv(outputs, _OUTPUTS_TO_ADD),)](
            first["out"], **last, **overlap, M=band.rows, N=outputs, BLOCK_N=_OUTPUTS_TO_ADD, SPLITS=t.splits
        )


def _weight_arguments(packed: LowBitWeights) -> dict[str, Any]:
    tensors = dict(zip(packed._fields, launching.contiguous(*packed[:4]), strict=False))
    if packed.scale_bits == 8:
        tensors["group_scales"] = tensors["group_scales"].view(torch.int32)
    return tensors | {
        "PADDED_N": int(packed.weight.shape[1]),
        "GROUP": packed.group_size,
        "SCALE_BITS": packed.scale_bits,
        "BITS": packed.line.bits,
        "MANTISSA": packed.mantissa_bits,
        "ZERO": int(packed.zero),
        "FRACTION": packed.zero % 1,
    }


def _checked_inputs(x: Tensor, inputs: int, prologue: tuple[Any, ...]) -> Inputs:
    if x.shape[-1] != inputs or x.dtype not in (torch.float16, torch.bfloat16, torch.float32):
        raise QuantizationError(
            f"The weight takes {inputs} inputs of float16, bfloat16 or float32, but got {x.shape[-1]} of {x.dtype}."
        )
    return inputs_of(x, Prologue(*prologue))


def _check_routes(x: Tensor, experts: Tensor, count: int, packed: LowBitWeights) -> None:
    has_one_each = x.dim() == 2 and [example(size) for size in experts.shape] == [example(x.shape[0])]
    if not has_one_each or experts.is_floating_point():
        raise QuantizationError(
            f"Experts take rows and an integer for each, but got {list(x.shape)} and {list(experts.shape)} of "
            f"{experts.dtype}."
        )
    if count < 1 or len(packed.channel_scales) % count:
        raise QuantizationError(f"A stack of {len(packed.channel_scales)} outputs does not hold {count} experts.")


def _linear_result(x: Tensor, inputs: int, weight: Tensor, channel_scales: Tensor, *rest: Any) -> Tensor:
    epilogue = Epilogue(*rest[_WEIGHTS - 2 :][:_EPILOGUE])
    return launching.new_result(x, [*x.shape[:-1], len(channel_scales)], x.dtype, epilogue)


def _experts_result(x: Tensor, experts: Tensor, count: int, inputs: int, *rest: Any) -> Tensor:
    return x.new_empty(x.shape[0], len(LowBitWeights(*rest[:_WEIGHTS]).channel_scales) // count)


launching.define(
    narrow_linear, f"(Tensor x, {_WEIGHTS_SCHEMA}, {EPILOGUE_SCHEMA}, {PROLOGUE_SCHEMA}) -> Tensor", _linear_result
)
launching.define(
    narrow_experts,
    f"(Tensor x, Tensor experts, int count, {_WEIGHTS_SCHEMA}, {PROLOGUE_SCHEMA}) -> Tensor",
    _experts_result,
)
