"""QTensor as the weights of nn.MultiheadAttention. torch itself keeps a subclass off its fused paths."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pt2e_quant.base.torch_internals import without_torch_function
from pt2e_quant.qtensor import layouts
from pt2e_quant.qtensor.tensor import QTensor, axes_of, implements, stored

# It lets the linear layers inside a function take their shortcut. torch 2.11 lacks it.
_redispatch = getattr(torch.overrides, "redispatch_function", None)


@implements(F.multi_head_attention_forward)
def _attend(
    query: Tensor, key: Tensor, value: Tensor, width: int, heads: int, weight: Any, *rest: Any, **options: Any
) -> Any:
    """Left to itself, torch would expand a weight for an input that is not contiguous, and cut `weight` by copying."""
    queries = query.contiguous()
    keys = queries if key is query else key.contiguous()
    values = keys if value is key else value.contiguous()
    is_compiling, is_self_attention = torch.compiler.is_compiling(), queries is keys is values
    if not (is_compiling or is_self_attention or options["use_separate_proj_weight"]) and (thirds := _thirds(weight)):
        options |= dict(zip(("q_proj_weight", "k_proj_weight", "v_proj_weight"), thirds, strict=True))
        options["use_separate_proj_weight"] = True
    arguments: tuple[Any, ...] = (queries, keys, values, width, heads, weight, *rest)
    if _redispatch and not is_compiling:
        return _redispatch(F.multi_head_attention_forward, (QTensor,), arguments, options)
    with without_torch_function():
        return F.multi_head_attention_forward(*arguments, **options)


def _thirds(weight: Tensor) -> list[QTensor]:
    if not isinstance(weight, QTensor) or axes_of(weight) != (0, 1) or weight.requires_grad:
        return []
    return [QTensor(*third, weight.dtype) for third in layouts.equal_runs(*stored(weight), 3)]
