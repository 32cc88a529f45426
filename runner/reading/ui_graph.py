"""Converts the UI format, which Save writes, to the graph that the browser would export."""

import functools
from dataclasses import dataclass
from typing import Any

from ...errors import InputError
from ...log import warn
from ..catalog import Catalog, InputSpec, types_match
from ..graph import Graph, GraphError, Link, Node, Problem
from ..limits import MAX_HOPS, MAX_PROBLEMS
from ..values import wrapped
from .ui_broadcasts import BROADCAST_NODES
from .ui_canvas import SET_NODE, SUBGRAPH_INPUTS, SUBGRAPH_OUTPUTS, Canvas, SavedNode, Wire, unfold
from .ui_migrations import custom_combo_index, custom_combo_values, video_helper_values
from .ui_named_values import reconciled
from .ui_text import expand_file_name, expand_prompt
from .ui_widgets import default_values, positional_values

_PRIMITIVE, _GET = "PrimitiveNode", "GetNode"
_PASSING_ON = ("Reroute", "Reroute (rgthree)", SET_NODE, _GET)
# These only set other nodes' modes, which the file holds already, or decorate the canvas.
_RGTHREE_CONTROLS = (
    *("Fast Muter", "Fast Bypasser", "Fast Groups Muter", "Fast Groups Bypasser", "Fast Actions Button"),
    *("Mute / Bypass Relay", "Mute / Bypass Repeater", "Node Collector", "Label", "Bookmark"),
)
_BROWSER_ONLY = {
    *(_PRIMITIVE, *_PASSING_ON, *BROADCAST_NODES, "Note", "MarkdownNote"),
    *(f"{name} (rgthree)" for name in _RGTHREE_CONTROLS),
}


@dataclass(frozen=True)
class _Constant:
    """Where a wire ends in a value: a primitive's, or that of a widget on a subgraph's node."""

    value: Any
    is_from_primitive: bool = False


def _bypass_input(node: SavedNode, slot: int, wanted: Any) -> dict[str, Any] | None:
    """The input that a bypassed node hands on: the one opposite, else the first of the right type."""
    inputs, given = node.inputs, node.outputs[slot].get("type")
    opposite = inputs[slot : slot + 1]
    if wanted in ("*", ""):
        return next(iter(opposite + inputs), None)
    fitting = [item for item in inputs if types_match(item["type"], given) and types_match(item["type"], wanted)]
    exact = [item for item in inputs if item["type"] == wanted]
    return next(iter([item for item in opposite if item in fitting] + exact + fitting), None)


def _setter_for(getter: SavedNode) -> SavedNode:
    canvas: Canvas | None = getter.canvas
    while canvas:
        if setter := canvas.setters.get(getter.set_name):
            return setter
        canvas = canvas.owner.canvas if canvas.owner else None
    raise InputError(f"it comes from GetNode {getter.id}, which has no SetNode of that name. Add one.")


