"""Traces a block once, and gives each equal block that graph, with its own weights and names."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule
from torch.overrides import TorchFunctionMode

from pt2e_quant.base.torch_internals import pytree, without_computing
from pt2e_quant.flow import tracing
from pt2e_quant.flow.batches import Call
from pt2e_quant.graph.modules import editable_copy, finish, held_as
from pt2e_quant.graph.nodes import all_nodes, attribute

Forward = Callable[..., Any]  # takes the module, and then tensors


class Repeats:
    """Blocks are equal if they make the same calls of torch, so no attribute that matters can be overlooked."""

    def __init__(self) -> None:
        self._traced: dict[Hashable, tuple[str, GraphModule]] = {}

    def trace(
        self, name: str, module: nn.Module, forward: Forward, example: Sequence[Tensor], dynamic_shapes: Sequence[Any]
    ) -> GraphModule:
        """Export `forward(module, *example)`. Layers are named as in a model that has the module under `name`.

        `dynamic_shapes` has an entry for each tensor. torch's errors come through.
        """
        key = _calls_of(module, forward, example), repr(dynamic_shapes)
        if key not in self._traced:
            graph = export(_Holder(name, module, forward), example, dynamic_shapes)
            self._traced[key] = name, _moved(graph, name, name, _without_values(_tensors_of(module)))
            return graph
        first, template = self._traced[key]
        return _moved(template, first, name, _tensors_of(module))


def export(root: nn.Module, example: Sequence[Tensor], dynamic_shapes: Sequence[Any]) -> GraphModule:
    """Export a module whose `forward` takes `*tensors`, without the weights that it does not read."""
    return finish(editable_copy(tracing.export(root, Call.of(tuple(example)), (tuple(dynamic_shapes),))))


def with_weights(graph: GraphModule, weight_named: Callable[[str], Tensor | None]) -> GraphModule:
    """Copy a graph, with other tensors under those of its paths for which `weight_named` gives one."""
    copy = editable_copy(graph)
    for node in copy.graph.find_nodes(op="get_attr"):
        if (tensor := weight_named(str(node.target))) is not None:
            _attach(copy, str(node.target), held_as(attribute(node), tensor))
    return copy


class _Holder(nn.Module):
    def __init__(self, name: str, module: nn.Module, forward: Forward) -> None:
        super().__init__()
        self._call = lambda *tensors: forward(module, *tensors)
        _attach(self, name, module)

    def forward(self, *tensors: Tensor) -> Any:
        return self._call(*tensors)


def _attach(root: nn.Module, path: str, child: Tensor | nn.Module) -> None:
    *parents, leaf = path.split(".")
    for parent in parents:
        if not hasattr(root, parent):
            root.add_module(parent, nn.Module())
        root = getattr(root, parent)
    if isinstance(child, nn.Parameter | nn.Module) or hasattr(root, leaf):
        setattr(root, leaf, child)
    else:
        root.register_buffer(leaf, child)


def _tensors_of(module: nn.Module) -> dict[str, Tensor]:
    return dict(module.named_parameters(remove_duplicate=False)) | dict(module.named_buffers(remove_duplicate=False))


def _without_values(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {path: each.new_empty(()).expand(each.shape) for path, each in tensors.items()}


def _moved(graph: GraphModule, old: str, new: str, tensors: Mapping[str, Tensor]) -> GraphModule:
    def renamed(path: str) -> str:
        return new + path.removeprefix(old) if f"{path}.".startswith(f"{old}.") else path

    copy = editable_copy(graph)
    for node in all_nodes(copy):
        if stack := node.meta.get("nn_module_stack"):
            node.meta["nn_module_stack"] = {key: (renamed(path), kind) for key, (path, kind) in stack.items()}
    for node in copy.graph.find_nodes(op="get_attr"):
        if (tensor := tensors.get(str(node.target).removeprefix(f"{old}."))) is not None:
            held = held_as(attribute(node), tensor.detach())
            node.target = renamed(str(node.target))
            _attach(copy, node.target, held)
    return finish(copy)


class _Calls(TorchFunctionMode):
    """Notes each call of torch. A tensor is known by its name, or by where it came from."""

    def __init__(self, known: Mapping[Any, Tensor]) -> None:
        super().__init__()
        self.names = {id(tensor): name for name, tensor in known.items()}
        self.calls: list[Any] = [(name, each.shape, each.stride(), each.dtype) for name, each in known.items()]
        self._alive: list[Any] = []  # or an id could come again

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        self.calls.append((function, self.spelled((args, kwargs))))
        for index, leaf in enumerate(pytree.tree_leaves(result)):
            if isinstance(leaf, Tensor):
                self.names.setdefault(id(leaf), (len(self.calls), index))
        self._alive.append((args, kwargs, result))
        return result

    def spelled(self, value: Any) -> Hashable:
        if isinstance(value, Tensor):
            return "tensor", self.names.get(id(value)) or object()  # nothing is known to equal a stray tensor
        if isinstance(value, dict):
            return type(value), tuple(value), self.spelled(list(value.values()))
        if isinstance(value, slice):
            return slice, self.spelled((value.start, value.stop, value.step))
        return (type(value), *map(self.spelled, value)) if isinstance(value, list | tuple) else repr(value)


def _calls_of(module: nn.Module, forward: Forward, example: Sequence[Tensor]) -> Hashable:
    with torch.no_grad(), without_computing() as fake:
        inputs = [fake.from_tensor(each) for each in example]
        with _Calls(_tensors_of(module) | {f"input {index}": each for index, each in enumerate(inputs)}) as noted:
            result = forward(module, *inputs)
    return tuple(noted.calls), noted.spelled(result), tuple(map(type, module.modules()))
