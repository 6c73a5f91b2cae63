"""The float weights of a model's own modules, and what stands in for them."""

import copy
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx import GraphModule

from pt2e_quant.base.errors import QuantizationError
from pt2e_quant.base.torch_internals import make_wrapper_tensor, pytree, without_torch_function
from pt2e_quant.layers import Reason

_NOTES = "weights_in_float"  # an attribute of a module: an InFloat for each of its weights


class InFloat(NamedTuple):
    reason: str = Reason.OUTSIDE.value
    multiply_adds: int | None = None  # on the example


def own_modules(model: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Yield the modules under all their names, but for graphs."""
    if not isinstance(model, GraphModule):
        yield prefix, model
        for name, child in model.named_modules(remove_duplicate=False):
            if name and "." not in name:
                yield from own_modules(child, joined(prefix, name))


def own_weights(module: nn.Module) -> dict[str, Tensor]:
    """Return a module's float matrices, without its children's. A layer's weight counts even if it has one row."""
    parameters = module.named_parameters(recurse=False, remove_duplicate=False)
    return {
        name: each
        for name, each in parameters
        if each.is_floating_point() and sum(size > 1 or name == "weight" for size in each.shape) > 1
    }


def weights_of(model: nn.Module) -> dict[str, Tensor]:
    return {
        joined(path, name): weight
        for path, module in own_modules(model)
        for name, weight in own_weights(module).items()
    }


def joined(*paths: str) -> str:
    return ".".join(filter(None, paths))


def is_within(path: str, parents: Iterable[str]) -> bool:
    return any(path.startswith(f"{parent}.") for parent in parents)


def owner_of(model: nn.Module, path: str) -> tuple[nn.Module, str]:
    parent, _, name = path.rpartition(".")
    return model.get_submodule(parent), name


def note_in_float(model: nn.Module, path: str, note: InFloat) -> None:
    owner, name = owner_of(model, path)
    vars(owner).setdefault(_NOTES, {})[name] = note


def in_float(model: nn.Module, path: str) -> InFloat:
    owner, name = owner_of(model, path)
    return vars(owner).get(_NOTES, {}).get(name, InFloat())


def copy_with(model: nn.Module, replace: Callable[[Tensor], Tensor]) -> nn.Module:
    """Copy a model, with `replace(tensor)` for each tensor that a module holds. Graphs are shared."""
    memo: dict[int, Any] = {id(each): each for each in model.modules() if isinstance(each, GraphModule)}
    for _, module in own_modules(model):
        plain = [each for each in vars(module).values() if isinstance(each, Tensor) and not isinstance(each, Absent)]
        for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False), *plain):
            if id(tensor) not in memo:
                memo[id(tensor)] = replace(tensor)
    return copy.deepcopy(model, memo)


def remove(model: nn.Module, path: str, stand_in: "Absent") -> None:
    """Take a weight out of a model's state. Its name still gives the shape, the dtype and the device."""
    owner, name = owner_of(model, path)
    if name not in vars(owner):  # or else the module has two names
        delattr(owner, name)
    vars(owner)[name] = stand_in


class _StandIn(Tensor):
    """Has a weight's shape, and is asked for the values only by ops that read them."""

    def __new__(cls, shape: torch.Size, dtype: torch.dtype, device: torch.device, *_: Any) -> Any:
        return make_wrapper_tensor(cls, shape, torch.empty(shape, device="meta").stride(), dtype, device)

    def values_for(self, op: str, writes: bool) -> Tensor:
        raise NotImplementedError

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with without_torch_function():  # having this method keeps torch's fused layers from reading their children
            return function(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        name = op.overloadpacket.__name__
        if name == "detach":
            return copy.copy(args[0])

        def unwrapped(weight: _StandIn) -> Tensor:
            is_model = name in ("to", "type_as", "expand_as", "view_as") and weight is not args[0]
            if is_model or name.startswith("new_") or name.endswith("_like"):
                return torch.empty((), dtype=weight.dtype, device=weight.device).expand(weight.shape)
            return weight.values_for(name.rstrip("_"), name.endswith("_") and weight is args[0])

        args, kwargs = pytree.tree_map_only(_StandIn, unwrapped, (args, kwargs or {}))
        return op(*args, **kwargs)


class Absent(_StandIn):
    """A weight that now lies in a graph."""

    def __init__(self, shape: torch.Size, dtype: torch.dtype, device: torch.device, path: str) -> None:
        self.path = path

    def values_for(self, op: str, writes: bool) -> Tensor:
        raise QuantizationError(
            f"'{self.path}' is quantized, and only the forward of the submodule that was replaced can use it. Call "
            "that, or keep this weight in float: leave its submodule out, or give it the config 'float' in a recipe."
        )

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<the quantized {self.path}, of shape {list(self.shape)}>"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return Absent, (self.shape, self.dtype, self.device, self.path)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Absent":
        return self


class Watched(_StandIn):
    """A weight that `load` gives for each op that reads it, so that it need not stay in memory."""

    def __init__(
        self, shape: torch.Size, dtype: torch.dtype, device: torch.device, load: Callable[[str, bool], Tensor]
    ) -> None:
        self.load = load

    def values_for(self, op: str, writes: bool) -> Tensor:
        return self.load(op, writes)

    def __copy__(self) -> "Watched":
        return Watched(self.shape, self.dtype, self.device, self.load)
