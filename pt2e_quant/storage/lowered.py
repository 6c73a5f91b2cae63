"""A lowered graph as JSON, with the records of its layers. It is ready to run, but only on its backend's kernels."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.fx import GraphModule

from pt2e_quant.flow.lower import kernel_namespaces
from pt2e_quant.layers.records import LOWERED, Detail, Layer
from pt2e_quant.storage.modules import decode_module, encode_module


def encode_lowered(model: GraphModule, add_tensor: Callable[[Tensor], int]) -> dict[str, Any]:
    layers = [vars(layer) | {"detail": layer.detail._asdict()} for layer in model.meta[LOWERED]]
    return encode_module(model, add_tensor, kernel_namespaces()) | {"layers": layers}


def decode_lowered(encoded: dict[str, Any], read_tensor: Callable[[int], Tensor]) -> GraphModule:
    model = decode_module(encoded, read_tensor, kernel_namespaces())
    model.meta[LOWERED] = [replace(Layer(**each), detail=_detail(**each["detail"])) for each in encoded["layers"]]
    return model


def _detail(tensors: list[int], input_range: Any, **others: Any) -> Detail:
    return Detail(tensors=tuple(tensors), input_range=input_range and tuple(input_range), **others)
