"""A linear layer with int8 or fp8 activations and weights."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from triton import cdiv

from pt2e_quant.base.errors import QuantizationError
from pt2e_quant.kernels.cuda import launching, tiles
from pt2e_quant.kernels.cuda.bands import Band, bands_of
from pt2e_quant.kernels.cuda.device.scaled import scaled_matrix_kernel, scaled_sliced_kernel
from pt2e_quant.kernels.cuda.launching import example, wrap_triton
from pt2e_quant.kernels.cuda.library import EPILOGUE_SCHEMA, Epilogue
from pt2e_quant.kernels.cuda.packing import FP8_BLOCK, LONGEST_INT8_SUM
from pt2e_quant.kernels.cuda.tiles import Tiles

_ALIGNMENT = 16


def scaled_linear(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor | None,
    weight: Tensor,
    weight_scale: Tensor,
    weight_sums: Tensor | None,
    dtype: torch.dtype,
    *fused: Any,
) -> Tensor:
    """Multiply [..., inputs] by [outputs, inputs].

    `x_scale` has one row, or one for each of x's. `weight_scale` has one row, or one for each output, or one for
    each 128. Either has one column or, for fp8, one for each 128 inputs. `x_zero` needs `weight_sums`.
    """
    operands = (x, x_scale, x_zero, weight, weight_scale, weight_sums)
    out, epilogue = _result(*operands, dtype, *fused), Epilogue(*fused)
    outputs, inputs, fp8 = len(weight), weight.shape[1], x.is_floating_point()
    _check(x, x_scale, weight, weight_scale)
    if not isinstance(inputs, int) or inputs % _ALIGNMENT:
        x, weight = _aligned(x), _aligned(weight)
    tensors = launching.contiguous(x, x_scale, x_zero, weight, weight_scale, weight_sums)
    common = {
        **launching.epilogue_arguments(out, epilogue),
        "scale_rows": launching.rows_of(x_scale),
        "N": outputs,
        "FP8": fp8,
        # One scale for all counts as one for a run of outputs that holds every tile whole.
        "OUTPUTS_PER_SCALE": 2**30 if len(weight_scale) == 1 else 1 if len(weight_scale) == outputs else FP8_BLOCK,
        "X_BY_STEP": bool(x_scale.shape[-1] > 1),
        "WEIGHT_BY_STEP": bool(weight_scale.shape[1] > 1),
    }

    def run(band: Band, t: Tiles) -> None:
        grid, depth = ((band.rows + t.rows - 1) // t.rows * cdiv(outputs, t.outputs),), weight.shape[1]
        options = {
            **common, **launching.overlap(x, card),
            "M": band.rows, "BLOCK_M": t.rows, "BLOCK_N": t.outputs, "num_warps": t.warps, "num_stages": t.stages,
        }  # fmt: skip
        if t.slices > 1:
            options |= {"SLICES": t.slices, "STAGES": t.stages, "AHEAD": t.ahead if options["OVERLAP"] else 0}
            wrap_triton(scaled_sliced_kernel)[grid](*tensors, **options, K=int(depth))
        else:
            whole = isinstance(depth, int) and depth % t.depth == 0
            wrap_triton(scaled_matrix_kernel)[grid](*tensors, **options, K=depth, BLOCK_K=t.depth, WHOLE_STEPS=whole)

    with launching.running_on(*operands, *fused, fp8=fp8) as card:
        for band in bands_of(launching.rows_of(x)) if outputs else ():
            choices = tiles.for_bytes(band.typical, outputs, example(weight.shape[1]), fp8, epilogue.is_light, card)
            launching.run_tuned(partial(run, band), choices, card, x, weight)
    return out


def _aligned(codes: Tensor) -> Tensor:
    """Pad rows with zeros. Others would be loaded a byte to a register, past the fast tensor-core instructions."""
    padded = (codes.shape[-1] + _ALIGNMENT - 1) // _ALIGNMENT * _ALIGNMENT
    return F.pad(codes.view(torch.int8), (0, padded - codes.shape[-1])).view(codes.dtype)


def _check(x: Tensor, x_scale: Tensor, weight: Tensor, weight_scale: Tensor) -> None:
    outputs, inputs = weight.shape
    if x.dtype != weight.dtype or x.shape[-1] != inputs:
        raise QuantizationError(
            f"The weight takes {inputs} inputs of {weight.dtype}, but got {x.shape[-1]} of {x.dtype}."
        )
    if x.dtype == torch.int8 and inputs > LONGEST_INT8_SUM:
        raise QuantizationError(f"A sum of {inputs} int8 products could overflow 32 bits. Use a weight-only preset.")
    columns = (1, (inputs + FP8_BLOCK - 1) // FP8_BLOCK) if x.is_floating_point() else (1,)
    if not (
        example(launching.rows_of(x_scale)) in (1, example(launching.rows_of(x)))
        and len(weight_scale) in (1, outputs, (outputs + FP8_BLOCK - 1) // FP8_BLOCK)
        and x_scale.shape[-1] in columns
        and weight_scale.shape[1] in columns
    ):
        raise QuantizationError(
            f"Scales of {list(x_scale.shape)} and {list(weight_scale.shape)} do not fit {list(x.shape)} and "
            f"{list(weight.shape)}. Scale per tensor, per row or, for fp8, per block of {FP8_BLOCK}."
        )


def _result(x: Tensor, x_scale: Tensor, x_zero: Tensor | None, weight: Tensor, *rest: Any) -> Tensor:
    _, _, dtype, *fused = rest
    return launching.new_result(x, [*x.shape[:-1], len(weight)], dtype, Epilogue(*fused))


launching.define(
    scaled_linear,
    "(Tensor x, Tensor x_scale, Tensor? x_zero, Tensor weight, Tensor weight_scale, Tensor? weight_sums, "
    f"ScalarType dtype, {EPILOGUE_SCHEMA}) -> Tensor",
    _result,
)
