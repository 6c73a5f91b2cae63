"""Runs a graph as another runtime might: with every rounding free to fall another way.

One code that rounds differently moves the next layer's sums, and so more codes. How far that goes depends on the
model, so no fixed tolerance tells it from a fault. These runs measure it.
"""

from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter, Node

from pt2e_quant.graph import aliasing
from pt2e_quant.graph.constants import find_constants
from pt2e_quant.graph.nodes import arguments, op_of
from pt2e_quant.numerics import blocks
from pt2e_quant.qdq.ops import CHOOSE, QUANTIZE
from pt2e_quant.qdq.read import read

aten = torch.ops.aten

# The last bits of a float, which another order of summing may change, and the integer that holds the float.
_LOOSE_BITS = {torch.float32: (6, torch.int32), torch.float16: (2, torch.int16), torch.bfloat16: (2, torch.int16)}
_FREE_TIES = (aten.topk.default, aten.sort.default, aten.argsort.default)


class Rerounding(Interpreter):
    """Moves each activation by up to one step before it is quantized, shortens each float, and shuffles ties."""

    def __init__(self, module: GraphModule) -> None:
        super().__init__(module)
        self._constants = find_constants(module.graph)
        self._threshold = float(torch.rand(()))

    def run_node(self, node: Node) -> Any:
        if node.op == "get_attr" and isinstance(body := super().run_node(node), GraphModule):
            return lambda *operands: Rerounding(body).run(*operands)
        if node.op != "call_function" or node in self._constants:
            return super().run_node(node)
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        if op_of(node) in QUANTIZE:
            args = (_before_quantizing(node, *args[:2]), *args[1:])
        elif _is_rounding_kernel(node) and isinstance(args[0], Tensor) and node.args[0] not in self._constants:
            args = (_before_kernel(args[0]), *args[1:])
        elif node.target in _FREE_TIES and args[0].dim():
            return _with_shuffled_ties(node, args, kwargs)
        result = node.target(*args, **kwargs)  # type: ignore[operator]
        is_new = not aliasing.viewed(node) and op_of(node) not in CHOOSE
        return self._shortened(result) if is_new else result

    def _shortened(self, x: Any) -> Any:
        """Round away the loose bits. Unlike noise, that keeps equal values equal, and small integers exact."""
        if not isinstance(x, Tensor) or x.dtype not in _LOOSE_BITS:
            return x
        bits, integer = _LOOSE_BITS[x.dtype]
        short = ((x.view(integer) + int(self._threshold * 2**bits)) & -(2**bits)).view(x.dtype)
        return short.where(short.isfinite() & x.isfinite() & (x != x.round()), x)


def _noise(like: Tensor) -> Tensor:
    return torch.empty_like(like, dtype=torch.float32).uniform_(-1, 1)


def _before_quantizing(quantize: Node, x: Tensor, scale: Any) -> Tensor:
    quantized = read(quantize)
    assert quantized is not None
    if not quantized.format.is_integer:  # its step grows with the value
        return (x * (1 + _noise(x) * 2.0 ** -(quantized.format.bits // 2))).to(x.dtype)
    grid = blocks.grid(x.shape, quantized.block)
    step = blocks.spread(torch.as_tensor(scale).to(x.device, torch.float32).reshape(grid))
    steps = blocks.split(x, quantized.block) / step
    is_rounded = (steps - steps.round()).abs() > 1e-3  # zeros, and values that are only quantized again, are not
    return (x + blocks.join(_noise(steps) * is_rounded * step, x.shape)).to(x.dtype)


def _is_rounding_kernel(node: Node) -> bool:
    is_kernel = getattr(node.target, "namespace", "").startswith("pt2e_quant_")
    return is_kernel and arguments(node).get("quantize_input", True)


def _before_kernel(x: Tensor) -> Tensor:
    """A kernel rounds out of sight, so its input moves instead, by up to one step of a byte."""
    if x.dtype in (torch.uint8, torch.int8):
        limits = torch.iinfo(x.dtype)
        return (x + _noise(x).round() * (x != 0)).clamp(limits.min, limits.max).to(x.dtype)
    if x.dtype not in _LOOSE_BITS or not x.numel():
        return x
    return (x + _noise(x) * (x != 0) * x.abs().amax(-1, keepdim=True) / 128).to(x.dtype)


def _with_shuffled_ties(node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    x, axis = args[0], arguments(node)["dim"]
    order = torch.randperm(x.shape[axis], device=x.device)
    result = node.target(x.index_select(axis, order), *args[1:], **kwargs)  # type: ignore[operator]
    return order[result] if isinstance(result, Tensor) else (result[0], order[result[1]])
