"""AOTInductor packages. A backend's kernels are linked in, so a package needs only torch to run."""

import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any
from zipfile import ZIP_DEFLATED, ZipFile

import torch
from torch import nn
from torch.export import ExportedProgram

from pt2e_quant.base import files
from pt2e_quant.base.errors import QuantizationError
from pt2e_quant.base.torch_internals import compile_package, pytree
from pt2e_quant.export import toolchain
from pt2e_quant.export.other_sizes import fixing_sizes_if_need_be
from pt2e_quant.export.package import DEVICES_KEY, GUARD_KEY, RELATIONS_KEY, Package
from pt2e_quant.export.proof import Runtime, prove
from pt2e_quant.export.table import EXPORTERS, Exporter
from pt2e_quant.flow.batches import Batch, Call
from pt2e_quant.flow.lower import backends_of
from pt2e_quant.flow.tracing import trace
from pt2e_quant.graph.guard import InputGuard
from pt2e_quant.graph.modules import editable_copy
from pt2e_quant.graph.nodes import all_nodes, is_tensor, value
from pt2e_quant.qdq.plain import DECOMPOSITIONS
from pt2e_quant.qtensor.creation import with_kernel_layouts
from pt2e_quant.qtensor.tensor import QTensor


@fixing_sizes_if_need_be
def export_aoti(
    model: nn.Module, example_args: Batch, path: files.PathLike, *, dynamic_shapes: Any = None, check: bool = True
) -> None:
    """Compile a lowered or converted model to a `.pt2` package, for `load_aoti` or for torch's C++ loader.

    With `check`, the package is written only if it gives the model's results on the example.
    """
    with files.writing(path, ".pt2") as temporary:
        # A package is compiled for its example's strides, and is always given contiguous inputs.
        example = Call(*pytree.tree_map_only(torch.Tensor, torch.Tensor.contiguous, tuple(Call.of(example_args))))
        tensors = (*pytree.tree_leaves(example), *getattr(model, "buffers", tuple)())
        toolchain.require_compilers({each.device for each in tensors if isinstance(each, torch.Tensor)})
        program = trace(with_kernel_layouts(model), example, dynamic_shapes)
        if any(isinstance(weight, QTensor) for weight in program.state_dict.values()):
            program = program.run_decompositions({})  # turns their ops into kernel calls
        reference = editable_copy(program) if check else None  # before _write edits the program
        _write(program, temporary, may_edit=program is not model)
        if reference is not None:
            runtime = Runtime(
                "AOTInductor",
                write=lambda part, file: _write(trace(part, example, None), file, may_edit=True),
                load=lambda file: Package(file).call_flat,
            )
            prove(temporary, reference, example, runtime)


def load_aoti(path: files.PathLike) -> Callable[..., Any]:
    """Load a package as a callable with the model's signature. It needs no compiler."""
    file = files.existing(path)
    try:
        return Package(file)
    except RuntimeError as error:
        raise QuantizationError(
            f"'{file}' is not a whole AOTInductor package for this machine. Export it again. ({error})"
        ) from error


def _write(program: ExportedProgram, file: Path, *, may_edit: bool) -> None:
    backends = backends_of(program.graph_module)
    passes = [run for backend in backends for run in backend.before_packaging]
    if (passes and not may_edit) or any(node.target in DECOMPOSITIONS for node in all_nodes(program.graph_module)):
        program = program.run_decompositions(DECOMPOSITIONS)  # a new program
    for run in passes:
        run(program.graph_module)
        program.graph_module.recompile()
    with toolchain.options_for([backend.link() for backend in backends if backend.link]) as options, torch.no_grad():
        metadata = {"aot_inductor.metadata": _metadata(program)}
        compile_package(program, str(compiled := file.with_stem("compiled")), options | metadata)
    _compress(compiled, file)


def _metadata(program: ExportedProgram) -> dict[str, str]:
    names = program.graph_signature.user_inputs
    inputs = (node for node in program.graph.find_nodes(op="placeholder") if node.name in names and is_tensor(node))
    devices = {node.name: value(node).device.type for node in inputs}
    guard = InputGuard.of(program)
    return {GUARD_KEY: guard.dumps(), RELATIONS_KEY: guard.dump_relations(), DEVICES_KEY: json.dumps(devices)}


def _compress(package: Path, target: Path) -> None:
    """Empty the generated sources, and deflate the rest: an empty KV cache, for one, is stored in full."""
    with ZipFile(package) as source, ZipFile(target, "w", ZIP_DEFLATED, compresslevel=1) as result:
        for member in source.infolist():
            if member.filename.endswith(".cpp"):
                result.writestr(member.filename, "")  # torch 2.11 finds the metadata by this name
            else:
                large = member.file_size > 2**30
                with source.open(member) as reader, result.open(member.filename, "w", force_zip64=large) as writer:
                    shutil.copyfileobj(reader, writer, 2**20)


EXPORTERS[".pt2"] = Exporter(
    export_aoti, lambda path, device: load_aoti(path), suits=lambda backend: bool(backend.rules), takes_lowered=True
)
