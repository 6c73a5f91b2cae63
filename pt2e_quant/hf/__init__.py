"""Quantizes a transformers model in one call, through the same steps as any other model."""

from pt2e_quant.flow.tracing import require

require("transformers", "hf")

from pt2e_quant.hf.allocation import allocate_bits  # noqa: E402
from pt2e_quant.hf.api import quantize  # noqa: E402
from pt2e_quant.hf.storage import load  # noqa: E402

__all__ = ["allocate_bits", "load", "quantize"]
