"""Resolves annotations to a plan: the groups of tensors that share one set of scales."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import networkx as nx
from torch.fx import Graph, Node

from pt2e_quant.base.errors import QuantizationError
from pt2e_quant.graph import aliasing, strides
from pt2e_quant.graph.nodes import describe, is_float, value
from pt2e_quant.numerics import blocks
from pt2e_quant.specs import (
    ANNOTATION,
    DerivedQuantizationSpec,
    EncodedSpec,
    Encoding,
    QuantizationSpec,
    SharedQuantizationSpec,
    Site,
    Spec,
)


@dataclass(eq=False)
class Group:
    """Sites that share one observer."""

    spec: EncodedSpec
    encoding: Encoding  # the spec's, with its block resolved for the tensor
    sites: list[Site]
    sources: list["Group"] = field(default_factory=list)  # what a derived spec is derived from


class Plan(NamedTuple):
    groups: list[Group]  # sources come before what is derived from them
    written: set[Node]


def make_plan(graph: Graph) -> Plan:
    specs, written = dict(_annotated_sites(graph)), aliasing.written(graph)
    explicit = _explicit_groups(specs)
    # Quantizing an output makes a copy, which would cut a tensor off from the views that write or read its memory.
    pinned = strides.pinned(graph)
    uncopied = written | pinned | {(source, node) for node in pinned for source in node.all_input_nodes}
    uncopied |= {source for node in pinned for source in node.all_input_nodes}
    active = [site for site in specs if is_float(producer(site)) and site not in uncopied]
    sharing = nx.Graph()
    sharing.add_nodes_from(explicit[site] for site in active)
    sharing.add_edges_from(_implicit_pairs(active, explicit))

    rank = {group: index for index, group in enumerate(sharing)}
    merged: dict[Group, Group] = {}
    for component in nx.connected_components(sharing):
        lead = min(component, key=lambda group: (isinstance(group.spec, QuantizationSpec), rank[group]))
        merged |= dict.fromkeys(component, Group(lead.spec, lead.encoding, []))
    for site in active:
        merged[explicit[site]].sites.append(site)
    group_of = {site: merged[explicit[site]] for site in active}
    groups = list(dict.fromkeys(group_of.values()))
    for group in groups:
        _check_blocks_agree(group)
    return Plan(_in_derivation_order(groups, group_of), written)


def producer(site: Site) -> Node:
    return site if isinstance(site, Node) else site[0]


def describe_site(site: Site) -> str:
    if isinstance(site, Node):
        return f"the output of {describe(site)}"
    return f"the input '{site[0].name}' of {describe(site[1])}"


def _annotated_sites(graph: Graph) -> Iterator[tuple[Site, Spec]]:
    for node in graph.nodes:
        if (annotation := node.meta.get(ANNOTATION)) is None:
            continue
        strangers = [source for source in annotation.input_qspec_map if source is not None and node not in source.users]
        if strangers:
            raise QuantizationError(
                f"The annotation of {describe(node)} has a spec for '{strangers[0]}', which is not its input."
            )
        inputs = [((source, node), annotation.input_qspec_map.get(source)) for source in node.all_input_nodes]
        for site, spec in (*inputs, (node, annotation.output_qspec)):
            if isinstance(spec, EncodedSpec | SharedQuantizationSpec):
                yield site, spec
            elif spec is not None:
                raise QuantizationError(
                    f"The spec of {describe_site(site)} is a {type(spec).__qualname__}. Use one of pt2e_quant's specs."
                )


def _explicit_groups(specs: dict[Site, Spec]) -> dict[Site, Group]:
    """Each site points to at most one other, so a component has exactly one real spec, or else a cycle."""
    links = nx.DiGraph()
    links.add_nodes_from(specs)
    for site, spec in specs.items():
        if isinstance(spec, SharedQuantizationSpec):
            links.add_edge(site, _known(spec.edge_or_node, specs, f"{describe_site(site)} shares its parameters with"))
    groups: dict[Site, Group] = {}
    for sites in nx.weakly_connected_components(links):
        root = next((site for site in sites if isinstance(specs[site], EncodedSpec)), None)
        if root is None:
            cycle = (site for site, _ in nx.find_cycle(links.subgraph(sites)))
            raise _cycle("Shared", cycle, "Give one of them a spec of its own.")
        spec = specs[root]
        assert isinstance(spec, EncodedSpec)
        groups |= dict.fromkeys(sites, Group(spec, _resolved(spec.encoding, root), list(sites)))
    return groups


def _known(site: Site, known: dict[Site, Spec] | dict[Site, Group], context: str) -> Site:
    """An edge without a spec of its own stands for its producer's output."""
    for candidate in (site, producer(site)):
        if candidate in known:
            return candidate
    raise QuantizationError(
        f"Conflicting specs: {context} {describe_site(site)}, which has no spec. Annotate that too."
    )


