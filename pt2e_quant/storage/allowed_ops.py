"""The ops that a saved graph may call: those that compute tensors and sizes from tensors and numbers."""

import math
import operator
from collections.abc import Collection
from typing import Any

import torch

from pt2e_quant.base.errors import QuantizationError
from pt2e_quant.base.torch_internals import OpOverload, has_dispatcher_kernel, schema
from pt2e_quant.decoding import attention  # noqa: F401 - defines an op that a saved graph may call

_ON_SIZES = ("getitem", "add", "sub", "mul", "floordiv", "truediv", "mod", "neg", "pos", "abs", "pow")
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge", "and_", "or_", "not_")
_SYMBOLIC = ("sym_int", "sym_float", "sym_not", "sym_min", "sym_max", "sym_ite", "sym_sqrt", "sym_sum")
_FUNCTIONS: dict[str, Any] = {
    **{f"operator.{name}": getattr(operator, name) for name in (*_ON_SIZES, *_COMPARISONS)},
    **{f"math.{name}": getattr(math, name) for name in ("ceil", "floor", "trunc")},
    **{f"torch.{name}": getattr(torch, name) for name in _SYMBOLIC},
    "round": round,
}
_CONTROL_FLOW = ("cond", "while_loop", "map_impl", "scan")
_NAMESPACES = ("aten", "quantized_decomposed", "pt2e_quant", "torchvision")
# Private ops skip checks, so only those that export emits are allowed.
_PRIVATE = {
    *("_assert_scalar", "_assert_async", "_assert_tensor_metadata", "_is_all_true", "_is_any_true"),
    *("_to_copy", "_local_scalar_dense", "_unique2", "_cdist_forward", "_embedding_bag"),
    *("_softmax", "_log_softmax", "_safe_softmax"),
    *("_weight_norm", "_native_batch_norm_legit", "_native_batch_norm_legit_no_training"),
    *("_adaptive_avg_pool2d", "_adaptive_avg_pool3d", "_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"),
    *("_upsample_nearest_exact1d", "_upsample_nearest_exact2d", "_upsample_nearest_exact3d"),
    *("_fft_r2c", "_fft_c2r", "_fft_c2c"),
    *("_pack_padded_sequence", "_pad_packed_sequence"),
}
# A string argument may only choose among an op's modes. That rules out the ops that take a file's name.
_TEXT_ARGUMENTS = {
    *("mode", "pad_mode", "rounding_mode", "approximate", "indexing", "padding", "reduce", "side"),
    *("norm", "ord", "p"),
    *("assert_msg", "equation", "format"),
}
_RAW_MEMORY = frozenset({"set", "set_", "set_data", "resize_", "resize_as_", "record_stream", "cached_attention"})


def name_of(target: Any, kernels: Collection[str] = ()) -> str:
    """Return the name under which an op is saved. `kernels` are the namespaces of backends that it may call too."""
    name = next((name for name, function in _FUNCTIONS.items() if function is target), None)
    name = name or (
        str(target) if isinstance(target, OpOverload) else f"higher_order.{getattr(target, '__name__', target)}"
    )
    try:
        op_named(name, kernels)
    except QuantizationError:
        raise QuantizationError(
            f"The graph calls {target}, which a saved file may not. Use export_aoti or torch.export.save."
        ) from None
    return name


def op_named(name: str, kernels: Collection[str] = ()) -> Any:
    if name in _FUNCTIONS:
        return _FUNCTIONS[name]
    namespace, *parts = name.split(".")
    if namespace == "higher_order" and len(parts) == 1 and parts[0] in _CONTROL_FLOW:
        return getattr(torch.ops.higher_order, parts[0])
    if namespace in (*_NAMESPACES, *kernels) and len(parts) == 2:
        op = getattr(getattr(getattr(torch.ops, namespace), parts[0], None), parts[1], None)
        if op is None and namespace == "torchvision":
            raise QuantizationError(f"it calls {name}. Import torchvision before loading it")
        if (
            isinstance(op, OpOverload)
            and parts[0] not in _RAW_MEMORY
            and (namespace in kernels or _only_computes(op, parts[0]))
        ):
            return op
    raise QuantizationError(
        f"it calls {name!r}, which is not an allowed op. Load only files that pt2e_quant.save wrote"
    )


def _only_computes(op: OpOverload, name: str) -> bool:
    is_private = name.startswith("_") and not name.endswith("__")
    if (is_private and name not in _PRIVATE) or "unsafe" in name or "backward" in name:
        return False
    texts = {parameter.name for parameter in schema(op).arguments if "str" in str(parameter.type)}
    return texts <= _TEXT_ARGUMENTS and (has_dispatcher_kernel(op) or name.startswith("sym_"))
