"""The arguments of nodes, and the structures of a model's inputs and outputs, as JSON."""

from collections import OrderedDict, namedtuple
from collections.abc import Callable
from types import NoneType
from typing import Any

import torch
from torch.fx import Node

from pt2e_quant.base.errors import QuantizationError
from pt2e_quant.base.torch_internals import pytree

_TORCH_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format)
_CONTAINERS = {"tuple": tuple, "list": list, "dict": dict, "OrderedDict": OrderedDict}


def encode_value(value: Any, index_of: Callable[[Node], int]) -> Any:
    if isinstance(value, Node):
        return {"node": index_of(value)}
    if isinstance(value, list | tuple):
        items = [encode_value(item, index_of) for item in value]
        return items if isinstance(value, list) else {"tuple": items}
    if isinstance(value, _TORCH_CONSTANTS):
        return {"torch": str(value).removeprefix("torch.")}
    if isinstance(value, torch.device):
        return {"device": str(value)}
    if isinstance(value, complex):
        return {"complex": [value.real, value.imag]}
    if isinstance(value, bool | int | float | str | None):
        return value
    raise QuantizationError(f"The graph has an argument of type {type(value).__name__}, which a file cannot hold.")


def decode_value(value: Any, nodes: list[Node]) -> Any:
    if isinstance(value, list):
        return [decode_value(item, nodes) for item in value]
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    decoders: dict[str, Callable[[], Any]] = {
        "node": lambda: nodes[int(content)],
        "tuple": lambda: tuple(decode_value(list(content), nodes)),
        "torch": lambda: _torch_constant(content, _TORCH_CONSTANTS),
        "device": lambda: torch.device(content),
        "complex": lambda: complex(*content),
    }
    return decoders[kind]()


def dtype_named(name: str) -> torch.dtype:
    return _torch_constant(name, torch.dtype)


def encode_structure(spec: pytree.TreeSpec) -> Any:
    if spec.is_leaf():
        return None
    children = [encode_structure(spec.child(index)) for index in range(spec.num_children)]
    if spec.type is namedtuple:
        return {"type": "namedtuple", "context": [spec.context.__name__, spec.context._fields], "children": children}
    kind = spec.type
    name = kind.__name__ if kind in _CONTAINERS.values() else f"{kind.__module__}.{kind.__qualname__}"
    if not _is_json(spec.context):
        raise QuantizationError(
            f"The model takes or returns a {name} of {spec.context}, which a file cannot hold. Use tuples, or dicts "
            "whose keys are strings or numbers."
        )
    return {"type": name, "context": spec.context, "children": children}


def _is_json(value: Any) -> bool:
    """A tuple would come back as a list, and a member of an Enum as its value."""
    return all(map(_is_json, value)) if isinstance(value, list) else type(value) in (bool, int, float, str, NoneType)


def decode_structure(encoded: Any) -> pytree.TreeSpec:
    """Nothing is imported. A class that this process does not know becomes a dict of its fields."""
    if encoded is None:
        return pytree.tree_structure(0)
    name, context = encoded["type"], encoded["context"]
    children = [decode_structure(each) for each in encoded["children"]]
    if name == "namedtuple":
        return pytree.TreeSpec(namedtuple, namedtuple(*context), children)
    known = {f"{kind.__module__}.{kind.__qualname__}": kind for kind in pytree.SUPPORTED_NODES} | _CONTAINERS
    if name in known:
        return pytree.TreeSpec(known[name], context, children)
    fields = context[0] if context and isinstance(context[0], list) else context  # a dataclass also lists its Nones
    if isinstance(fields, list) and len(fields) == len(children):
        return pytree.TreeSpec(dict, fields, children)
    return pytree.TreeSpec(tuple, None, children)


def _torch_constant(name: str, kinds: Any) -> Any:
    constant = vars(torch).get(name)
    if not isinstance(constant, kinds):
        raise QuantizationError(f"it names torch.{name}, which this version of torch has no use for here")
    return constant
