"""What was quantized, what was not and why, and what it costs in accuracy."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from torch import nn

from pt2e_quant.batches import Batch
from pt2e_quant.errors import QuantizationError
from pt2e_quant.graph.modules import Program, opened
from pt2e_quant.graph.nodes import all_nodes, graphs
from pt2e_quant.prepare import observer_nodes
from pt2e_quant.records import LOWERED, Layer, describe_layer, describe_unlowered, is_layer
from pt2e_quant.reporting import table
from pt2e_quant.reporting.errors import measure_errors


@dataclass(frozen=True, repr=False)
class Report:
    """Prints as a table. Errors are signal-to-noise ratios in dB: higher is better, and 6 dB is one bit."""

    layers: tuple[Layer, ...]
    sqnr: float | None = None  # of the model's outputs

    @property
    def integer_share(self) -> float:
        """The share of multiply-adds whose factors are both integers."""
        total = sum(layer.multiply_adds for layer in self.layers)
        return sum(layer.multiply_adds for layer in self.layers if layer.in_integers) / max(total, 1)

    def __repr__(self) -> str:
        return table.render(self.layers, self.integer_share, self.sqnr)


def report(model: Program, reference: nn.Module | None = None, batches: Iterable[Batch] | None = None) -> Report:
    """Describe each layer of a converted or lowered model. Given the float model and batches, measure its error too."""
    if (reference is None) != (batches is None):
        raise QuantizationError("Measuring errors needs both the float model and batches. Pass both, or neither.")
    module = opened(model)
    if any(map(observer_nodes, graphs(module))):
        raise QuantizationError(
            "report takes a converted or lowered model, but this one has observers. Call convert_pt2e first."
        )
    describe = describe_unlowered if LOWERED in module.meta else describe_layer
    layers = [*module.meta.get(LOWERED, ()), *(describe(node) for node in all_nodes(module) if is_layer(node))]
    layers.sort(key=lambda layer: layer.position)
    if reference is None or batches is None:
        return Report(tuple(layers))
    own, accumulated, overall = measure_errors(module, reference, batches, {layer.origin for layer in layers})
    measured = (
        replace(each, own_sqnr=own.get(each.origin), accumulated_sqnr=accumulated.get(each.origin)) for each in layers
    )
    return Report(tuple(measured), overall)
