"""The module that every step returns. Its state travels whole, or is refused before anything changes."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Node

from pt2e_quant.base.errors import StateError
from pt2e_quant.base.torch_internals import EXTRA_STATE, TORCH_GUARD, OpOverload, is_watched, pytree
from pt2e_quant.graph.fingerprints import bytes_of, fingerprint
from pt2e_quant.graph.guard import GUARD
from pt2e_quant.graph.nodes import all_nodes, arguments, attribute
from pt2e_quant.graph.sketch import Sketch, tensors_of

INITIAL_STATE = "pt2e_quant_initial_state"  # in a prepared module's meta: the buffers as they were before calibration
# In a prepared module's meta: recovery may change its tensors, but add none, since other code is to run them.
KEEPS_STRUCTURE = "pt2e_quant_keeps_structure"
IS_PIECE = "pt2e_quant_is_piece"  # in a prepared module's meta: it will be joined with others to a decoder
_REMEDY = "Quantize both models in the same way, or move the whole model with pt2e_quant.save and pt2e_quant.load."

Runner = Callable[[GraphModule, tuple[Any, ...], dict[str, Any]], Any]  # stands in for a call of a model's `forward`
RUNNERS: dict[str, Callable[[GraphModule], Runner]] = {}  # for the graphs that call ops of a namespace
# Times the ops as a runner runs them, if it can. It takes a copy of the model, its inputs and the number of runs.
Timer = Callable[[GraphModule, Sequence[Any], int], list[tuple[Node, str, float]] | None]
TIMERS: dict[str, Timer] = {}
_runners: WeakKeyDictionary[GraphModule, Runner | None] = WeakKeyDictionary()  # apart, so that no copy takes one along


class Model(GraphModule):
    """Its state_dict has a digest of all that gives its tensors their meaning, such as scales that lie in the graph."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.register_load_state_dict_pre_hook(_before_loading)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_watched(self) or (runner := _runner_of(self)) is None:
            return super().__call__(*args, **kwargs)
        return runner(self, args, kwargs)

    def recompile(self) -> Any:
        _runners.pop(self, None)
        return super().recompile()

    def get_extra_state(self) -> Tensor:
        device = next((each.device for each in self.buffers() if not each.is_cpu), None)
        return torch.tensor(list(fingerprint(*_settings(self))), dtype=torch.uint8, device=device)

    def set_extra_state(self, state: Any) -> None:
        """It was checked before anything was loaded."""

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        """With `strict=False` the caller asks for a part, which the model's own state completes."""
        if strict:
            return super().load_state_dict(state_dict, strict, assign)
        own = self.state_dict()
        missing = [name for name in own if name not in state_dict and name != EXTRA_STATE]
        known = {name: tensor for name, tensor in state_dict.items() if name in own}
        result = super().load_state_dict(own | known if missing else known, strict, assign)
        return type(result)(missing, [name for name in state_dict if name not in own])

    def __copy__(self) -> "Model":
        rebuild, parts = self.__reduce__()
        return rebuild(*parts)

    def __reduce__(self) -> tuple[Any, ...]:
        """torch.fx would pickle the source code, which has neither the graph's notes nor the module's."""
        public = {name: member for name, member in vars(self).items() if not name.startswith("_")}
        return _rebuilt, (Sketch.of(self), tensors_of(self), public)


def require_same_keys(own: Mapping[str, Any], given: Mapping[str, Any]) -> None:
    differences = {"Missing": own.keys() - given.keys(), "Unexpected": given.keys() - own.keys()}
    listed = [
        f"{kind} key(s): " + ", ".join(f'"{name}"' for name in sorted(names)[:4]) + ", ..." * (len(names) > 4)
        for kind, names in differences.items()
        if names
    ]
    if listed:
        raise StateError(f"This state_dict is of another model, config or step. {'. '.join(listed)}. {_REMEDY}")


def require_same(quality: str, own: Mapping[str, Tensor], given: Mapping[str, Any]) -> None:
    """Compare the shapes or the dtypes of the tensors that both have."""
    for name, tensor in own.items():
        if name in given and (found := getattr(given[name], quality, None)) != getattr(tensor, quality):
            raise StateError(
                f"There is a {'size' if quality == 'shape' else quality} mismatch for '{name}': it is {found} in the "
                f"state_dict, but {getattr(tensor, quality)} in the model. {_REMEDY}"
            )


def under(prefix: str, state: Mapping[str, Any]) -> dict[str, Any]:
    return {name.removeprefix(prefix): entry for name, entry in state.items() if name.startswith(prefix)}


