"""Packages a model as a recording, which needs no compiler, where Inductor would find little to fuse."""

from collections.abc import Sequence
from typing import Any

from torch.fx import GraphModule, Node

from pt2e_quant.base.compilers import has_compiler
from pt2e_quant.base.torch_internals import call_signature, pytree
from pt2e_quant.graph.nodes import is_tensor, notes
from pt2e_quant.kernels.x86.recording import Recording, is_kernel
from pt2e_quant.kernels.x86.tape_file import Files, NeedsPython, package_files
from pt2e_quant.lowering.x86.course import SHORTCUTS
from pt2e_quant.lowering.x86.float_ops import lower_float_ops
from pt2e_quant.lowering.x86.recorder import has_no_state, record

# Time is counted in bytes that pass through the caches.
_MULTIPLY_ADDS_PER_BYTE = 12
_CALL_BYTES = 40_000  # of a call of torch
_MOST_LOSS = 0.05  # a tape gains about as much, from its arena and from threads that never sleep
_NEGLIGIBLE_BYTES = 200_000


def recorded_package(model: GraphModule, inputs: Sequence[Any]) -> Files | None:
    """Return a package's files, or None if the model is better compiled. It is edited, and has fixed shapes."""
    if not has_no_state(model):
        return None
    multiply_adds = sum(notes(node).get("multiply_adds") or 0 for node in model.graph.nodes)
    for run in SHORTCUTS:
        run(model)
    try:
        lower_float_ops(model, inputs)
        recording, values, rest, *_ = record(model, inputs)
    except (RuntimeError, IndexError):  # a compiler never looks at the example's values, so they may be any
        return None
    would_gain = _fusable_bytes(recording) > _MOST_LOSS * _cost(recording, multiply_adds) + _NEGLIGIBLE_BYTES
    if len(rest) > 1 or (would_gain and has_compiler()):
        return None
    places = dict(zip(values, recording.outputs, strict=False))
    results = pytree.tree_leaves(rest[0].args[0])
    if len(values) != len(recording.outputs) or not all(type(each) is Node and is_tensor(each) for each in results):
        return None
    signature = call_signature(model.graph)
    assert signature is not None
    try:
        return package_files(
            recording._replace(outputs=[places[each] for each in results]), *map(pytree.treespec_dumps, signature[1:])
        )
    except NeedsPython:
        return None


def _cost(recording: Recording, multiply_adds: int) -> float:
    moved = sum(place.nbytes for step in recording.steps if is_kernel(step.op) for place in step.writes())
    return 2 * moved + multiply_adds / _MULTIPLY_ADDS_PER_BYTE


def _fusable_bytes(recording: Recording) -> int:
    """Estimate what fusion would save: the calls, and writing and reading what never meets a kernel or the caller."""
    needed = {place.block for step in recording.steps if is_kernel(step.op) for place in step.reads()}
    needed |= {place.block for place in recording.outputs}
    made = {place.block for step in recording.steps if not is_kernel(step.op) for place in step.writes()}
    calls = sum(not step.is_native for step in recording.steps)
    return 2 * sum(block.nbytes for block in made - needed) + _CALL_BYTES * calls
