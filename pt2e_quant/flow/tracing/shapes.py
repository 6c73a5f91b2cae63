"""Which sizes of an example are dynamic, however the caller said so, and examples that keep them dynamic.

torch.export fixes every size that is 1 in its example. So such an axis is repeated before it is traced.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim

from pt2e_quant.base.errors import QuantizationError
from pt2e_quant.base.torch_internals import map_arguments, pytree
from pt2e_quant.flow.batches import Call
from pt2e_quant.graph.guard import DynamicSize, Input

_MOST_GUESSES = 16


@dataclass(eq=False)
class Leaf:
    """A tensor or a plain value of the example. A dynamic integer counts as a size on axis 0."""

    value: Any
    dims: dict[int, Any] = field(default_factory=dict)

    def size(self, axis: int) -> int:
        return int(self.value.shape[axis] if isinstance(self.value, Tensor) else self.value)


Sizes = dict[tuple[Leaf, int], int]  # of axes, in place of the example's


class Example:
    def __init__(self, model: nn.Module, call: Call) -> None:
        self._model, self.call = model, Call(*pytree.tree_map(Leaf, tuple(call)))
        self.leaves: list[Leaf] = pytree.tree_leaves(tuple(self.call))

    def declare(self, dynamic_shapes: Any) -> None:
        """Take True, or what torch.export takes."""
        if dynamic_shapes is True:
            for leaf in self.leaves:
                leaf.dims = dict.fromkeys(range(leaf.value.dim()), Dim.AUTO) if isinstance(leaf.value, Tensor) else {}
        else:
            map_arguments(_declare, self._model, *self.call, dynamic_shapes)

    def dynamic_shapes(self) -> Any:
        def of_leaf(leaf: Leaf) -> Any:
            return (leaf.dims or None) if isinstance(leaf.value, Tensor) else leaf.dims.get(0)

        return map_arguments(of_leaf, self._model, *self.call) if any(leaf.dims for leaf in self.leaves) else None

    def resized(self, sizes: Sizes) -> Call:
        def of_leaf(leaf: Leaf) -> Any:
            if not isinstance(leaf.value, Tensor):
                return sizes.get((leaf, 0), leaf.value)
            tensor = leaf.value.detach()  # export takes one object that is passed twice for one input
            for axis in leaf.dims:
                if (leaf, axis) in sizes:
                    shape = [*tensor.shape[:axis], sizes[leaf, axis], *tensor.shape[axis + 1 :]]
                    rows = torch.arange(shape[axis], device=tensor.device) % max(leaf.size(axis), 1)
                    tensor = tensor.index_select(axis, rows) if tensor.numel() else tensor.new_zeros(shape)
            return tensor

        return Call(*pytree.tree_map(of_leaf, tuple(self.call)))

    def sizes_to_try(self) -> Iterator[Sizes]:
        """Dim.AUTO does not tell a batch of 1 from an axis that broadcasts, or from the one channel of a picture."""
        stated: Sizes = {}
        unsure: dict[tuple[Any, ...], list[Leaf]] = {}  # tensors of one shape go together
        for leaf in (leaf for leaf in self.leaves if isinstance(leaf.value, Tensor)):
            for axis, dim in leaf.dims.items():
                if not is_auto(dim) and (size := _least_size(dim)) > leaf.size(axis) >= _least_size(dim, 1):
                    stated[leaf, axis] = size
            if axes := tuple(axis for axis, dim in leaf.dims.items() if is_auto(dim) and leaf.size(axis) == 1):
                unsure.setdefault((axes, leaf.value.shape), []).append(leaf)
        one_each = itertools.product(*([*((axis,) for axis in axes), ()] for axes, _ in unsure))
        guesses = [tuple(axes for axes, _ in unsure), *itertools.islice(one_each, _MOST_GUESSES), ((),) * len(unsure)]
        for guess in dict.fromkeys(guesses):
            chosen = zip(unsure.values(), guess, strict=True)
            yield stated | {(leaf, axis): 2 for leaves, axes in chosen for leaf in leaves for axis in axes}


def remember(inputs: list[Input], leaves: list[Leaf]) -> Sizes:
    """Give an example the dynamic sizes that a model was exported with, and return sizes that keep them dynamic."""
    sizes: Sizes = {}
    for expected, leaf in zip(inputs, leaves, strict=True):
        for axis, size in enumerate(expected.shape):
            if isinstance(size, DynamicSize):
                leaf.dims[axis], sizes[leaf, axis] = size.dim(), size.example
    return sizes if any(leaf.size(axis) < 2 for leaf, axis in sizes) else {}


def narrows(inputs: list[Input], leaves: list[Leaf]) -> bool:
    """Say whether an example has tighter bounds than a model was exported with. Wider ones are refused."""
    pairs = [
        (expected, axis, expected.shape[axis] if expected.shape else None, dim)
        for expected, leaf in zip(inputs, leaves, strict=True)
        for axis, dim in leaf.dims.items()
    ]
    has_any, is_tighter = any(isinstance(size, DynamicSize) for _, _, size, _ in pairs), False
    for expected, axis, size, dim in pairs:
        low, high = max(dim.min or 0, 2), dim.max if isinstance(dim.max, int) else None
        if isinstance(size, DynamicSize) and (is_auto(dim) or high is None or size.allows(high)):
            is_tighter |= low > max(size.low, 2) or (high is not None and (size.high is None or high < size.high))
        elif not (is_auto(dim) and has_any):
            raise QuantizationError(
                f"dynamic_shapes asks for other sizes on axis {axis} of input '{expected.name}', but this model was "
                f"exported for {expected}, and its graph may be wrong for others. Start from the float nn.Module, "
                "and pass dynamic_shapes there."
            )
    return is_tighter


def is_auto(dim: Any) -> bool:
    return getattr(dim, "type", None) is Dim.AUTO.type


def _declare(leaf: Leaf, shape: Any) -> None:
    if not isinstance(leaf.value, Tensor):
        given: dict[Any, Any] = {0: shape}
    elif isinstance(shape, dict | tuple | list):
        given = shape if isinstance(shape, dict) else dict(enumerate(shape))
    else:
        given = {} if shape is None else {None: shape}
    rank = leaf.value.dim() if isinstance(leaf.value, Tensor) else 1
    for axis, dim in given.items():
        is_dim = isinstance(dim, Dim | type(Dim.AUTO))
        if not (isinstance(axis, int) and -rank <= axis < rank and (is_dim or dim in (None, leaf.size(axis)))):
            found = f"a tensor of shape {list(leaf.value.shape)}" if isinstance(leaf.value, Tensor) else leaf.value
            raise QuantizationError(
                f"dynamic_shapes has {shape} for {found}. Give each argument None or a dict from its axes to Dims, as "
                "in ({0: torch.export.Dim('batch')},), or pass dynamic_shapes=True."
            )
        if is_dim and getattr(dim, "type", None) is not Dim.STATIC.type:
            leaf.dims[axis % rank] = dim


def _least_size(dim: Any, least: int = 2) -> int:
    """A size such as 2 × batch follows its root."""
    return int(dim.fn(least)) if hasattr(dim, "root") else least
