"""Making QTensors: from one tensor, or from all the weights of an eager model."""

import warnings
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn

from pt2e_quant.base.errors import QuantizationError
from pt2e_quant.numerics import affine, block_scales, blocks
from pt2e_quant.numerics.affine import QParams
from pt2e_quant.numerics.formats import Format, as_format
from pt2e_quant.observers import MinMaxObserver
from pt2e_quant.qtensor import gemm, layouts
from pt2e_quant.qtensor.finding import Weight, copy_sharing_parameters, find_routers, find_weights
from pt2e_quant.qtensor.layouts import Description
from pt2e_quant.qtensor.tensor import QTensor, from_codes, stored
from pt2e_quant.specs import FormatLike, QuantizationSpec
from pt2e_quant.specs.presets import ConfigLike, as_config


@torch.no_grad()
def quantize_tensor(
    x: Tensor,
    format: FormatLike,
    block: Sequence[int] | None = None,
    *,
    symmetric: bool = False,
    scale: Tensor | float | None = None,
    zero_point: Tensor | float | None = None,
    float_offset: bool = False,
) -> QTensor:
    """Quantize a tensor, with a scale for each block. A block has a size per axis, where -1 is the whole axis.

    Each scale spans its block's range, unless `scale` and `zero_point` are given. An integer zero point keeps
    zero exact. With `float_offset`, as in tinygemm, the codes span only the values that are there. "mxfp4" and
    "nvfp4" bring their own block, along the last axis, and choose scales as their specifications do.
    """
    if not isinstance(x, Tensor) or isinstance(x, QTensor) or not x.is_floating_point():
        raise QuantizationError(
            f"quantize_tensor takes a plain float tensor, not {getattr(x, 'dtype', None)} {type(x).__name__}."
        )
    chosen = as_format(format)
    checked = blocks.for_format(block, chosen, x.dim())
    if block is not None and ... not in block and len(block) != x.dim():
        raise QuantizationError(f"The block {tuple(block)} needs one size for each of the tensor's {x.dim()} axes.")
    sizes = blocks.resolve(checked, x.dim())
    if scale is not None:
        qparams = _given_qparams(x, chosen, blocks.grid(x.shape, sizes), scale, zero_point)
        _require_finite(x.nan_to_num(torch.nan), "The tensor")  # given a scale, an infinity saturates
    elif zero_point is not None:
        raise QuantizationError("zero_point was given without scale. Give both, or neither.")
    elif float_offset and (symmetric or not chosen.is_integer):
        raise QuantizationError("float_offset needs an integer format, and symmetric=False.")
    else:
        _require_finite(x, "The tensor")
        extremes, short_scale = blocks.extremes(x, sizes, with_zero=not float_offset), blocks.group_size(sizes) > 0
        if float_offset:
            qparams = affine.choose_offset_qparams(*extremes, chosen)
        else:
            qparams = affine.choose_qparams(*extremes, chosen, symmetric=symmetric, short_scale=short_scale)
    codes = affine.quantize_in_parts(x, qparams, chosen, sizes)
    return from_codes(codes, qparams, Description(chosen.name, tuple(x.shape), sizes), x.dtype)


@torch.no_grad()
def quantize_weights(model: nn.Module, config: ConfigLike) -> nn.Module:
    """Return a copy of an eager model with QTensor weights in its linear layers, attention, experts and embeddings.

    The config must need no calibration. Other parameters share their memory with the model's, and a warning names
    the matrices among them, but for the routers of experts.
    """
    chosen = as_config(config)
    if chosen is None or chosen.weight is None or chosen.is_static:
        raise QuantizationError(
            f"quantize_weights cannot run {chosen}, because it does not calibrate. Use a weight-only or dynamic preset "
            "such as 'w4' or 'w8a8-dynamic', or call quantize."
        )
    activations = chosen.input_activation.format.name if chosen.input_activation else None
    copies: dict[int, Any] = {}
    weights = list(find_weights(model))
    routers = find_routers(model, (weight.parameter for weight in weights))
    taken = routers | {id(layer.weight) for layer in model.modules() if writes_to_its_table(layer)}
    for weight in weights:  # tables come first, so that a tied output head shares the table's format
        spec = chosen.embedding if weight.is_table else chosen.weight
        if spec is not None and id(weight.parameter) not in taken:
            taken.add(id(weight.parameter))
            copies[id(weight.parameter)] = nn.Parameter(quantized(weight, spec, activations), requires_grad=False)
    if not copies:
        raise QuantizationError(
            "The model has no float linear layer, attention, experts or embedding. For other layers, call quantize."
        )
    _warn_of_floats(model, copies.keys() | routers)
    return copy_sharing_parameters(model, copies)


@torch.no_grad()
def dequantize_weights(model: nn.Module) -> nn.Module:
    """Return a copy of an eager model in which each QTensor is a plain tensor of its values.

    Those are the rounded values, not the ones before quantizing. Other parameters share their memory with the model's.
    """
    copies: dict[int, Tensor] = {}
    for x in (*model.parameters(), *model.buffers()):
        if isinstance(x, QTensor):
            values = x.dequantize().contiguous()
            copies[id(x)] = nn.Parameter(values, x.requires_grad) if isinstance(x, nn.Parameter) else values
    if not copies:
        raise QuantizationError("The model has no QTensor to dequantize. Pass the result of quantize_weights.")
    return copy_sharing_parameters(model, copies)


