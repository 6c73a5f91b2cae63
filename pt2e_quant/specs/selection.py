"""Which config applies to which node."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from difflib import get_close_matches
from fnmatch import fnmatchcase
from typing import Any

from torch import nn
from torch.fx import Node

from pt2e_quant.base.errors import QuantizationError
from pt2e_quant.graph.nodes import module_stack, op_of
from pt2e_quant.specs.presets import QuantizationConfig

Choice = QuantizationConfig | None


@dataclass
class Selection:
    """From the most specific to the least: a module's name, a module's type, an operator, the whole model."""

    everywhere: Choice
    by_name: dict[str, Choice] = field(default_factory=dict)
    by_type: dict[type, Choice] = field(default_factory=dict)
    by_operator: dict[Any, Choice] = field(default_factory=dict)
    sees_a_part: bool = False  # of a model at a time, in which nothing need match

    def config_for(self, node: Node) -> Choice:
        return next(self._choices(node), self.everywhere)

    def singles_out(self, node: Node) -> bool:
        """Say whether a node has its config from a selector, and not from the whole model."""
        return any(True for _ in self._choices(node))

    def require_matches(self, nodes: Iterable[Node]) -> None:
        """Refuse a selector that matches nothing, which is most likely misspelled."""
        calls = [node for node in nodes if node.op == "call_function"]
        paths = {path for node in calls for path in _paths(node)} if self.by_name else set()
        kinds = {kind for node in calls for _, kind in module_stack(node)} if self.by_type else set()
        self._require_among(paths, kinds)
        operators = {op_of(node) for node in calls}
        for operator in self.by_operator:
            if operator not in operators:
                raise _no_match("set_operator_type", str(operator), map(str, operators))

    def require_modules(self, model: nn.Module) -> None:
        """Do the same for names and types, without a graph."""
        modules = dict(model.named_modules(remove_duplicate=False))
        self._require_among(set(modules), {_class_name(type(module)) for module in modules.values()})

    def _require_among(self, paths: set[str], kinds: set[str]) -> None:
        for name in self.by_name:
            if not any(matching([name], path) for path in paths):
                raise _no_match("set_module_name", name, paths - {""})
        for kind in self.by_type:
            if not kinds & _class_names(kind).keys():
                raise _no_match("set_module_type", kind.__name__, {name.rpartition(".")[2] for name in kinds})

    def _choices(self, node: Node) -> Iterator[Choice]:
        for path in _paths(node) if self.by_name else ():
            yield from (self.by_name[name] for name in matching(self.by_name, path))
        for _, class_name in reversed(module_stack(node)) if self.by_type else ():
            found = {kind: _class_names(kind).get(class_name) for kind in self.by_type}
            distances = {kind: distance for kind, distance in found.items() if distance is not None}
            for kind in sorted(distances, key=distances.__getitem__):
                yield self.by_type[kind]
        if op_of(node) in self.by_operator:
            yield self.by_operator[op_of(node)]


def matching(globs: Iterable[str], name: str) -> list[str]:
    """Return the globs that match a name, in order of precedence: the name itself, and then the longest."""
    found = (glob for glob in globs if glob == name or fnmatchcase(name, glob))
    return sorted(found, key=lambda glob: (glob != name, -len(glob.replace("*", ""))))


def nearest(name: str, candidates: Iterable[str]) -> str:
    return f"The nearest are: {', '.join(get_close_matches(name, sorted(candidates), n=5, cutoff=0)) or 'none'}."


def _paths(node: Node) -> list[str]:
    """List the modules around a node, innermost first. That includes containers, which are never called."""
    stack = [path.split(".") for path, _ in module_stack(node)]
    return list(dict.fromkeys(".".join(parts[:n]) for parts in reversed(stack) for n in range(len(parts), 0, -1)))


def _class_names(kind: type) -> dict[str, int]:
    """Export keeps only the names of classes. Map those of a class and its subclasses to their distance from it."""
    children: list[type] = kind.__subclasses__()
    inherited = {name: distance + 1 for child in children for name, distance in _class_names(child).items()}
    return inherited | {_class_name(kind): 0}


def _class_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def _no_match(method: str, selector: str, candidates: Iterable[str]) -> QuantizationError:
    return QuantizationError(
        f"{method}({selector!r}) matches nothing in the exported model. {nearest(selector, candidates)}"
    )
