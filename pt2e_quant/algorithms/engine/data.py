"""Calibration data that can be gone through many times."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.fx import Graph, GraphModule

from pt2e_quant.algorithms.engine.store import Store
from pt2e_quant.batches import Batch, feed
from pt2e_quant.graph.guard import GUARD
from pt2e_quant.torch_internals import call_signature, pytree, set_call_signature


@dataclass(frozen=True)
class Data:
    """Some batches, each as the values of a graph's placeholders."""

    store: Store
    indices: Sequence[int]

    def __len__(self) -> int:
        return len(self.indices)

    def __iter__(self) -> Iterator[list[Any]]:
        return (copied(self.store[index]) for index in self.indices)  # a model may write to its inputs

    def holding_out(self, one_in: int) -> tuple["Data", "Data"]:
        """Split into batches to fit and batches to check. A single batch has to serve as both."""
        held = self.indices[::-one_in][::-1]
        return Data(self.store, sorted(set(self.indices) - set(held)) or held), Data(self.store, held)

    def at_most(self, count: int) -> "Data":
        return Data(self.store, self.indices[:: max(1, -(-len(self) // count))])


@contextmanager
def stored(model: GraphModule, batches: Iterable[Batch] | None) -> Iterator[Data]:
    """Go through batches once, check them against a model, and keep them."""
    flatten, guard = flattener(model), getattr(model, GUARD)
    with closing(Store(share=0.25)) as store:

        def keep(inputs: list[Any]) -> None:
            guard(*inputs)
            store.append(copied(inputs))  # a loader may reuse its tensors

        if batches is not None:
            feed(model, batches, "Reading", lambda call: keep(call.on(flatten)))
        yield Data(store, range(len(store)))


def copied(values: Any) -> Any:
    return pytree.tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), values)


def flattener(model: GraphModule) -> GraphModule:
    """Return a module that is called like `model`, and returns the values of its placeholders."""
    graph, signature = Graph(), call_signature(model.graph)
    assert signature is not None
    inputs = [graph.node_copy(node) for node in model.graph.find_nodes(op="placeholder")]
    graph.output(inputs)
    set_call_signature(graph, signature[0], signature[1], pytree.tree_structure([0] * len(inputs)))
    return GraphModule({}, graph)
