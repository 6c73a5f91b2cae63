"""Steps, which match one node each, and the chains that they match before and after a node."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

from torch.fx import Node

from pt2e_quant.graph.nodes import op_of, operand, sole_user, write_between
from pt2e_quant.patterns.terms import Call


@dataclass(frozen=True)
class Step:
    """One link of a pattern: any of `ops`, where `accepts(node)` agrees."""

    ops: Collection[Any]
    accepts: Callable[[Node], bool] = lambda node: True

    def matches(self, node: Node) -> bool:
        return (op_of(node) in self.ops or node.target in self.ops) and self.accepts(node)

    def __call__(self, *args: Any) -> Any:
        """In a subgraph's code, match any of these ops. Only the first arguments, which are given, have to fit."""
        return Call(self.ops, args, {}, self.matches)

    def __or__(self, other: "Step") -> "Step":
        return Step(frozenset({*self.ops, *other.ops}), lambda node: self.matches(node) or other.matches(node))

    def where(self, condition: Callable[[Node], bool]) -> "Step":
        return Step(self.ops, lambda node: self.accepts(node) and condition(node))


def follow(root: Node, steps: Sequence[Step]) -> list[Node]:
    """Return `root` and what follows it. Each step is optional, and taken only by the sole user of the node before.

    A fused op reads its inputs where the chain ends, so a chain stops short of any write.
    """
    chain = [root]
    for step in steps:
        user = sole_user(chain[-1])
        if user is not None and user.op == "call_function" and step.matches(user) and not write_between(root, user):
            chain.append(user)
    return chain


def look_through(last: Any, step: Step) -> list[Any]:
    """Return `last`, its first operand, that one's, and so on, up to the first that `step` does not match."""
    chain = [last]
    while isinstance(chain[-1], Node) and step.matches(chain[-1]):
        chain.append(operand(chain[-1]))
    return chain
