"""Copying a graph module before a step edits it, and tidying it afterwards."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.fx import Graph, GraphModule

from pt2e_quant.base.errors import QuantizationError
from pt2e_quant.base.torch_internals import TORCH_GUARD, call_signature, set_call_signature
from pt2e_quant.graph import aliasing, branches, devices, guard
from pt2e_quant.graph.nodes import all_nodes, attribute, is_tensor
from pt2e_quant.graph.state import Model

Program = ExportedProgram | nn.Module


def editable_copy(program: Program) -> GraphModule:
    """Copy a graph and the buffers that it writes to. All other tensors share their memory with the source."""
    module = program.module() if isinstance(program, ExportedProgram) else program
    if not isinstance(module, GraphModule) or call_signature(module.graph) is None:
        raise QuantizationError(
            f"Expected the result of torch.export.export(model, example_args), but got a {type(program).__name__}. "
            "Export the model first, or let pt2e_quant.quantize do it."
        )
    result = _copy(module, {})
    devices.follow_tensors(result)
    if hasattr(module, guard.GUARD) and not any(is_tensor(node) for node in module.graph.nodes):
        _require_traceable(module)
        module = guard.export_like(result, result).module()  # a loaded model has no shapes until it is traced
        module.meta.update(result.meta)
        result = _copy(module, {})
    if not hasattr(result, guard.GUARD):
        # Whoever unlifts without torch's guard, as ExecuTorch does, may export again with other shapes.
        guard.add_guard(result, checks_export=isinstance(program, ExportedProgram) or hasattr(module, TORCH_GUARD))
    # Torch's guard knows relations between dynamic sizes. For static ones it says what ours does, less clearly.
    if not getattr(result, guard.GUARD).is_dynamic():
        for node in result.graph.find_nodes(op="call_module"):
            if node.target == TORCH_GUARD:
                result.graph.erase_node(node)
    return result


def opened(program: Program) -> GraphModule:
    """Return an editable copy in which each branch of control flow reads its own constants."""
    module = editable_copy(program)
    branches.sink_constants(module)
    return module


def finish(module: GraphModule) -> GraphModule:
    """Drop dead nodes and the tensors that only they read, and return a runnable module."""
    module.graph.eliminate_dead_code()
    children = {}
    for node in module.graph.nodes:
        if node.op in ("get_attr", "call_module") and node.target not in children:
            child = attribute(node)
            children[node.target] = finish(child) if isinstance(child, GraphModule) else child
    return _assemble(children, module.graph, module.meta)


def drop_unused(module: GraphModule) -> None:
    """Remove dead nodes and free their buffers at once, so that a large model's next step can reuse the memory."""
    module.graph.eliminate_dead_code()
    read = {str(node.target) for node in module.graph.find_nodes(op="get_attr")}
    for name, _ in list(module.named_buffers(recurse=False, remove_duplicate=False)):
        if name not in read:
            delattr(module, name)


def written_buffers(module: GraphModule) -> list[str]:
    written = aliasing.written(module.graph)
    return list(dict.fromkeys(str(node.target) for node in module.graph.find_nodes(op="get_attr") if node in written))


def set_tensor(module: nn.Module, path: str, tensor: Tensor) -> None:
    """Replace a parameter or buffer, without writing into the memory that it shares with other modules."""
    parent, _, name = path.rpartition(".")
    owner = module.get_submodule(parent)
    setattr(owner, name, held_as(getattr(owner, name), tensor))


def held_as(original: Tensor, values: Tensor) -> Tensor:
    """Make the values a frozen parameter if the tensor that they stand in for is a parameter."""
    return nn.Parameter(values, requires_grad=False) if isinstance(original, nn.Parameter) else values


def _require_traceable(module: GraphModule) -> None:
    if any(node.target != guard.GUARD for node in all_nodes(module) if node.op == "call_module"):
        raise QuantizationError(
            "This prepared model was pickled, which loses its shapes. Prepare the float model again, and load this "
            "one's state_dict into that."
        )


def _copy(module: GraphModule, copies: dict[int, Any]) -> GraphModule:
    graph, copied = Graph(), {}  # type: ignore[var-annotated]
    for node in sorted(module.graph.nodes, key=lambda node: node.op != "placeholder"):
        copied[node] = graph.node_copy(node, copied.__getitem__)
        copied[node].meta.pop("quantization_annotation", None)
    if signature := call_signature(module.graph):
        set_call_signature(graph, *signature)
    written, children = set(written_buffers(module)), {}
    for node in module.graph.nodes:
        if node.op in ("get_attr", "call_module"):
            child = attribute(node)
            if id(child) not in copies:
                copies[id(child)] = _copy_child(child, copies, written=node.target in written)
            children[node.target] = copies[id(child)]
    return _assemble(children, graph, module.meta)


def _copy_child(child: Any, copies: dict[int, Any], *, written: bool) -> Any:
    if isinstance(child, GraphModule):
        return _copy(child, copies)
    if isinstance(child, Tensor):
        # A new tensor object keeps `.to()` on our module from changing the user's.
        return held_as(child, child.detach().clone() if written else child.detach())
    return copy.deepcopy(child, copies) if isinstance(child, torch.nn.Module) else child


def _assemble(children: dict[Any, Any], graph: Graph, meta: dict[str, Any]) -> GraphModule:
    module = (Model if call_signature(graph) else GraphModule)(children, graph)
    module.meta.update({key: value for key, value in meta.items() if key.startswith("pt2e_quant")})
    return module.eval()
