"""Finds the sets of tensors whose channels can be rescaled together without changing what a graph computes."""

from collections import defaultdict
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from pt2e_quant.algorithms.transforms.equivariance import Axes, channel_sizes, equivariance, ways_to_hold
from pt2e_quant.base.torch_internals import ASSERT_METADATA
from pt2e_quant.flow.simulation import observer_at, unobserved
from pt2e_quant.graph import aliasing, ops
from pt2e_quant.graph.builder import Builder
from pt2e_quant.graph.modules import set_tensor
from pt2e_quant.graph.nodes import arguments, attribute, graphs, is_float, module_of, note, notes, op_of, operand, value
from pt2e_quant.graph.state import KEEPS_STRUCTURE
from pt2e_quant.layers import is_layer
from pt2e_quant.layers.kind import Affine
from pt2e_quant.observers.given import GivenObserver

aten = torch.ops.aten

_NORMS = frozenset({aten.layer_norm, aten.rms_norm, aten.group_norm, aten.batch_norm})
SHAPE_READERS = frozenset({aten.sym_size, ASSERT_METADATA.overloadpacket})


@dataclass
class Link:
    """Tensors to divide by a factor for each channel, and the layers whose weights multiply by it again."""

    channels: int
    tensors: dict[Node, Axes] = field(default_factory=dict)
    producers: list[Node] = field(default_factory=list)  # the layers, norms and constants that absorb the division
    consumers: list[Node] = field(default_factory=list)

    @property
    def source(self) -> Node:
        """Without producers, this is the tensor to multiply."""
        return unobserved(operand(self.consumers[0]))

    @property
    def follows_kernel(self) -> bool:
        """Say whether a multiplication may come between a kernel and the quantization that it would fuse."""
        source = self.source
        while op_of(source) in ops.MOVEMENT:
            source = operand(source)
        return not (op_of(source) in _NORMS or source.op == "placeholder")


def find_links(model: GraphModule) -> list[Link]:
    return [link for module in graphs(model) for link in _links_in(module)]


def apply_factors(link: Link, factors: Tensor) -> None:
    """Divide a link's tensors by `factors`. The graph's result stays the same."""
    if not link.producers:
        _insert_product(link, 1 / factors)
    for node in link.producers:
        if Affine.of(node):
            _scale_weight(node, 1 / factors.view(Affine.at(node).groups, -1, 1, 1))
        for parameter in _parameters(node)[op_of(node) in Affine.ops :]:
            shaped = _shaped(factors, node, link.tensors[node]) if parameter is node else factors
            replace_constant(parameter, attribute(parameter) / shaped)
    for layer in link.consumers:
        _scale_weight(layer, factors.view(Affine.at(layer).groups, 1, -1, 1))
        _note_factors(layer, "input_factors", _shaped(factors, operand(layer), (Affine.at(layer).channel_axis,)))
    for node, axes in link.tensors.items():
        if is_layer(node):
            _note_factors(node, "output_factors", _shaped(factors, node, axes))


def _links_in(module: GraphModule) -> list[Link]:
    written, links = aliasing.written(module.graph), []
    waiting = dict.fromkeys(layer for layer in module.graph.nodes if _is_free_layer(layer, written))
    alone: dict[tuple[Node, int], list[Node]] = defaultdict(list)
    while waiting:
        layer = next(iter(waiting))
        if (link := _spread(layer, written)) is not None:
            links.append(link)
        elif KEEPS_STRUCTURE not in module.meta:
            alone[unobserved(operand(layer)), Affine.at(layer).channel_axis].append(layer)
        for each in link.consumers if link else [layer]:
            waiting.pop(each, None)
    return links + [link for layers in alone.values() if (link := _multiplied(layers, written))]


def _spread(start: Node, written: set[Node]) -> Link | None:
    """Follow a layer's input back to the constants that can absorb a factor, and on to all else that reads it."""
    axes: Axes = (Affine.at(start).channel_axis,)
    link = Link(channel_sizes(operand(start), axes)[0])
    pending = [(operand(start), axes)]
    while pending:
        node, axes = pending.pop()
        if node in link.tensors and link.tensors[node] == axes:
            continue
        if node in link.tensors or node in written or link.channels < 2:
            return None
        link.tensors[node] = axes
        if _absorbs(node, axes, written):
            link.producers.append(node)
        elif sources := equivariance(node, axes, link.tensors):
            pending += sources.items()
        else:
            return None
        for user in (user for user in node.users if op_of(user) not in SHAPE_READERS):
            if Affine.of(user):
                if not (_is_free_layer(user, written) and axes == (Affine.at(user).channel_axis,)):
                    return None
                link.consumers.append(user)
                continue
            ways = ways_to_hold(user, link.channels) if is_float(user) else []
            way = next((way for way in ways if (equivariance(user, way, link.tensors) or {}).get(node) == axes), None)
            if way is None:
                return None
            pending.append((user, way))
    link.consumers.sort()
    return link if _is_consistent(link) else None


