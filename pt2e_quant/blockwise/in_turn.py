"""Reads, calibrates and quantizes a model's pieces one after another, so that only one is in float at a time."""

from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.fx import GraphModule

from pt2e_quant.algorithms.runs.recovery import sight_for
from pt2e_quant.algorithms.statistics.data import Sight
from pt2e_quant.blockwise import joining, memory, repeats
from pt2e_quant.blockwise.cutting import Piece, Pieces
from pt2e_quant.blockwise.settings import Settings
from pt2e_quant.blockwise.surroundings import Surroundings, run_node
from pt2e_quant.flow.batches import progress
from pt2e_quant.flow.normalize import IS_NORMAL, inlined, normalize


def quantize(
    pieces: Pieces, model: nn.Module, batches: Iterable[Sequence[Tensor]] | None, settings: Settings
) -> GraphModule:
    """Return one graph. The pieces were cut from a copy of the model, whose weights are read as they are needed."""
    shell, settings = pieces.shell, replace(settings, joins_pieces=True)

    def read(piece: Piece) -> GraphModule:
        return with_weights(piece, model, settings.dtype, settings.device)

    if batches is None:
        # The shell has the largest matrices, so it goes while nothing else takes memory.
        shell, *blocks = (
            piece._replace(graph=settings.quantize(read(piece), None))
            for piece in progress([shell, *pieces.blocks], "Quantizing", "block")
        )
        return joining.joined(Pieces(shell, blocks, pieces.input_count))
    pieces, batches = pieces._replace(shell=shell._replace(graph=inlined(read(shell)))), list(batches)
    with closing(Surroundings(pieces, read, batches)) as surroundings:
        if looks_around := sight_for(settings.algorithms) >= Sight.GRADIENTS:
            surroundings.measure()
        flows = [joining.Flow(pieces.shell, batch, run_node) for batch in batches]

        def quantized(piece: Piece, graph: GraphModule) -> Piece:
            # Each block sees what the quantized ones before it give, and so can make up for their errors.
            inputs = [flow.values(piece.inputs) for flow in flows]
            return piece._replace(
                graph=settings.quantize(graph, surroundings.around(piece, inputs) if looks_around else inputs)
            )

        blocks = []
        for index, piece in enumerate(progress(pieces.blocks, "Quantizing", "block")):
            blocks.append(quantized(piece, read(piece)))
            needed = {number for later in (shell, *pieces.blocks[index + 1 :]) for number in later.inputs}
            for flow in flows:
                with torch.no_grad():
                    flow.known.update(zip(piece.outputs, blocks[-1].graph(*flow.values(piece.inputs)), strict=True))
                flow.known = {number: tensor for number, tensor in flow.known.items() if number in needed}
        return joining.joined(Pieces(quantized(pieces.shell, pieces.shell.graph), blocks, pieces.input_count))


def in_float(pieces: Pieces, model: nn.Module, dtype: torch.dtype, device: torch.device) -> GraphModule:
    """Return the float graph whose nodes the layers of the quantized one name as their origins."""
    shell, *blocks = (
        piece._replace(graph=normalize(with_weights(piece, model, dtype, device)))
        for piece in (pieces.shell, *pieces.blocks)
    )
    model = joining.joined(Pieces(shell, blocks, pieces.input_count))
    model.meta[IS_NORMAL] = True
    return model


def with_weights(piece: Piece, model: nn.Module, dtype: torch.dtype | None, device: torch.device) -> GraphModule:
    weights, done = dict(model.named_parameters(remove_duplicate=False)), dict[Tensor, Tensor]()

    def weight_named(path: str) -> Tensor | None:
        if (weight := weights.get(path)) is None:
            return None
        if weight not in done:
            done[weight] = memory.read(weight, dtype, device, once=True)
        return done[weight]

    return repeats.with_weights(piece.graph, weight_named)
