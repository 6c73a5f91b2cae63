"""Rotates activations, and the weights around them to match, so that no channel stands out."""

import math
from collections import Counter, defaultdict
from functools import lru_cache

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from pt2e_quant.algorithms.transforms.links import replace_constant
from pt2e_quant.algorithms.transforms.streams import NORMS, Stream, find_streams, gains_of, is_reader
from pt2e_quant.flow.prepare import observer_nodes
from pt2e_quant.flow.simulation import unobserved
from pt2e_quant.graph import aliasing
from pt2e_quant.graph.builder import Builder
from pt2e_quant.graph.nodes import arguments, attribute, note, notes, op_of, operand, value
from pt2e_quant.graph.state import IS_PIECE, KEEPS_STRUCTURE
from pt2e_quant.layers.kind import Gemm, Kind
from pt2e_quant.observers.given import GivenObserver

aten = torch.ops.aten

_LAYERS_FOR_EACH_PRODUCT = 8  # that a rotation has to serve, where it does not fold
_LONGEST_RUN, _SHORTEST_RUN = 64, 8  # of a rotation that is computed on each call


def fold_rotations(module: GraphModule) -> None:
    for stream in find_streams(module):
        if _pays(stream, module):
            _rotate(stream)


def rotate_on_each_call(module: GraphModule, *, only_static: bool) -> None:
    """Put a Hadamard transform before the quantized inputs that are not rotated yet."""
    written, nodes = aliasing.written(module.graph), observer_nodes(module)
    uses = Counter(node.target for node in nodes)
    for node in nodes if KEEPS_STRUCTURE not in module.meta else ():
        observer, layers = attribute(node), list(node.users)
        is_own = uses[node.target] == 1 and not isinstance(observer, GivenObserver) and node not in written
        are_free = all(
            is_reader(x, written) and operand(x) is node and not notes(x).get("rotated_input") for x in layers
        )
        if not (layers and is_own and are_free) or (only_static and observer.encoding.dynamic):
            continue
        if (size := math.gcd(value(node).shape[-1], _LONGEST_RUN)) >= _SHORTEST_RUN:
            build, matrix = Builder(node, layers[0]), _hadamard(size)
            runs = build.call(aten.unflatten.int, operand(node), -1, [-1, size])
            node.update_arg(0, build.call(aten.flatten.using_ints, _product(build, runs, matrix, "before"), -2))
            for layer in layers:
                _undo_in(layer, matrix)


@lru_cache(maxsize=4)
def rotation(width: int) -> Tensor:
    """Return a fixed, random orthogonal matrix that leaves a vector of ones as it is."""
    noise = torch.randn(width, width, generator=torch.Generator().manual_seed(width), dtype=torch.float64)
    matrix, triangle = torch.linalg.qr(noise)
    matrix *= triangle.diagonal().sign()  # which makes it the same with any LAPACK
    mirror = torch.nn.functional.normalize(matrix.sum(0) - 1, dim=0)
    reflected: Tensor = matrix - 2 * torch.outer(matrix @ mirror, mirror)
    return reflected.float()


def rotated(x: Tensor, matrix: Tensor) -> Tensor:
    """Rotate each run of the last axis."""
    return (x.float().unflatten(-1, (-1, len(matrix))) @ matrix.to(x.device)).flatten(-2)


def _hadamard(size: int) -> Tensor:
    """Random signs keep the mean of inputs that are all positive from gathering in one channel."""
    matrix = torch.ones(1, 1)
    while len(matrix) < size:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return torch.randn(size, 1, generator=torch.Generator().manual_seed(size)).sign() * matrix / size**0.5


def _pays(stream: Stream, module: GraphModule) -> bool:
    """At the edge of a piece, a product cancels that of the next piece."""
    edges = [*stream.entries, *(tensor for tensor, _ in stream.exits)]
    if not edges:
        return True
    if KEEPS_STRUCTURE in module.meta or any(value(node).shape[-1] != stream.width for node in edges):
        return False
    meet = all(node.op == "placeholder" for node in stream.entries) and all(x.op == "output" for _, x in stream.exits)
    layers = len(stream.readers) + len(stream.writers)
    return (meet and IS_PIECE in module.meta) or layers >= _LAYERS_FOR_EACH_PRODUCT * len(set(edges))


def _rotate(stream: Stream) -> None:
    matrix = rotation(stream.width)
    for node in sorted(stream.gains, reverse=True):
        _fold_gains(node, stream.gains[node])
    for layer in stream.readers:
        _undo_in(layer, matrix)
    for node in stream.writers:
        _absorb_in(node, matrix)
    leaving: dict[Node, list[Node]] = defaultdict(list)
    for node, user in stream.exits:
        if node not in stream.entries:
            leaving[node].append(user)
    for node in stream.entries:
        users = [user for user in node.users if (node, user) not in stream.exits]
        _put_between(node, users, matrix, "into")
    for node, users in leaving.items():
        _put_between(node, users, matrix.T, "out of")


def _fold_gains(node: Node, layers: list[Node]) -> None:
    shift = arguments(node).get("bias") if op_of(node) in NORMS else None
    for gain in reversed(gains_of(node)):
        vector = attribute(gain).flatten().float()
        for layer in layers:
            weight = unobserved(operand(layer, 1))
            if gain is shift:
                bias = unobserved(operand(layer, 2))
                replace_constant(bias, attribute(bias) + attribute(weight).float() @ vector)
            else:
                replace_constant(weight, attribute(weight) * vector)
        replace_constant(gain, torch.full_like(attribute(gain), gain is not shift))


def _undo_in(layer: Node, matrix: Tensor) -> None:
    weight = unobserved(operand(layer, 1))
    replace_constant(weight, rotated(attribute(weight), matrix))
    note(layer, rotated_input=True)


def _absorb_in(node: Node, matrix: Tensor) -> None:
    layer = Kind.of(node)
    for stored in map(unobserved, layer.parameters if layer else [node]):
        tensor = attribute(stored)
        is_product = Gemm.of(node) and tensor.dim() == 2  # whose outputs are its rows
        replace_constant(stored, rotated(tensor.T, matrix).T.contiguous() if is_product else rotated(tensor, matrix))
    if layer:
        note(node, output_rotation=len(matrix))


def _put_between(node: Node, users: list[Node], matrix: Tensor, direction: str) -> None:
    product = _product(Builder(min(users), node), node, matrix.contiguous(), direction)
    for user in users:
        user.replace_input_with(node, product)


def _product(build: Builder, x: Node, matrix: Tensor, direction: str) -> Node:
    constant = build.constant(matrix.to(value(x).device, value(x).dtype), "rotation")
    product = build.call(aten.matmul.default, x, constant)
    note(product, rotation=direction, position=notes(build.origin).get("position"))
    return product
