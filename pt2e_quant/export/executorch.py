"""ExecuTorch programs."""

import importlib
import operator
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.fx import GraphModule

from pt2e_quant import files
from pt2e_quant.calibration import Batch
from pt2e_quant.errors import QuantizationError
from pt2e_quant.export import xnnpack_limits
from pt2e_quant.export.tracing import require, trace
from pt2e_quant.graph import branches
from pt2e_quant.graph.builder import Builder, replace
from pt2e_quant.graph.modules import finish, opened
from pt2e_quant.graph.nodes import all_nodes, graphs, layer_name, value
from pt2e_quant.qdq.read import dequantized
from pt2e_quant.unlowering import calls_our_kernels, unlowered

_LAYERS = ("linear", "convolution", "addmm", "mm")


def export_executorch(
    model: nn.Module,
    example_args: Batch,
    path: files.PathLike,
    *,
    dynamic_shapes: Any = None,
    partitioners: Sequence[Any] | None = None,
) -> list[str]:
    """Write a converted model as a `.pte`, and return the names of the ops that stayed outside the delegates.

    The default partitioner is XNNPACK's. A graph that XNNPACK would run wrongly or fail to load is refused.
    """
    exir = require("executorch.exir", "executorch")
    importlib.import_module("executorch.kernels.quantized")  # runs what quantized ops the delegates leave
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass

    partitioners = [XnnpackPartitioner()] if partitioners is None else list(partitioners)
    with files.writing(path) as temporary:
        model = unlowered(model) if calls_our_kernels(model) else model  # other backends' ops may have a delegate
        editable = opened(trace(model, example_args, dynamic_shapes))
        for_xnnpack = [isinstance(partitioner, XnnpackPartitioner) for partitioner in partitioners]
        if any(for_xnnpack):
            xnnpack_limits.check(editable)
        for inner in graphs(editable):
            _use_quantized_embeddings(inner)
        branches.hoist_constants(editable)
        program = trace(finish(editable), example_args, dynamic_shapes)
        edge = exir.to_edge_transform_and_lower(program, partitioner=partitioners)
        outside = _ops_outside_delegates(edge.exported_program().graph_module)
        # Without this pass, a buffer that the model writes to starts with whatever its memory held.
        state = list(edge.exported_program().graph_signature.inputs_to_buffers)
        buffer = edge.to_executorch(exir.ExecutorchBackendConfig(passes=[InitializedMutableBufferPass(state)])).buffer
        if all(for_xnnpack):  # other delegates may not exist on this machine
            _require_loadable(buffer)
        temporary.write_bytes(buffer)
    if slow := [name for name in outside if name.split(".")[1] in _LAYERS]:
        warnings.warn(
            f"{len(slow)} layers ({', '.join(sorted(set(slow)))}) stayed outside the delegate, and will run slowly "
            "in float. Quantize the model with the delegate's own quantizer.",
            stacklevel=2,
        )
    return outside


def _use_quantized_embeddings(model: GraphModule) -> None:
    """ExecuTorch would dequantize a whole table on each call, or store it in float."""
    ops = torch.ops.quantized_decomposed
    for node in model.graph.find_nodes(op="call_function", target=torch.ops.aten.embedding.default):
        table = dequantized(node.args[0])
        if table is None or table.format.dtype != torch.int8 or not table.symmetric or table.block[0] != 1:
            continue
        codes, scale, build = table.int_repr(), table.qparams.scale, Builder(node)
        op, limits = ops.embedding_byte.dtype, (-128, 127)
        if table.block[1] > 0 and codes.shape[1] % table.block[1]:
            continue
        if table.format.bits <= 4 and codes.shape[1] % 2 == 0:
            nibbles = (codes + 8).view(torch.uint8)
            op, limits, codes = ops.embedding_4bit.dtype, (-8, 7), nibbles[:, ::2] << 4 | nibbles[:, 1::2]
        stored = [build.constant(tensor, layer_name(node)) for tensor in (codes, scale.squeeze(1))]
        indices = build.cast(node.args[1], torch.int64)
        result = build.fake_like(value(node), torch.float32)
        replace(
            node,
            build.cast(
                build.call_with_result(result, op, *stored, None, *limits, indices, dtype=torch.float32),
                value(node).dtype,
            ),
        )


def _ops_outside_delegates(module: GraphModule) -> list[str]:
    calls = (
        node.target for node in all_nodes(module) if node.op == "call_function" and node.target is not operator.getitem
    )
    return [name for name in (getattr(target, "__name__", "") for target in calls) if "." in name]


def _require_loadable(buffer: bytes) -> None:
    from executorch.runtime import Runtime

    try:
        Runtime.get().load_program(buffer).load_method("forward")
    except RuntimeError as error:
        raise QuantizationError(
            f"ExecuTorch cannot load this program ({error}); its log above names the op. Leave that op in float "
            "with set_module_name or set_operator_type."
        ) from error