class _Converter:
    def __init__(self, workflow: dict[str, Any], catalog: Catalog) -> None:
        self._top, self._catalog = unfold(workflow), catalog
        self._values: dict[SavedNode, dict[str, Any]] = {}

    def convert(self) -> Graph:
        graph: Graph = {}
        problems: list[Problem] = []
        for node in self._top.all_nodes():
            if node.is_muted or node.is_bypassed or node.inside or node.type in _BROWSER_ONLY:
                continue
            try:
                if node.type in self._catalog:
                    graph[node.id] = self._converted(node)
                elif any(slot.get("link") is not None or slot.get("links") for slot in node.inputs + node.outputs):
                    raise InputError(self._why_unknown(node))
                else:
                    warn(f"Node {node.id} ({node.type}) is unknown and linked to nothing, so it is left out.")
            except GraphError as error:  # It may be of another node, whose value this one needs.
                problems += [problem for problem in error.problems if problem not in problems]
            except InputError as error:
                problems.append(Problem(node.id, node.type, None, str(error)))
            if len(problems) >= MAX_PROBLEMS:
                break
        if problems:
            raise GraphError(problems)
        return graph

    def _why_unknown(self, node: SavedNode) -> str:
        if node.type.startswith(("workflow>", "workflow/")):
            return "it is a group node, which only the browser unpacks. Make it a subgraph, or use Export (API)."
        if node.type == "Random Unmuter (rgthree)":
            return "it picks a node to unmute, which only the browser does. Remove it, or use Export (API)."
        return self._catalog.why_unknown(node.type)

    def _converted(self, node: SavedNode) -> Node:
        spec = self._catalog[node.type]
        values = dict(self._widget_values(node))
        specs = spec.inputs_given(values)
        final: dict[str, Any] = {}
        for slot in node.inputs:
            name = slot["name"]
            source = self._source(node.canvas, node.canvas.wire_of(slot), slot.get("type"))
            if isinstance(source, Link):
                final[name] = source
            elif source and not source.is_from_primitive:
                final[name] = wrapped(source.value)
            elif source and name in values:
                values[name] = source.value
        inputs = {name: self._exported(node, specs.get(name), value) for name, value in values.items()} | final
        if node.type == "CustomCombo":
            inputs["index"] = custom_combo_index(values if isinstance(inputs["choice"], Link) else inputs)
        return Node(node.id, node.type, inputs, self._title(node))

    def _exported(self, node: SavedNode, spec: InputSpec | None, value: Any) -> Any:
        if spec and isinstance(value, str):
            if spec.options.get("dynamicPrompts"):
                return expand_prompt(value)
            # The browser does this only for ComfyUI's own save nodes, and for Video Helper Suite's.
            is_saver = node.type.startswith("Save") or node.type.endswith("Save") or node.type == "VHS_VideoCombine"
            if spec.name == "filename_prefix" and is_saver:
                return expand_file_name(value, self._value_by_names)
        return wrapped(value)

    def _title(self, node: SavedNode) -> Any:
        display_name = self._catalog[node.type].display_name if node.type in self._catalog else None
        return node.saved.get("title") or display_name or node.type

    @functools.cached_property
    def _nodes_by_name(self) -> dict[str, SavedNode]:
        """The first of each name. A name for search and replace comes before a title."""
        nodes = list(self._top.all_nodes())[::-1]
        named = {name: node for node in nodes if isinstance(name := node.properties.get("Node name for S&R"), str)}
        return {str(self._title(node)): node for node in nodes} | named

    def _value_by_names(self, node_name: str, widget: str) -> Any:
        node = self._nodes_by_name.get(node_name)
        return self._widget_values(node).get(widget) if node else None

    def _widget_values(self, node: SavedNode) -> dict[str, Any]:
        if node not in self._values:
            if node.inside:
                values = self._subgraph_values(node, node.inside)
            elif node.type in self._catalog:
                try:
                    values = self._saved_values(node)
                except InputError as error:
                    raise GraphError([Problem(node.id, node.type, None, str(error))]) from None
            else:
                saved = node.values or list(node.named_values.values())
                values = {"value": saved[0]} if node.type == _PRIMITIVE and saved else {}
            owner = node.canvas.owner
            self._values[node] = values | (_proxied_values(owner, str(node.saved["id"])) if owner else {})
        return self._values[node]

    def _saved_values(self, node: SavedNode) -> dict[str, Any]:
        spec = self._catalog[node.type]
        if isinstance(saved := node.values, dict):  # Some packs save by name.
            saved = video_helper_values(spec, saved) if node.type.startswith("VHS_") else saved
            return default_values(spec, saved) | saved
        if node.type == "CustomCombo":
            return custom_combo_values(saved or list(node.named_values.values()))
        names = [slot["name"] for slot in node.inputs if slot.get("widget")]
        return reconciled(node, default_values(spec, node.named_values), lambda: positional_values(spec, saved, names))

    def _subgraph_values(self, node: SavedNode, inside: Canvas) -> dict[str, Any]:
        """Each input that leads to a widget inside is a widget of the subgraph's node, and starts with its value."""
        values = {}
        for declared in inside.saved.get("inputs") or []:
            for link_id in declared.get("linkIds") or []:
                wire = inside.wires.get(str(link_id))
                target = inside.nodes.get(wire.target) if wire else None
                if target is None:
                    continue
                name = next((slot["name"] for slot in target.inputs if inside.wire_of(slot) is wire), None)
                if name in self._widget_values(target):
                    values[declared["name"]] = self._widget_values(target)[name]
                    break
        if node.properties.get("proxyWidgets"):
            return values | _proxied_values(node, "-1")
        return reconciled(node, values, lambda: _promoted_values(node, values))

    def _source(self, canvas: Canvas, wire: Wire | None, wanted: Any) -> Link | _Constant | None:
        """Follow a wire back to a node that runs, or to a value. None if it ends in nothing."""
        for _ in range(MAX_HOPS):
            if wire is None:
                return None
            if wire.source == SUBGRAPH_INPUTS and (owner := canvas.owner):
                declared = canvas.saved["inputs"][wire.source_slot]
                name, wanted = declared["name"], declared.get("type")
                canvas, wire = owner.canvas, owner.wire_into(name)
                if wire is None:
                    values = self._widget_values(owner)
                    return _Constant(values[name]) if name in values else None
                continue
            node, slot = canvas.nodes.get(wire.source), wire.source_slot
            if node is None or node.is_muted:
                return None
            if node.is_bypassed:
                passed = _bypass_input(node, slot, wanted)
                wire, wanted = (canvas.wire_of(passed), passed["type"]) if passed else (None, wanted)
            elif node.inside:
                canvas = node.inside
                ends = (w for w in canvas.wires.values() if (w.target, w.target_slot) == (SUBGRAPH_OUTPUTS, slot))
                wire = next(ends, None)
            elif node.type == _PRIMITIVE:
                return self._primitive(node)
            elif node.type in _PASSING_ON:
                node = _setter_for(node) if node.type == _GET else node
                canvas, wire = node.canvas, node.canvas.wire_of(node.inputs[0])
            else:
                return Link(node.id, slot)
        raise InputError(f"a link into it loops, or passes more than the limit of {MAX_HOPS} reroutes. Link it anew.")

    def _primitive(self, node: SavedNode) -> _Constant | None:
        value = self._widget_values(node).get("value")
        if isinstance(value, str) and node.properties.get("Run widget replace on values"):
            value = expand_file_name(value, self._value_by_names)
        return None if value is None else _Constant(value, is_from_primitive=True)


def _promoted_values(subgraph: SavedNode, defaults: dict[str, Any]) -> dict[str, Any]:
    if len(subgraph.values) > len(defaults):
        raise InputError(
            f"subgraph node {subgraph.id} has {len(subgraph.values)} saved values for {len(defaults)} widgets, so they "
            "may be shifted. Open the workflow in ComfyUI, and save it again or use Export (API)."
        )
    return defaults | dict(zip(defaults, subgraph.values, strict=False))


def _proxied_values(subgraph: SavedNode, inner_id: str) -> dict[str, Any]:
    """Older files list whose widget each of a subgraph node's values is for. The id -1 means its own inputs."""
    pairs = zip(subgraph.properties.get("proxyWidgets") or [], subgraph.values, strict=False)
    return {
        proxy[1]: value
        for proxy, value in pairs
        if str(proxy[0]) == inner_id and value is not None and proxy[1] != "control_after_generate"
    }


def from_ui(workflow: dict[str, Any], catalog: Catalog) -> Graph:
    try:
        return _Converter(workflow, catalog).convert()
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise InputError(
            f"The workflow is not as ComfyUI saves it ({type(error).__name__}: {error}). "
            "Open it in ComfyUI, and save it again or use Export (API)."
        ) from error
