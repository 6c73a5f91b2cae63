"""Splits stacked recurrent layers into single ones, and recurrent cells into linears and gates.

Each product then has an input that a quantizer can annotate.
"""

import operator

import torch
from torch.fx import GraphModule, Node

from pt2e_quant.graph.builder import Builder, replace
from pt2e_quant.graph.nodes import arguments, op_of
from pt2e_quant.layers.kinds.recurrent import Recurrent

aten = torch.ops.aten

_CELLS = frozenset({aten.lstm_cell, aten.gru_cell, aten.rnn_tanh_cell, aten.rnn_relu_cell})


def split_recurrent_layers(module: GraphModule, *, with_dropout: bool = False) -> None:
    for node in list(module.graph.nodes):
        if op_of(node) in _CELLS:
            _replace_results(node, _cell(node, Builder(node)))
        elif Recurrent.of(node) and "batch_first" in arguments(node) and arguments(node)["num_layers"] > 1:
            _replace_results(node, _stack(node, Builder(node), with_dropout))


def _replace_results(node: Node, results: list[Node]) -> None:
    if len(results) == 1:
        node.replace_all_uses_with(results[0])
    for item in list(node.users):
        assert item.target is operator.getitem
        replace(item, results[item.args[1]])  # type: ignore[index]
    node.graph.erase_node(node)  # dead code elimination keeps ops that may draw random numbers


def _stack(node: Node, build: Builder, with_dropout: bool) -> list[Node]:
    given = arguments(node)
    x, is_lstm = given["input"], op_of(node) is aten.lstm
    initial = given["hx"] if is_lstm else [given["hx"]]
    directions, count = 1 + given["bidirectional"], len(given["params"]) // given["num_layers"]
    finals = []
    for layer in range(given["num_layers"]):
        if layer and with_dropout and given["dropout"]:
            x = build.call(aten.dropout.default, x, given["dropout"], given["train"])
        states = [build.call(aten.slice.Tensor, s, 0, layer * directions, (layer + 1) * directions) for s in initial]
        own = {"input": x, "hx": states if is_lstm else states[0], "params": given["params"][layer * count :][:count]}
        # The layer's results differ from the stack's only in the number of states.
        shapes = (node.meta["val"][0], *(state.meta["val"] for state in states))
        single = given | own | {"num_layers": 1, "dropout": 0.0}
        results = build.call_with_result(shapes, node.target, *single.values())  # type: ignore[arg-type]
        x, *last = (build.item(results, index) for index in range(len(shapes)))
        finals.append(last)
    return [x, *(build.call(aten.cat.default, list(states)) for states in zip(*finals, strict=True))]


def _cell(node: Node, build: Builder) -> list[Node]:
    def gates(x: Node, count: int) -> list[Node]:
        chunks = build.call(aten.chunk.default, x, count, -1)
        return [build.item(chunks, index) for index in range(count)]

    add, mul, sub, sigmoid, tanh = (
        lambda *args, op=op: build.call(op, *args)
        for op in (aten.add.Tensor, aten.mul.Tensor, aten.sub.Tensor, aten.sigmoid.default, aten.tanh.default)
    )
    given, op = arguments(node), op_of(node)
    hidden = given["hx"][0] if op is aten.lstm_cell else given["hx"]
    from_input = build.call(aten.linear.default, given["input"], given["w_ih"], given["b_ih"])
    from_hidden = build.call(aten.linear.default, hidden, given["w_hh"], given["b_hh"])
    if op is aten.gru_cell:
        (reset, update, new), (hidden_reset, hidden_update, hidden_new) = gates(from_input, 3), gates(from_hidden, 3)
        new = tanh(add(new, mul(sigmoid(add(reset, hidden_reset)), hidden_new)))
        return [add(new, mul(sigmoid(add(update, hidden_update)), sub(hidden, new)))]
    total = add(from_input, from_hidden)
    if op is aten.lstm_cell:
        admit, forget, candidate, emit = gates(total, 4)
        cell = add(mul(sigmoid(forget), given["hx"][1]), mul(sigmoid(admit), tanh(candidate)))
        return [mul(sigmoid(emit), tanh(cell)), cell]
    return [tanh(total) if op is aten.rnn_tanh_cell else build.call(aten.relu.default, total)]
