"""Digests of tensors and objects that are the same in every process."""

import functools
import hashlib
import types
from collections.abc import Callable, Mapping, Set
from enum import Enum
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.fx import Graph, Node

_COLUMNS = 509  # a prime, so that no layout's period lines up with it
_OF_EVERY_MODULE = frozenset(vars(nn.Module()))


def bytes_of(tensor: Tensor) -> Tensor:
    """Return a tensor's values in row-major order, as a vector of bytes."""
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous().view(-1)
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8)  # fewer than two values may have any stride


def checksum(tensor: Tensor) -> bytes:
    """Tell tensors apart at the speed of their device's memory, by the sums of their words along rows and columns."""
    data = bytes_of(tensor)
    whole = len(data) - len(data) % (8 * _COLUMNS)
    parts = [data[whole:]]
    if whole:
        words = (data.clone() if data.storage_offset() % 8 else data)[:whole].view(torch.int64).view(-1, _COLUMNS)
        parts += [words.sum(axis).view(torch.uint8) for axis in (0, 1)]
    return fingerprint(tensor.dtype, tensor.shape, torch.cat(parts))


def fingerprint(*objects: Any) -> bytes:
    """Digest objects by their content. A class counts by its name, and a function by its code and what it closes over.

    A module counts by its settings: its attributes, without the parameters and buffers that its state_dict has.
    """
    known: dict[int, tuple[Any, bytes]] = {}  # holds each object, so that no other gets its id

    def digest(item: Any) -> bytes:
        if id(item) not in known:
            known[id(item)] = item, b"a cycle"
            known[id(item)] = item, _digest(item, digest)
        return known[id(item)][1]

    result = digest(objects)
    known.clear()
    return result


def _digest(item: Any, of_member: Callable[[Any], bytes]) -> bytes:
    if isinstance(item, Tensor):
        digest = hashlib.sha256(f"{item.dtype} {list(item.shape)}".encode())
        digest.update(bytes_of(item).cpu().numpy().data)
    elif isinstance(item, Mapping | Set):
        members = item.items() if isinstance(item, Mapping) else item
        digest = hashlib.sha256(b"".join(sorted(map(of_member, members))))
    elif (ordered := _members(item)) is not None:
        digest = hashlib.sha256(b"".join(map(of_member, ordered)))
    else:
        digest = hashlib.sha256((item.__qualname__ if isinstance(item, type) else repr(item)).encode())
    return digest.digest()[:16]


def _members(item: Any) -> list[Any] | None:
    """Return what an object consists of, or None if its name or its repr says all."""
    match item:
        case list() | tuple():
            return list(item)
        case np.ndarray():
            return [item.tolist()]
        case torch.Generator():
            return [item.initial_seed()]
        case functools.partial():
            return [item.func, item.args, item.keywords]
        case types.MethodType():
            return [item.__func__, item.__self__]
        case types.FunctionType():
            cells = [cell.cell_contents for cell in item.__closure__ or ()]
            return [item.__code__, item.__defaults__, item.__kwdefaults__, cells]
        case types.CodeType():
            return [item.co_code, item.co_consts, item.co_names]
        case types.BuiltinFunctionType() | types.ModuleType():
            return [item.__name__]
        case nn.Module():
            settings = {name: member for name, member in vars(item).items() if name not in _OF_EVERY_MODULE}
            return [type(item), settings, dict(item.named_children())]
        case Graph():
            return [str(item)]
        case type() | Enum() | Node():
            return None
    if hasattr(item, "__dict__"):
        return [type(item), vars(item)]
    slots = [name for kind in type(item).__mro__ for name in getattr(kind, "__slots__", ())]
    has_address = " at 0x" in repr(item)
    return [type(item), *(getattr(item, name, None) for name in slots)] if has_address else None
