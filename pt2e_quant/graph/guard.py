"""Checks a model's inputs against what it was exported for. Its graph may be wrong for anything else."""

import inspect
import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Node

from pt2e_quant.base.errors import QuantizationError
from pt2e_quant.base.torch_internals import (
    TORCH_GUARD,
    call_signature,
    keep_call,
    least_size,
    pytree,
    recurrent_layers_of_any_length,
    size_range,
)
from pt2e_quant.graph import devices, relations
from pt2e_quant.graph.nodes import is_tensor, value

GUARD = "input_guard"


@dataclass(frozen=True)
class DynamicSize:
    symbol: str
    example: int
    low: int
    high: int | None

    def __repr__(self) -> str:
        low = self.low if self.low > 2 else ""
        return f"{low}..{self.high or ''}" if low or self.high is not None else "any"

    def allows(self, size: int) -> bool:
        # Export assumes that sizes are at least 2 only to avoid specializing on 0 and 1.
        return (self.low <= 2 or size >= self.low) and (self.high is None or size <= self.high)

    def dim(self) -> Any:
        return torch.export.Dim.AUTO(min=self.low if self.low > 2 else None, max=self.high)


@dataclass(frozen=True)
class Input:
    """A tensor if it has a dtype. Otherwise a dynamic integer if it has a shape, or else a fixed value."""

    name: str
    dtype: str | None = None
    shape: tuple[int | DynamicSize, ...] = ()
    value: Any = None
    relations: Sequence[Any] = ()  # between the sizes of all inputs. The last one has them.

    @classmethod
    def all_of(cls, placeholders: Sequence[Node]) -> list["Input"]:
        inputs, values = list(map(cls.of, placeholders)), [node.meta.get("val") for node in placeholders]
        sizes = [size for each in values for size in (each.shape if isinstance(each, Tensor) else [each])]
        found = relations.relations_between([size for size in sizes if isinstance(size, torch.SymInt)])
        return [*inputs[:-1], replace(inputs[-1], relations=found)] if found else inputs

    @classmethod
    def of(cls, placeholder: Node) -> "Input":
        value = placeholder.meta.get("val")
        if isinstance(value, Tensor):
            return cls(placeholder.name, str(value.dtype).removeprefix("torch."), tuple(map(_size_of, value.shape)))
        if isinstance(value, torch.SymInt):
            size = _size_of(value)
            return cls(placeholder.name, value=size) if isinstance(size, int) else cls(placeholder.name, shape=(size,))
        return cls(placeholder.name, value=value)

    def example(self, device: torch.device) -> Any:
        sizes = [size if isinstance(size, int) else size.example for size in self.shape]
        if self.dtype is None:
            return sizes[0] if sizes else self.value
        return torch.zeros(sizes, dtype=getattr(torch, self.dtype), device=device)

    def dynamic_shape(self) -> Any:
        axes = {axis: size.dim() for axis, size in enumerate(self.shape) if isinstance(size, DynamicSize)}
        return (axes or None) if self.dtype else axes.get(0)

    def accepts(self, given: Any, symbols: dict[str, int], any_float: bool = False) -> bool:
        if self.dtype is None and not self.shape:
            return not isinstance(given, Tensor) and bool(given == self.value)
        if self.dtype:
            dtype = getattr(torch, self.dtype)
            if not isinstance(given, Tensor):
                return False
            if given.dtype != dtype and not (any_float and dtype.is_floating_point and given.is_floating_point()):
                return False
        sizes = given.shape if self.dtype else [given]
        if len(sizes) != len(self.shape):
            return False
        for size, expected in zip(sizes, self.shape, strict=True):
            if isinstance(expected, int):
                if size != expected:
                    return False
            elif not expected.allows(size) or symbols.setdefault(expected.symbol, size) != size:
                return False
        return True

    def __str__(self) -> str:
        return f"{self.dtype} of shape {list(self.shape)}" if self.dtype else repr((*self.shape, self.value)[0])


