"""Finds the weights of an eager model, and which way each of them lies.

torch's own layers are known by their classes. Any other layer that holds matrices is called on a token of zeros,
which shows the ones that it multiplies its input by.
"""

import contextlib
import copy
import warnings
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pt2e_quant.base.torch_internals import GROUPED_MM, TorchDispatchMode
from pt2e_quant.qtensor.fallback import refused_write, written_arguments
from pt2e_quant.qtensor.tensor import QTensor

aten = torch.ops.aten

_OF_ATTENTION = ("in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight")
# For each product, the position of its left operand.
_PRODUCTS = {"aten::mm": 0, "aten::bmm": 0, "aten::addmm": 1, "aten::baddbmm": 1} | dict.fromkeys(GROUPED_MM, 0)


class Weight(NamedTuple):
    name: str
    parameter: Tensor
    is_table: bool = False
    inputs_first: bool = False  # a matrix is [inputs, outputs], the other way round than in nn.Linear


def find_weights(model: nn.Module) -> Iterator[Weight]:
    """Yield the tables first. A weight that layers share comes once for each."""
    layers = sorted(model.named_modules(), key=lambda named: not isinstance(named[1], nn.Embedding))
    for path, layer in layers:
        own = {name: x for name, x in layer.named_parameters(recurse=False) if not isinstance(x, QTensor)}
        if isinstance(layer, nn.Linear | nn.Embedding):
            found = {"weight": False}
        elif isinstance(layer, nn.MultiheadAttention):
            found = dict.fromkeys(_OF_ATTENTION, False)
        else:
            found = _multiplied_by(layer, {name: x for name, x in own.items() if _holds_matrices(x)})
        for name, inputs_first in found.items():
            if name in own:
                full_name = f"{path}.{name}".removesuffix(".weight").removeprefix(".")
                yield Weight(full_name, own[name], isinstance(layer, nn.Embedding), inputs_first)


def find_routers(model: nn.Module, weights: Iterable[Tensor]) -> set[int]:
    """Return the ids of routers: the only matrix of a module beside a stack's, with an output for each expert."""
    stacks, routers = {id(x) for x in weights if x.dim() == 3}, set()
    for parent in model.modules():
        counts = {len(x) for child in parent.children() for x in child.parameters(recurse=False) if id(x) in stacks}
        for child in parent.children() if counts else ():
            matrices = [x for x in child.parameters() if x.dim() > 1]
            if len(matrices) == 1 and matrices[0].dim() == 2 and len(matrices[0]) in counts:
                routers.add(id(matrices[0]))
    return routers


def copy_sharing_parameters(model: nn.Module, replaced: dict[int, Any]) -> nn.Module:
    shared = {id(p): nn.Parameter(p.detach(), p.requires_grad) for p in model.parameters() if id(p) not in replaced}
    return copy.deepcopy(model, shared | replaced)


def _holds_matrices(x: Tensor) -> bool:
    return type(x) is nn.Parameter and x.is_floating_point() and x.dim() in (2, 3) and min(x.shape[-2:]) > 1


def _multiplied_by(layer: nn.Module, matrices: dict[str, Tensor]) -> dict[str, bool]:
    """Name the matrices that a layer multiplies by, and say of each whether its inputs come first."""
    has_layers = any(x.dim() > 1 for child in layer.children() for x in child.parameters())
    if not matrices or has_layers or type(layer).forward.__module__.startswith("torch."):
        return {}
    with torch.inference_mode(False), torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for arguments in _trial_calls(list(matrices.values())):
            twin, products = copy_sharing_parameters(layer, {}).eval(), _Products(layer, matrices)
            with contextlib.suppress(Exception), products:  # most of the calls do not fit the layer
                twin.forward(*arguments)
                return products.inputs_first
    return {}


def _trial_calls(matrices: list[Tensor]) -> Iterator[tuple[Tensor, ...]]:
    """Yield a token for each matrix of a stack, and then one with the number and the share of its expert."""
    like = max(matrices, key=Tensor.dim)
    for width in sorted({size for x in matrices for size in x.shape[-2:]}):
        yield (like.new_zeros(len(like) if like.dim() == 3 else 1, width),)
        if like.dim() == 3:
            yield like.new_zeros(1, width), like.new_zeros(1, 1, dtype=torch.int64), like.new_ones(1, 1)


class _Products(TorchDispatchMode):
    """Notes the axis of each matrix that a product sums over, and stops any write to the layer's parameters."""

    def __init__(self, layer: nn.Module, matrices: dict[str, Tensor]) -> None:
        super().__init__()
        self.inputs_first: dict[str, bool] = {}
        self._parameters = list(layer.parameters())
        self._sources = list(matrices.items())  # and the copies that are made of them

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(_lies_in(x, each) for x in written_arguments(func, args, kwargs) for each in self._parameters):
            raise refused_write(func)
        result = func(*args, **kwargs)
        if func in (aten.index.Tensor, aten.index_select.default, aten._to_copy.default):
            self._sources += [(name, result) for name, _ in self._sources_of(args[0])]
        if (left := _PRODUCTS.get(func.name())) is not None:
            for operand, summed in ((args[left], -1), (args[left + 1], -2)):
                for name, source in self._sources_of(operand):
                    self.inputs_first.setdefault(name, operand.stride(summed) == source.stride(-2))
        return result

    def _sources_of(self, x: Tensor) -> list[tuple[str, Tensor]]:
        """Return the matrices that a tensor has whole, whether transposed or not."""
        return [
            (name, source)
            for name, source in self._sources
            if _lies_in(x, source) and sorted(x.shape[-2:]) == sorted(source.shape[-2:])
        ]


def _lies_in(view: Tensor | None, base: Tensor) -> bool:
    """Go by addresses, since all the tensors of a checkpoint may have one storage."""
    return view is not None and 0 <= view.data_ptr() - base.data_ptr() < base.nbytes
