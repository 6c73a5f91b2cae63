"""What a quantizer says about a tensor: how it is quantized, and where its scales come from."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from pt2e_quant.base.errors import QuantizationError
from pt2e_quant.numerics import blocks
from pt2e_quant.numerics.blocks import Block
from pt2e_quant.numerics.formats import Format, as_format

ANNOTATION = "quantization_annotation"  # the key in node.meta

Edge = tuple[Node, Node]  # a producer and one of its consumers
Site = Node | Edge  # a node stands for its output
FormatLike = Format | str | torch.dtype

_PER_CHANNEL = (torch.per_channel_affine, torch.per_channel_symmetric, torch.per_channel_affine_float_qparams)
_SYMMETRIC = (torch.per_tensor_symmetric, torch.per_channel_symmetric)


class Encoding(NamedTuple):
    """Everything about a quantized tensor but its scales. Dynamic scales are chosen on each call."""

    format: Format
    block: Block = None
    symmetric: bool = False
    dynamic: bool = False

    def __str__(self) -> str:
        sizes = [size for size in self.block or () if isinstance(size, int)]
        if not sizes:
            granularity = "per tensor"
        elif max(sizes) == 1:
            granularity = "per token" if self.dynamic else "per channel"
        else:
            granularity = f"in groups of {'x'.join(str(size) for size in sizes if size > 1)}"
        return f"{'dynamic ' * self.dynamic}{self.format} {granularity}"


@dataclass(frozen=True, init=False)
class EncodedSpec:
    """A spec with an encoding of its own, given either as a format and a block or in PT2E's keywords."""

    format: Format
    block: Block
    symmetric: bool
    dynamic: bool

    def __init__(
        self,
        format: FormatLike | None = None,
        block: Block = None,
        *,
        symmetric: bool = False,
        dynamic: bool = False,
        dtype: torch.dtype | None = None,
        quant_min: int | None = None,
        quant_max: int | None = None,
        qscheme: torch.qscheme | None = None,
        ch_axis: int | None = None,
        is_dynamic: bool = False,
    ) -> None:
        named = format or dtype
        if named is None or (format and dtype):
            raise QuantizationError('A spec needs either a format, such as "int8", or a dtype.')
        if block is None and (qscheme in _PER_CHANNEL or (qscheme is None and ch_axis is not None)):
            block = blocks.per_channel(ch_axis or 0)
        self._set(
            format=as_format(named).with_range(quant_min, quant_max),
            block=blocks.for_format(block, as_format(named)),
            symmetric=symmetric or qscheme in _SYMMETRIC,
            dynamic=dynamic or is_dynamic,
        )

    def _set(self, **fields: Any) -> None:
        vars(self).update(fields)

    @property
    def encoding(self) -> Encoding:
        return Encoding(self.format, self.block, self.symmetric, self.dynamic)

    @property
    def dtype(self) -> torch.dtype:
        return self.format.dtype

    @property
    def quant_min(self) -> float:
        return self.format.min

    @property
    def quant_max(self) -> float:
        return self.format.max


@dataclass(frozen=True, init=False)
class QuantizationSpec(EncodedSpec):
    """Scales come from the tensor's own values: through an observer, or on each call if `dynamic`.

    `observer` is an Observer class, or one's `with_args(...)`. The default takes the minimum and maximum.
    """

    observer: Callable[..., Any] | None

    def __init__(
        self,
        format: FormatLike | None = None,
        block: Block = None,
        *,
        observer: Callable[..., Any] | None = None,
        observer_or_fake_quant_ctr: Callable[..., Any] | None = None,
        **encoding: Any,
    ) -> None:
        super().__init__(format, block, **encoding)
        self._set(observer=observer or observer_or_fake_quant_ctr)


@dataclass(frozen=True, init=False)
class FixedQParamsQuantizationSpec(EncodedSpec):
    """One scale and zero point that are known in advance, as for the output of a sigmoid."""

    scale: float
    zero_point: int

    def __init__(
        self, format: FormatLike | None = None, scale: float = 0.0, zero_point: int = 0, **encoding: Any
    ) -> None:
        super().__init__(format, **encoding)
        if not (0 < scale < float("inf") and self.format.min <= zero_point <= self.format.max):
            raise QuantizationError(
                f"A fixed spec needs a positive scale and a zero point within {self.format}, "
                f"but got scale={scale} and zero_point={zero_point}."
            )
        self._set(scale=float(scale), zero_point=int(zero_point))


@dataclass(frozen=True, init=False)
class DerivedQuantizationSpec(EncodedSpec):
    """Scales are computed from those of other tensors, as a bias's are from the input's and the weight's.

    `derive_qparams_fn` takes the observers of `derived_from` and returns a scale and a zero point. Without a
    block, several scales are taken to run along the first axis.
    """

    derived_from: tuple[Site, ...]
    derive_qparams_fn: Callable[[list[Any]], tuple[Tensor, Tensor]]

    def __init__(
        self,
        format: FormatLike | None = None,
        derived_from: Sequence[Site] = (),
        derive_qparams_fn: Callable[[list[Any]], tuple[Tensor, Tensor]] | None = None,
        **encoding: Any,
    ) -> None:
        super().__init__(format, **encoding)
        if derive_qparams_fn is None:
            raise QuantizationError("A derived spec needs a derive_qparams_fn, such as pt2e_quant.product_of_scales.")
        self._set(derived_from=tuple(derived_from), derive_qparams_fn=derive_qparams_fn)


@dataclass(frozen=True)
class SharedQuantizationSpec:
    """The same spec, scale and zero point as a node's output or a (producer, consumer) edge. Sharing is transitive."""

    edge_or_node: Site


Spec = EncodedSpec | SharedQuantizationSpec


@dataclass
class QuantizationAnnotation:
    """The specs of a node's inputs and output, kept in `node.meta["quantization_annotation"]`.

    With `allow_implicit_sharing`, an input that is already quantized in the same encoding is used as it is.
    """

    input_qspec_map: dict[Node, Spec | None] = field(default_factory=dict)
    output_qspec: Spec | None = None
    allow_implicit_sharing: bool = True
    _annotated: bool = True


def product_of_scales(observers: list[Any]) -> tuple[Tensor, Tensor]:
    """Derive a bias's parameters: the input's scale times the weight's, and a zero point of 0."""
    (first, _), (second, _) = (observer.calculate_qparams() for observer in observers)
    scale = first * second
    return scale, torch.zeros_like(scale, dtype=torch.int32)
