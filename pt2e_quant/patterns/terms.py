"""Records a pattern's torch code. The code runs on terms, which note each call and compute nothing."""

import inspect
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial, partialmethod
from types import GenericAlias
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch.fx import Node

from pt2e_quant.base.errors import QuantizationError
from pt2e_quant.base.torch_internals import pytree, schema

aten = torch.ops.aten
T = TypeVar("T")

_IGNORED = ("to", "type_as", "float", "half", "bfloat16", "contiguous", "dropout")  # a graph may have them or not
_TAKE_SIZES = ("view", "reshape", "permute", "expand", "repeat")  # as a list, or one by one
_SYNONYMS = {"view": "reshape", "reshape": "view"}


class Term:
    """Stands for a value in a pattern's code."""

    def _apply(self, function: Any, *args: Any, **kwargs: Any) -> "Term":
        return self.__torch_function__(function, (), (self, *args), kwargs)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> "Term":
        name = getattr(function, "__name__", function)
        if name in _IGNORED:
            return args[0]
        if (name in _TAKE_SIZES and len(args) > 2) or function is torch.einsum:
            args = args[0], args[1:]
        op = function if hasattr(function, "overloads") else getattr(function, "overloadpacket", None)
        ops = [op] if op else [getattr(aten, each) for each in (name, _SYNONYMS.get(name, name))]
        given = {key: each for key, each in (kwargs or {}).items() if key not in ("inplace", "_stacklevel")}
        if function in (F.batch_norm, F.instance_norm, F.embedding):
            args, given = (), _by_aten_names(function, args, given)
        _require_known_keywords(name, ops, given)
        return Call(ops, args, given)

    def __getattr__(self, name: str) -> Any:
        is_op = name != "size" and not name.startswith("_") and callable(getattr(torch.Tensor, name, None))
        if not is_op and name not in ("dtype", "device"):  # which only casts need
            raise AttributeError(f"`{name}` is not an op")
        return partial(self._apply, name)

    __add__ = __radd__ = partialmethod(_apply, "add")
    __mul__ = __rmul__ = partialmethod(_apply, "mul")
    __sub__, __rsub__ = partialmethod(_apply, "sub"), partialmethod(_apply, "rsub")
    __neg__, __pow__ = partialmethod(_apply, "neg"), partialmethod(_apply, "pow")
    __truediv__, __matmul__ = partialmethod(_apply, "div"), partialmethod(_apply, "matmul")

    def __getitem__(self, index: Any) -> "Term":
        x, items, axis = self, index if isinstance(index, tuple) else (index,), 0
        for position, item in enumerate(items):
            if item is ...:
                axis = position - len(items)
            elif item is None:
                x = x._apply("unsqueeze", axis)
            elif item != slice(None):
                x = x._apply("slice", axis, item.start, item.stop, item.step or 1)
            axis += 1
        return x


@dataclass(eq=False)
class Parameter(Term):
    """Captures an argument whose value is a `kind`."""

    name: str
    kind: Any


@dataclass(eq=False)
class Call(Term):
    """Matches a node. Arguments that the code leaves out have their defaults, unless a step's test is `accepts`."""

    ops: Collection[Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    accepts: Callable[[Node], bool] | None = None


@dataclass(eq=False)
class Either(Term):
    args: tuple[Any, ...]


def either(*alternatives: T) -> T:
    """In a subgraph's code, match the first of these that fits. `either(y * factor, y)` makes a factor optional."""
    return Either(alternatives)  # type: ignore[return-value]


def record(code: Callable[..., Any]) -> tuple[list[Parameter], Term]:
    """Return the parameters of a function, and its result in terms of them."""
    signature = inspect.signature(code, eval_str=True).parameters
    parameters = [Parameter(name, _as_class(each.annotation)) for name, each in signature.items()]
    try:
        result = code(*parameters)
        if not isinstance(result, Call | Either):
            raise TypeError("it does not return the result of one op")
    except (AttributeError, TypeError) as error:
        raise QuantizationError(
            f"'{getattr(code, '__name__', code)}' is no pattern: {error}. Call only torch's ops, index only with "
            "slices, None and `...`, and take each size as a parameter."
        ) from error
    return parameters, result


def _by_aten_names(function: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Name all arguments of a function that takes them in another order than its op."""
    given = inspect.signature(function).bind(*args, **kwargs).arguments
    if function is F.embedding:
        given["indices"] = given.pop("input")
        if given["padding_idx"] is None:
            given["padding_idx"] = -1
        if given["max_norm"] is None:
            del given["max_norm"], given["norm_type"]
    return given


def _require_known_keywords(name: str, ops: Collection[Any], keywords: Collection[str]) -> None:
    """A keyword that no overload has would keep a call from ever matching."""
    known = {each.name for op in ops for overload in op.overloads() for each in schema(getattr(op, overload)).arguments}
    if unknown := [keyword for keyword in keywords if keyword not in known]:
        raise TypeError(f"the op `{name}` has no `{unknown[0]}`, so call it as torch.ops.aten.{name} takes it")


def _as_class(hint: Any) -> Any:
    if hint in (inspect.Parameter.empty, Any):
        return object
    return hint.__origin__ if isinstance(hint, GenericAlias) else hint


def ops_in(term: Any) -> set[Any]:
    if not isinstance(term, Call | Either):
        return set()
    operands = pytree.tree_leaves((term.args, vars(term).get("kwargs")))
    return set(vars(term).get("ops", ())).union(*map(ops_in, operands))
