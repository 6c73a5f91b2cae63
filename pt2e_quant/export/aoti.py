"""AOTInductor packages. A backend's kernels are linked in, so a package needs only torch to run."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from pt2e_quant.base import files
from pt2e_quant.base.compilers import compiler, has_compiler
from pt2e_quant.base.errors import QuantizationError
from pt2e_quant.base.torch_internals import call_signature, compile_package, is_watched, pytree
from pt2e_quant.export import archive, toolchain
from pt2e_quant.export.other_sizes import fixing_sizes_if_need_be
from pt2e_quant.export.package import DEVICES_KEY, GUARD_KEY, RELATIONS_KEY, Package
from pt2e_quant.export.proof import Runtime, prove
from pt2e_quant.export.table import EXPORTERS, Exporter
from pt2e_quant.flow.batches import Batch, Call, flattener
from pt2e_quant.flow.lower import backends_of
from pt2e_quant.flow.tracing import trace
from pt2e_quant.graph.guard import GUARD, InputGuard
from pt2e_quant.graph.modules import editable_copy
from pt2e_quant.graph.nodes import all_nodes, is_tensor, value
from pt2e_quant.graph.state import Model
from pt2e_quant.qdq.plain import DECOMPOSITIONS
from pt2e_quant.qtensor.creation import with_kernel_layouts
from pt2e_quant.qtensor.tensor import QTensor


@fixing_sizes_if_need_be
def export_aoti(
    model: nn.Module, example_args: Batch, path: files.PathLike, *, dynamic_shapes: Any = None, check: bool = True
) -> None:
    """Write a lowered or converted model as a `.pt2` package, for `load_aoti` or for torch's C++ loader.

    With `check`, the package is written only if it gives the model's results on the example.
    """
    with files.writing(path, ".pt2") as temporary:
        # A package is compiled for its example's strides, and is always given contiguous inputs.
        example = Call(*pytree.tree_map_only(torch.Tensor, torch.Tensor.contiguous, tuple(Call.of(example_args))))
        tensors = (*pytree.tree_leaves(example), *getattr(model, "buffers", tuple)())
        toolchain.require_toolkits({each.device for each in tensors if isinstance(each, torch.Tensor)})
        is_ready = not dynamic_shapes and _is_exported_for(model, example)
        program = None if is_ready else _traced(model, example, dynamic_shapes)
        reference = editable_copy(program or model)  # before _compile edits the program
        if _record(reference, example, temporary):
            try:
                if check:
                    prove(temporary, reference, example, _runtime(example, may_record=True))
                return
            except QuantizationError:
                if not has_compiler():  # Inductor may yet get it right, as under a loader that is newer than ours
                    raise
        program = program or _traced(model, example, dynamic_shapes)
        _compile(program, temporary, may_edit=program is not model)
        if check:
            prove(temporary, reference, example, _runtime(example, may_record=False))


def load_aoti(path: files.PathLike) -> Callable[..., Any]:
    """Load a package as a callable with the model's signature. It needs no compiler."""
    file = files.existing(path)
    try:
        return Package(file)
    except RuntimeError as error:
        raise QuantizationError(
            f"'{file}' is not a whole AOTInductor package for this machine. Export it again. ({error})"
        ) from error


def _runtime(example: Call, *, may_record: bool) -> Runtime:
    def write(part: GraphModule, file: Path) -> None:
        if not (may_record and _record(part, example, file)):
            _compile(trace(part, example, None), file, may_edit=True)

    return Runtime("AOTInductor", write, load=lambda file: Package(file).call_flat)


def _is_exported_for(model: Any, example: Call) -> bool:
    """Say whether a model is a graph for exactly this call, so that tracing it again would tell nothing new."""
    if not isinstance(model, Model) or is_watched(model) or not hasattr(model, GUARD):
        return False
    guard, signature = getattr(model, GUARD), call_signature(model.graph)
    inputs, structure = pytree.tree_flatten(tuple(example))
    is_fixed = not guard.is_dynamic()
    has_kernels = any(backend.package for backend in backends_of(model))
    return has_kernels and is_fixed and signature is not None and signature[1] == structure and guard.allows(*inputs)


def _traced(model: nn.Module, example: Call, dynamic_shapes: Any) -> ExportedProgram:
    program = trace(with_kernel_layouts(model), example, dynamic_shapes)
    has_qtensors = any(isinstance(weight, QTensor) for weight in program.state_dict.values())
    return program.run_decompositions({}) if has_qtensors else program  # that turns their ops into kernel calls


def _record(model: GraphModule, example: Call, file: Path) -> bool:
    """Write the package without Inductor, if the model's backend can."""
    guard, backends = getattr(model, GUARD), backends_of(model)
    if len(backends) != 1 or not backends[0].package or guard.is_dynamic():
        return False
    inputs = example.on(flattener(model))
    if not guard.allows(*inputs) or (contents := backends[0].package(editable_copy(model), inputs)) is None:
        return False
    metadata = _metadata(guard, model.graph.find_nodes(op="placeholder")) | {"AOTI_DEVICE_KEY": "cpu"}
    archive.write_model(file, contents, metadata)
    return True


def _compile(program: ExportedProgram, file: Path, *, may_edit: bool) -> None:
    compiler()
    backends = backends_of(program.graph_module)
    passes = [run for backend in backends for run in backend.before_packaging]
    if (passes and not may_edit) or any(node.target in DECOMPOSITIONS for node in all_nodes(program.graph_module)):
        program = program.run_decompositions(DECOMPOSITIONS)  # a new program
    for run in passes:
        run(program.graph_module)
        program.graph_module.recompile()
    with toolchain.options_for([backend.link() for backend in backends if backend.link]) as options, torch.no_grad():
        names = program.graph_signature.user_inputs
        inputs = [node for node in program.graph.find_nodes(op="placeholder") if node.name in names]
        metadata = {"aot_inductor.metadata": _metadata(InputGuard.of(program), inputs)}
        compile_package(program, str(compiled := file.with_stem("compiled")), options | metadata)
    archive.compress(compiled, file)


def _metadata(guard: InputGuard, inputs: list[Node]) -> dict[str, str]:
    devices = {node.name: value(node).device.type for node in inputs if is_tensor(node)}
    return {GUARD_KEY: guard.dumps(), RELATIONS_KEY: guard.dump_relations(), DEVICES_KEY: json.dumps(devices)}


EXPORTERS[".pt2"] = Exporter(
    export_aoti, lambda path, device: load_aoti(path), suits=lambda backend: bool(backend.rules), takes_lowered=True
)
