"""Takes all batches through a graph together, one layer at a time.

Two copies of the activations move along: the float model's and, if it is wanted, the quantized model's with the layers
fitted so far. They move only when a layer asks for its data, so layers from a checkpoint cost a forward pass at most.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

from torch import Tensor
from torch.fx import GraphModule, Node, map_arg

from pt2e_quant.algorithms.fitting.epilogues import epilogue_of
from pt2e_quant.algorithms.fitting.layer import Layer, Sample
from pt2e_quant.algorithms.statistics.influence import Influence
from pt2e_quant.algorithms.statistics.sampling import Seen, sampled_rows
from pt2e_quant.algorithms.statistics.store import Store
from pt2e_quant.base import ranks
from pt2e_quant.flow.batches import copied
from pt2e_quant.flow.prepare import observer_nodes
from pt2e_quant.flow.simulation import Rounding, Simulation, Values, is_constant, unobserved
from pt2e_quant.graph import regions
from pt2e_quant.graph.nodes import all_nodes, attribute, operand
from pt2e_quant.layers import weights_of
from pt2e_quant.layers.kind import Gemm
from pt2e_quant.observers.given import DerivedObserver, GivenObserver

Reader = Callable[[Layer, bool], Iterator[Sample]]
Inputs = Callable[[], Iterable[Sequence[list[Any]]]]  # for each batch, the float model's and any quantized one's
# A layer's float and quantized input, its residual in both models, and its routes.
Pair = tuple[Tensor, Tensor, tuple[Tensor, Tensor] | None, Tensor | None]


def fittable_weights(module: GraphModule) -> list[Node]:
    """Return the observers of the weights of one graph whose scales and values are free to choose."""
    nodes = observer_nodes(module)
    uses = Counter(node.target for node in nodes)
    return [
        node
        for node in nodes
        if is_constant(node)
        and uses[node.target] == len(operand(node).users) == 1
        and all(node in weights_of(user) for user in node.users)
        and not (attribute(node).encoding.dynamic or isinstance(attribute(node), GivenObserver | DerivedObserver))
        and attribute(operand(node)).numel()
        and attribute(operand(node)).isfinite().all()  # conversion says what is wrong with the others
    ]


def sweep(
    module: GraphModule, inputs: Inputs | None, influence: Influence | None = None
) -> Generator[tuple[Node, Reader | None], None, None]:
    """Yield each weight in the order of its last use, with a way to read its data. Fit it before taking the next."""
    weights: dict[Node, list[Node]] = defaultdict(list)
    for weight in fittable_weights(module):
        for user in weight.users:
            weights[user].append(weight)
    with ExitStack() as cleanup:
        streams = cleanup.enter_context(closing(_Streams(module, inputs, influence))) if inputs else None
        earlier_uses: dict[Node, list[tuple[Node, Store]]] = defaultdict(list)
        for node in list(module.graph.nodes):
            for body, _ in regions.bodies(node):
                yield from sweep(body, partial(streams.calls_of, body, node) if streams else None)
            for weight in weights[node]:
                has_data = streams and _is_one_product(weight)
                if streams and has_data and len(weight.users) > 1:
                    # Errors are left out, because fitting the weight changes what its later uses are given.
                    store = cleanup.enter_context(closing(Store(share=0.25 / len(weight.users))))
                    for _, quantized, _, routes in streams.pairs(node):
                        store.append((quantized, quantized, None, routes))
                    earlier_uses[weight].append((node, store))
                if node is max(weight.users):
                    uses = earlier_uses.pop(weight, [])
                    yield weight, partial(streams.rows, node, uses) if streams and has_data else None
                    for _, store in uses:
                        store.close()


def _is_one_product(weight: Node) -> bool:
    """Say whether all the layers that read a weight see the same matrices in it."""
    views = {layer and (layer.groups, layer.routes is None) for layer in map(Gemm.of, weight.users)}
    return len(views) == 1 and None not in views


class Float(Simulation):
    """Computes with the weights as they are now, whatever fitting then does to them."""

    def __init__(self, model: GraphModule) -> None:
        super().__init__(model)
        self._known = set(all_nodes(model))
        self.constants = {node: self.read({}, node) for node in self._known if is_constant(node)}

    def read(self, values: Values, node: Node) -> Any:
        return super().read(values, node) if node in self._known else None  # a bias that fitting added


class _Streams:
    def __init__(self, module: GraphModule, inputs: Inputs, influence: Influence | None) -> None:
        self._module, self._inputs, self._influence = module, inputs, influence
        self._next: Node | None = None  # the first node that has not run
        self._values = Store(share=0.625)  # for each batch, the float and the quantized model's live values
        self._float, self._quantized = Float(module), Rounding(module)

    def close(self) -> None:
        self._values.close()

    def pairs(self, layer: Node) -> Iterator[Pair]:
        self._advance_to(layer)
        residual, routes = epilogue_of(layer).residual, Gemm.at(layer).routes
        for both in self._values:
            exact, rounded = both[0], both[-1]
            read = partial(self._quantized.read if len(both) > 1 else self._float.read, rounded)
            x = read(operand(layer))
            if routes or len(both) == 1:  # the float model may route otherwise, and then its rows are not these
                yield x, x, None, read(routes) if routes else None
            else:
                added = (exact[residual], rounded[residual]) if residual else None
                yield self._float.read(exact, operand(layer)), x, added, None

    def calls_of(self, body: GraphModule, call: Node) -> Iterator[Sequence[list[Any]]]:
        """Yield what the float model passes to a branch or to the body of a loop."""
        self._advance_to(call)
        seen: list[list[Any]] = []

        def recording(*inputs: Any) -> Any:
            seen.append(copied(list(inputs)))
            return self._float.run_graph(body, *inputs)

        def read(values: Values, node: Node) -> Any:
            return recording if node.op == "get_attr" and attribute(node) is body else self._float.read(values, node)

        for both in self._values:
            self._float.compute(call, *map_arg((call.args, call.kwargs), partial(read, both[0])))
            yield from (copied([inputs] * len(both)) for inputs in seen)
            seen.clear()

    def rows(self, node: Node, shared_uses: list[tuple[Node, Store]], layer: Layer, weighted: bool) -> Iterator[Sample]:
        self._advance_to(node)
        uses: Sequence[tuple[Node, Iterable[Pair]]] = shared_uses or [(node, self.pairs(node))]
        influence = self._influence if weighted and self._influence and self._influence.is_wanted else None
        if influence:
            influence.measure()
        numbers, count = ranks.dealt(len(self._values))
        numbers = self._influence.numbers if self._influence else numbers  # a branch counts its own calls
        batches = (
            Seen(turn * count + numbers[index], use, *pair, influence.of_rows(use, index) if influence else None)
            for turn, (use, pairs) in enumerate(uses)
            for index, pair in enumerate(pairs)
        )
        return sampled_rows(batches, count, layer.as_matrices(layer.float_weight))

    def _advance_to(self, target: Node) -> None:
        if self._next is None:
            placeholders = self._module.graph.find_nodes(op="placeholder")
            for both in self._inputs():
                self._values.append([dict(zip(placeholders, inputs, strict=True)) for inputs in both])
            self._next = next(iter(self._module.graph.nodes))
        while self._next is not target:
            stretch = [self._next]
            while (node := stretch[-1].next) is not target and not weights_of(node):
                stretch.append(node)
            self._run(stretch)
            self._next = node

    def _run(self, stretch: list[Node]) -> None:
        for index, both in enumerate(self._values):
            for stream, values in zip((self._float, self._quantized), both, strict=False):
                stream.run(stretch, values)
                stream.detach(values)
            self._values[index] = both
        self._quantized.constants.clear()
        for weight in weights_of(stretch[0]):
            if max(weight.users) is stretch[0]:
                self._float.constants.pop(weight, None)
                self._float.constants.pop(unobserved(weight), None)
