"""A linear layer with float activations and weights of 1 to 8 bits."""

from typing import Any

import torch
from torch import Tensor
from triton import cdiv

from pt2e_quant.errors import QuantizationError
from pt2e_quant.kernels.cuda import launching, tiles
from pt2e_quant.kernels.cuda.device.narrow import add_splits_kernel, narrow_matrix_kernel, narrow_vector_kernel
from pt2e_quant.kernels.cuda.launching import example, wrap_triton
from pt2e_quant.kernels.cuda.library import EPILOGUE_SCHEMA, Epilogue
from pt2e_quant.kernels.cuda.packing import NarrowWeights
from pt2e_quant.kernels.cuda.tiles import Tiles

_OUTPUTS_TO_ADD = 256  # to a program


def narrow_linear(x: Tensor, inputs: int, *rest: Any) -> Tensor:
    """Multiply [..., inputs]. The other arguments are the fields of NarrowWeights, then those of Epilogue."""
    out, (packed, epilogue) = _result(x, inputs, *rest), _split(rest)
    if x.shape[-1] != inputs or x.dtype not in (torch.float16, torch.bfloat16, torch.float32):
        raise QuantizationError(
            f"The weight takes {inputs} inputs of float16, bfloat16 or float32, but got {x.shape[-1]} of {x.dtype}."
        )
    rows, outputs, bits = launching.rows_of(x), len(packed.channel_scales), int(packed.weight.shape[2]) // 16
    operands = launching.contiguous(x, *packed[:4])
    sizes = {"M": rows, "N": outputs, "PADDED_N": int(packed.weight.shape[1]), "K": inputs, "GROUP": packed.group_size}
    format = {"BITS": bits, "MANTISSA": packed.mantissa_bits, "ZERO": int(packed.zero), "FRACTION": packed.zero % 1}

    def run(t: Tiles) -> None:
        last = first = launching.epilogue_arguments(out, epilogue)
        if t.splits > 1:
            first = launching.epilogue_arguments(x.new_empty(t.splits, rows, outputs, dtype=torch.float32), Epilogue())
        grid = ((rows + t.rows - 1) // t.rows * cdiv(outputs, t.outputs), t.splits)
        common = {**first, **sizes, **format, "BLOCK_N": t.outputs, "SPLITS": t.splits, "num_warps": t.warps}
        if t.rows == 1:
            wrap_triton(narrow_vector_kernel)[grid](*operands, **common, STAGES=t.stages)
        else:
            wrap_triton(narrow_matrix_kernel)[grid](*operands, **common, BLOCK_M=t.rows, num_stages=t.stages)
        if t.splits > 1:
            wrap_triton(add_splits_kernel)[(rows * cdiv(outputs, _OUTPUTS_TO_ADD),)](
                first["out"], **last, M=rows, N=outputs, BLOCK_N=_OUTPUTS_TO_ADD, SPLITS=t.splits, num_warps=2
            )

    with launching.running_on(x, *rest) as card:
        if example(out.numel()):
            choices = tiles.for_narrow(example(rows), outputs, inputs, bits, x.element_size(), epilogue.is_light, card)
            launching.run_tuned(run, choices, card, x, packed.weight)
    return out


def _split(arguments: tuple[Any, ...]) -> tuple[NarrowWeights, Epilogue]:
    count = len(NarrowWeights._fields)
    return NarrowWeights(*arguments[:count]), Epilogue(*arguments[count:])


def _result(x: Tensor, inputs: int, *rest: Any) -> Tensor:
    packed, epilogue = _split(rest)
    return launching.new_result(x, [*x.shape[:-1], len(packed.channel_scales)], x.dtype, epilogue)


launching.define(
    narrow_linear,
    "(Tensor x, int inputs, Tensor weight, Tensor channel_scales, Tensor? group_scales, Tensor? group_zeros, "
    f"int group_size, int mantissa_bits, float zero, {EPILOGUE_SCHEMA}) -> Tensor",
    _result,
)
