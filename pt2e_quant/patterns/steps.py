"""The pattern matcher: an op, and the chain of ops after it that can be fused into it."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

from torch.fx import Node

from pt2e_quant.graph.nodes import op_of, sole_user, write_between


@dataclass(frozen=True)
class Step:
    """One link of a pattern: any of `ops`, where `accepts(node)` agrees."""

    ops: Collection[Any]
    accepts: Callable[[Node], bool] = lambda node: True

    def matches(self, node: Node) -> bool:
        return (op_of(node) in self.ops or node.target in self.ops) and self.accepts(node)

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
