"""ONNX models in the QDQ form."""

import operator
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Node

from pt2e_quant.base import files
from pt2e_quant.export import onnx_pools
from pt2e_quant.export.other_sizes import fixing_sizes_if_need_be
from pt2e_quant.export.proof import Runtime, can_import, converting, prove
from pt2e_quant.export.runtimes import load_onnx
from pt2e_quant.export.table import EXPORTERS, Exporter, flattening
from pt2e_quant.flow.batches import Batch
from pt2e_quant.flow.tracing import require, trace
from pt2e_quant.flow.unlower import unlowered
from pt2e_quant.graph import branches
from pt2e_quant.graph.builder import Builder, replace, size_of
from pt2e_quant.graph.guard import GUARD
from pt2e_quant.graph.modules import editable_copy, finish, opened, written_buffers
from pt2e_quant.graph.nodes import arguments, graphs, is_stored, op_of, value
from pt2e_quant.numerics import affine
from pt2e_quant.numerics.affine import QParams
from pt2e_quant.numerics.formats import as_format
from pt2e_quant.qdq.ops import own, standard
from pt2e_quant.qdq.plain import DECOMPOSITIONS
from pt2e_quant.qdq.read import Quantized, dequantized
from pt2e_quant.qdq.write import static_codec

aten = torch.ops.aten

_OPSET = 21  # the first with 16-bit and 4-bit codes, and with blocks
_TRANSLATED = (
    standard.quantize_per_tensor.default,
    standard.dequantize_per_tensor.default,
    standard.quantize_per_channel.default,
    standard.dequantize_per_channel.default,
    standard.dequantize_per_channel_group.default,
)


@fixing_sizes_if_need_be
def export_onnx(
    model: nn.Module, example_args: Batch, path: files.PathLike, *, dynamic_shapes: Any = None, check: bool = True
) -> None:
    """Write a converted model as one `.onnx` file, which ONNX Runtime runs with the same results.

    Bytes are written as uint8, weights too: on CPUs without VNNI, ONNX Runtime's uint8 × int8 product saturates.
    With `check`, the file is written only if it gives the model's results on the example.
    """
    require("onnxscript", "onnx")
    with files.writing(path, ".onnx") as temporary:
        converted = editable_copy(trace(unlowered(model), example_args, dynamic_shapes))
        write = partial(_write, example=example_args)
        write(converted, temporary)
        if check and can_import("onnxruntime"):
            is_input = [bool(each.dtype or each.shape) for each in getattr(converted, GUARD).inputs]
            load = partial(load_onnx, is_input=is_input)
            prove(temporary, converted, example_args, Runtime("ONNX Runtime", write, load))
    if state := written_buffers(converted):
        warnings.warn(
            f"ONNX keeps nothing between calls, so each call starts with {', '.join(map(repr, state))} as they are "
            "now. To carry that state on, make it an input and an output of the model.",
            stacklevel=3,
        )


def _write(converted: GraphModule, file: Path, *, example: Batch) -> None:
    from pt2e_quant.export import onnx_blocks

    editable = opened(converted)
    for inner in graphs(editable):
        _rewrite(inner)
        inner.graph.eliminate_dead_code()  # or two branches would each bring a copy of the other's weights
    branches.hoist_constants(editable)
    program = trace(finish(editable), example, None)
    rules = {op: rule for op, rule in DECOMPOSITIONS.items() if op not in _TRANSLATED}
    with converting("ONNX"):
        program = program.run_decompositions(rules | {aten.as_strided.default: _as_slices})
        result = torch.onnx.export(
            program, opset_version=_OPSET, custom_translation_table=onnx_blocks.TRANSLATIONS, verbose=False
        )
    assert result is not None
    onnx_blocks.pack_nibbles(result.model)
    onnx_blocks.save(result.model, file)


def _as_slices(x: Tensor, size: list[int], stride: list[int], storage_offset: int | None = None) -> Any:
    """Short blocks are cut off with as_strided, for which the file would hold an index for each value."""
    if storage_offset is not None or tuple(stride) != x.stride() or any(map(operator.gt, size, x.shape)):
        return NotImplemented
    return x[tuple(slice(length) for length in size)]


