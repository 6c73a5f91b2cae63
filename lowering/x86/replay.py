"""Records a graph's run on fixed memory, as a CUDA graph does, and replays it.

Sizes and small constants are computed once, and views need no call at all. The kernels and the usual ATen ops go into
lists that run in C++. Any other op runs in Python between two lists, and its result is copied to its fixed place.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.fx import Node, map_arg

from pt2e_quant.base.torch_internals import ASSERT_METADATA, pytree
from pt2e_quant.decoding.islands import MOST_TO_FOLD, is_random
from pt2e_quant.graph import aliasing
from pt2e_quant.graph.nodes import attribute, op_of
from pt2e_quant.kernels.x86.calls import Calls
from pt2e_quant.kernels.x86.recording import is_kernel
from pt2e_quant.lowering.x86.stand_ins import add_stand_in

aten = torch.ops.aten

# What these return depends on no tensor's values.
SIZE_OPS = frozenset({aten.sym_size, aten.sym_numel, aten.sym_stride, ASSERT_METADATA.overloadpacket})
# Where these lie depends on a tensor's values.
MOVING_VIEWS = (aten.narrow.Tensor, aten.tensor_split.tensor_indices_or_sections)


def can_record(nodes: Collection[Node], written: Collection[Node]) -> bool:
    """A replay may be given up halfway and run again, so it must leave no state. Its views must stay where they are."""
    return not aliasing.leave_state(written) and not any(
        node.op == "call_module"
        or node.target in MOVING_VIEWS
        or torch.Tag.inplace_view in getattr(node.target, "tags", ())
        for node in nodes
    )


class Replay:
    """Runs nodes that end in a graph's output. Each call runs them again on the `buffers`, and overwrites `outputs`.

    A method that a node calls must be one call of a kernel when it is given float32.
    """

    def __init__(
        self,
        nodes: Sequence[Node],
        written: Collection[Node],
        constants: Mapping[Node, Any],
        buffers: Mapping[Node, Any],
    ) -> None:
        self._parts: list[Callable[[], bool]] = []
        self._calls, self._memory = Calls(), _Memory(nodes)
        values, changing = {**constants, **buffers}, {*buffers, *written}
        for node in nodes[:-1]:
            if node.op == "get_attr":
                values[node] = attribute(node)
                continue
            args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
            function: Any = getattr(args[0], str(node.target)) if node.op == "call_method" else node.target
            call = partial(function, *args[node.op == "call_method" :], **kwargs)
            values[node] = result = call()
            if op_of(node) in SIZE_OPS:
                continue
            if is_random(node) or not changing.isdisjoint(node.all_input_nodes):
                changing.add(node)
            if written and aliasing.written_by(node):
                changing.add(node)
                self._add_python(partial(_run_into, call, pytree.tree_leaves(result)))
            elif not _is_view(node, result, args) and (node in changing or _is_large(result)):
                changing.add(node)
                values[node] = self._record(node, call, result)
            if node in changing:
                self._memory.hold(node, values[node])
        self._close_calls()
        self.outputs: list[Tensor] = pytree.tree_leaves(map_arg(nodes[-1].args, values.__getitem__))

    def __call__(self) -> bool:
        """Return False if a kernel has failed, or if a size or a number is not the one that was recorded."""
        return all(part() for part in self._parts)

    def _record(self, node: Node, call: "partial[Any]", result: Any) -> Any:
        output = pytree.tree_map_only(Tensor, partial(self._memory.place, node), result)
        if node.op == "call_method" or is_kernel(node.target):
            is_float32 = all(each.dtype == torch.float32 for each in tensors_in(call.args) if each.is_floating_point())
            is_added = (is_float32 or is_kernel(node.target)) and self._calls.add_op(call, output)
        else:
            is_added = add_stand_in(self._calls, node.target, output, *call.args, **call.keywords)
        if not is_added:
            self._add_python(partial(_run_into, call, pytree.tree_leaves(output)))
        return output

    def _add_python(self, part: Callable[[], bool]) -> None:
        self._close_calls()
        self._parts.append(part)

    def _close_calls(self) -> None:
        if len(self._calls):
            self._parts.append(self._calls)
            self._calls = Calls()


class _Memory:
    """Gives a result the place of one that nothing reads any more, which is likely to be in the CPU's cache."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self._position = {node: index for index, node in enumerate(nodes)}
        self._by_size: dict[int, list[UntypedStorage]] = defaultdict(list)
        self._last_read: dict[int, int] = {}  # by address

    def place(self, node: Node, result: Tensor) -> Tensor:
        """Return a copy of a node's result, with the same strides."""
        now, source = self._position[node], result.untyped_storage()
        blocks = self._by_size[source.nbytes()]
        block = next((each for each in blocks if self._last_read[each.data_ptr()] < now), None)
        if block is None:
            blocks.append(block := UntypedStorage(source.nbytes(), device="cpu"))
        self._last_read[block.data_ptr()] = now
        block.copy_(source)
        return result.new_empty(0).set_(block, result.storage_offset(), result.shape, result.stride())

    def hold(self, node: Node, value: Any) -> None:
        """Keep whatever a node's value lies in until its last reader has run."""
        last = max(map(self._position.__getitem__, node.users), default=0)
        for address in map(_address, tensors_in(value)):
            if address in self._last_read:
                self._last_read[address] = max(self._last_read[address], last)


def _run_into(call: Callable[[], Any], recorded: list[Any]) -> bool:
    result = call()
    for old, new in zip(recorded, (result,) if isinstance(result, Tensor) else pytree.tree_leaves(result), strict=True):
        if not isinstance(old, Tensor):
            if old != new:
                return False
        elif old.shape == new.shape:
            old.copy_(new)
        else:
            return False
    return True


def _is_view(node: Node, result: Any, args: Any) -> bool:
    found = set(map(_address, tensors_in(result)))
    is_plain = node.op == "call_function" and getattr(node.target, "namespace", None) != "higher_order"
    return is_plain and bool(found) and 0 not in found and found <= set(map(_address, tensors_in(args)))


def _is_large(result: Any) -> bool:
    return any(each.numel() > MOST_TO_FOLD for each in tensors_in(result))


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, tuple | list):
        return [tensor for each in value for tensor in tensors_in(each)]
    return [value] if isinstance(value, Tensor) else []


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
