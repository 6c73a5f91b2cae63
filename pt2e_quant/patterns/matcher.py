"""Matches recorded code against a graph, from its result backwards. Each function yields every way in which it fits."""

import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.fx import Node

from pt2e_quant.base.torch_internals import OpOverload, pytree, schema
from pt2e_quant.graph import ops
from pt2e_quant.graph.nodes import arguments, is_float, op_of, operand, same_shape, value
from pt2e_quant.patterns.steps import Step, look_through
from pt2e_quant.patterns.terms import Call, Either, Parameter, Term
from pt2e_quant.qdq.ops import DEQUANTIZE

aten = torch.ops.aten

Bindings = dict[Any, Any]  # what each term stands for. The nodes that are matched so far are keys too.

_COMMUTATIVE = (aten.add, aten.mul, aten.maximum, aten.minimum)


def _keeps_values(node: Node) -> bool:
    x = operand(node)
    return is_float(node) and is_float(x) and value(node).device == value(x).device and same_shape(node, x)


COPY = Step(ops.CASTS | {aten.contiguous, aten.slice}, _keeps_values)  # older torch spells `:` as a slice
_LOSSLESS_COPY = COPY.where(lambda node: value(node).dtype in (value(operand(node)).dtype, torch.float32))


def unify(term: Any, actual: Any, bound: Bindings, *, through_casts: bool = True) -> Iterator[Bindings]:
    """Match a term, a constant or a list of those against a node or one of its arguments."""
    if isinstance(term, Either):
        for alternative in term.args:
            yield from unify(alternative, actual, bound, through_casts=through_casts)
    elif isinstance(term, Term):
        # Casts may lie between any two ops. A parameter goes only through those that lose nothing, as far as it can.
        copy = _LOSSLESS_COPY if isinstance(term, Parameter) else COPY
        chain = look_through(actual, copy) if through_casts else [actual]
        while chain:
            yield from _bind(term, chain.pop(), bound | dict.fromkeys(chain))
    elif isinstance(actual, list | tuple):
        terms = term if isinstance(term, list | tuple) else [term] * (len(actual) or 1)  # one size for all axes
        if len(terms) == len(actual):
            yield from _unify_all(list(zip(terms, actual, strict=True)), bound)
    elif term == actual:
        yield bound


def _unify_all(pairs: Sequence[tuple[Any, Any]], bound: Bindings) -> Iterator[Bindings]:
    if not pairs:
        yield bound
        return
    for extended in unify(*pairs[0], bound):
        yield from _unify_all(pairs[1:], extended)


def _bind(term: Term, actual: Any, bound: Bindings) -> Iterator[Bindings]:
    if term in bound:
        if _same_value(bound[term], actual):
            yield bound
    elif isinstance(term, Parameter):
        if isinstance(actual.meta.get("val") if isinstance(actual, Node) else actual, term.kind):
            yield bound | {term: actual}
    elif isinstance(term, Call) and op_of(actual) and isinstance(actual.target, OpOverload):
        yield from _unify_call(term, actual, actual.target, bound | {term: actual, actual: None})


def _unify_call(call: Call, node: Node, op: OpOverload, bound: Bindings) -> Iterator[Bindings]:
    if not (call.accepts(node) if call.accepts else op_of(node) in call.ops):
        return
    defaults = {parameter.name: parameter.default_value for parameter in schema(op).arguments}
    if len(call.args) > len(defaults) or not call.kwargs.keys() <= defaults.keys():  # another overload
        return
    wanted = ({} if call.accepts else defaults) | dict(zip(defaults, call.args, strict=False)) | call.kwargs
    wanted, given = _canonical(node, wanted), _canonical(node, arguments(node))
    yield from _unify_all([(term, given[name]) for name, term in wanted.items()], bound)
    if op_of(node) in _COMMUTATIVE and given.get("alpha", 1) == 1:
        given |= {"self": given["other"], "other": given["self"]}
        yield from _unify_all([(term, given[name]) for name, term in wanted.items()], bound)


def _canonical(node: Node, given: dict[str, Any]) -> dict[str, Any]:
    """Spell axes and the bounds of a slice in one way, and drop what does not change the result."""
    given = {name: each for name, each in given.items() if not name.startswith("cudnn")}
    if op_of(node) is not aten.tile and (axes := given.keys() & {"dim", "dims", "dim0", "dim1"}):
        rank = value(node if op_of(node) in (aten.unsqueeze, aten.stack) else node.all_input_nodes[0]).dim() or 1
        given |= {name: pytree.tree_map_only(int, lambda axis: axis % rank, given[name]) for name in axes}
    if op_of(node) is aten.slice:
        size = value(operand(node)).shape[arguments(node)["dim"]]
        size = size if isinstance(size, int) else sys.maxsize
        for name, default in (("start", 0), ("end", size)):
            if isinstance(at := default if given.get(name, ...) is None else given.get(name), int):
                given[name] = min(at + size * (at < 0), size)
    return given


def _same_value(a: Any, b: Any) -> bool:
    """In a converted graph, each consumer of a tensor has a dequantize of its own."""
    return bool(a == b) or (op_of(a) in DEQUANTIZE and op_of(b) in DEQUANTIZE and operand(a) is operand(b))
