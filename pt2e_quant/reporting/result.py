"""What `report` returns."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from pt2e_quant.base import files
from pt2e_quant.layers.records import Layer
from pt2e_quant.reporting import page, table
from pt2e_quant.reporting.histograms import Histogram


@dataclass(frozen=True, repr=False)
class Report:
    """Prints as a table. Errors are signal-to-noise ratios in dB: higher is better, and 6 dB is one bit."""

    layers: tuple[Layer, ...]
    sqnr: float | None = None  # of the model's outputs
    _seconds: Mapping[str, float] = field(default_factory=dict, compare=False)
    _inputs: Mapping[str | None, Histogram | None] = field(default_factory=dict, compare=False)
    # Those of a language model, over each token that follows another.
    perplexity: float | None = None
    float_perplexity: float | None = None
    kl_divergence: float | None = None  # from the float model's predictions, in nats
    top_token_agreement: float | None = None  # the share of tokens where both models find the same one likeliest

    @property
    def integer_share(self) -> float:
        """The share of multiply-adds whose factors are both integers."""
        total = sum(layer.multiply_adds for layer in self.layers)
        return sum(layer.multiply_adds for layer in self.layers if layer.in_integers) / max(total, 1)

    def to_html(self, path: files.PathLike) -> None:
        """Write one self-contained page: errors, histograms, time and size by layer, and what to try."""
        with files.writing(path) as temporary:
            text = page.render(self.layers, table.summary(self), self._seconds, self._inputs)
            temporary.write_text(text, encoding="utf-8", errors="xmlcharrefreplace")

    def __repr__(self) -> str:
        return table.render(self)
