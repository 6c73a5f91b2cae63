"""What every step asks of a layer. Each file in `kinds/` answers for one kind, and subclasses one of these."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn
from torch.fx import Node

from pt2e_quant.graph.builder import Builder
from pt2e_quant.graph.nodes import arguments, elements, op_of, operand, shape

K = TypeVar("K", bound="Kind")

_KINDS: dict[Any, type["Kind"]] = {}


class Kind:
    """A node, seen as a layer. Defining a subclass with `ops=` registers it."""

    ops: ClassVar[set[Any]] = set()  # of this class and its subclasses, as a normalized graph spells them
    description: ClassVar[str]  # for messages
    output_axis: ClassVar[int] = 0  # of a weight. The inputs are on the other of its first two axes.
    multiplies_codes: ClassVar[bool] = True  # whether quantized inputs and weights leave no product in float

    def __init_subclass__(cls, ops: Iterable[Any] = ()) -> None:
        cls.ops = set()
        for op in ops:
            _KINDS[op] = cls
            for family in cls.__mro__[:-1]:
                vars(family)["ops"].add(op)

    def __init__(self, node: Node) -> None:
        self.node = node

    @classmethod
    def of(cls: type[K], node: Any) -> K | None:
        """Return a node as a layer, if it is of this kind or family."""
        kind = _KINDS.get(op_of(node))
        return kind(node) if kind and issubclass(kind, cls) else None

    @classmethod
    def at(cls: type[K], node: Node) -> K:
        """Return a node that is known to be of this kind or family."""
        layer = cls.of(node)
        assert layer is not None
        return layer

    @property
    def module_type(self) -> type[nn.Module] | None:
        """The module that calls its op, for selectors where export has lost it."""
        return None

    @property
    def inputs(self) -> list[Node]:
        """The activations that it multiplies."""
        return [operand(self.node)]

    @property
    def weights(self) -> list[Node]:
        return [arguments(self.node)["weight"]]

    @property
    def bias(self) -> Node | None:
        return arguments(self.node).get("bias")

    @property
    def parameters(self) -> list[Node]:
        """The weights and the biases."""
        return [*self.weights, *filter(None, [self.bias])]

    @property
    def multiply_adds(self) -> int:
        """At the sizes of the example input."""
        return elements(self.node) * math.prod(shape(self.weights[0])[1:])


class Table(Kind):
    """Looks up rows of its weight, which takes a config's `embedding` spec."""

    @property
    def inputs(self) -> list[Node]:
        return []

    @property
    def multiply_adds(self) -> int:
        return 0

    def with_lookup(self, build: Builder, lookup: Callable[[Node], Node]) -> Node | Sequence[Node]:
        """Add the nodes that compute its results, given a backend's way to fetch rows by their indices."""
        return lookup(arguments(self.node)["indices"])


class Gemm(Kind):
    """A product of matrices: [groups, rows, inputs] times the transpose of [groups, outputs, inputs].

    That view is all that GPTQ and the other methods that fit weights to data need.
    """

    @property
    def groups(self) -> int:
        return 1

    @property
    def routes(self) -> Node | None:
        """The number of each row's group, if a row goes to one group only."""
        return None

    def as_matrices(self, weight: Tensor) -> Tensor:
        """Rearrange a tensor that is shaped like the weight as [groups, outputs, inputs]."""
        return weight.unflatten(0, (self.groups, -1)).flatten(2)

    def as_weight(self, matrices: Tensor, shape: torch.Size) -> Tensor:
        """Undo `as_matrices`."""
        return matrices.reshape(shape).contiguous()

    def at_positions(self, x: Tensor) -> Tensor:
        """View the input or the output as [*positions, channels]."""
        return torch.atleast_2d(x)

    def rows(self, x: Tensor) -> Tensor:
        """View the input as [*positions of the output, ...], with each group's inputs in turn on the last axes."""
        return self.at_positions(x)


class Affine(Gemm):
    """Takes (input, weight, bias), and has its channels on one axis. So a scale or shift of them folds into it."""

    @property
    def channel_axis(self) -> int:
        """In the input and in the output."""
        return 1

    def at_positions(self, x: Tensor) -> Tensor:
        return torch.atleast_2d(x.movedim(self.channel_axis, -1))
