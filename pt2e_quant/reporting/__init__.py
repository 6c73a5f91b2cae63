"""What was quantized, what was not and why, and what it costs in accuracy."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn

from pt2e_quant.base.errors import QuantizationError
from pt2e_quant.flow.batches import Batch
from pt2e_quant.graph.modules import Program
from pt2e_quant.reporting import eager, graph, language, parts
from pt2e_quant.reporting.result import Report

__all__ = ["Report", "report"]


def report(model: Program, reference: Program | None = None, batches: Iterable[Batch] | None = None) -> Report:
    """Describe each layer of a converted or lowered model, of a model that holds such, or of one with QTensor weights.

    Given the float model and batches, measure its error too. A transformers decoder also gets its perplexity, KL
    divergence and top-token agreement.
    """
    if (reference is None) != (batches is None):
        raise QuantizationError("Measuring errors needs both the float model and batches. Pass both, or neither.")
    if batches is None or not language.is_decoder(reference) or hasattr(model, "graphs_to_report"):
        return _describe(model, reference, batches)
    batches = list(batches) if isinstance(batches, Iterator) else batches
    described = _describe(model, reference, batches)
    if not (isinstance(model, nn.Module) and isinstance(reference, nn.Module)):
        return described
    as_calls: Any = getattr(model, "calls_to_report", iter)  # it may take texts
    return language.scored(described, model, reference, as_calls(batches))


def _describe(model: Program, reference: Program | None, batches: Iterable[Batch] | None) -> Report:
    if parts.holds_graphs(model):
        assert isinstance(model, nn.Module)
        return parts.describe(model, reference, batches)
    if eager.has_quantized_weights(model):
        assert isinstance(model, nn.Module)
        return Report(*eager.describe(model, reference, batches))
    return graph.describe(model, reference, batches)
