"""Runs a graph once, and notes what it does for inputs of those shapes and strides.

Sizes, views and small constant expressions leave no step. Copies and kernels become native steps, and any other op a
call of torch, so a recording computes the very bits that the graph does.
"""

import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage
from torch.fx import GraphModule, Node, map_arg

from pt2e_quant.base.torch_internals import TORCH_GUARD, OpOverload, has_dispatcher_kernel
from pt2e_quant.decoding.islands import MOST_TO_FOLD, is_random
from pt2e_quant.graph import aliasing
from pt2e_quant.graph.guard import GUARD
from pt2e_quant.graph.nodes import arguments, attribute, op_of
from pt2e_quant.kernels.x86.encoding import DTYPES
from pt2e_quant.kernels.x86.recording import Block, Place, Recording, Role, Step, is_kernel
from pt2e_quant.lowering.x86.moves import COPIES, moves_of
from pt2e_quant.lowering.x86.replay import MOVING_VIEWS, SIZE_OPS, tensors_in

aten = torch.ops.aten

_MOST_FOLDED_VALUES = 2**22  # in all of a recording's large constants
# The argument of which only the shape, dtype or device is read.
_EXAMPLES = {
    **dict.fromkeys((aten.new_full, aten.new_ones, aten.new_zeros, aten.new_empty), "self"),
    **dict.fromkeys((aten.full_like, aten.ones_like, aten.zeros_like, aten.empty_like), "self"),
    **dict.fromkeys((aten.type_as, aten.expand_as, aten.view_as, aten.reshape_as), "other"),
}
_BY_ADDRESS = frozenset({aten.as_strided, aten.as_strided_copy, aten.as_strided_scatter, aten.sym_storage_offset})


class Recorded(NamedTuple):
    recording: Recording
    values: dict[Node, Any]  # of the nodes that `rest` reads, with the recording's outputs for their tensors
    rest: list[Node]  # from the first node whose course depends on data, to the output
    folded: list[Tensor]  # the model's tensors from which constants were computed
    origins: list[Node]  # of each step


class _Unrecordable(Exception):
    pass


def has_no_state(model: GraphModule) -> bool:
    """A run may be given up halfway and begun again, so it must write neither to buffers nor to inputs."""
    return not aliasing.leave_state(aliasing.written(model.graph))


def record(model: GraphModule, inputs: Sequence[Any]) -> Recorded:
    """The model must have no state, and the inputs must have passed its guard."""
    with torch.no_grad():
        return _Recorder(model, inputs).run()


