"""Reads, calibrates and quantizes a model's pieces one after another, so that only one is in float at a time."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Node

from pt2e_quant.blockwise import joining, memory, repeats
from pt2e_quant.blockwise.cutting import Piece, Pieces
from pt2e_quant.blockwise.settings import Settings
from pt2e_quant.flow.batches import progress
from pt2e_quant.flow.normalize import IS_NORMAL, inlined, normalize
from pt2e_quant.graph.nodes import attribute


def quantize(
    pieces: Pieces, model: nn.Module, batches: Iterable[Sequence[Tensor]] | None, settings: Settings
) -> GraphModule:
    """Return one graph. The pieces were cut from a copy of the model, whose weights are read as they are needed."""
    shell = pieces.shell

    def read(piece: Piece) -> GraphModule:
        return _with_weights(piece, model, settings.dtype, settings.device)

    if batches is None:
        # The shell has the largest matrices, so it goes while nothing else takes memory.
        shell, *blocks = (
            piece._replace(graph=settings.quantize(read(piece), None))
            for piece in progress([shell, *pieces.blocks], "Quantizing", "block")
        )
        return joining.joined(Pieces(shell, blocks, pieces.input_count))
    shell, blocks = shell._replace(graph=inlined(read(shell))), []
    flows = [joining.Flow(shell, batch, _run) for batch in batches]
    for index, piece in enumerate(progress(pieces.blocks, "Quantizing", "block")):
        # Each block sees what the quantized ones before it give, and so can make up for their errors.
        inputs = [flow.values(piece.inputs) for flow in flows]
        blocks.append(piece._replace(graph=settings.quantize(read(piece), inputs)))
        needed = {number for later in (shell, *pieces.blocks[index + 1 :]) for number in later.inputs}
        for flow, given in zip(flows, inputs, strict=True):
            with torch.no_grad():
                flow.known.update(zip(piece.outputs, blocks[-1].graph(*given), strict=True))
            flow.known = {number: tensor for number, tensor in flow.known.items() if number in needed}
    shell = shell._replace(graph=settings.quantize(shell.graph, [flow.values(shell.inputs) for flow in flows]))
    return joining.joined(Pieces(shell, blocks, pieces.input_count))


def in_float(pieces: Pieces, model: nn.Module, dtype: torch.dtype, device: torch.device) -> GraphModule:
    """Return the float graph whose nodes the layers of the quantized one name as their origins."""
    shell, *blocks = (
        piece._replace(graph=normalize(_with_weights(piece, model, dtype, device)))
        for piece in (pieces.shell, *pieces.blocks)
    )
    model = joining.joined(Pieces(shell, blocks, pieces.input_count))
    model.meta[IS_NORMAL] = True
    return model


def _with_weights(piece: Piece, model: nn.Module, dtype: torch.dtype | None, device: torch.device) -> GraphModule:
    weights, done = dict(model.named_parameters(remove_duplicate=False)), dict[Tensor, Tensor]()

    def weight_named(path: str) -> Tensor | None:
        if (weight := weights.get(path)) is None:
            return None
        if weight not in done:
            done[weight] = memory.read(weight, dtype, device, once=True)
        return done[weight]

    return repeats.with_weights(piece.graph, weight_named)


@torch.no_grad()
def _run(node: Node, args: Any, kwargs: Any) -> Any:
    return attribute(node) if node.op == "get_attr" else node.target(*args, **kwargs)  # type: ignore[operator]
