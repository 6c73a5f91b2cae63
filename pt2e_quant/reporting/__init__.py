"""What was quantized, what was not and why, and what it costs in accuracy."""

from collections.abc import Iterable

from torch import nn

from pt2e_quant.base.errors import QuantizationError
from pt2e_quant.flow.batches import Batch
from pt2e_quant.graph.modules import Program
from pt2e_quant.reporting import eager, graph, parts
from pt2e_quant.reporting.result import Report

__all__ = ["Report", "report"]


def report(model: Program, reference: Program | None = None, batches: Iterable[Batch] | None = None) -> Report:
    """Describe each layer of a converted or lowered model, of a model that holds such, or of one with QTensor weights.

    Given the float model and batches, measure its error too.
    """
    if (reference is None) != (batches is None):
        raise QuantizationError("Measuring errors needs both the float model and batches. Pass both, or neither.")
    if parts.holds_graphs(model):
        assert isinstance(model, nn.Module)
        return parts.describe(model, reference, batches)
    if eager.has_quantized_weights(model):
        assert isinstance(model, nn.Module)
        return Report(*eager.describe(model, reference, batches))
    return graph.describe(model, reference, batches)