class _Recorder:
    def __init__(self, model: GraphModule, inputs: Sequence[Any]) -> None:
        self._nodes = [node for node in model.graph.nodes if node.op != "placeholder" and not _is_guard(node)]
        self._written = aliasing.written(model.graph)
        self._values: dict[Node, Any] = {}
        self._blocks: dict[Node, dict[UntypedStorage, Block]] = {}  # in which each value lies
        self._stored: dict[UntypedStorage, Block] = {}  # tied tensors share one
        self._stored_tensors: list[Tensor] = []
        self._folded: set[Block] = set()
        self._steps: list[Step] = []
        # A model of dynamic shapes may keep many recordings, and each has constants of its own.
        self._room_to_fold = 0 if getattr(model, GUARD).is_dynamic() else _MOST_FOLDED_VALUES
        self._inputs = []
        for node, given in zip(model.graph.find_nodes(op="placeholder"), inputs, strict=True):
            self._values[node], self._blocks[node] = given, {}
            if isinstance(given, Tensor):
                self._values[node] = given = _in_own_storage(given)
                self._inputs.append(self._new(given, Role.INPUT, self._blocks[node]))

    def run(self) -> Recorded:
        last_reader = {source: node for node in self._nodes for source in node.all_input_nodes}
        rest, origins = self._nodes[-1:], list[Node]()
        for position, node in enumerate(self._nodes[:-1]):
            try:
                self._run(node)
            except _Unrecordable:
                rest = self._nodes[position:]
                break
            origins += [node] * (len(self._steps) - len(origins))
            for done in (each for each in node.all_input_nodes if last_reader[each] is node):
                del self._values[done], self._blocks[done]
        is_whole = len(rest) == 1
        live = [node for node in self._values if node in last_reader and (is_whole or node.op != "get_attr")]
        outputs = [self._output(each, self._blocks[node]) for node in live for each in tensors_in(self._values[node])]
        recording = Recording(self._inputs, self._steps, outputs)
        folded = [each for each in self._stored_tensors if self._stored[each.untyped_storage()] in self._folded]
        origins += self._nodes[-1:] * (len(self._steps) - len(origins))
        return Recorded(recording, {node: self._values[node] for node in live}, rest, folded, origins)

    def _run(self, node: Node) -> None:
        known = {storage: block for each in node.all_input_nodes for storage, block in self._blocks[each].items()}
        if node.op == "get_attr":
            result = attribute(node)
            _require(isinstance(result, Tensor) and is_plain(result))
            storage = result.untyped_storage()
            known[storage] = self._stored.setdefault(storage, Block(Role.CONSTANT, 0, storage.nbytes(), storage))
            self._stored_tensors.append(result)
        else:
            _require(node.op == "call_function" and _has_fixed_course(node))
            args, kwargs = map_arg((node.args, node.kwargs), self._values.__getitem__)
            is_item = node.target is operator.getitem and not isinstance(args[0], Tensor)
            _require(isinstance(node.target, OpOverload) or is_item or not known)
            result = node.target(*args, **kwargs)  # type: ignore[operator]
            if isinstance(node.target, OpOverload) and op_of(node) not in SIZE_OPS:
                self._note(node, result, known)
            _require(all(each.untyped_storage() in known for each in tensors_in(result)))
        self._values[node] = result
        self._blocks[node] = {storage: known[storage] for storage in map(Tensor.untyped_storage, tensors_in(result))}

    def _note(self, node: Node, result: Any, known: dict[UntypedStorage, Block]) -> None:
        """Add the steps that give a result, and the blocks in which it lies."""
        op, results, writes = op_of(node), tensors_in(result), bool(self._written and aliasing.written_by(node))
        _require(all(map(is_plain, results)))
        new = [each for each in results if each.untyped_storage() not in known]
        if results and not new and not writes:  # a view
            return
        _require(len(set(map(Tensor.untyped_storage, new))) == len(new))
        given: Any = map_arg(arguments(node), self._values.__getitem__)
        read = [known[each.untyped_storage()] for each in _read_by(op, given)]
        is_constant = all(block.role is Role.CONSTANT for block in read) and node not in self._written and not writes
        if is_constant and self._has_room_for(node, new):
            self._folded.update(block for block in read if block.storage in self._stored)
            for each in new:
                self._new(each, Role.CONSTANT, known)
            return
        listed = list(result) if isinstance(result, list | tuple) else [] if result is None else [result]
        _require(len(listed) == len(results) and all(each.numel() for each in new))  # a number would steer the rest
        _require(has_dispatcher_kernel(node.target) and not _masks(op, given))  # type: ignore[arg-type]
        _require(not node.meta.get("unbacked_bindings"))  # export has found a size that depends on the data
        if not writes and (pairs := moves_of(op, given, result)):
            for constant in (source for source, _ in pairs if source.untyped_storage() not in known):
                self._new(constant, Role.CONSTANT, known)
            block = self._new(result, Role.SCRATCH, known).block
            self._steps += [Step(None, {"source": _placed(a, known)}, [Place.of(b, block)]) for a, b in pairs]
            return
        role = Role.SCRATCH if is_kernel(node.target) else Role.RETURNED
        placed = {name: _placed(each, known) for name, each in given.items()}
        places = [None if each.untyped_storage() in known else self._new(each, role, known) for each in results]
        self._steps.append(Step(node.target, placed, places))  # type: ignore[arg-type]

    def _has_room_for(self, node: Node, constants: list[Tensor]) -> bool:
        """A large constant, such as a resized table of positions, is kept only if torch would have to compute it."""
        large = sum(each.numel() for each in constants if each.numel() > MOST_TO_FOLD)
        is_slow = getattr(node.target, "namespace", None) == "aten" and op_of(node) not in COPIES
        if has_room := not large or (is_slow and large <= self._room_to_fold):
            self._room_to_fold -= large
        return has_room

    def _new(self, tensor: Tensor, role: Role, known: dict[UntypedStorage, Block]) -> Place:
        storage = tensor.untyped_storage()
        if role is Role.CONSTANT:
            known[storage] = Block(role, 0, storage.nbytes(), storage)
        else:
            start = int(tensor.storage_offset()) * tensor.itemsize
            known[storage] = Block(role, start, storage.nbytes() - start)
        return Place.of(tensor, known[storage])

    def _output(self, tensor: Tensor, known: dict[UntypedStorage, Block]) -> Place:
        """The caller may write to an output, so it must not lie in a constant."""
        place = _placed(tensor, known)
        if place.block.role is Role.CONSTANT:
            source, place = place, self._new(torch.empty_like(tensor), Role.SCRATCH, {})
            self._steps += [Step(None, {"source": source}, [place])] if tensor.numel() else []
        if place.block.role is Role.SCRATCH:
            place.block.role = Role.FRESH
        return place


def _require(condition: bool) -> None:
    if not condition:
        raise _Unrecordable


def _is_guard(node: Node) -> bool:
    return node.op == "call_module" and node.target in (GUARD, TORCH_GUARD)


def _has_fixed_course(node: Node) -> bool:
    tags = getattr(node.target, "tags", ())
    changes_size = torch.Tag.dynamic_output_shape in tags and op_of(node) is not aten.index
    moves = node.target in MOVING_VIEWS or op_of(node) in _BY_ADDRESS or torch.Tag.inplace_view in tags
    may_draw = is_random(node) and arguments(node).get("dropout_p", 1) and arguments(node).get("train", True)
    return not (changes_size or moves or may_draw or getattr(node.target, "namespace", None) == "higher_order")


def _masks(op: Any, given: dict[str, Any]) -> bool:
    return op is aten.index and any(each.dtype in (torch.bool, torch.uint8) for each in tensors_in(given["indices"]))


def is_plain(tensor: Tensor) -> bool:
    is_dense = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout is torch.strided and not tensor.is_nested
    return is_dense and tensor.is_cpu and tensor.dtype in DTYPES and not tensor.is_neg()


def _in_own_storage(tensor: Tensor) -> Tensor:
    """Two inputs may share their memory today, and not in the next call."""
    return tensor.new_empty(0).set_(tensor.untyped_storage()[:], tensor.storage_offset(), tensor.shape, tensor.stride())


def _read_by(op: Any, given: dict[str, Any]) -> Iterator[Tensor]:
    return (tensor for name, each in given.items() if name != _EXAMPLES.get(op) for tensor in tensors_in(each))


def _placed(argument: Any, known: dict[UntypedStorage, Block]) -> Any:
    if isinstance(argument, list | tuple):
        return [_placed(each, known) for each in argument]
    return Place.of(argument, known[argument.untyped_storage()]) if isinstance(argument, Tensor) else argument
