"""One spelling for all the ways in which a submodule is given the same arguments."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import nn

Arguments = dict[str, Any]  # by name, without those that have their default


@dataclass(frozen=True)
class Interface:
    """With `row_axes`, a layer maps each row of that many axes on its own, so one graph serves inputs of any rank."""

    kind: type[nn.Module]
    keywords: Sequence[str] | None = None  # those that it reads from its **kwargs, or None for all
    row_axes: int | None = None

    @classmethod
    def of(cls, module: nn.Module) -> "Interface":
        return cls(type(module), row_axes={nn.Linear: 1, nn.Embedding: 0}.get(type(module)))

    @cached_property
    def signature(self) -> inspect.Signature:
        signature = inspect.signature(self.kind.forward)
        return signature.replace(parameters=list(signature.parameters.values())[1:])

    def arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        if self.row_axes is not None:
            (x,) = *args, *kwargs.values()
            rows = x.reshape(-1, x.shape[-1]) if self.row_axes else x.reshape(-1).long()
            return {next(iter(self.signature.parameters)): rows}
        found, parameters = {}, self.signature.parameters
        for name, given in self.signature.bind(*args, **kwargs).arguments.items():
            if parameters[name].kind is inspect.Parameter.VAR_KEYWORD:
                if read := {key: given[key] for key in sorted(given) if self._reads(key, given[key])}:
                    found[name] = read
            elif not _is_same(given, parameters[name].default):
                found[name] = given
        return found

    def shaped(self, result: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Give rows the axes back that `arguments` took."""
        if self.row_axes is None:
            return result
        (x,) = *args, *kwargs.values()
        return result.reshape(*x.shape[: x.dim() - self.row_axes], result.shape[-1])

    def call(self, module: nn.Module, arguments: Arguments) -> Any:
        bound = inspect.BoundArguments(self.signature, dict(arguments))
        bound.apply_defaults()
        return module(*bound.args, **bound.kwargs)

    def _reads(self, keyword: str, given: Any) -> bool:
        if self.keywords is None:
            return True
        return keyword in self.keywords and given is not None and not (given is False and keyword.startswith("output_"))


def _is_same(given: Any, default: Any) -> bool:
    return given is default or (type(given) is type(default) in (int, float, str) and given == default)