def _rewrite(model: GraphModule) -> None:
    for node in model.graph.find_nodes(op="call_function", target=aten.linear.default):
        _as_gemm(node)
    onnx_pools.respell(model)
    rewritten: dict[Node, Any] = {}
    for node in list(model.graph.nodes):
        quantized = dequantized(node)
        if quantized is None or op_of(node) is own.dequantize:
            continue
        build = Builder(node)
        if quantized.dynamic:
            result = build.inline(lambda x, q=quantized: _round_trip(x, q), quantized.source)
        elif op_of(node) is standard.dequantize_per_channel_group and is_stored(quantized.codes):
            result = build.call(node.target, *node.args[:7], torch.float32)
        else:
            if quantized.codes not in rewritten:
                rewritten[quantized.codes] = _unsigned(quantized, node)
            codec, codes = rewritten[quantized.codes]
            result = codec.dequantize(build, codes)
        replace(node, build.cast(result, value(node).dtype))


def _as_gemm(linear: Node) -> None:
    """ONNX Runtime turns a MatMul of floats and dequantized weights into one that rounds the floats. Gemm is spared."""
    x, weight, bias = arguments(linear).values()
    inputs = dequantized(x)
    if value(x).dim() != 2 and dequantized(weight) and not (inputs and inputs.per_tensor and inputs.format.bits <= 8):
        build = Builder(linear)
        leading = [size_of(build, x, axis) for axis in range(value(x).dim() - 1)]
        rows = build.call(aten.reshape.default, x, [-1, value(x).shape[-1]])
        y = build.call(aten.linear.default, rows, weight, bias)
        replace(linear, build.call(aten.reshape.default, y, [*leading, value(weight).shape[0]]))


def _unsigned(quantized: Quantized, first_user: Node) -> tuple[Any, Node]:
    """Quantize again to the whole range of an unsigned byte, or of the wider dtype. ONNX has no narrower ranges."""
    source, format, (scale, zero_point) = quantized.source, quantized.format, quantized.qparams
    build = Builder(first_user if source is None else quantized.codes, first_user)
    shift = 128 if format.dtype == torch.int8 else 0
    whole = as_format(torch.uint8 if shift else format.dtype)
    like = build.fake_like(value(first_user), torch.float32)
    qparams = QParams(scale.float(), zero_point + shift)
    codec = static_codec(build, like, whole, quantized.block, qparams, quantized.codes.name)
    if source is None and is_stored(quantized.codes):
        return codec, build.constant((quantized.int_repr().int() + shift).to(whole.dtype), quantized.codes.name)
    if source is None:
        shifted = build.call(aten.add.Tensor, build.cast(quantized.codes, torch.int32), shift)
        return codec, build.cast(shifted, whole.dtype)
    x = build.cast(source, torch.float32)
    if format != as_format(format.dtype):
        low, high = (build.constant((code - zero_point) * scale.float(), "bound") for code in (format.min, format.max))
        x = build.call(aten.minimum.default, build.call(aten.maximum.default, x, low), high)
    return codec, codec.quantize(build, x)


def _round_trip(x: Tensor, quantized: Quantized) -> Tensor:
    """Quantize dynamically, as QuantizeLinear does along the first axis of a matrix."""
    format = quantized.format
    rows = x.float().flatten()[None] if set(quantized.block) == {-1} else x.float().reshape(-1, x.shape[-1])
    # How many rows there are may depend on the data, so nothing here asks whether there are any.
    scale, zero_point = affine.choose_qparams(
        rows.amin(1), rows.amax(1), format, symmetric=quantized.symmetric, smallest=affine.SMALLEST_DYNAMIC_SCALE
    )
    shift = 128 if format.dtype == torch.int8 else 0
    dtype = torch.uint8 if shift else format.dtype
    parameters = (scale, zero_point + shift, 0, format.min + shift, format.max + shift, dtype)
    codes = standard.quantize_per_channel.default(rows, *parameters)
    result: Tensor = standard.dequantize_per_channel.default(codes, *parameters)
    return result.reshape(x.shape)


EXPORTERS[".onnx"] = Exporter(
    export_onnx,
    lambda path, device: flattening(load_onnx(path)),
    suits=lambda backend: backend.device is None,  # the file is written for ONNX Runtime on a CPU
    needs=("onnx", "onnxscript", "onnxruntime"),
)
