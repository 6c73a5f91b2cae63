"""What the rest of a language model says about each piece: its float inputs, and the gradients of its outputs.

The float model runs forward and then backward, a piece at a time.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from pt2e_quant.algorithms.statistics.data import Excerpts
from pt2e_quant.algorithms.statistics.store import Store
from pt2e_quant.blockwise import joining
from pt2e_quant.blockwise.cutting import Piece, Pieces
from pt2e_quant.flow.batches import progress
from pt2e_quant.flow.normalize import inlined
from pt2e_quant.flow.simulation import Simulation
from pt2e_quant.graph.nodes import attribute


class Surroundings:
    """The shell of `pieces` has its weights, and `read` gives a block its own."""

    def __init__(
        self, pieces: Pieces, read: Callable[[Piece], GraphModule], batches: Sequence[Sequence[Tensor]]
    ) -> None:
        self._pieces, self._read = pieces, read
        self._flows = [joining.Flow(pieces.shell, batch, run_node) for batch in batches]
        # Each tensor that a block gives, and its gradient, for each batch.
        self._values, self._gradients = Store(share=0.125), Store(share=0.125)
        self._places = {number: place for place, number in enumerate(n for each in pieces.blocks for n in each.outputs)}
        self._has_gradient: set[int] = set()
        for batch, flow in enumerate(self._flows):
            flow.known = _Known(flow.known, lambda number, batch=batch: self._values[self._key(number, batch)])  # type: ignore[misc]

    def measure(self) -> None:
        with torch.no_grad():
            for block in progress(self._pieces.blocks, "Running the float model", "block"):
                simulation = self._simulation(block)
                for batch in range(len(self._flows)):
                    for number, y in zip(block.outputs, simulation(self._inputs(block, batch)), strict=True):
                        self._values[self._key(number, batch)] = y
        # Some ops have no gradient, and then no piece before them gets one.
        with torch.inference_mode(False), torch.enable_grad(), suppress(RuntimeError):
            for piece in progress([self._pieces.shell, *self._pieces.blocks[::-1]], "Taking gradients", "block"):
                simulation = self._simulation(piece)
                for batch in range(len(self._flows)):
                    self._backward(piece, simulation, batch)

    def around(self, piece: Piece, inputs: Sequence[Sequence[Tensor]] | None = None) -> Excerpts:
        """Return a piece's batches, given those that the quantized pieces before it leave, if there are any."""
        batches = range(len(self._flows))
        float_inputs = [self._inputs(piece, batch) for batch in batches]
        gradients = [self._gradients_of(piece, batch) for batch in batches]
        known = [each if any(x is not None for x in each) else None for each in gradients]
        return Excerpts(inputs or float_inputs, float_inputs, known)

    def close(self) -> None:
        self._values.close()
        self._gradients.close()

    def _backward(self, piece: Piece, simulation: Simulation, batch: int) -> None:
        inputs = dict(zip(piece.inputs, self._inputs(piece, batch), strict=True))
        leaves = {
            n: x.detach().requires_grad_() for n, x in inputs.items() if n in self._places and x.is_floating_point()
        }
        outputs = simulation(list((inputs | leaves).values()))
        if piece is self._pieces.shell:
            seeds: Sequence[Tensor | None] = [sampled_gradient(outputs[0].detach(), batch)]
        else:
            seeds = self._gradients_of(piece, batch)
        pairs = [
            (y, seed.to(y)) for y, seed in zip(outputs, seeds, strict=False) if seed is not None and y.requires_grad
        ]
        if not (pairs and leaves):
            return
        ends, seeds = zip(*pairs, strict=True)
        found = torch.autograd.grad(ends, list(leaves.values()), seeds, allow_unused=True)
        for number, gradient in zip(leaves, found, strict=True):
            if gradient is not None:
                key = self._key(number, batch)
                gradient = gradient + self._gradients[key] if key in self._has_gradient else gradient
                self._gradients[key] = gradient.nan_to_num(0, 0, 0).bfloat16()
                self._has_gradient.add(key)

    def _simulation(self, piece: Piece) -> Simulation:
        return Simulation(piece.graph if piece is self._pieces.shell else inlined(self._read(piece)))

    def _inputs(self, piece: Piece, batch: int) -> Sequence[Tensor]:
        return self._flows[batch].values(piece.inputs)

    def _gradients_of(self, piece: Piece, batch: int) -> list[Tensor | None]:
        keys = (self._key(number, batch) if number in self._places else -1 for number in piece.outputs)
        return [self._gradients[key] if key in self._has_gradient else None for key in keys]

    def _key(self, number: int, batch: int) -> int:
        return self._places[number] * len(self._flows) + batch


class _Known(dict[int, Tensor]):
    """The model's inputs, and a way to fetch what a block gave."""

    def __init__(self, inputs: dict[int, Tensor], fetch: Callable[[int], Tensor]) -> None:
        super().__init__(inputs)
        self._fetch = fetch

    def __missing__(self, number: int) -> Tensor:
        return self._fetch(number)


def sampled_gradient(logits: Tensor, seed: int) -> Tensor:
    """Return the gradient of the loss on tokens that the model draws itself.

    Its second moment is the Hessian of the KL divergence from that model.
    """
    odds = logits.float().softmax(-1)
    drawn = draw(odds, torch.Generator().manual_seed(seed))
    return odds.scatter_add_(-1, drawn, odds.new_full(drawn.shape, -1))


def draw(odds: Tensor, generator: torch.Generator) -> Tensor:
    """Draw an index from each row. torch.multinomial takes a random number for each of a row's entries."""
    below = odds.cumsum(-1)
    places = torch.rand(*odds.shape[:-1], 1, generator=generator).to(odds.device) * below[..., -1:]
    return torch.searchsorted(below, places, right=True).clamp_(max=odds.shape[-1] - 1)


@torch.no_grad()
def run_node(node: Node, args: Any, kwargs: Any) -> Any:
    return attribute(node) if node.op == "get_attr" else node.target(*args, **kwargs)  # type: ignore[operator]
