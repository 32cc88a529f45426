"""Where the widgets on a subgraph's node lead."""

from collections.abc import Iterator
from typing import NamedTuple

from ...errors import InputError
from ..limits import MAX_HOPS
from .ui_canvas import SUBGRAPH_INPUTS, SUBGRAPH_OUTPUTS, Canvas, SavedNode

_OWN_INPUTS = "-1"


class Inner(NamedTuple):
    node: SavedNode
    input: str


def _readers(inside: Canvas, slot: int) -> Iterator[Inner]:
    sources = {(SUBGRAPH_INPUTS, slot)}
    for _ in range(MAX_HOPS):
        wires = [wire for wire in inside.wires.values() if (wire.source, wire.source_slot) in sources]
        sources = set()
        for wire in wires:
            if wire.target == SUBGRAPH_OUTPUTS:
                raise InputError("it also passes straight out of its subgraph. Set the inputs that it leads to.")
            if (node := inside.nodes.get(wire.target)) and node.type.startswith("Reroute") and not node.is_muted:
                sources.add((wire.target, 0))
            elif node:
                yield from (Inner(node, each["name"]) for each in node.inputs if inside.wire_of(each) is wire)
        if not sources:
            return


def shown_names(subgraph: SavedNode) -> dict[str, str]:
    """Each input's name, by that name and by the label that the canvas shows for it."""
    assert subgraph.inside is not None
    inputs = [*(subgraph.inside.saved.get("inputs") or []), *subgraph.inputs]
    labels = {each["label"]: each["name"] for each in inputs if each.get("label")}
    proxies = [proxy[1] for proxy in subgraph.properties.get("proxyWidgets") or []]
    return labels | {name: name for name in [*(each["name"] for each in inputs), *proxies]}


def _behind(subgraph: SavedNode, name: str) -> list[Inner]:
    inside = subgraph.inside
    assert inside is not None
    for slot, declared in enumerate(inside.saved.get("inputs") or []):
        if declared["name"] == name:
            return list(_readers(inside, slot))
    # Older files show an inner node's widget with no input for it.
    proxies = subgraph.properties.get("proxyWidgets") or []
    owners = [inside.nodes.get(str(proxy[0])) for proxy in proxies if proxy[1] == name and str(proxy[0]) != _OWN_INPUTS]
    if len(found := [Inner(owner, name) for owner in owners if owner]) > 1:
        raise InputError(f"{name} fits nodes {', '.join(inner.node.id for inner in found)}. Use one of those ids.")
    return found


def inner_inputs(subgraph: SavedNode, name: str) -> Iterator[Inner]:
    """The inputs of ordinary nodes that take the value of this one, through any subgraphs inside."""
    for inner in _behind(subgraph, name):
        if inner.node.inside:
            yield from inner_inputs(*inner)
        else:
            yield inner
