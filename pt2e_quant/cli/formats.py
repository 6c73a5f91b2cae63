"""The kinds of file that `quantize` writes, and how to run each."""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule

import pt2e_quant as pq
from pt2e_quant.cli.job import Job
from pt2e_quant.errors import QuantizationError
from pt2e_quant.export.tracing import require
from pt2e_quant.torch_internals import pytree

Runner = Callable[..., Any]


class Format(NamedTuple):
    backends: tuple[str, ...]  # the first is the default
    ship: Callable[[Job, GraphModule, Path], Runner]  # writes a converted model, and loads the file
    needs: tuple[str, ...] = ()  # modules, the first of which names their extra


def format_of(out: Path, backend: str | None) -> Format:
    """Check all that could be wrong with a destination, before the work starts."""
    if (format := _FORMATS.get(out.suffix.lower())) is None:
        raise QuantizationError(f"'{out}' has no known suffix. End it in one of {', '.join(_FORMATS)}.")
    if backend not in (None, *format.backends):
        raise QuantizationError(f"A {out.suffix} file cannot run on {backend}. Use --backend {format.backends[0]}.")
    for module in format.needs:
        require(module, format.needs[0])
    return format


def _package(job: Job, converted: GraphModule, path: Path) -> Runner:
    pq.export_aoti(job.lowered(converted), job.model.example, path, dynamic_shapes=job.model.dynamic_shapes)
    return pq.load_aoti(path)


def _program(job: Job, converted: GraphModule, path: Path) -> Runner:
    outside = pq.export_executorch(converted, job.model.example, path, dynamic_shapes=job.model.dynamic_shapes)
    if outside:
        warnings.warn(f"These ops run outside the XNNPACK delegate: {', '.join(sorted(set(outside)))}.", stacklevel=1)
    program = require("executorch.runtime", "executorch").Runtime.get().load_program(path)
    method = program.load_method("forward")
    return lambda *args, _keeps=program, **kwargs: method.execute(pytree.tree_leaves((args, kwargs)))


def _onnx(job: Job, converted: GraphModule, path: Path) -> Runner:
    pq.export_onnx(converted, job.model.example, path, dynamic_shapes=job.model.dynamic_shapes)
    session = require("onnxruntime", "onnx").InferenceSession(path)

    def run(*args: Any, **kwargs: Any) -> list[Tensor]:
        arrays = [each.cpu().numpy() for each in pytree.tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        feed = {described.name: array for described, array in zip(session.get_inputs(), arrays, strict=True)}
        return list(map(torch.from_numpy, session.run(None, feed)))

    return run


def _own_file(job: Job, converted: GraphModule, path: Path) -> Runner:
    pq.save(converted, path)
    return job.lowered(pq.load(path, device=job.device))


_FORMATS = {
    ".pt2": Format(("x86", "cuda"), _package),
    ".pte": Format(("xnnpack",), _program, ("executorch",)),
    ".onnx": Format(("x86", "xnnpack"), _onnx, ("onnx", "onnxscript", "onnxruntime")),
    ".safetensors": Format(("x86", "cuda", "xnnpack"), _own_file),
}
