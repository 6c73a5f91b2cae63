"""A graph module without its tensors, as plain data that can be kept and pickled."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node, map_arg
from torch.fx.node import map_aggregate

from pt2e_quant.base.torch_internals import TORCH_GUARD, OpOverload, call_signature, set_call_signature
from pt2e_quant.graph.nodes import attribute

_PLAIN_META = ("custom", "nn_module_stack", "stack_trace")


@dataclass(frozen=True)
class Sketch:
    """Pickling loses what a saved file loses: the nodes' shapes, and torch's guard, which is generated code."""

    steps: tuple["_Step", ...]
    signature: Any
    children: dict[str, Any]  # modules, and the sketches of nested graphs

    @classmethod
    def of(cls, module: GraphModule) -> "Sketch":
        children = {
            name: cls.of(child) if isinstance(child, GraphModule) else child
            for name, child in _children(module)
            if not isinstance(child, Tensor)
        }
        return cls(tuple(map(_Step.of, module.graph.nodes)), call_signature(module.graph), children)

    def filled(self, tensors: Mapping[str, Tensor], prefix: str = "") -> tuple[dict[str, Any], Graph]:
        """Return the arguments of a GraphModule, given what `tensors_of` found."""
        graph, nodes, children = Graph(), dict[str, Node](), dict[str, Any]()
        for step in self.steps:
            args, kwargs = map_aggregate(step.arguments, lambda a: nodes[a.name] if isinstance(a, _Result) else a)
            target = attrgetter(step.target.name)(torch.ops) if isinstance(step.target, _Op) else step.target
            nodes[step.name] = graph.create_node(step.op, target, args, kwargs, step.name)
            nodes[step.name].meta.update(step.meta)
            if step.op in ("get_attr", "call_module") and target not in children:
                child = self.children[target] if target in self.children else tensors[prefix + target]
                if isinstance(child, Sketch):
                    child = GraphModule(*child.filled(tensors, f"{prefix}{target}."))
                children[target] = child
        if self.signature:
            set_call_signature(graph, *self.signature)
        return children, graph

    def __reduce__(self) -> tuple[Any, ...]:
        steps = tuple(step.plain() for step in self.steps if step.target != TORCH_GUARD)
        return Sketch, (steps, self.signature, {k: child for k, child in self.children.items() if k != TORCH_GUARD})

    def __deepcopy__(self, memo: dict[int, Any]) -> "Sketch":
        return self


def tensors_of(module: GraphModule, prefix: str = "") -> dict[str, Tensor]:
    """Return the tensors that a module's graphs read, by their paths."""
    found = {}
    for name, child in _children(module):
        if isinstance(child, Tensor):
            found[prefix + name] = child
        elif isinstance(child, GraphModule):
            found |= tensors_of(child, f"{prefix}{name}.")
    return found


def _children(module: GraphModule) -> Iterator[tuple[str, Any]]:
    nodes = (node for node in module.graph.nodes if node.op in ("get_attr", "call_module"))
    return ((str(node.target), attribute(node)) for node in nodes)


@dataclass(frozen=True)
class _Result:
    name: str  # of a node


@dataclass(frozen=True)
class _Op:
    name: str  # under torch.ops


@dataclass(frozen=True)
class _Step:
    name: str
    op: str
    target: Any
    arguments: Any
    meta: dict[str, Any]

    @classmethod
    def of(cls, node: Node) -> "_Step":
        target: Any = node.target
        if isinstance(target, OpOverload):
            target = _Op(str(target))
        elif getattr(target, "namespace", None) == "higher_order":
            target = _Op(f"higher_order.{target.name()}")
        arguments = map_arg((node.args, node.kwargs), lambda source: _Result(source.name))  # type: ignore[arg-type,return-value]
        return cls(node.name, node.op, target, arguments, dict(node.meta))

    def plain(self) -> "_Step":
        return replace(self, meta={key: self.meta[key] for key in _PLAIN_META if key in self.meta})