class InputGuard(nn.Module):
    """With `any_float`, as training in mixed precision needs, one float dtype may stand for another."""

    def __init__(self, inputs: list[Input], *, any_float: bool = False, checks_export: bool = True) -> None:
        super().__init__()
        self.inputs, self.any_float, self.checks_export = inputs, any_float, checks_export
        keep_call(self)

    @classmethod
    def of(cls, program: torch.export.ExportedProgram) -> "InputGuard":
        pairs = zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True)
        user = torch.export.graph_signature.InputKind.USER_INPUT
        return cls(Input.all_of([node for node, spec in pairs if spec.kind == user]))

    def is_dynamic(self) -> bool:
        return any(each.dynamic_shape() for each in self.inputs)

    def allows(self, *given: Any) -> bool:
        symbols: dict[str, int] = {}
        return all(
            each.accepts(actual, symbols, self.any_float) for each, actual in zip(self.inputs, given, strict=True)
        )

    def forward(self, *given: Any) -> None:
        if not self.checks_export and torch.compiler.is_exporting():
            return
        symbols: dict[str, int] = {}
        for expected, actual in zip(self.inputs, given, strict=True):
            if not expected.accepts(actual, symbols, self.any_float):
                found = repr(actual) if isinstance(actual, int | float | str | None) else type(actual).__name__
                if isinstance(actual, Tensor):
                    found = f"{str(actual.dtype).removeprefix('torch.')} of shape {list(actual.shape)}"
                raise QuantizationError(
                    f"Input '{expected.name}' is {found}, but the model was exported for {expected}. Pass inputs like "
                    "the example, with equal sizes where it has one dynamic size twice, or export with dynamic_shapes."
                )
            for relation in expected.relations:
                if not relations.evaluate(relation, symbols):
                    raise QuantizationError(
                        f"The model was exported for sizes with {relations.spelled(relation, self._names())}, since "
                        "its code takes another path for others. Pad or resize the inputs, or export it for these."
                    )

    def _names(self) -> dict[str, str]:
        sizes = ((each, axis, size) for each in reversed(self.inputs) for axis, size in enumerate(each.shape))
        return {
            size.symbol: f"{each.name}.shape[{axis}]" if each.dtype else each.name
            for each, axis, size in sizes
            if isinstance(size, DynamicSize)
        }

    def dumps(self) -> str:
        fields = map(asdict, self.inputs)
        return json.dumps([{name: v for name, v in each.items() if name != "relations"} for each in fields])

    def dump_relations(self) -> str:
        """These are stored apart, where releases that do not know them do not look."""
        return json.dumps([relation for each in self.inputs for relation in each.relations])

    @classmethod
    def loads(cls, text: str, relations: str | None = None) -> "InputGuard":
        inputs = json.loads(text)
        for last in inputs[-1:]:
            last["relations"] = json.loads(relations or "[]")
        shapes = [tuple(DynamicSize(**s) if isinstance(s, dict) else s for s in each["shape"]) for each in inputs]
        return cls([Input(**each | {"shape": shape}) for each, shape in zip(inputs, shapes, strict=True)])


def guard_of(module: GraphModule) -> InputGuard | None:
    """Return what an exported module accepts, whether or not it has been through our hands."""
    if call_signature(module.graph) is None:
        return None
    if hasattr(module, GUARD):
        return getattr(module, GUARD)
    inputs = Input.all_of(module.graph.find_nodes(op="placeholder"))
    return InputGuard(inputs, checks_export=hasattr(module, TORCH_GUARD))


def add_guard(module: GraphModule, *, checks_export: bool) -> None:
    """Make a module check its inputs first."""
    inputs = Input.all_of(module.graph.find_nodes(op="placeholder"))
    restore_guards(module, {GUARD: InputGuard(inputs, checks_export=checks_export)})


def remove_guards(module: GraphModule) -> dict[str, nn.Module]:
    """Take out our check of the inputs and torch's, and return them for `restore_guards`."""
    calls = [node for node in module.graph.find_nodes(op="call_module") if node.target in (GUARD, TORCH_GUARD)]
    guards = {str(node.target): getattr(module, str(node.target)) for node in calls}
    for node in calls:
        module.graph.erase_node(node)
    module.recompile()
    return guards


def restore_guards(module: GraphModule, guards: dict[str, nn.Module]) -> None:
    """Make a module call each guard on its inputs first."""
    placeholders = tuple(module.graph.find_nodes(op="placeholder"))
    with module.graph.inserting_before(next(node for node in module.graph.nodes if node.op != "placeholder")):
        for name, guard in guards.items():
            module.add_module(name, guard)
            module.graph.call_module(name, placeholders)


def export_like(model: nn.Module, guarded: GraphModule) -> torch.export.ExportedProgram:
    """Export a model for the inputs that `guarded` accepts."""
    signature = call_signature(guarded.graph)
    assert signature is not None
    inputs: list[Input] = getattr(guarded, GUARD).inputs
    placeholders = guarded.graph.find_nodes(op="placeholder")
    places = [value(node).device if is_tensor(node) else devices.home_of(guarded) for node in placeholders]
    args, kwargs = pytree.tree_unflatten(list(map(Input.example, inputs, places)), signature[1])
    shapes, keyword_shapes = pytree.tree_unflatten([each.dynamic_shape() for each in inputs], signature[1])
    by_name = inspect.signature(model.forward).bind(*shapes, **keyword_shapes).arguments
    with torch.no_grad(), recurrent_layers_of_any_length():
        return torch.export.export(model, args, kwargs, dynamic_shapes=by_name)


def _size_of(size: int | torch.SymInt) -> int | DynamicSize:
    if isinstance(size, int):
        return size
    example, low, high = size_range(size)
    return example if low == high else DynamicSize(str(size), example, min(low, max(least_size(size), 2)), high)