def named_weights(model: nn.Module) -> dict[str, Tensor]:
    """Return a model's QTensors, and the float tensors of its state that have two axes or more, under all names."""
    saved = model.state_dict(keep_vars=True)
    buffers = {name: x for name, x in model.named_buffers(remove_duplicate=False) if name in saved}
    tensors = dict(model.named_parameters(remove_duplicate=False)) | buffers
    floats = {name: x for name, x in tensors.items() if x.is_floating_point() or x.is_complex()}
    return {name: x for name, x in floats.items() if x.dim() > 1 or isinstance(x, QTensor)}


def writes_to_its_table(layer: nn.Module) -> bool:
    return isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.max_norm is not None


def _warn_of_floats(model: nn.Module, settled: set[int]) -> None:
    weights = named_weights(model)
    left = {name: x for name, x in weights.items() if id(x) not in settled and not isinstance(x, QTensor)}
    if left:
        size, total = (sum(x.nbytes for x in set(some.values())) for some in (left, weights))
        names = sorted(left, key=lambda name: -left[name].nbytes)
        warnings.warn(
            f"quantize_weights leaves {size / max(total, 1):.1%} of the weights' bytes in float ({size:,} of "
            f"{total:,}). For convolutions, recurrent layers and other products, call quantize. "
            f"In float, largest first: {', '.join(names)}.",
            stacklevel=4,  # past no_grad's wrapper
        )


def with_kernel_layouts(model: nn.Module) -> nn.Module:
    """Return a model whose QTensor weights are all laid out as the kernels read them, as a package needs them."""
    copies = {}
    for weight in model.parameters():
        if isinstance(weight, QTensor) and stored(weight)[1].layout == layouts.FLAT:
            description = stored(weight)[1]._replace(shape=tuple(weight.shape), block=weight.block)
            qparams = QParams(weight.q_scale(), weight.q_zero_point())
            laid_out = gemm.for_kernels(weight.int_repr(), qparams, description)
            copies[id(weight)] = nn.Parameter(QTensor(*laid_out, weight.dtype), requires_grad=False)
    return copy_sharing_parameters(model, copies) if copies else model


def quantized(weight: Weight, spec: QuantizationSpec, activations: str | None) -> QTensor:
    """Store a weight with its outputs first. As in a graph, a stack is one matrix of all its outputs to a spec."""
    values = (weight.parameter.mT if weight.inputs_first else weight.parameter).detach()
    matrix = values.flatten(0, -2).contiguous()
    _require_finite(matrix, f"The weight of '{weight.name}'")
    sizes = blocks.resolve(spec.block, 2, weight=True)
    observer = (spec.observer or MinMaxObserver)(spec.encoding._replace(block=blocks.as_block(sizes)))
    observer.observe(matrix)
    on_grid = (each.reshape(blocks.grid(matrix.shape, sizes)) for each in observer.qparams())
    qparams = QParams(*(blocks.for_each_row(each, sizes[0], len(matrix)) for each in on_grid))
    block = (*[1] * (values.dim() - 1), sizes[1])
    description = Description(spec.format.name, tuple(values.shape), block, activations=activations)
    try:
        block_scales.require_representable(qparams.scale, spec.format, "its observer")
        codes = affine.quantize_in_parts(matrix, qparams, spec.format, block[-2:]).view(values.shape)
        qparams = QParams(*(each.unflatten(0, values.shape[:-1]) for each in qparams))
        result = QTensor(*gemm.for_kernels(codes, qparams, description), values.dtype)
    except QuantizationError as error:
        raise QuantizationError(f"Cannot quantize '{weight.name}': {error}") from None
    return cast(QTensor, result.mT) if weight.inputs_first else result


def _given_qparams(
    x: Tensor, format: Format, grid: tuple[int, ...], scale: Tensor | float, zero_point: Tensor | float | None
) -> QParams:
    def on_grid(values: Tensor | float, name: str) -> Tensor:
        tensor = torch.as_tensor(values, device=x.device)
        if tensor.numel() not in (1, torch.Size(grid).numel()):
            raise QuantizationError(
                f"{name} has {tensor.numel()} values, but the tensor has {list(grid)} blocks. Give one for each."
            )
        shaped = tensor.reshape(()).expand(grid) if tensor.numel() == 1 else tensor.reshape(grid)
        return shaped.clone(memory_format=torch.contiguous_format)

    scales, zeros = on_grid(scale, "scale").float(), on_grid(0 if zero_point is None else zero_point, "zero_point")
    if not affine.are_valid(scales, format):
        raise QuantizationError(f"scale must be {'nonzero' if format.table else 'positive'} and finite.")
    block_scales.require_representable(scales, format, "the tensor")
    if not format.is_integer and zeros.any():
        kind = "a table" if format.table else "a float format"
        raise QuantizationError(f"{format} is {kind}, and has no zero point. Leave zero_point out.")
    if zeros.is_floating_point() and format.is_integer:
        return QParams(scales, zeros.float())
    if ((zeros.long() < format.min) | (zeros.long() > format.max)).any():
        raise QuantizationError(f"An integer zero_point must lie within {format}, from {format.min} to {format.max}.")
    return QParams(scales, zeros.int())


def _require_finite(x: Tensor, subject: str) -> None:
    if x.numel() and not all(extreme.isfinite() for extreme in (x.min(), x.max())):
        raise QuantizationError(
            f"{subject} holds NaN or infinite values, which no scale can represent. Replace them first."
        )
