"""Calls a loaded AOTInductor package."""

import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pt2e_quant.base.errors import QuantizationError
from pt2e_quant.base.torch_internals import load_package, pytree
from pt2e_quant.graph.guard import InputGuard

GUARD_KEY = "pt2e_quant_inputs_v1"  # in the package's metadata
RELATIONS_KEY = "pt2e_quant_relations_v1"
DEVICES_KEY = "pt2e_quant_devices_v1"  # the type of each input tensor's device, by its name


class Package:
    """Compiled code trusts its inputs' shapes, dtypes, devices and strides, so they are checked here first."""

    def __init__(self, path: Path) -> None:
        self._loader = load_package(str(path))
        self._inputs, self._outputs = map(pytree.treespec_loads, self._loader.get_call_spec())
        metadata = self._loader.get_metadata()
        guard = metadata.get(GUARD_KEY)
        self._guard = None if guard is None else InputGuard.loads(guard, metadata.get(RELATIONS_KEY))
        self._devices = {name: _as_loaded(kind) for name, kind in json.loads(metadata.get(DEVICES_KEY, "{}")).items()}
        self._device = _as_loaded(metadata["AOTI_DEVICE_KEY"])  # for all inputs, in a package that lists none
        self._keywords = self._inputs.child(1).context
        # With cold caches, flattening and checking take as long as a small layer. Most calls need neither.
        self._is_flat = not self._keywords and all(each.is_leaf() for each in self._inputs.child(0).children())
        self._has_one_output = self._outputs.is_leaf()
        self._accepted: list[Any] | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        signature = [(each.dtype, each.shape, each.device) if isinstance(each, Tensor) else None for each in args]
        if kwargs or signature != self._accepted:
            args = self._checked_tensors(args, kwargs)
            self._accepted = signature if self._is_flat and None not in signature else None
        outputs = self._loader.boxed_run([each.contiguous() for each in args])
        return outputs[0] if self._has_one_output else pytree.tree_unflatten(outputs, self._outputs)

    def call_flat(self, *inputs: Any) -> Any:
        args, kwargs = pytree.tree_unflatten(inputs, self._inputs)
        return self(*args, **kwargs)

    def _checked_tensors(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Tensor, ...]:
        if kwargs.keys() != set(self._keywords) or len(args) != self._inputs.child(0).num_children:
            raise QuantizationError(
                f"The package takes {self._inputs.child(0).num_children} positional arguments and the keywords "
                f"{self._keywords}. Call it as the example that it was exported with."
            )
        inputs = self._inputs.flatten_up_to((args, kwargs))
        if self._guard is not None:
            self._guard.forward(*inputs)
        names = [each.name for each in self._guard.inputs] if self._guard else map(str, range(len(inputs)))
        tensors = {name: each for name, each in zip(names, inputs, strict=True) if isinstance(each, Tensor)}
        for name, tensor in tensors.items():
            if tensor.device != (expected := self._devices.get(name, self._device)):
                raise QuantizationError(
                    f"Input '{name}' is on {tensor.device}, but the package takes it on {expected}. "
                    f"Move it with .to('{expected}'), or export the model on the device where it is to run."
                )
        return tuple(tensors.values())


def _as_loaded(device_type: str) -> torch.device:
    """A package is loaded onto the current GPU, whichever it was exported on."""
    return torch.empty(0, device=device_type).device
