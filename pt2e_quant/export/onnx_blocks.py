"""Weights in groups, as ONNX's blocked DequantizeLinear, and saving the model. This module needs onnxscript."""

from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from onnxscript import ir
from onnxscript import opset21 as op

from pt2e_quant.base.errors import QuantizationError
from pt2e_quant.qdq.ops import standard

_LARGEST_FILE = 2**31 - 2**20  # protobuf's limit, less room for the graph


def _dequantize_groups(
    codes: Any,
    scales: Any,
    zero_points: Any,
    quant_min: int,
    quant_max: int,
    dtype: int,
    group_size: int = 128,
    output_dtype: int = 1,
) -> Any:
    zeros: Any = None if zero_points is None else op.Cast(zero_points, to=dtype)
    return op.DequantizeLinear(codes, scales, zeros, axis=1, block_size=group_size)


TRANSLATIONS: dict[Any, Any] = {standard.dequantize_per_channel_group.default: _dequantize_groups}


def pack_nibbles(model: ir.Model) -> None:
    """Store groups that fit in 4 bits as int4, without zero points where those are all 0."""
    for node in model.graph.all_nodes():
        if node.op_type != "DequantizeLinear" or not node.attributes.get_int("block_size", 0):
            continue
        codes, zeros = node.inputs[0], node.inputs[2] if len(node.inputs) > 2 else None
        stored = zeros.producer().inputs[0] if zeros is not None and zeros.producer() else zeros  # type: ignore[union-attr]
        has_zeros = stored and (stored.const_value is None or stored.const_value.numpy().any())
        if codes is None or codes.const_value is None or has_zeros:
            continue
        node.resize_inputs(2)
        values = codes.const_value.numpy()
        if values.dtype == np.int8 and values.min() >= -8 and values.max() <= 7:
            codes.const_value, codes.dtype = ir.tensor(values.astype(ml_dtypes.int4), name=codes.name), ir.DataType.INT4
    ir.passes.common.RemoveUnusedNodesPass()(model)


def save(model: ir.Model, path: Path) -> None:
    size = sum(each.const_value.nbytes for each in model.graph.initializers.values() if each.const_value is not None)
    if size > _LARGEST_FILE:
        raise QuantizationError(
            f"An ONNX file holds at most 2 GB, and this model has {size / 1e9:.1f}. Use export_aoti or save."
        )
    for node in model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with the paths of the machine that exported
    ir.save(model, path)
