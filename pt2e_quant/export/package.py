"""Calls a loaded AOTInductor package."""

from pathlib import Path
from typing import Any

from torch import Tensor

from pt2e_quant.errors import QuantizationError
from pt2e_quant.graph.guard import InputGuard
from pt2e_quant.torch_internals import load_package, pytree

GUARD_KEY = "pt2e_quant_inputs_v1"  # in the package's metadata


class Package:
    """Compiled code trusts its inputs' shapes, dtypes and strides, so they are checked here first."""

    def __init__(self, path: Path) -> None:
        self._loader = load_package(str(path))
        self._inputs, self._outputs = map(pytree.treespec_loads, self._loader.get_call_spec())
        guard = self._loader.get_metadata().get(GUARD_KEY)
        self._guard = InputGuard.loads(guard) if guard else None
        self._keywords = self._inputs.child(1).context

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs.keys() != set(self._keywords) or len(args) != self._inputs.child(0).num_children:
            raise QuantizationError(
                f"The package takes {self._inputs.child(0).num_children} positional arguments and the keywords "
                f"{self._keywords}. Call it as the example that it was exported with."
            )
        inputs = self._inputs.flatten_up_to((args, kwargs))
        if self._guard is not None:
            self._guard.forward(*inputs)
        tensors = [each.contiguous() for each in inputs if isinstance(each, Tensor)]
        return pytree.tree_unflatten(self._loader.boxed_run(tensors), self._outputs)
