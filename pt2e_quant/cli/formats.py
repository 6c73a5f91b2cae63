"""The kinds of file that `quantize` writes, and how to run each."""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from torch.fx import GraphModule

import pt2e_quant as pq
from pt2e_quant.base.errors import QuantizationError
from pt2e_quant.base.torch_internals import pytree
from pt2e_quant.cli.job import Job
from pt2e_quant.export.runtimes import load_executorch, load_onnx
from pt2e_quant.flow.tracing import require

Runner = Callable[..., Any]


class Format(NamedTuple):
    backends: tuple[str, ...]  # the first is the default
    write: Callable[[Job, GraphModule, Path, bool], None]  # a converted model, with or without the exporter's check
    load: Callable[[Job, Path], Runner]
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


def _package(job: Job, converted: GraphModule, path: Path, check: bool) -> None:
    pq.export_aoti(
        job.lowered(converted), job.model.example, path, dynamic_shapes=job.model.dynamic_shapes, check=check
    )


def _program(job: Job, converted: GraphModule, path: Path, check: bool) -> None:
    example, shapes = job.model.example, job.model.dynamic_shapes
    if outside := pq.export_executorch(converted, example, path, dynamic_shapes=shapes, check=check):
        warnings.warn(f"These ops run outside the XNNPACK delegate: {', '.join(sorted(set(outside)))}.", stacklevel=1)


def _onnx(job: Job, converted: GraphModule, path: Path, check: bool) -> None:
    pq.export_onnx(converted, job.model.example, path, dynamic_shapes=job.model.dynamic_shapes, check=check)


def _flattening(run: Runner) -> Runner:
    return lambda *args, **kwargs: run(*pytree.tree_leaves((args, kwargs)))


_FORMATS = {
    ".pt2": Format(("x86", "cuda"), _package, lambda job, path: pq.load_aoti(path)),
    ".pte": Format(("xnnpack",), _program, lambda job, path: _flattening(load_executorch(path)), ("executorch",)),
    ".onnx": Format(
        ("x86", "xnnpack"), _onnx, lambda job, path: _flattening(load_onnx(path)), ("onnx", "onnxscript", "onnxruntime")
    ),
    ".safetensors": Format(
        ("x86", "cuda", "xnnpack"),
        lambda job, converted, path, check: pq.save(converted, path),
        lambda job, path: job.lowered(pq.load(path, device=job.device)),
    ),
}
