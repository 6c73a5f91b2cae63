"""Stores each tensor once, in the fewest bytes that give it back bit for bit."""

import math
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

import safetensors.torch
import torch
from torch import Tensor
from torch.fx import Node

from pt2e_quant.base.errors import QuantizationError
from pt2e_quant.graph.constants import identity
from pt2e_quant.graph.fingerprints import bytes_of
from pt2e_quant.graph.nodes import attribute
from pt2e_quant.numerics import block_scales
from pt2e_quant.numerics.formats import Format, as_format
from pt2e_quant.numerics.packing import pack, unpack
from pt2e_quant.qdq.read import dequantized
from pt2e_quant.storage import compact
from pt2e_quant.storage.values import dtype_named

_NARROWER = {torch.float32: (torch.bfloat16,), torch.int32: (torch.int8, torch.uint8)}
_FREE_ZEROS = 2**26  # earlier releases left out any int32 tensor of zeros


class TensorWriter:
    def __init__(self, graph: Iterable[Node]) -> None:
        """The nodes show which tensors are codes, and of what format."""
        self.entries: list[dict[str, Any]] = []
        self.stored: dict[str, Tensor] = {}
        self.originals: list[Tensor] = []
        self._index: dict[Any, int] = {}
        nodes = {node: q for node in graph if (q := dequantized(node)) and q.codes.op == "get_attr"}
        weights = nodes.values()
        self._formats = {identity(attribute(weight.codes)): weight.format for weight in weights}
        self._scaled = {identity(each.qparams.scale): each.format for each in weights if each.format.scale_format}
        zero_points = (source for node in nodes for source in node.all_input_nodes[2:] if source.op == "get_attr")
        self._zero_points = {identity(attribute(source)) for source in zero_points}
        self._storages: set[int] = set()

    def add(self, tensor: Tensor) -> int:
        """Return the tensor's index in `entries`."""
        _require_storable(tensor)
        key = identity(tensor)
        if key not in self._index:
            index = self._index[key] = len(self.entries)
            self.entries.append({"dtype": str(tensor.dtype).removeprefix("torch."), "shape": list(tensor.shape)})
            self.originals.append(tensor)
            if (order := list(tensor.dim_order())) != sorted(order) and not tensor.is_contiguous():
                self.entries[index]["order"] = order
            values = bytes_of(tensor).cpu().view(tensor.dtype).view(tensor.shape)
            if key in self._zero_points and values.dtype == torch.int32 and not values.any():
                self.entries[index]["zeros"] = True
            elif key in self._scaled and (encoded := block_scales.encode(values, self._scaled[key])):
                self.entries[index]["scales"] = self._scaled[key].name
                self.stored[str(index)], self.stored[f"{index}.factor"] = encoded
            else:
                self._store(index, values, self._formats.get(key))
        return self._index[key]

    def _store(self, index: int, tensor: Tensor, format: Format | None) -> None:
        entry = self.entries[index]
        if (format is None or format.bits > 1) and (sparse := compact.split_sparse(tensor)):
            entry["sparse"], (tensor, self.stored[f"{index}.positions"]) = True, sparse
        if format is not None and (format.min, format.max) == (-1, 1) and _is_ternary(tensor):
            entry["ternary"], tensor = True, compact.pack_ternary(tensor)
        elif format is not None and format.bits < 8:
            entry["packed"], tensor = format.name, pack(tensor, format)
        else:
            narrow = (tensor.to(dtype) for dtype in _NARROWER.get(tensor.dtype, ()))
            tensor = next((each for each in narrow if torch.equal(each.to(tensor.dtype), tensor)), tensor)
        storage = tensor.untyped_storage().data_ptr()  # safetensors refuses tensors that share one
        self.stored[str(index)] = tensor.clone() if storage in self._storages else tensor
        self._storages.add(storage)


class TensorReader:
    def __init__(self, entries: list[dict[str, Any]], stored: Callable[[str], Tensor], file_size: int) -> None:
        self._entries, self._stored = entries, stored
        # Real zero points are far fewer than their weights' bits.
        if sum(math.prod(entry["shape"]) for entry in entries if entry.get("zeros")) > 8 * file_size + _FREE_ZEROS:
            raise QuantizationError("it claims more zero points than its size allows, so it was altered. Save it again")

    def read(self, index: int) -> Tensor:
        entry = self._entries[index]
        if entry.get("sparse"):
            rows, columns = entry["shape"]
            tensor = compact.join_sparse(self._values(index, (rows, columns // 2)), self._stored(f"{index}.positions"))
        else:
            tensor = self._values(index, tuple(entry["shape"]))
        if "order" in entry:  # views in the graph rely on it
            return torch.empty_permuted(tensor.shape, entry["order"], dtype=tensor.dtype).copy_(tensor)
        return tensor

    def _values(self, index: int, shape: tuple[int, ...]) -> Tensor:
        entry = self._entries[index]
        dtype = dtype_named(entry["dtype"])
        if entry.get("zeros"):
            return torch.zeros(shape, dtype=dtype)
        if entry.get("ternary"):
            return compact.unpack_ternary(self._stored(str(index)), shape)
        if "scales" in entry:
            encoded = self._stored(str(index)), self._stored(f"{index}.factor")
            return block_scales.decode(*encoded, as_format(entry["scales"])).view(shape)
        if "packed" in entry:
            return unpack(self._stored(str(index)), as_format(entry["packed"]), shape)
        return self._stored(str(index)).to(dtype, copy=True).view(shape)


def _require_storable(tensor: Tensor) -> None:
    if tensor.layout != torch.strided or tensor.is_meta or hasattr(tensor, "__tensor_flatten__"):
        kind = f"a {type(tensor).__name__} of layout {tensor.layout} on {tensor.device}"
    elif not _is_storable(tensor.dtype):
        kind = f"a tensor of {tensor.dtype}"
    else:
        return
    raise QuantizationError(
        f"The model has {kind}, which a saved file cannot hold. Use export_aoti or torch.export.save."
    )


@cache
def _is_storable(dtype: torch.dtype) -> bool:
    """Each version of safetensors knows other dtypes."""
    try:
        safetensors.torch.save({"probe": torch.empty(1, dtype=dtype)})
    except (KeyError, RuntimeError, safetensors.SafetensorError):
        return False
    return True


def _is_ternary(codes: Tensor) -> bool:
    return codes.dtype == torch.int8 and bool(((codes >= -1) & (codes <= 1)).all())
