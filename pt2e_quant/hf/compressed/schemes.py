"""Our encodings in the terms of compressed-tensors: a scheme for the config, and the tensors of a layer."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pt2e_quant.base.errors import QuantizationError
from pt2e_quant.numerics import blocks
from pt2e_quant.numerics.affine import QParams
from pt2e_quant.numerics.formats import FORMATS, Format
from pt2e_quant.specs import Encoding

NAME = "compressed-tensors"
OWN_FORMAT = "Save the model without `format`."
STATE_IT = f"Pass format='{NAME}' to hf.quantize, which then avoids that."
_PACKED = "pack-quantized"
_FP8 = FORMATS["fp8_e4m3"]
_PRESETS = "Use 'w4', 'w8', 'w8a8-dynamic', 'w8a8' or 'fp8'."


class Arguments(NamedTuple):
    """The format's QuantizationArgs."""

    num_bits: int
    type: str
    symmetric: bool
    dynamic: bool
    strategy: str
    group_size: int | None = None
    block_structure: tuple[int, ...] | None = None


class Scheme(NamedTuple):
    weights: Arguments
    input_activations: Arguments | None

    @property
    def format(self) -> str:
        if self.weights.type == "float":
            return "float-quantized" if self.input_activations else "naive-quantized"
        return "int-quantized" if self.input_activations and self.weights.num_bits == 8 else _PACKED

    def group(self, targets: list[str]) -> dict[str, Any]:
        arguments = {name: each and each._asdict() for name, each in self._asdict().items()}
        return {"targets": targets, **arguments, "output_activations": None, "format": self.format}


def refusal(name: str, what: str, remedy: str) -> QuantizationError:
    return QuantizationError(f"{NAME} cannot express {what}, as '{name}' has. {remedy}")


def in_float(name: str) -> str:
    return f"Leave it in float with a Recipe, as in Recipe('w4', {{'{name}': None}}), or save without `format`."


def scheme_of(name: str, weights: Encoding | None, inputs: Encoding | None, shape: torch.Size) -> Scheme:
    """Describe a linear layer, or a stack of experts if the weight's shape has three axes."""
    if weights is None:
        raise refusal(name, "float weights on quantized inputs", _PRESETS)
    scheme = Scheme(_of_weights(name, weights, shape[-1]), inputs and _of_inputs(name, inputs))
    if scheme.input_activations and scheme.input_activations.type != scheme.weights.type:
        raise refusal(name, f"{weights} weights on {inputs} inputs", _PRESETS)
    # transformers loads experts as floats, from the forms that it knows, and would misread the others.
    is_known = scheme.format != "int-quantized" and scheme.weights.symmetric and (inputs is None or inputs.dynamic)
    if len(shape) == 3 and not (is_known and scheme.weights.strategy in _strategies_of_experts(scheme)):
        what = f"experts with {weights} weights and {inputs or 'float'} inputs in a form that transformers loads"
        raise refusal(name, what, "Use 'w4', 'w8' or 'fp8'.")
    return scheme


def _strategies_of_experts(scheme: Scheme) -> tuple[str, ...]:
    return ("channel", "group") if scheme.format == _PACKED else ("channel",)


def _of_weights(name: str, encoding: Encoding, columns: int) -> Arguments:
    format = encoding.format
    if encoding.dynamic or not (format == _FP8 or (format.is_integer and 2 <= format.bits <= 8)):
        raise refusal(name, f"{encoding} weights", _PRESETS)
    rows, group = blocks.resolve(encoding.block, 2, weight=True)
    group = -1 if group >= columns else group
    if group > 0 and columns % group:
        raise refusal(name, f"groups of {group} on {columns} inputs", "Choose a group_size that divides the inputs.")
    if group == -1 and rows in (1, -1):
        return _arguments(encoding, "channel" if rows == 1 else "tensor")
    if rows == 1:
        return _arguments(encoding, "group")._replace(group_size=group)
    if format == _FP8 and min(rows, group) > 1:
        return _arguments(encoding, "block")._replace(block_structure=(rows, group))
    raise refusal(name, f"{format} weights in blocks of {[rows, group]}", _PRESETS)


def _of_inputs(name: str, encoding: Encoding) -> Arguments:
    *leading, last = blocks.resolve(encoding.block, len(encoding.block or (1, 1)))
    is_per_token = encoding.dynamic and set(leading) == {1} and last == -1
    if encoding.format not in (_FP8, FORMATS["int8"], FORMATS["uint8"]) or not (is_per_token or not encoding.block):
        raise refusal(name, f"{encoding} inputs", _PRESETS)
    return _arguments(encoding, "token" if is_per_token else "tensor")


def _arguments(encoding: Encoding, strategy: str) -> Arguments:
    format = encoding.format
    is_symmetric = encoding.symmetric or not format.is_integer
    return Arguments(format.bits, "int" if format.is_integer else "float", is_symmetric, encoding.dynamic, strategy)


def signed(values: Tensor, format: Format) -> Tensor:
    """The format's integers are all signed, so unsigned codes and zero points move down by half their range."""
    if not format.is_integer:
        return values
    return values.to(torch.int8) if format.min < 0 else (values.short() - 2 ** (format.bits - 1)).to(torch.int8)


def weight_tensors(scheme: Scheme, codes: Tensor, scale: Tensor, zero_point: Tensor) -> dict[str, Tensor]:
    """Take one matrix, with `signed` codes and zero points."""
    bits, is_per_tensor = scheme.weights.num_bits, scheme.weights.strategy == "tensor"
    tensors = {"weight_scale": scale.flatten() if is_per_tensor else scale}
    if scheme.format == _PACKED:
        tensors |= {"weight_packed": _packed(codes, bits), "weight_shape": torch.tensor(codes.shape)}
    else:
        tensors["weight"] = codes
    if not scheme.weights.symmetric:
        is_packed = scheme.format == _PACKED and not is_per_tensor
        shaped = zero_point.reshape(tensors["weight_scale"].shape)
        tensors["weight_zero_point"] = _packed(zero_point.T, bits).T if is_packed else shaped
    return tensors


def input_tensors(scheme: Scheme, qparams: QParams, format: Format) -> dict[str, Tensor]:
    tensors = {"input_scale": qparams.scale.float().reshape(1)}
    if scheme.input_activations and not scheme.input_activations.symmetric:
        tensors["input_zero_point"] = signed(qparams.zero_point, format).reshape(1)
    return tensors


def _packed(codes: Tensor, bits: int) -> Tensor:
    """Each row becomes a stream of unsigned codes from the lowest bit up, in words of int32."""
    rows, columns = codes.shape
    runs = F.pad(codes.short() + 2 ** (bits - 1), (0, -columns % 32)).reshape(rows, -1, 32)
    words = codes.new_zeros(*runs.shape[:2], bits, dtype=torch.int32)
    for index in range(32):
        (word, shift), code = divmod(index * bits, 32), runs[..., index].int()
        words[..., word] |= code << shift
        if shift + bits > 32:
            words[..., word + 1] |= code >> (32 - shift)
    return words.flatten(1)[:, : -(-columns * bits // 32)]
