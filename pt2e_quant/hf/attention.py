"""What transformers' code is given while it is traced: a cache that keeps nothing, and our ops for its attention."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

from pt2e_quant.base.errors import ExportError
from pt2e_quant.decoding.attention import CAUSAL_ATTENTION, CROSS_ATTENTION

IMPLEMENTATION = "pt2e_quant"

# Arguments of attention that the mask already expresses, or that do not change its result.
_HARMLESS = frozenset({"dropout", "sliding_window", "is_causal", "position_ids", "use_cache", "cache_position"})


class Mask(NamedTuple):
    """Stands for a mask on its way from the model to its attention."""

    window: int
    function: Callable[..., Tensor]
    hides_padding: bool  # of the source. The cache hides that of the decoder's own tokens.

    def is_causal(self) -> bool:
        return self._shows(lambda distance: (distance >= 0) & (distance < (self.window or torch.inf)))

    def hides_nothing(self) -> bool:
        return self._shows(lambda distance: torch.ones_like(distance, dtype=torch.bool))

    def _shows(self, expected: Callable[[Tensor], Tensor]) -> bool:
        """Try the function at the start of a text, around the edge of its window, and far beyond."""
        places = torch.tensor([0, self.window, 2 * self.window, 1 << 24])[:, None] + torch.arange(-3, 4)
        keys, zero = places.flatten().clamp(min=0), torch.tensor(0)
        try:
            return bool((self.function(zero, zero, keys[:, None], keys) == expected(keys[:, None] - keys)).all())
        except (RuntimeError, IndexError, AssertionError):  # it depends on the inputs
            return False


class _Update(NamedTuple):
    is_of_source: bool
    given: tuple[Tensor, Tensor]
    returned: tuple[Tensor, Tensor]


@dataclass
class Trace:
    """What a model's attention has done so far."""

    # The masks of the padding that the model was given.
    own_mask: Tensor | None = None
    source_mask: Tensor | None = None
    pending: _Update | None = None  # the cache's last update, until attention takes it
    causal_masks: set[Mask] = field(default_factory=set)
    source_masks: set[Mask | None] = field(default_factory=set)


current: ContextVar[Trace] = ContextVar("trace")


class NoCache(transformers.Cache):
    """Keeps nothing, and has no layers in which a model could keep other state.

    `past` is the number of earlier tokens, or else has two axes whose sizes count the new tokens and all of them. Only
    the second form serves a model that computes a bias for each earlier token.
    """

    def __init__(self, past: Tensor, *, is_of_source: bool = False) -> None:
        super().__init__(layers=[])
        self._past, self._is_of_source = past, is_of_source

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        if (trace := current.get()).pending:
            raise ExportError("it does not attend through transformers' attention interface")
        given = returned = key_states, value_states
        if self._past.dim() and not self._is_of_source:
            keys, values = (x.new_empty(*x.shape[:2], self._past.shape[1], x.shape[3]) for x in given)
            returned = keys, values
        trace.pending = _Update(self._is_of_source, given, returned)
        return returned

    def get_seq_length(self, layer_idx: int = 0) -> Any:
        return self._past.shape[1] - self._past.shape[0] if self._past.dim() else self._past


def no_cache(past: Tensor, *, has_source: bool) -> transformers.Cache:
    if not has_source:
        return NoCache(past)
    return transformers.EncoderDecoderCache(NoCache(past), NoCache(past, is_of_source=True))


def renewed(argument: Any, past: Tensor) -> Any:
    """Make a block's cache anew, for a trace of that block alone."""
    if not isinstance(argument, transformers.Cache):
        return argument
    return no_cache(past, has_source=isinstance(argument, transformers.EncoderDecoderCache))


def _mask(
    mask_function: Callable[..., Tensor], local_size: int | None = None, attention_mask: Tensor | None = None, **_: Any
) -> Mask:
    trace = current.get()
    is_given = any(attention_mask is each for each in (None, trace.own_mask, trace.source_mask))
    if not (is_given or torch.compiler.is_exporting()):  # export may put an alias in its place, but the rehearsal not
        raise ExportError("it makes its own mask of the padding")
    return Mask(local_size or 0, mask_function, attention_mask is not None and attention_mask is not trace.own_mask)


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    scaling: float | None = None,
    position_bias: Tensor | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **more: Any,
) -> tuple[Tensor, None]:
    trace = current.get()
    update, trace.pending = trace.pending, None
    if unknown := sorted({name for name, each in more.items() if each is not None and each is not False} - _HARMLESS):
        raise ExportError(f"its attention has '{unknown[0]}'")
    if update and update.returned is not update.given:
        if not (key is update.returned[0] and value is update.returned[1]):
            raise ExportError("it changes its keys or values between the cache and its attention")
        key, value = update.given
    elif position_bias is not None and not (update and update.is_of_source):
        raise ExportError("its attention has a bias for each earlier token")
    key, value = key.to(query.dtype), value.to(query.dtype)
    scale = query.shape[3] ** -0.5 if scaling is None else float(scaling)
    if update and update.is_of_source and isinstance(attention_mask, Mask | None) and not softcap and s_aux is None:
        trace.source_masks.add(attention_mask)
        return CROSS_ATTENTION(query, key, value, scale, position_bias), None
    if not isinstance(attention_mask, Mask) or (update and update.is_of_source):
        raise ExportError("it makes its own attention mask")
    trace.causal_masks.add(attention_mask)
    options = attention_mask.window, position_bias, float(softcap or 0), s_aux
    return CAUSAL_ATTENTION(query, key, value, scale, *options), None


transformers.AttentionInterface.register(IMPLEMENTATION, _attention)
transformers.AttentionMaskInterface.register(IMPLEMENTATION, _mask)
