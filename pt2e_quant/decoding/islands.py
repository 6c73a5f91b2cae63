"""Fuses the ATen ops between kernels, for inputs of fixed sizes.

The graph is cut into islands at every other op. Repeated blocks give equal islands, which are compiled once, so the
time to compile does not grow with depth. The kernels stay outside the compiler, and choose their own tiles.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Interpreter, Node, map_arg

from pt2e_quant.base.torch_internals import pytree
from pt2e_quant.graph import aliasing, regions
from pt2e_quant.graph.builder import Builder

Compile = Callable[[Callable[..., Any]], Callable[..., Any]]

MOST_TO_FOLD = 1 << 16  # elements. A larger constant may be a dequantized weight.
_LAYOUT, _IS_VIEW = "pt2e_quant_layout", "pt2e_quant_is_view"


def has_fixed_course(model: GraphModule) -> bool:
    """Say whether the sizes of the inputs decide all other sizes, and which ops run."""
    return not any(node.meta.get("unbacked_bindings") or regions.bodies(node) for node in model.graph.nodes)


def is_random(node: Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def fused(model: GraphModule, inputs: Sequence[Any], compile: Compile) -> GraphModule:
    """Run a model once, and return one for inputs of the same sizes, whose islands have gone through `compile`."""
    specializer = _Specializer(model)
    specializer.run(*inputs)
    module = specializer.result
    module.graph.eliminate_dead_code(lambda node: node.op in ("placeholder", "output") or node in specializer.effects)
    compiled: dict[Any, Callable[..., Any]] = {}
    for island in _islands(module.graph):
        _outline(island, compiled, compile)
    module.recompile()
    return module


class _Specializer(Interpreter):
    """Copies a graph as it runs, with numbers for sizes, and with buffers for small constant expressions."""

    def __init__(self, model: GraphModule) -> None:
        super().__init__(model)
        self.extra_traceback = False
        self.result = GraphModule({}, Graph())
        self.effects: set[Node] = set()
        self._build = Builder(self.result.graph.output(None))
        self._written = aliasing.written(model.graph)
        self._copies: dict[Node, Any] = {}
        self._constants: set[Node] = set()

    def run_node(self, node: Node) -> Any:
        result = super().run_node(node)
        if node.op == "output":
            self._build.before.args = map_arg(node.args, self._copies.__getitem__)
            return result
        is_pure = node.op in ("get_attr", "call_function") and node not in self._written and not is_random(node)
        is_constant = is_pure and self._constants.issuperset(node.all_input_nodes)
        has_tensors = any(isinstance(leaf, Tensor) for leaf in pytree.tree_leaves(result))
        if not (has_tensors or node.op == "placeholder" or aliasing.written_by(node)):  # a size, or a check
            self._copies[node], is_constant = result, True
        else:
            self._copies[node] = self._copy(node, result, is_constant)
        if is_constant:
            self._constants.add(node)
        return result

    def _copy(self, node: Node, result: Any, is_constant: bool) -> Node:
        if node.op == "get_attr" or (is_constant and isinstance(result, Tensor) and result.numel() <= MOST_TO_FOLD):
            copy = self._build.read(self._build.attach(result, node.name), None)
        else:
            with self.result.graph.inserting_before(self._build.before):
                copy = self.result.graph.node_copy(node, self._copies.__getitem__)
        tensors = [leaf for leaf in pytree.tree_leaves(result) if isinstance(leaf, Tensor)]
        sources = [self.env[source] for source in node.all_input_nodes]
        memory = {_memory(leaf) for leaf in pytree.tree_leaves(sources) if isinstance(leaf, Tensor)}
        copy.meta = {
            _LAYOUT: tuple((each.dtype, each.shape, each.stride()) for each in tensors),
            _IS_VIEW: all(_memory(each) in memory for each in tensors),
        }
        if node.op == "call_method" or aliasing.written_by(node):
            self.effects.add(copy)
        return copy


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _islands(graph: Graph) -> list[list[Node]]:
    """Return the runs of pure ATen ops, without the views of what they are given, which cost nothing."""
    written, islands = aliasing.written(graph), [dict[Node, None]()]
    for node in graph.nodes:
        is_aten = getattr(node.target, "namespace", None) == "aten" or node.target is operator.getitem
        if node.op != "get_attr" and (not is_aten or node in written):
            islands.append({})
        elif is_aten and (not node.meta[_IS_VIEW] or any(source in islands[-1] for source in node.all_input_nodes)):
            islands[-1][node] = None
    return [list(island) for island in islands if island]


def _outline(island: list[Node], compiled: dict[Any, Callable[..., Any]], compile: Compile) -> None:
    """Replace an island by one call. Its copy has names of its own, so that equal islands have equal code."""
    graph, inner, members = island[0].graph, Graph(), set(island)
    inputs = list(dict.fromkeys(source for node in island for source in node.all_input_nodes if source not in members))
    outputs = [node for node in island if not members.issuperset(node.users)]
    copies = {node: inner.placeholder(f"input_{index}") for index, node in enumerate(inputs)}
    for node in island:
        copies[node] = inner.create_node(node.op, node.target, *map_arg((node.args, node.kwargs), copies.__getitem__))
    inner.output(tuple(copies[node] for node in outputs))
    key = (inner.python_code("self").src, *(node.meta[_LAYOUT] for node in inputs))
    if key not in compiled:
        compiled[key] = compile(GraphModule({}, inner).forward)
    with graph.inserting_before(island[-1]):
        call = graph.call_function(_named(compiled[key]), tuple(inputs))
        for index, node in enumerate(outputs):
            item = graph.call_function(operator.getitem, (call, index))
            item.meta = node.meta
            node.replace_all_uses_with(item)
    for node in reversed(island):
        graph.erase_node(node)


def _named(function: Callable[..., Any]) -> Callable[..., Any]:
    """fx writes a call by the function's module and name, which a compiled function only borrows."""

    def island(*inputs: Any) -> Any:
        return function(*inputs)

    return island
