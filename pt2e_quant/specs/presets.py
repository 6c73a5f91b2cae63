"""QuantizationConfig, and the presets."""

from dataclasses import dataclass, field
from difflib import get_close_matches

from pt2e_quant.base.errors import QuantizationError
from pt2e_quant.numerics import blocks
from pt2e_quant.observers import HistogramObserver
from pt2e_quant.observers.weights import LeastErrorObserver, MeanMagnitudeObserver, SignObserver
from pt2e_quant.specs import QuantizationSpec


@dataclass(frozen=True)
class QuantizationConfig:
    """How a layer is quantized. None leaves that tensor in float."""

    input_activation: QuantizationSpec | None = None
    output_activation: QuantizationSpec | None = None
    weight: QuantizationSpec | None = None
    bias: QuantizationSpec | None = None
    embedding: QuantizationSpec | None = None
    name: str | None = field(default=None, compare=False)

    @property
    def is_static(self) -> bool:
        """Whether activations are quantized with scales from calibration."""
        return self.input_activation is not None and not self.input_activation.dynamic

    def __str__(self) -> str:
        weights, inputs = (spec.encoding if spec else "float" for spec in (self.weight, self.input_activation))
        return repr(self.name) if self.name else f"a config with {weights} weights and {inputs} activations"


ConfigLike = QuantizationConfig | str | None

FLOAT = "float"  # the same as None
_PER_CHANNEL = (1, -1)
_PER_TOKEN = (1, -1)
INT8_WEIGHTS = QuantizationSpec("int8", _PER_CHANNEL, symmetric=True, quant_min=-127)
TERNARY_WEIGHTS = QuantizationSpec("int2", symmetric=True, quant_min=-1, observer=MeanMagnitudeObserver)
TOKEN_INPUTS = QuantizationSpec("int8", _PER_TOKEN, dynamic=True)
GROUPED_INPUTS = QuantizationSpec("int8", (1, 32), symmetric=True, dynamic=True, quant_min=-127)
_TABLES = {"lut4a8-dynamic": "lut4", "nf4": "nf4"}
_BLOCK_SCALED = ("mxfp4", "nvfp4")
PRESETS = (
    "w8a8",
    "w8a16",
    *(f"w{bits}a8-dynamic" for bits in (8, 6, 5, 4, 3, 2, 1.58)),
    *(f"w{bits}" for bits in range(8, 0, -1)),
    "fp8",
    "fp6",
    *_BLOCK_SCALED,
    *_TABLES,
)


def preset(name: str, *, group_size: int = 32, embedding_bits: int = 8) -> QuantizationConfig:
    """Return a named config. `group_size` applies to weights and embeddings of fewer than 8 bits.

    The specifications of mxfp4 and nvfp4 fix their groups.
    """
    if name not in PRESETS:
        near = "".join(f" Did you mean {match!r}?" for match in get_close_matches(str(name), PRESETS, 1))
        raise QuantizationError(f"There is no preset {name!r}.{near} The presets are: {', '.join(PRESETS)}.")
    if type(group_size) is not int or group_size < 1:
        raise QuantizationError(f"group_size must be a positive integer, such as 32, but is {group_size!r}.")
    if embedding_bits not in (4, 8):
        raise QuantizationError(f"embedding_bits must be 8 or 4, but is {embedding_bits!r}.")

    if name in _BLOCK_SCALED:
        weights = QuantizationSpec(name, symmetric=True)
        if group_size not in (32, weights.format.group_size):
            raise QuantizationError(f"{name} has groups of {weights.format.group_size}. Leave group_size out.")
        return QuantizationConfig(weight=weights, embedding=_integer_weights(embedding_bits, 32), name=name)

    inputs: QuantizationSpec | None = None
    if name == "fp8":
        inputs = QuantizationSpec("fp8_e4m3", _PER_TOKEN, dynamic=True, symmetric=True)
    elif name.endswith("-dynamic"):
        inputs = GROUPED_INPUTS if name in _TABLES else TOKEN_INPUTS
    elif "a" in name:
        inputs = QuantizationSpec("int8", observer=HistogramObserver) if name == "w8a8" else QuantizationSpec("int16")
    if name.startswith("fp"):
        format, block = ("fp8_e4m3", _PER_CHANNEL) if name == "fp8" else ("fp6_e3m2", (1, group_size))
        weights = QuantizationSpec(format, block, symmetric=True)
    elif name in _TABLES:
        weights = QuantizationSpec(_TABLES[name], (1, group_size), symmetric=True, observer=LeastErrorObserver)
    elif name.startswith("w1.58"):
        weights = TERNARY_WEIGHTS
    else:
        weights = _integer_weights(int(name[1]), group_size)
    outputs = inputs if inputs and not inputs.dynamic else None
    embedding = _integer_weights(embedding_bits, group_size)
    return QuantizationConfig(inputs, outputs, weights, embedding=embedding, name=name)


def _integer_weights(bits: int, group_size: int) -> QuantizationSpec:
    if bits == 8:
        return INT8_WEIGHTS
    if bits == 1:
        return QuantizationSpec("uint1", (1, group_size), observer=SignObserver)
    return QuantizationSpec(f"int{bits}", (1, group_size), symmetric=True, observer=LeastErrorObserver)


def for_convolutions(weights: QuantizationSpec) -> QuantizationSpec:
    """Only matrices have groups, or ternary weights. A convolution keeps int8 in their place."""
    return INT8_WEIGHTS if blocks.group_size(weights.block) or weights == TERNARY_WEIGHTS else weights


def as_config(config: ConfigLike) -> QuantizationConfig | None:
    if isinstance(config, str):
        return None if config == FLOAT else preset(config)
    if config is None or isinstance(config, QuantizationConfig):
        return config
    raise QuantizationError(
        f"Expected a QuantizationConfig, a preset's name or None, but got a {type(config).__name__}."
    )