def _runner_of(model: Model) -> Runner | None:
    try:
        return _runners[model]
    except KeyError:
        namespaces = [getattr(node.target, "namespace", "") for node in model.graph.nodes]
    return _runners.setdefault(model, next((RUNNERS[name](model) for name in namespaces if name in RUNNERS), None))


def _rebuilt(sketch: Sketch, tensors: dict[str, Tensor], public: dict[str, Any]) -> Model:
    model = Model(*sketch.filled(tensors))
    vars(model).update(public, meta=dict(public["meta"]))
    return model.train(model.training)


def _before_loading(model: Model, state: dict[str, Any], prefix: str, *_: Any) -> None:
    if not (given := under(prefix, state)):
        return  # the parent's state leaves this model out
    own, tensors = model.state_dict(), tensors_of(model)
    require_same_keys(own, given | {EXTRA_STATE: None})
    require_same("shape", tensors, given)
    require_same("dtype", tensors, given)
    if EXTRA_STATE not in given:
        _check_without_digest(model, tensors, given)
        state[prefix + EXTRA_STATE] = own[EXTRA_STATE]
    elif given[EXTRA_STATE].tolist() != own[EXTRA_STATE].tolist():
        raise StateError(
            "This state_dict is of a model with other static scales, formats, observers or recovery methods. Those "
            f"are part of the graph, so loading its tensors alone would give wrong results. {_REMEDY}"
        )
    _replace_tensors(model, tensors, state, prefix)


def _check_without_digest(model: Model, tensors: dict[str, Tensor], given: dict[str, Tensor]) -> None:
    """Earlier releases wrote none, so nothing says which static scales their tensors go with."""
    if not any(_has_static_scale(node) for node in all_nodes(model) if _is_quantized_op(node.target)):
        return
    lack = "This state_dict does not say which static scales it was made with, as those of earlier releases do not"
    if not all(_same_bits(tensor, given[name]) for name, tensor in tensors.items()):
        raise StateError(f"{lack}, and its tensors are not this model's. {_REMEDY}")
    warnings.warn(f"{lack}. The model keeps its own, which are right only if it was calibrated alike.", stacklevel=2)


def _replace_tensors(model: Model, tensors: dict[str, Tensor], state: dict[str, Any], prefix: str) -> None:
    """Give the model copies of the new values. Its old tensors share memory with the float model and other steps."""
    first_name: dict[int, str] = {}
    for name, tensor in tensors.items():
        tied = first_name.setdefault(id(tensor), name)
        if tied != name and not _same_bits(state[prefix + name], state[prefix + tied]):
            raise StateError(f"The model ties '{name}' to '{tied}', but the state_dict has two values. {_REMEDY}")
    for name, tensor in tensors.items():
        copy = state[prefix + (tied := first_name[id(tensor)])]
        if tied == name:
            with torch.inference_mode(False), torch.no_grad():
                copy = torch.empty_like(tensor).copy_(copy)
            copy = nn.Parameter(copy, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else copy
        parent, _, leaf = name.rpartition(".")
        setattr(model.get_submodule(parent), leaf, copy)
        state[prefix + name] = copy  # so torch has nothing left to do, and `assign=True` shares nothing


def _settings(model: Model) -> Iterator[Any]:
    """Leave out devices and sizes, so that a state also fits a model that was exported for another batch."""
    nodes = list(all_nodes(model))
    observers = [node for node in nodes if node.op == "call_module" and node.target not in (GUARD, TORCH_GUARD)]
    if observers:
        yield {node.target: attribute(node) for node in observers}, model.meta.get(INITIAL_STATE, {})
        return
    for node in nodes:
        leaves = pytree.tree_leaves(list(arguments(node).values())) if isinstance(node.target, OpOverload) else []
        if _is_quantized_op(node.target):
            numbers = [float(leaf) for leaf in leaves if isinstance(leaf, int | float)]
            yield str(node.target), numbers, [leaf for leaf in leaves if isinstance(leaf, str | torch.dtype)]
        else:  # a rule may have put a scale in any op
            yield from (leaf for leaf in leaves if isinstance(leaf, float) and not leaf.is_integer())


def _is_quantized_op(target: Any) -> bool:
    return isinstance(target, OpOverload) and target.namespace != "aten"


def _has_static_scale(node: Node) -> bool:
    given = arguments(node)
    in_kernel = any(name.endswith("qparams") and argument for name, argument in given.items())
    return in_kernel or (isinstance(given.get("scale"), float) and "zero_point" in given)


def _same_bits(a: Tensor, b: Tensor) -> bool:
    return torch.equal(bytes_of(a), bytes_of(b).to(a.device))
