"""Makes a submodule compute with graphs. It keeps its class, its attributes and its children."""

import inspect
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.fx import GraphModule

from pt2e_quant.base.errors import PartError, QuantizationError
from pt2e_quant.base.torch_internals import pytree
from pt2e_quant.parts.entry import Entry
from pt2e_quant.parts.interface import Arguments, Interface
from pt2e_quant.parts.structure import Structure, flatten
from pt2e_quant.parts.weights import own_modules

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


@dataclass(frozen=True, eq=False)
class Forward:
    """Takes the place of a submodule's `forward`."""

    name: str  # as its layers have it
    interface: Interface
    entries: Sequence[Entry]  # the first that takes a call serves it

    @property
    def __signature__(self) -> inspect.Signature:
        return self.interface.signature

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        arguments = self.interface.arguments(args, kwargs)
        for given in _as_is_and_widened(arguments):
            for entry in self.entries:
                if (inputs := entry.inputs_for(given)) is not None:
                    return self.interface.shaped(entry.run(inputs), args, kwargs)
        raise QuantizationError(
            f"'{self.name}' is called with {_spelled_call(arguments)}, but was quantized for "
            f"{' or '.join(map(_spelled_entry, self.entries))}, and its graph may be wrong for anything else. Call "
            "it as the examples did, or quantize the float model with such a call among the calibration batches."
        )


def serve(module: nn.Module, forward: Forward) -> None:
    vars(module)["forward"] = forward


def hold(module: nn.Module, graph: GraphModule) -> None:
    """Make a graph part of a submodule's state. A container would take it for one more item, so its first has it."""
    while isinstance(module, _CONTAINERS):
        module = next(child for child in module.children() if next(child.parameters(), None) is not None)
    module.add_module("quantized_graph", graph)


def parts_of(model: Any) -> dict[str, Forward]:
    """Return the submodules that compute with graphs, each under its first name."""
    found: dict[Forward, str] = {}
    for name, module in own_modules(model) if isinstance(model, nn.Module) else ():
        if isinstance(forward := vars(module).get("forward"), Forward):
            found.setdefault(forward, name)
    return {name: forward for forward, name in found.items()}


def _as_is_and_widened(arguments: Arguments) -> Iterator[Arguments]:
    """A 16-bit model computes in float32 on the CPU, but its callers may not know."""
    yield arguments
    yield pytree.tree_map_only(Tensor, lambda x: x.float() if x.is_floating_point() else x, arguments)


class _Text(str):
    __repr__ = str.__str__


def _spelled_call(arguments: Arguments) -> str:
    def spelled(tensor: Tensor) -> str:
        return f"{str(tensor.dtype).removeprefix('torch.')} of shape {list(tensor.shape)}"

    try:
        structure, tensors = flatten(arguments)
    except PartError:
        return "(" + ", ".join(f"{name}=a {type(given).__name__}" for name, given in arguments.items()) + ")"
    return _spelled(structure, map(spelled, tensors))


def _spelled_entry(entry: Entry) -> str:
    related = " with sizes that are related as the example's" * bool(entry.guard.inputs[-1].relations)
    return _spelled(entry.takes, map(str, entry.guard.inputs)) + related


def _spelled(arguments: Structure, tensors: Iterable[str]) -> str:
    return "(" + ", ".join(f"{name}={given!r}" for name, given in arguments.filled(map(_Text, tensors)).items()) + ")"
