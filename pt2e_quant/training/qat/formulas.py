"""Weights that are computed from parameters, such as a transpose, a sparsity mask or a fold of BatchNorm.

A quantizer expects each weight to be a stored tensor. So the graph that it sees holds stand-ins, and the expressions
that they stand for are kept in a graph apart, from which training and conversion compute them afresh.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node, map_arg

from pt2e_quant.graph.builder import Builder
from pt2e_quant.graph.constants import ancestors, evaluate
from pt2e_quant.graph.nodes import note


class Formulas:
    def __init__(self, model: GraphModule) -> None:
        self._graph = Graph(owning_module=model)
        self._by_stand_in: dict[str, Node] = {}
        self._kept: dict[Node, Node] = {}
        self.restored: dict[Node, Node] = {}  # each formula's node in the graph that trains

    def keep(self, argument: Any) -> Any:
        """Return the formula of a constant node of the model. Other arguments are their own formula."""
        for node in sorted(ancestors([argument]) - self._kept.keys()) if isinstance(argument, Node) else ():
            self._kept[node] = self.formula_of(node) or self._graph.node_copy(node, self._kept.__getitem__)
        return map_arg(argument, self._kept.__getitem__)

    def call(self, function: Callable[..., Any], *formulas: Any) -> Node:
        return self._graph.call_function(function, formulas)

    def record(self, stand_in: Node, expression: Node) -> None:
        self._by_stand_in[str(stand_in.target)] = self.call(torch.ops.aten.contiguous.default, self.keep(expression))

    def stand_in(self, formula: Node, layer: Node, name: str) -> Node:
        node = Builder(layer).constant(evaluate(formula), name)
        note(node, source=name)
        self._by_stand_in[str(node.target)] = formula
        return node

    def as_graph(self) -> Graph:
        """Return a graph that computes a dict of all the stand-ins from the model's tensors."""
        graph, copies = Graph(), {}  # type: ignore[var-annotated]
        for node in sorted(ancestors(self._by_stand_in.values())):
            copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.output({name: copies[formula] for name, formula in self._by_stand_in.items()})
        return graph

    def restore(self, formula: Any, before: Node) -> Any:
        """Compute a formula in the model's graph, unless an earlier node does."""
        for node in sorted(ancestors([formula]) - self.restored.keys()) if isinstance(formula, Node) else ():
            with before.graph.inserting_before(before):
                self.restored[node] = before.graph.node_copy(node, self.restored.__getitem__)
        return map_arg(formula, self.restored.__getitem__)

    def formula_of(self, node: Node) -> Node | None:
        return self._by_stand_in.get(str(node.target)) if node.op == "get_attr" else None
