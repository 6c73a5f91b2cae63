"""Mixed widths for a language model, measured a block at a time."""

import os
from collections.abc import Iterable
from contextlib import closing
from functools import partial
from typing import Any

from torch import nn

from pt2e_quant import api
from pt2e_quant.base.errors import QuantizationError
from pt2e_quant.base.files import PathLike
from pt2e_quant.base.ranks import this_rank_only
from pt2e_quant.blockwise import in_turn
from pt2e_quant.blockwise.settings import Settings
from pt2e_quant.blockwise.surroundings import Surroundings, sampled_gradient
from pt2e_quant.flow.batches import progress
from pt2e_quant.flow.lower import Backend
from pt2e_quant.flow.normalize import inlined
from pt2e_quant.hf import calibration as data
from pt2e_quant.hf import loading, own_text, tracing
from pt2e_quant.hf.api import device_of, is_name, own_texts
from pt2e_quant.quantizers.recipe import Recipe
from pt2e_quant.reporting.language import is_decoder
from pt2e_quant.tuning.allocation import Budget
from pt2e_quant.tuning.widths import Costs, costs_of


@this_rank_only()
def allocate_bits(
    model: nn.Module | PathLike,
    *,
    bits: float,
    config: str = "w4a8-dynamic",
    calibration: Iterable[Any] | None = None,
    backend: str | Backend = api.DEFAULT_BACKEND,
) -> Recipe:
    """Return a recipe for `quantize`, in which a decoder's matrices have a mean of at most `bits`.

    Each gets the width that removes most KL divergence for its bytes. Without `calibration`, the model writes its own.
    """
    settings = Settings.of(backend, config, None, False, None if is_name(model) else device_of(model))
    budget = Budget(bits, config, settings.backend)
    given: Any = loading.float_model(os.fspath(model)) if is_name(model) else model  # type: ignore[arg-type]
    if not is_decoder(given):
        raise QuantizationError("hf.allocate_bits takes a decoder. Other models go through pt2e_quant.allocate_bits.")
    traced = tracing.trace(given, settings.dtype, settings.device)
    if calibration is None:
        texts = own_texts(given, traced, settings, own_text.enough_tokens(given))
    else:
        texts = list(data.texts_in(data.keywords(calibration, given, traced.interface.limit), traced.interface.limit))
    batches = [traced.interface.inputs(each.to(settings.device)) for each in texts]
    read = partial(in_turn.with_weights, model=given, dtype=settings.dtype, device=settings.device)
    shell = traced.pieces.shell._replace(graph=inlined(read(traced.pieces.shell)))
    costs: list[Costs] = []
    with closing(Surroundings(traced.pieces._replace(shell=shell), read, batches)) as surroundings:
        surroundings.measure()
        for block in progress(traced.pieces.blocks, "Trying widths", "block"):
            prepared = api.prepare_pt2e(read(block), settings.quantizer)
            costs += costs_of(prepared, surroundings.around(block), budget.specs)
        prepared = api.prepare_pt2e(shell.graph, settings.quantizer)
        costs += costs_of(prepared, surroundings.around(shell), budget.specs, sampled_gradient)
    return budget.spent_on(costs)
