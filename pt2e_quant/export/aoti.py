"""AOTInductor packages. Our kernels are linked in, so a package needs only torch to run."""

import json
import os
import platform
import shutil
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from zipfile import ZIP_DEFLATED, ZipFile

import torch
from torch import nn
from torch.export import ExportedProgram

from pt2e_quant.base import files
from pt2e_quant.base.errors import QuantizationError
from pt2e_quant.base.torch_internals import compile_package, pytree
from pt2e_quant.export.other_sizes import fixing_sizes_if_need_be
from pt2e_quant.export.package import DEVICES_KEY, GUARD_KEY, RELATIONS_KEY, Package
from pt2e_quant.export.proof import Runtime, prove
from pt2e_quant.export.unread_tokens import drop_unread_tokens
from pt2e_quant.flow.batches import Batch, Call
from pt2e_quant.flow.tracing import trace
from pt2e_quant.graph.guard import InputGuard
from pt2e_quant.graph.modules import editable_copy
from pt2e_quant.graph.nodes import all_nodes, is_tensor, value
from pt2e_quant.kernels.x86 import build, entry_points, schemas
from pt2e_quant.lowering.x86 import experts
from pt2e_quant.qdq.plain import DECOMPOSITIONS
from pt2e_quant.qtensor.creation import with_kernel_layouts
from pt2e_quant.qtensor.tensor import QTensor

_linking = threading.Lock()
_TUNING = {"cpp.min_chunk_size": 8192}  # a thread takes longer to start than it does for fewer elements


@fixing_sizes_if_need_be
def export_aoti(
    model: nn.Module, example_args: Batch, path: files.PathLike, *, dynamic_shapes: Any = None, check: bool = True
) -> None:
    """Compile a lowered or converted model to a `.pt2` package, for `load_aoti` or for torch's C++ loader.

    With `check`, the package is written only if it gives the model's results on the example.
    """
    build.compiler()
    with files.writing(path, ".pt2") as temporary:
        # A package is compiled for its example's strides, and is always given contiguous inputs.
        example = Call(*pytree.tree_map_only(torch.Tensor, torch.Tensor.contiguous, tuple(Call.of(example_args))))
        tensors = (*pytree.tree_leaves(example), *getattr(model, "buffers", tuple)())
        if any(isinstance(each, torch.Tensor) and each.is_cuda for each in tensors):
            _require_cuda_toolkit()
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
    targets = {node.target for node in all_nodes(program.graph_module)}
    if targets & (decompositions := DECOMPOSITIONS | experts.DECOMPOSITIONS).keys():
        program, may_edit = program.run_decompositions(decompositions), True
        targets = {node.target for node in all_nodes(program.graph_module)}
    kernels = [op for op in targets if getattr(op, "namespace", None) == schemas.NAMESPACE]
    if kernels and may_edit:
        drop_unread_tokens(program.graph_module)
    options = {"aot_inductor.metadata": _metadata(program), **_TUNING, **_portability()}
    with _linking_kernels(kernels) as linking, _all_threads(), torch.no_grad():
        compile_package(program, str(compiled := file.with_stem("compiled")), options | linking)
    _compress(compiled, file)


def _require_cuda_toolkit() -> None:
    from torch.utils.cpp_extension import CUDA_HOME  # where Inductor will look

    headers = ("include/cuda_runtime*.h", "targets/*/include/cuda_runtime*.h")
    if CUDA_HOME is None or not any(any(Path(CUDA_HOME).glob(pattern)) for pattern in headers):
        found = f"'{CUDA_HOME}' lacks its headers" if CUDA_HOME else "none was found"
        raise QuantizationError(
            f"Exporting a package for a GPU needs the CUDA toolkit, but {found}. "
            f"Install version {torch.version.cuda}, and name its folder in CUDA_HOME before starting Python. "
            "torch.compile needs no toolkit."
        )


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


def _portability() -> dict[str, Any]:
    """Compile the float code between kernels for AVX2, not for this very CPU. The kernels choose at run time."""
    has_avx2 = platform.machine() == "x86_64" and torch.backends.cpu.get_cpu_capability() != "DEFAULT"
    # Every compiler that we accept knows AVX2, and Inductor's trial builds to find that out take 10 s.
    return {"cpp.march": "x86-64-v3", "cpp.simdlen": 256, "cpp.vec_isa_ok": True} if has_avx2 else {}


@contextmanager
def _all_threads() -> Iterator[None]:
    """Only if it sees every core in use does Inductor leave the number of threads to run time."""
    before = torch.get_num_threads()
    torch.set_num_threads(os.cpu_count() or before)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextmanager
def _linking_kernels(kernels: list[Any]) -> Iterator[dict[str, Any]]:
    """Yield the options for direct calls of the kernels. The linker finds their library only by LIBRARY_PATH."""
    if not kernels:
        yield {}
        return
    shims = {op: [entry_points.declaration(op.overloadpacket.__name__)] for op in kernels}
    folder = build.build()
    with _linking:
        before = os.environ.get("LIBRARY_PATH")
        os.environ["LIBRARY_PATH"] = os.pathsep.join(filter(None, (str(folder), before)))
        try:
            yield {
                "aot_inductor.custom_ops_to_c_shims": shims,
                "aot_inductor.custom_op_libs": [build.static_library_name(folder)],
            }
        finally:
            if before is None:
                del os.environ["LIBRARY_PATH"]
            else:
                os.environ["LIBRARY_PATH"] = before
