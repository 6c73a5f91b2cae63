"""The base class of quantizers."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import nn
from torch.fx import GraphModule, Node

from pt2e_quant.base.errors import QuantizationError
from pt2e_quant.graph.nodes import all_nodes
from pt2e_quant.layers import Reason, leave_in_float
from pt2e_quant.patterns import Match
from pt2e_quant.specs import Site
from pt2e_quant.specs.presets import PRESETS, ConfigLike, QuantizationConfig, as_config, preset
from pt2e_quant.specs.selection import Selection

Self = TypeVar("Self", bound="Quantizer")


class Quantizer:
    """Says which tensors of a normalized graph a backend wants quantized, and how.

    A subclass implements `annotate`. Users narrow it with the `set_` methods, each of which takes a config, a
    preset's name, or None for float. The most specific wins: a name, then a type, then an operator.
    """

    _keeps: frozenset[Any] = frozenset()  # ops that normalizing is to leave as they are written

    def __init__(self, config: ConfigLike = "w8a8") -> None:
        self.set_global(config)

    def __str__(self) -> str:
        return type(self).__name__

    def annotate(self, model: GraphModule) -> Any:
        """Annotate the model's nodes in place. It is called for each branch of control flow too."""
        raise NotImplementedError(f"{type(self).__name__} must implement annotate(model).")

    def transform_for_annotation(self, model: GraphModule) -> GraphModule:
        """Rewrite the graph before it is annotated."""
        return model

    def validate(self, model: GraphModule) -> None:
        """Raise if the annotated model is not what the backend can run."""

    def adjust_observers(self, model: GraphModule, names: dict[Site, str]) -> None:
        """Change or replace observers before they are inserted. `names` maps each site to a submodule of the model."""

    def supports(self, config: QuantizationConfig) -> bool:
        """Say whether the backend can run a config."""
        return True

    def set_global(self: Self, config: ConfigLike) -> Self:
        self.selection.everywhere = self._accept(config)
        return self

    def set_module_name(self: Self, name: str, config: ConfigLike) -> Self:
        """Set the config of a module and all within it. `name` is as in `named_modules()`, or a glob."""
        if not isinstance(name, str):
            raise QuantizationError(f"set_module_name takes a name such as 'layer1.0', but got {name!r}.")
        self.selection.by_name[name] = self._accept(config)
        return self

    def set_module_type(self: Self, kind: type[nn.Module], config: ConfigLike) -> Self:
        if not (isinstance(kind, type) and issubclass(kind, nn.Module)):
            raise QuantizationError(f"set_module_type takes a class such as torch.nn.Linear, but got {kind!r}.")
        self.selection.by_type[kind] = self._accept(config)
        return self

    def set_operator_type(self: Self, operator: Any, config: ConfigLike) -> Self:
        """Set the config of an op of the normalized graph, such as `torch.ops.aten.linear`."""
        name = getattr(operator, "__name__", None)
        if name is None:
            raise QuantizationError(
                f"set_operator_type takes an op such as torch.ops.aten.linear, but got {operator!r}."
            )
        if not hasattr(operator, "overloads"):  # an overload, or a function such as F.linear
            operator = getattr(operator, "overloadpacket", None) or getattr(torch.ops.aten, name, operator)
        self.selection.by_operator[operator] = self._accept(config)
        return self

    def config_for(self, where: Match | Node) -> QuantizationConfig | None:
        """Return the config that the user chose for a node, or for a match's first node."""
        node = where.node if isinstance(where, Match) else where
        config = self.selection.config_for(node)
        if config is None:
            leave_in_float(node, Reason.EXCLUDED)
        return config

    def decline(self, match: Match, why: str) -> None:
        """Record why the backend leaves a match in float, for the report."""
        leave_in_float(match.node, Reason.UNSUPPORTED, why)

    def check_selectors(self, model: GraphModule) -> None:
        if not self.selection.sees_a_part:
            self.selection.require_matches(all_nodes(model))

    @cached_property
    def selection(self) -> Selection:
        return Selection(preset("w8a8"))  # made on first use, so that a subclass need not call __init__

    def _accept(self, config: ConfigLike) -> QuantizationConfig | None:
        chosen = as_config(config)
        if chosen is not None and not self.supports(chosen):
            runnable = [name for name in PRESETS if self.supports(preset(name))]
            raise QuantizationError(f"{self} cannot run {chosen}. Use one of: {', '.join(runnable)}.")
        return chosen


class ComposableQuantizer(Quantizer):
    """Runs several quantizers in order. A node belongs to the first that annotates it.

    A selector set here with None keeps its nodes in float. Set configs on the parts.
    """

    def __init__(self, quantizers: Sequence[Any]) -> None:
        self.quantizers = list(quantizers)

    def _accept(self, config: ConfigLike) -> None:
        if config is not None:
            raise QuantizationError("A ComposableQuantizer takes only None. Set configs on the quantizers in it.")
