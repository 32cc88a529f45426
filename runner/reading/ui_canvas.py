"""The UI format's nodes and links, with each use of a subgraph unfolded."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ...errors import InputError
from ..limits import MAX_NODES, MAX_SUBGRAPH_NESTING, TOO_MANY_NODES
from .ui_broadcasts import with_broadcast_links

SUBGRAPH_INPUTS, SUBGRAPH_OUTPUTS = "-10", "-20"
SET_NODE = "SetNode"
_MUTED, _BYPASSED = 2, 4


@dataclass(frozen=True)
class Wire:
    source: str
    source_slot: int
    target: str
    target_slot: int


@dataclass(eq=False)
class SavedNode:
    saved: dict[str, Any]
    canvas: "Canvas"
    inside: "Canvas | None" = None
    """For a subgraph that is neither muted nor bypassed."""

    def __str__(self) -> str:
        return f"node {self.id} ({self.inside.saved.get('name') if self.inside else self.type})"

    @property
    def id(self) -> str:
        """As the browser exports it: the ids of the subgraphs around it, then its own."""
        return f"{self.canvas.owner.id}:{self.saved['id']}" if self.canvas.owner else str(self.saved["id"])

    @property
    def type(self) -> str:
        return str(self.saved["type"])

    @property
    def is_muted(self) -> bool:
        return self.saved.get("mode") == _MUTED

    @property
    def is_bypassed(self) -> bool:
        return self.saved.get("mode") == _BYPASSED

    @property
    def inputs(self) -> list[dict[str, Any]]:
        return self.saved.get("inputs") or []

    @property
    def outputs(self) -> list[dict[str, Any]]:
        return self.saved.get("outputs") or []

    @property
    def values(self) -> Any:
        return self.saved.get("widgets_values") or []

    @property
    def named_values(self) -> dict[str, Any]:
        return self.saved.get("widgets_values_named") or {}

    @property
    def properties(self) -> dict[str, Any]:
        return self.saved.get("properties") or {}

    @property
    def set_name(self) -> str:
        """What a Set node and its Get nodes share."""
        return repr(self.values[:1])

    def wire_into(self, name: str) -> Wire | None:
        return next((self.canvas.wire_of(slot) for slot in self.inputs if slot["name"] == name), None)


@dataclass(eq=False)
class Canvas:
    """The top graph, or one use of a subgraph."""

    saved: dict[str, Any]
    wires: dict[str, Wire]
    owner: SavedNode | None
    nodes: dict[str, SavedNode] = field(default_factory=dict)

    def wire_of(self, slot: dict[str, Any]) -> Wire | None:
        return self.wires.get(str(slot.get("link")))

    @functools.cached_property
    def setters(self) -> dict[str, SavedNode]:
        """The first Set node of each name."""
        return {node.set_name: node for node in reversed(self.nodes.values()) if node.type == SET_NODE}

    def all_nodes(self) -> Iterator[SavedNode]:
        for node in self.nodes.values():
            yield node
            if node.inside:
                yield from node.inside.all_nodes()


def _wires_of(saved: dict[str, Any]) -> dict[str, Wire]:
    wires = {}
    for link in filter(None, saved.get("links") or []):
        if isinstance(link, dict):
            link = [link[key] for key in ("id", "origin_id", "origin_slot", "target_id", "target_slot")]
        wires[str(link[0])] = Wire(str(link[1]), int(link[2]), str(link[3]), int(link[4]))
    return wires


def _subgraphs_in(saved: dict[str, Any]) -> Iterator[dict[str, Any]]:
    for subgraph in (saved.get("definitions") or {}).get("subgraphs") or []:
        yield subgraph
        yield from _subgraphs_in(subgraph)


def unfold(workflow: dict[str, Any]) -> Canvas:
    subgraphs = {subgraph["id"]: subgraph for subgraph in _subgraphs_in(workflow)}
    count = 0

    @functools.cache
    def wired(subgraph_id: str | None) -> tuple[dict[str, Any], dict[str, Wire]]:
        saved = with_broadcast_links(workflow if subgraph_id is None else subgraphs[subgraph_id])
        return saved, _wires_of(saved)

    def fill(canvas: Canvas, depth: int) -> Canvas:
        nonlocal count
        if depth > MAX_SUBGRAPH_NESTING:
            raise InputError(
                f"Subgraph {canvas.saved.get('name')!r} holds itself, or nests deeper than the limit of "
                f"{MAX_SUBGRAPH_NESTING}. Unpack it."
            )
        for saved in canvas.saved["nodes"]:
            count += 1
            if count > MAX_NODES:
                raise InputError(TOO_MANY_NODES)
            node = SavedNode(saved, canvas)
            if canvas.nodes.setdefault(str(saved["id"]), node) is not node:
                raise InputError(f"Two nodes have the id {node.id}. Open the workflow in ComfyUI and save it again.")
            if node.type in subgraphs and not (node.is_muted or node.is_bypassed):
                node.inside = fill(Canvas(*wired(node.type), node), depth + 1)
        return canvas

    return fill(Canvas(*wired(None), None), 0)
