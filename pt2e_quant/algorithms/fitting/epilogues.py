"""What a graph does to a layer's output before the next layer sees it."""

from typing import NamedTuple

from torch.fx import Node

from pt2e_quant import patterns
from pt2e_quant.flow.simulation import is_constant, observer_at
from pt2e_quant.graph import ops
from pt2e_quant.graph.nodes import operand, same_shape, sole_user


class Epilogue(NamedTuple):
    residual: Node | None = None  # added to the output. The layer can make up for the error in that too.
    bounds: tuple[float, float] | None = None  # of the ReLU, or other clamp, that follows


def epilogue_of(layer: Node) -> Epilogue:
    """A residual counts only if it has been computed by the time that the layer runs."""
    (output, user), residual = _past_observers(layer), None
    if user is not None and patterns.ADD.matches(user):
        residual = operand(user, int(user.args[0] is output))
        while observer_at(residual) and residual > layer:
            residual = operand(residual)
        if not (residual < layer and same_shape(residual, layer)) or is_constant(residual):
            return Epilogue()
        _, user = _past_observers(user)
    return Epilogue(residual, None if user is None else ops.clamp_bounds(user))


def _past_observers(node: Node) -> tuple[Node, Node | None]:
    """Return the last observer of a node's result, or the node, and the only op that reads that."""
    while (user := sole_user(node)) is not None and observer_at(user):
        node = user
    return node, user
