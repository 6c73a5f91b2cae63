"""Runs a prepared graph, or a stretch of it, in float or as it will compute once it is converted."""

import copy
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

from torch import Tensor
from torch.fx import GraphModule, Node, map_arg

from pt2e_quant.graph import aliasing
from pt2e_quant.graph.nodes import attribute, operand
from pt2e_quant.numerics import affine, blocks
from pt2e_quant.numerics.affine import QParams
from pt2e_quant.observers import Observer
from pt2e_quant.observers.given import DerivedObserver

Values = dict[Node, Any]


def observer_at(node: Any) -> Observer | None:
    module = attribute(node) if isinstance(node, Node) and node.op == "call_module" else None
    return module if isinstance(module, Observer) else None


def unobserved(node: Node) -> Node:
    while observer_at(node):
        node = operand(node)
    return node


def is_constant(node: Node) -> bool:
    """Say whether a node is an attribute, or the observer of a weight."""
    return node.op == "get_attr" or (node.op == "call_module" and bool(node.kwargs.get("constant")))


def qparams_for(observer: Observer, constant: Tensor) -> QParams:
    """Return the parameters that conversion would give a constant, on the grid of its blocks."""
    observer = copy.deepcopy(observer)
    observer.observe(constant)
    grid = blocks.grid(constant.shape, blocks.resolve(observer.encoding.block, constant.dim(), weight=True))
    return QParams(*(values.reshape(grid).to(constant.device) for values in observer.qparams()))


class Simulation:
    """Computes in float, and leaves the observers and the model's buffers alone. Subclasses act at the observers."""

    def __init__(self, model: GraphModule) -> None:
        self.model = model
        self.constants: Values = {}  # those read so far
        self._written = aliasing.written(model.graph)
        self.state: dict[Any, Tensor] = {}  # its own copies of the buffers that are written to
        self._last_user = {node: max(node.users) for node in model.graph.nodes if node.users}

    def __call__(self, inputs: Sequence[Any]) -> Any:
        return self.run_graph(self.model, *inputs)

    def run_graph(self, module: GraphModule, *inputs: Any) -> Any:
        values = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True))
        self.run(module.graph.nodes, values)
        return map_arg(module.graph.output_node().args[0], partial(self.read, values))

    def run(self, nodes: Iterable[Node], values: Values) -> None:
        """Add the nodes' results to `values`, and drop what no later node reads."""
        for node in nodes:
            if node.op in ("placeholder", "output") or is_constant(node):
                continue
            result = self.compute(node, *map_arg((node.args, node.kwargs), partial(self.read, values)))
            if node.users:
                values[node] = result
            for source in node.all_input_nodes:
                if self._last_user.get(source) is node:
                    values.pop(source, None)

    def compute(self, node: Node, args: Any, kwargs: Any) -> Any:
        if observer := observer_at(node):
            return self.observe(node, observer, args[0])
        function: Any = attribute(node) if node.op == "call_module" else node.target
        return function(*args, **kwargs)

    def observe(self, node: Node, observer: Observer, x: Tensor) -> Tensor:
        return x

    def read(self, values: Values, node: Node) -> Any:
        if not is_constant(node):
            return values[node]
        if node not in self.constants:
            self.constants[node] = self._constant(node)
        return self.constants[node]

    def detach(self, values: Values) -> None:
        """Replace whatever the next batch may overwrite by a copy. Views of one tensor stay so."""
        written = [node for node in values if node in self._written]
        values.update(zip(written, copy.deepcopy([values[node] for node in written]), strict=True))

    def _constant(self, node: Node) -> Any:
        if node.op != "get_attr":
            return self.compute(node, [self.read({}, operand(node))], {})
        found = attribute(node)
        if isinstance(found, GraphModule):
            return partial(self.run_graph, found)
        if node in self._written and node.target not in self.state:
            self.state[node.target] = found.detach().clone()
        return self.state[node.target] if node in self._written else found


class Observing(Simulation):
    """Calibrates the observers."""

    def observe(self, node: Node, observer: Observer, x: Tensor) -> Tensor:
        return observer(x, **node.kwargs)


class Rounding(Simulation):
    """Rounds at the observers."""

    def __init__(self, model: GraphModule) -> None:
        super().__init__(model)
        self._ranges: dict[Observer, QParams | None] = {}

    def observe(self, node: Node, observer: Observer, x: Tensor) -> Tensor:
        if isinstance(observer, DerivedObserver) or not x.numel():
            return x  # what is derived is a bias of 32 bits, as a rule
        format, block, symmetric, dynamic = observer.encoding
        sizes = blocks.resolve(block, x.dim(), weight=is_constant(node) and not dynamic)
        if dynamic:
            qparams = affine.choose_dynamic_qparams(x, sizes, format, symmetric=symmetric)
        elif is_constant(node):
            qparams = qparams_for(observer, x)
        elif calibrated := self._calibrated(observer):
            qparams = QParams(*(values.reshape(blocks.grid(x.shape, sizes)).to(x.device) for values in calibrated))
        else:
            return x
        return affine.dequantize(affine.quantize(x, qparams, format, sizes), qparams, format, sizes).to(x.dtype)

    def _calibrated(self, observer: Observer) -> QParams | None:
        if observer not in self._ranges:
            self._ranges[observer] = observer.qparams() if observer.has_data() else None
        return self._ranges[observer]