def _is_consistent(link: Link) -> bool:
    """A product of two divided tensors, for one, would be divided twice."""
    for node, axes in link.tensors.items():
        divided = {source for source in node.all_input_nodes if source in link.tensors}
        if node in link.producers:
            expected = {operand(node)} if node in link.consumers else set()
        else:
            expected = set(equivariance(node, axes, link.tensors) or ())
        if divided != expected:
            return False
    return True


def _multiplied(layers: list[Node], written: set[Node]) -> Link | None:
    """Link layers to a new multiplication of their common input, unless that would undo a backend's fusion."""
    axes, inputs = (Affine.at(layers[0]).channel_axis,), {operand(layer) for layer in layers}
    link = Link(channel_sizes(operand(layers[0]), axes)[0], consumers=layers)
    link.tensors = dict.fromkeys(filter(observer_at, inputs), axes)
    for node in link.tensors:
        is_own = operand(node) is link.source and set(node.users) <= set(layers)
        if not is_own or isinstance(attribute(node), GivenObserver):
            return None
    is_static = any(not attribute(node).encoding.dynamic for node in link.tensors)
    stays_quantized = is_static and link.follows_kernel and op_of(link.source) not in ops.ACTIVATIONS
    return None if stays_quantized or link.source in written or link.channels < 2 else link


def _is_free_layer(node: Node, written: set[Node]) -> bool:
    return op_of(node) in Affine.ops and is_own_constant(operand(node, 1), written)


def _absorbs(node: Node, axes: Axes, written: set[Node]) -> bool:
    op = op_of(node)
    if node.op == "get_attr":
        return True  # it is in the link, so all its readers are
    if op not in Affine.ops | _NORMS or arguments(node)["weight"] is None:
        return False
    if op in Affine.ops:
        axis = Affine.at(node).channel_axis
    else:
        axis = value(node).dim() - 1 if op in (aten.layer_norm, aten.rms_norm) else 1
    given = [arguments(node).get(name) for name in ("weight", "bias")]
    vectors = [each for each in given[op in Affine.ops :] if each is not None]
    return (
        axes == (axis,)
        and all(is_own_constant(each, written) for each in given if each is not None)
        and all(list(value(each).shape) == channel_sizes(node, axes) for each in vectors)
    )


def is_own_constant(node: Node, written: set[Node]) -> bool:
    while observer_at(node) and len(node.users) == 1 and not isinstance(attribute(node), GivenObserver):
        node = operand(node)
    return node.op == "get_attr" and len(node.users) == 1 and node not in written and is_float(node)


def _parameters(producer: Node) -> list[Node]:
    if producer.op == "get_attr":
        return [producer]
    given = (arguments(producer).get(name) for name in ("weight", "bias"))
    return [unobserved(each) for each in given if each is not None]


def weight_of(layer: Node) -> Tensor:
    """Return a layer's weight as [groups, outputs, input channels, taps]."""
    weight = attribute(unobserved(operand(layer, 1))).detach().float()
    return Affine.at(layer).as_matrices(weight).unflatten(2, (-1, weight.shape[2:].numel()))


def _scale_weight(layer: Node, factors: Tensor) -> None:
    stored = unobserved(operand(layer, 1))
    replace_constant(
        stored, Affine.at(layer).as_weight((weight_of(layer) * factors).flatten(2), attribute(stored).shape)
    )


def replace_constant(stored: Node, tensor: Tensor) -> None:
    set_tensor(module_of(stored), str(stored.target), tensor.to(attribute(stored).dtype))


def _insert_product(link: Link, multipliers: Tensor) -> None:
    source, axis = link.source, Affine.at(link.consumers[0]).channel_axis
    readers = [*link.tensors, *(layer for layer in link.consumers if operand(layer) is source)]
    build = Builder(min(readers), link.consumers[0])
    shaped = _shaped(multipliers, source, (axis,)).to(value(source).dtype)
    product = build.call(aten.mul.Tensor, source, build.constant(shaped, f"{source.name}_smoothing"))
    note(product, rescales=True)
    for reader in readers:
        reader.replace_input_with(source, product)


def _shaped(factors: Tensor, node: Node, axes: Axes) -> Tensor:
    """Shape a factor for each channel so that it broadcasts over a node's result."""
    sizes = dict(zip(axes, channel_sizes(node, axes), strict=True))
    ascending = factors.view(*sizes.values()).permute([axes.index(axis) for axis in sorted(axes)])
    return ascending.reshape([sizes.get(axis, 1) for axis in range(min(axes), value(node).dim())])


def _note_factors(layer: Node, name: str, factors: Tensor) -> None:
    """Let a report compare the layer's tensors with the float model's."""
    total = factors.cpu().double() * torch.tensor(notes(layer).get(name, 1.0))
    decimals = 10 ** (4 - total.log10().floor())  # saved files hold notes as text
    note(layer, **{name: ((total * decimals).round() / decimals).tolist()})
