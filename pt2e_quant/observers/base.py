"""What all observers have in common."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from pt2e_quant.base.errors import QuantizationError
from pt2e_quant.numerics import affine, blocks
from pt2e_quant.numerics.affine import QParams
from pt2e_quant.specs import EncodedSpec, Encoding

# Attention masks use values at least this large to mean minus infinity. They say nothing about a tensor's range.
MASK_MAGNITUDE = 1e9
_MOST_MASK_VALUES = 16


class Observer(nn.Module):
    """Passes a tensor through unchanged, and keeps statistics of it in buffers of constant size.

    A subclass implements `update` and `range`, and also `merge` and `reset` to calibrate on several processes.
    """

    calls: Tensor

    def __init__(self, spec: EncodedSpec | Encoding) -> None:
        super().__init__()
        self.encoding = spec if isinstance(spec, Encoding) else spec.encoding
        self.register_buffer("calls", torch.tensor(0))
        self.register_load_state_dict_pre_hook(_adopt_buffer_shapes)

    @classmethod
    def with_args(cls, **options: Any) -> Callable[..., "Observer"]:
        """Bind options, for use as a spec's `observer`."""
        return partial(cls, **options)

    def forward(self, x: Tensor, constant: bool = False) -> Tensor:
        """A constant is observed once, at conversion, and a dynamically quantized tensor never."""
        if not (constant or torch.compiler.is_exporting()):
            self.observe(x)
        return x

    def observe(self, x: Tensor) -> None:
        self.calls = self.calls + 1  # not in place, which an inference tensor would refuse
        if x.numel() and not self.encoding.dynamic:
            self.update(x.detach())

    def update(self, x: Tensor) -> None:
        """Add a tensor to the statistics."""
        raise NotImplementedError

    def range(self) -> tuple[Tensor, Tensor]:
        """Return the lowest and the highest value to represent, for each block. Low is above high if none was seen."""
        raise NotImplementedError

    def merge(self, other: "Observer") -> None:
        """Take in what another observer of the same kind has seen."""
        raise QuantizationError(
            f"{type(self).__name__} cannot combine the statistics of several processes. Implement its `merge` and "
            "`reset`, or calibrate on one process."
        )

    def reset(self) -> None:
        """Forget all that was seen."""
        self.calls = torch.zeros_like(self.calls)

    @contextmanager
    def calibrating(self) -> Iterator["Observer"]:
        """Yield the observer that gathers this one's statistics while `calibrate` runs."""
        yield self

    def has_data(self) -> bool:
        if not self.calls:
            return False
        low, high = self.range()
        return bool((low <= high).any())

    def qparams(self) -> QParams:
        format, block, symmetric, _ = self.encoding
        is_grouped = blocks.group_size(block) > 0
        return affine.choose_qparams(*self.range(), format, symmetric=symmetric, short_scale=is_grouped)

    def calculate_qparams(self) -> tuple[Tensor, Tensor]:
        """Return the scales and the zero points, each as a vector."""
        scale, zero_point = self.qparams()
        return scale.flatten(), zero_point.flatten()

    def extra_repr(self) -> str:
        return str(self.encoding)


def is_ordinary(x: Tensor) -> Tensor:
    """Say which values are finite, and no mask constants. Huge values of many sizes are data."""
    ordinary = x.abs() <= largest_ordinary(x.dtype)
    if torch.compiler.is_compiling() or ordinary.all():  # compiled code cannot branch on values
        return ordinary
    sizes = torch.bincount(x[~ordinary].bfloat16().view(torch.int16).int() & 0x7FFF).count_nonzero()
    return x.isfinite() if sizes > _MOST_MASK_VALUES else ordinary


def largest_ordinary(dtype: torch.dtype) -> float:
    """Return the magnitude up to which no value is a mask constant."""
    return min(MASK_MAGNITUDE, torch.finfo(dtype).max) * 0.995


def _adopt_buffer_shapes(observer: nn.Module, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """Statistics get their shape from the first batch, so a fresh observer has to take it from the state."""
    for name, buffer in list(observer.named_buffers()):
        if (saved := state.get(prefix + name)) is not None and saved.shape != buffer.shape:
            parent, _dot, leaf = name.rpartition(".")
            setattr(observer.get_submodule(parent), leaf, torch.empty_like(saved))
