"""QuantizationConfig, and the presets."""

from dataclasses import dataclass, field
from difflib import get_close_matches

from pt2e_quant.errors import QuantizationError
from pt2e_quant.observers import HistogramObserver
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

_PER_CHANNEL = (1, -1)
_PER_TOKEN = (1, -1)
PRESETS = ("w8a8", "w8a8-dynamic", "w8a16")


def preset(name: str, *, group_size: int = 32, embedding_bits: int = 8) -> QuantizationConfig:
    """Return a named config. `group_size` applies to weights and embeddings of fewer than 8 bits."""
    if name not in PRESETS:
        near = "".join(f" Did you mean {match!r}?" for match in get_close_matches(str(name), PRESETS, 1))
        raise QuantizationError(f"There is no preset {name!r}.{near} The presets are: {', '.join(PRESETS)}.")
    if type(group_size) is not int or group_size < 1:
        raise QuantizationError(f"group_size must be a positive integer, such as 32, but is {group_size!r}.")
    if embedding_bits not in (4, 8):
        raise QuantizationError(f"embedding_bits must be 8 or 4, but is {embedding_bits!r}.")

    def weights(bits: int) -> QuantizationSpec:
        if bits == 8:
            return QuantizationSpec("int8", _PER_CHANNEL, symmetric=True, quant_min=-127)
        return QuantizationSpec(f"int{bits}", (1, group_size), symmetric=True)

    if name.endswith("-dynamic"):
        inputs, outputs = QuantizationSpec("int8", _PER_TOKEN, dynamic=True), None
    else:
        inputs = outputs = QuantizationSpec("int8", observer=HistogramObserver) if name == "w8a8" else QuantizationSpec("int16")
    return QuantizationConfig(inputs, outputs, weights(8), embedding=weights(embedding_bits), name=name)


def as_config(config: ConfigLike) -> QuantizationConfig | None:
    if isinstance(config, str):
        return preset(config)
    if config is None or isinstance(config, QuantizationConfig):
        return config
    raise QuantizationError(f"Expected a QuantizationConfig, a preset's name or None, but got a {type(config).__name__}.")