def _resolved(encoding: Encoding, site: Site) -> Encoding:
    tensor = producer(site)
    if encoding.block is None or not is_float(tensor):
        return encoding
    is_weight = tensor.op == "get_attr" and not encoding.dynamic
    try:
        sizes = blocks.resolve(encoding.block, value(tensor).dim(), weight=is_weight)
    except QuantizationError as error:
        raise QuantizationError(f"For {describe_site(site)}: {error}") from None
    return encoding._replace(block=blocks.as_block(sizes))


def _implicit_pairs(sites: list[Site], groups: dict[Site, Group]) -> Iterator[tuple[Group, Group]]:
    """Pair up the sites of one tensor that ask for the same encoding, so that it is quantized once."""
    first_seen: dict[tuple[Node, Encoding], Site] = {}
    for site in sites:
        group, owner = groups[site], site if isinstance(site, Node) else site[1]
        if not owner.meta[ANNOTATION].allow_implicit_sharing:
            continue
        earlier = first_seen.setdefault((producer(site), group.encoding), site)
        other = groups[earlier]
        both_observed = isinstance(group.spec, QuantizationSpec) and isinstance(other.spec, QuantizationSpec)
        # A lone input can take its producer's fixed or derived range, but tensors that share with it may not fit.
        adopts = isinstance(earlier, Node) and isinstance(group.spec, QuantizationSpec) and len(group.sites) == 1
        if both_observed or adopts or group.spec == other.spec:
            yield group, other


def _check_blocks_agree(group: Group) -> None:
    block = group.encoding.block
    if block is None or group.encoding.dynamic:
        return
    sizes = blocks.resolve(block, len(block))
    shapes = {site: value(producer(site)).shape for site in group.sites}
    grids = {
        str(blocks.grid(shape, sizes) if len(shape) == len(sizes) else shape): site for site, shape in shapes.items()
    }
    if len(grids) > 1:
        first, second, *_ = grids.values()
        raise QuantizationError(
            f"Conflicting specs: {describe_site(first)} and {describe_site(second)} share {group.encoding} scales, "
            "but have different numbers of blocks. Share a per-tensor spec, or give each its own."
        )


def _in_derivation_order(groups: list[Group], group_of: dict[Site, Group]) -> list[Group]:
    order = nx.DiGraph()
    order.add_nodes_from(groups)
    for group in groups:
        if isinstance(group.spec, DerivedQuantizationSpec):
            context = f"{describe_site(group.sites[0])} is derived from"
            group.sources = [group_of[_known(site, group_of, context)] for site in group.spec.derived_from]
            order.add_edges_from((source, group) for source in group.sources)
            if any(source.encoding.dynamic for source in group.sources):
                raise QuantizationError(
                    f"Conflicting specs: {context} a dynamic spec, which has no scale until it runs. Leave it in float."
                )
    if not nx.is_directed_acyclic_graph(order):
        raise _cycle("Derived", (group.sites[0] for group, _ in nx.find_cycle(order)), "Observe one of them instead.")
    return list(nx.topological_sort(order))


def _cycle(kind: str, sites: Iterable[Site], remedy: str) -> QuantizationError:
    return QuantizationError(f"{kind} specs form a cycle: {' -> '.join(map(describe_site, sites))}. {remedy}")
