"""The number formats that values are quantized to."""

from dataclasses import dataclass, replace

import torch

from pt2e_quant.base.errors import QuantizationError

# fmt: off
_TABLES = {
    # Spaced for bell-shaped weights whose largest magnitude lands on -32. Six bits keep the products within 16.
    "lut4": (-32, -26, -21, -16, -12, -9, -6, -3, 0, 3, 6, 9, 13, 17, 22, 28),
    # QLoRA's NormalFloat: quantiles of the normal distribution.
    "nf4": (
        -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635,
        -0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725,
        0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
    ),
}
# fmt: on


@dataclass(frozen=True)
class Format:
    """A set of representable values: integers from `min` to `max`, a small floating-point type, or a table."""

    name: str
    bits: int
    min: float
    max: float
    dtype: torch.dtype  # holds one code when codes are not packed
    mantissa_bits: int | None = None  # None for integers and tables
    # A block-scaled format also says how many values share a scale, and what that is: "e8m0" or "e4m3".
    group_size: int = 0
    scale_format: str | None = None

    @property
    def is_integer(self) -> bool:
        return self.mantissa_bits is None and not self.table

    @property
    def has_integer_values(self) -> bool:
        return self.mantissa_bits is None and all(isinstance(value, int) for value in self.table)

    @property
    def table(self) -> tuple[float, ...]:
        """The ascending values that the codes index, if they do. The scales of such a format may be negative."""
        return _TABLES.get(self.name, ())

    @property
    def lowest_code(self) -> int:
        """The lowest integer that the bits can hold, whatever the range. For any other format it is 0."""
        return int(FORMATS[self.name].min) if self.is_integer else 0

    @property
    def elements(self) -> "Format":
        """The format with the same values, and any scales."""
        return _E2M1 if self.scale_format else self

    def with_range(self, low: float | None, high: float | None) -> "Format":
        """Restrict the range. An integer format takes the fewest bits that hold the new one."""
        low, high = self.min if low is None else low, self.max if high is None else high
        if (low, high) == (self.min, self.max):
            return self
        if not (self.is_integer and self.min <= low < high <= self.max):
            raise QuantizationError(f"{self.name} cannot be restricted to [{low}, {high}]. Choose a wider format.")
        alike = (f for f in FORMATS.values() if f.is_integer and f.dtype == self.dtype)
        fitting = (f for f in alike if f.min <= low < high <= f.max)
        return replace(min(fitting, key=lambda f: f.bits), min=int(low), max=int(high))

    def __str__(self) -> str:
        full = FORMATS[self.name]
        return self.name if self == full else f"{self.name}[{self.min}..{self.max}]"


def _signed(bits: int, dtype: torch.dtype) -> Format:
    return Format(f"int{bits}", bits, -(2 ** (bits - 1)), 2 ** (bits - 1) - 1, dtype)


def _unsigned(bits: int, dtype: torch.dtype) -> Format:
    return Format(f"uint{bits}", bits, 0, 2**bits - 1, dtype)


def _floating(exponent: int, mantissa: int, largest: float, dtype: torch.dtype = torch.uint8) -> Format:
    bits = 1 + exponent + mantissa
    return Format(f"fp{bits}_e{exponent}m{mantissa}", bits, -largest, largest, dtype, mantissa)


_E2M1 = _floating(2, 1, 6.0)
FORMATS = {
    format.name: format
    for format in (
        *(_signed(bits, torch.int8) for bits in range(1, 9)),
        *(_unsigned(bits, torch.uint8) for bits in range(1, 9)),
        _signed(16, torch.int16),
        _unsigned(16, torch.uint16),
        _signed(32, torch.int32),
        _floating(4, 3, 448.0, torch.float8_e4m3fn),
        _floating(5, 2, 57344.0, torch.float8_e5m2),
        # torch has no dtype for these three, so their codes are bit patterns: sign, exponent, mantissa.
        _floating(3, 2, 28.0),
        _floating(2, 3, 7.5),
        _E2M1,
        replace(_E2M1, name="mxfp4", group_size=32, scale_format="e8m0"),
        replace(_E2M1, name="nvfp4", group_size=16, scale_format="e4m3"),
        *(Format(name, 4, table[0], table[-1], torch.uint8) for name, table in _TABLES.items()),
    )
}
_TORCH_NAMES = {"float8_e4m3fn": "fp8_e4m3", "float8_e5m2": "fp8_e5m2"}


def as_format(format: Format | str | torch.dtype) -> Format:
    """Look a format up by its name or by its torch dtype."""
    if isinstance(format, Format):
        return format
    name = str(format).removeprefix("torch.")
    name = _TORCH_NAMES.get(name, name)
    if name not in FORMATS:
        raise QuantizationError(f"There is no format {format!r}. Use one of: {', '.join(FORMATS)}.")
    return FORMATS[name]
