"""What export assumed of dynamic sizes beyond their bounds, such as that a height is even.

A relation is plain data, so that files can hold it: a number, a size's symbol, or an operator and its operands.
"""

import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from pt2e_quant.base.torch_internals import assumptions

Relation = Any

# By the names of sympy's classes, and torch's.
_OPERATORS: dict[str, tuple[str, Any]] = {
    "Add": ("+", operator.add),
    "Mul": ("*", operator.mul),
    "FloorDiv": ("//", operator.floordiv),
    "Mod": ("%", operator.mod),
    "PythonMod": ("%", operator.mod),
    "Max": ("max", torch.sym_max),
    "Min": ("min", torch.sym_min),
    "Equality": ("==", operator.eq),
    "Unequality": ("!=", operator.ne),
    "LessThan": ("<=", operator.le),
    "StrictLessThan": ("<", operator.lt),
    "GreaterThan": (">=", operator.ge),
    "StrictGreaterThan": (">", operator.gt),
}
_FUNCTIONS = dict(_OPERATORS.values())


def relations_between(sizes: Sequence[torch.SymInt]) -> list[Relation]:
    symbols, found = {str(size) for size in sizes}, []
    for assumption in filter(_matters, assumptions(sizes[0]) if sizes else ()):
        try:
            found.append(_encode(assumption, symbols))
        except KeyError:  # it has sizes that no input shows, or arithmetic in floats
            continue
    return found


def evaluate(relation: Relation, sizes: Mapping[str, Any]) -> Any:
    if not isinstance(relation, list):
        return sizes[relation] if isinstance(relation, str) else relation
    return functools.reduce(_FUNCTIONS[relation[0]], [evaluate(each, sizes) for each in relation[1:]])


def is_linear(relation: Relation) -> bool:
    """A linear relation that holds at the corners of a region holds within it."""
    if not isinstance(relation, list):
        return True
    symbol, *operands = relation
    if symbol == "*" and sum(not isinstance(each, int) for each in operands) > 1:
        return False
    return symbol in ("+", "*", "==", "<=", "<", ">=", ">") and all(map(is_linear, operands))


def spelled(relation: Relation, names: Mapping[str, str]) -> str:
    if not isinstance(relation, list):
        return names.get(relation, str(relation))
    symbol, operands = relation[0], [spelled(each, names) for each in relation[1:]]
    return f"{symbol}({', '.join(operands)})" if symbol.isalpha() else f"({f' {symbol} '.join(operands)})"


def _matters(assumption: Any) -> bool:
    """Bounds are kept apart. And export asks of many sizes whether they are 1, only to know a result's strides."""
    kind = _OPERATORS.get(type(assumption).__name__, ("",))[0]
    if kind == "!=":
        return type(assumption.lhs).__name__.endswith("Mod") and assumption.lhs.args[1].is_Integer
    return kind == "==" or (bool(kind) and len(assumption.free_symbols) > 1)


def _encode(expression: Any, symbols: set[str]) -> Relation:
    if expression.is_Integer:
        return int(expression)
    if expression.is_Symbol and str(expression) in symbols:
        return str(expression)
    return [_OPERATORS[type(expression).__name__][0], *(_encode(each, symbols) for each in expression.args)]
