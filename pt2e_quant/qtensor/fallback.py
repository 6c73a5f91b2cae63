"""Runs an op that has no quantized form on dequantized values, and refuses a write that would be lost with them."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor

from pt2e_quant.base.errors import UnsupportedWriteError
from pt2e_quant.base.torch_internals import is_fake, make_wrapper_tensor, pytree, schema, without_torch_function

Wrapper = TypeVar("Wrapper", bound=Tensor)


def reads_memory(func: Any, args: Any) -> bool:
    """Say whether a method gives Python a tensor's values without calling an op."""
    is_number = func is Tensor.__format__ and args[0].dim() == 0
    return is_number or func in (Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__)


def run_on_values(
    func: Any, args: Any, kwargs: Any, kind: type[Wrapper], values_of: Callable[[Wrapper], Tensor]
) -> Any:
    """Replace each tensor of a kind by its values. A write is let through only if it changes none of them."""
    targets = [each for each in written_arguments(func, args, kwargs) if isinstance(each, kind)]
    scratch = {id(target): values_of(target).clone() for target in targets}

    def unwrap(x: Wrapper) -> Tensor:
        return scratch[id(x)] if id(x) in scratch else values_of(x)

    plain_args, plain_kwargs = pytree.tree_map_only(kind, unwrap, (args, kwargs))
    result = func(*plain_args, **plain_kwargs)
    if any(is_fake(x) or not torch.equal(scratch[id(x)], values_of(x)) for x in targets):
        raise refused_write(func)
    if func.is_view:  # a compiler tracks writes to views by itself
        return pytree.tree_map_only(Tensor, lambda x: x if is_fake(x) else ReadOnlyView(x), result)
    originals = {id(scratch[id(target)]): target for target in targets}
    return pytree.tree_map_only(Tensor, lambda x: originals.get(id(x), x), result) if targets else result


def refused_write(op: object) -> UnsupportedWriteError:
    return UnsupportedWriteError(
        f"{op} would change the values of a QTensor, which are stored as codes. Change the float tensor before you "
        "quantize it, or assign a new QTensor to the module. To load a state, quantize both models alike. For "
        "DistributedDataParallel, quantize the same weights on every rank."
    )


def in_mode_of_base(func: Any, args: Any) -> AbstractContextManager[Any]:
    """A view has to be an inference tensor exactly if its base is."""
    switch = func.is_view and args[0].is_inference() != torch.is_inference_mode_enabled()
    return torch.inference_mode(args[0].is_inference()) if switch else nullcontext()


class ReadOnlyView(Tensor):
    """A view of a QTensor that its blocks cannot express. It holds a copy of the values, so it refuses writes."""

    _held: Tensor

    @staticmethod
    def __new__(cls: Any, values: Tensor) -> Any:
        view = make_wrapper_tensor(cls, values.shape, values.stride(), values.dtype, values.device)
        view._held = values
        return view

    def __repr__(self) -> str:  # type: ignore[override]
        return f"ReadOnlyView({self._held!r})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._held.__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self._held.clone()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if reads_memory(func, args):
            return func(args[0]._held, *args[1:], **(kwargs or {}))
        with without_torch_function():
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if (result := func.decompose(*args, **(kwargs or {}))) is not NotImplemented:
            return result
        with in_mode_of_base(func, args):
            return run_on_values(func, args, kwargs or {}, cls, lambda view: view._held)


def written_arguments(func: Any, args: Any, kwargs: Any) -> list[Any]:
    parameters = schema(func).arguments
    given = {parameter.name: argument for parameter, argument in zip(parameters, args, strict=False)} | kwargs
    return pytree.tree_leaves([given.get(p.name) for p in parameters if p.alias_info and p.alias_info.is_write])
