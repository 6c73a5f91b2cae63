"""A graph module as JSON.

torch.fx turns a graph into Python source, so every name in a file is checked before it can get there.
"""

import keyword
import re
from collections.abc import Callable, Collection
from typing import Any

from torch import Tensor, nn
from torch.fx import Graph, GraphModule, Node

from pt2e_quant.base.errors import QuantizationError
from pt2e_quant.base.torch_internals import TORCH_GUARD, call_signature, set_call_signature
from pt2e_quant.graph.guard import GUARD, InputGuard
from pt2e_quant.graph.nodes import attribute, note, notes
from pt2e_quant.graph.state import Model
from pt2e_quant.storage.allowed_ops import name_of, op_named
from pt2e_quant.storage.values import decode_structure, decode_value, encode_structure, encode_value

_PATH = re.compile(r"[\w\- ]+(\.[\w\- ]+)*")


def encode_module(
    module: GraphModule, add_tensor: Callable[[Tensor], int], kernels: Collection[str] = ()
) -> dict[str, Any]:
    nodes = [node for node in module.graph.nodes if node.target != TORCH_GUARD]
    index = {node: position for position, node in enumerate(nodes)}
    encoded: dict[str, Any] = {"nodes": [_encode_node(node, index.__getitem__, add_tensor, kernels) for node in nodes]}
    if signature := call_signature(module.graph):
        names, inputs, outputs = signature
        structures = {"inputs": encode_structure(inputs), "outputs": encode_structure(outputs)}
        encoded["signature"] = {"names": names, **structures}
    return encoded


def decode_module(
    encoded: dict[str, Any], read_tensor: Callable[[int], Tensor], kernels: Collection[str] = ()
) -> GraphModule:
    graph, nodes = Graph(), []  # type: ignore[var-annotated]
    children: dict[str, Any] = {}
    for entry in encoded["nodes"]:
        kind, name = entry["kind"], _identifier(entry["name"])
        args = tuple(decode_value(list(entry.get("args", ())), nodes))
        kwargs = {_identifier(key): decode_value(argument, nodes) for key, argument in entry.get("kwargs", {}).items()}
        if kind == "call":
            node = graph.create_node("call_function", op_named(entry["op"], kernels), args, kwargs, name)
        elif kind == "input":
            node = graph.placeholder(name)
        elif kind == "output":
            node = graph.output(*args)
        elif kind == "guard":
            children[GUARD] = InputGuard.loads(entry["inputs"], entry.get("relations"))
            node = graph.call_module(GUARD, args)
        else:
            path = _path(entry["path"])
            child = (
                decode_module(entry["graph"], read_tensor, kernels) if kind == "graph" else read_tensor(entry["tensor"])
            )
            children[path] = nn.Parameter(child, requires_grad=False) if kind == "parameter" else child  # type: ignore[arg-type]
            node = graph.create_node("get_attr", path, name=name)
        if "notes" in entry:
            note(node, **entry["notes"])
        nodes.append(node)
    if signature := encoded.get("signature"):
        inputs = decode_structure(signature["inputs"])
        for keyword_name in inputs.child(1).context:
            _identifier(keyword_name)
        names = list(map(_identifier, signature["names"]))
        set_call_signature(graph, names, inputs, decode_structure(signature["outputs"]))
    return (Model if signature else GraphModule)(children, graph).eval()


def _encode_node(
    node: Node, index_of: Callable[[Node], int], add_tensor: Callable[[Tensor], int], kernels: Collection[str]
) -> dict[str, Any]:
    entry: dict[str, Any] = {"name": node.name}
    if node.op == "placeholder":
        return entry | {"kind": "input"}
    if node.op == "get_attr":
        child, entry["path"] = attribute(node), _path(str(node.target))
        if isinstance(child, GraphModule):
            return entry | {"kind": "graph", "graph": encode_module(child, add_tensor, kernels)}
        kind = "parameter" if isinstance(child, nn.Parameter) else "buffer"
        return entry | {"kind": kind, "tensor": add_tensor(child)}
    entry["args"] = encode_value(list(node.args), index_of)
    if node.op == "output":
        return entry | {"kind": "output"}
    if node.target == GUARD:
        guard = attribute(node)
        return entry | {"kind": "guard", "inputs": guard.dumps(), "relations": guard.dump_relations()}
    entry["kwargs"] = {key: encode_value(argument, index_of) for key, argument in node.kwargs.items()}
    return entry | {"kind": "call", "op": name_of(node.target, kernels), "notes": notes(node)}


def _identifier(name: str) -> str:
    if not name.isidentifier() or keyword.iskeyword(name):
        raise QuantizationError(f"{name!r} is not a valid name for a node or an argument")
    return name


def _path(path: str) -> str:
    if not _PATH.fullmatch(path) or any(part.startswith("__") or hasattr(nn.Module, part) for part in path.split(".")):
        raise QuantizationError(f"{path!r} is not a valid name for a tensor. Use letters, digits, '_', '-' and spaces")
    return path
