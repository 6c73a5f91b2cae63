"""Takes arguments and results apart into tensors and the rest. Unlike torch's pytrees, it needs no class registered."""

import dataclasses
from collections import OrderedDict, UserDict
from enum import Enum
from types import NoneType, SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pt2e_quant.base.errors import PartError

_CONSTANTS = (NoneType, bool, int, float, str, Enum, torch.dtype, torch.device)
_PLAIN = {kind.__name__: kind for kind in (Tensor, NoneType, bool, int, float, str, tuple, list, dict)}


class Structure(NamedTuple):
    kind: type
    context: Any = None  # a constant's value, or the children's keys
    children: tuple["Structure", ...] = ()

    def filled(self, tensors: Any) -> Any:
        """Put a value together again."""
        return self._filled(iter(tensors))

    def kinds(self) -> set[type]:
        return {self.kind}.union(*(child.kinds() for child in self.children))

    @property
    def is_plain(self) -> bool:
        """Whether JSON can hold it."""
        return self.kinds() <= set(_PLAIN.values())

    def encoded(self) -> list[Any]:
        return [self.kind.__name__, self.context, [child.encoded() for child in self.children]]

    @classmethod
    def decoded(cls, entry: list[Any]) -> "Structure":
        kind, context, children = entry
        return cls(_PLAIN[kind], tuple(context) if kind == "dict" else context, tuple(map(cls.decoded, children)))

    def _filled(self, tensors: Any) -> Any:
        kind: Any = self.kind
        if kind is Tensor:
            return next(tensors)
        if issubclass(kind, _CONSTANTS):
            return self.context
        children = [child._filled(tensors) for child in self.children]
        if issubclass(kind, tuple | list):
            return kind(*children) if hasattr(kind, "_make") else kind(children)
        entries = dict(zip(self.context, children, strict=True))
        if issubclass(kind, dict | UserDict):
            return kind(**entries) if dataclasses.is_dataclass(self.kind) else kind(entries)
        record = kind.__new__(kind)  # its __post_init__ has run already
        for name, child in entries.items():
            object.__setattr__(record, name, child)
        return record


_TENSOR = Structure(Tensor)


def flatten(value: Any) -> tuple[Structure, list[Tensor]]:
    tensors: list[Tensor] = []
    return _flatten(value, tensors), tensors


def _flatten(value: Any, tensors: list[Tensor]) -> Structure:
    kind = type(value)
    if isinstance(value, Tensor):
        tensors.append(value)
        return _TENSOR
    if isinstance(value, _CONSTANTS):
        return Structure(kind, value)
    if isinstance(value, tuple | list):
        return Structure(kind, None, tuple(_flatten(child, tensors) for child in value))
    is_dataclass = dataclasses.is_dataclass(kind)
    if kind in (dict, OrderedDict) or isinstance(value, UserDict) or (is_dataclass and isinstance(value, dict)):
        entries = value
    elif is_dataclass or kind is SimpleNamespace:
        entries = getattr(value, "__dict__", None) or {f.name: getattr(value, f.name) for f in dataclasses.fields(kind)}
    else:
        raise PartError(f"it takes or returns a {kind.__name__}, which a graph cannot")
    return Structure(kind, tuple(entries), tuple(_flatten(child, tensors) for child in entries.values()))
