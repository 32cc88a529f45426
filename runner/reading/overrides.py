"""Applies `--set ID.INPUT=VALUE`."""

import re
from collections.abc import Sequence
from typing import Any

from ...errors import InputError
from ..catalog import GROWING, Catalog, InputSpec, types_match
from ..graph import Graph, Node, Untyped, as_link, suggestion
from .ui_canvas import SavedNode, unfold
from .ui_shown_widgets import inner_inputs, shown_names

_LINK = re.compile(r"""\[\s*["']?(.+?)["']?\s*,\s*["']?(\w+)["']?\s*\]""")


def _titles(subgraph: SavedNode) -> list[str]:
    titles = subgraph.saved.get("title"), subgraph.inside and subgraph.inside.saved.get("name")
    return [str(title) for title in titles if title]


def _nodes_called(graph: Graph, subgraphs: list[SavedNode], name: str) -> Sequence[Node | SavedNode]:
    if name in graph:
        return [graph[name]]
    return (
        [node for node in graph.values() if name in (node.title, node.class_type)]
        or [node for node in subgraphs if name == node.id]
        or [node for node in subgraphs if name in _titles(node)]
    )


def _target(graph: Graph, subgraphs: list[SavedNode], path: str) -> tuple[Node | SavedNode, str]:
    # Both a node's name and an input's may hold dots.
    for dot in reversed([index for index, character in enumerate(path) if character == "."]):
        nodes = _nodes_called(graph, subgraphs, path[:dot])
        if len(nodes) > 1:
            raise InputError(f"{path[:dot]} fits nodes {', '.join(node.id for node in nodes)}. Use one of those ids.")
        if nodes:
            return nodes[0], path[dot + 1 :]
    name = path.partition(".")[0]
    of_subgraphs = (word for node in subgraphs for word in (node.id, *_titles(node)))
    names = dict.fromkeys([*graph, *(node.class_type for node in graph.values()), *of_subgraphs])
    raise InputError(f"there is no node {name}. {suggestion(name, names)}")


def _value(graph: Graph, text: str, spec: InputSpec | None) -> Any:
    # A script with Windows' line ends leaves one after the value.
    text = text.strip() if spec and spec.type != "STRING" else text.removesuffix("\r")
    match = _LINK.fullmatch(text)
    # Text may look like a link, but not where only a link will do.
    is_link = match and (match[1] in graph or (spec and not spec.widget_type and spec.type != "*"))
    return as_link(list(match.groups())) if match and is_link else Untyped(text)


def _inputs_behind(graph: Graph, subgraph: SavedNode, shown: str) -> list[tuple[Node, str]]:
    if shown not in (names := shown_names(subgraph)):
        raise InputError(f"{subgraph} has no input {shown}. {suggestion(shown, names)}")
    inputs = []
    for node, name in inner_inputs(subgraph, names[shown]):
        if node.id in graph:
            inputs.append((graph[node.id], name))
        elif not node.is_muted and (not node.is_bypassed or _may_hand_on(node, name)):
            raise InputError(f"it goes on through {node}, which does not run. Set the inputs that it leads to.")
    if not inputs:
        raise InputError(f"{shown} of {subgraph} leads to no node that runs, so setting it would change nothing.")
    return inputs


def _may_hand_on(bypassed: SavedNode, name: str) -> bool:
    kind = next((slot.get("type") for slot in bypassed.inputs if slot["name"] == name), None)
    return any(slot.get("links") and types_match(slot.get("type"), kind) for slot in bypassed.outputs)


def _apply(graph: Graph, subgraphs: list[SavedNode], catalog: Catalog, setting: str) -> None:
    path, equals, text = setting.partition("=")
    if not equals or "." not in path:
        raise InputError("write it as ID.INPUT=VALUE, such as video.fps=24.")
    target, shown = _target(graph, subgraphs, path.rstrip())
    for node, name in [(target, shown)] if isinstance(target, Node) else _inputs_behind(graph, target, shown):
        _set(graph, catalog, node, name, text)


def _set(graph: Graph, catalog: Catalog, node: Node, name: str, text: str) -> None:
    specs: dict[str, InputSpec] = {}
    if node.class_type in catalog:
        specs = catalog[node.class_type].inputs_given(node.inputs)
        group = specs.get(name.rpartition(".")[0])
        if name not in specs and name not in node.inputs and not (group and group.type == GROWING):
            raise InputError(f"{node} has no input {name}. {suggestion(name, specs)}")
    node.inputs[name] = _value(graph, text, specs.get(name))


def apply_overrides(graph: Graph, catalog: Catalog, settings: list[str], canvas: dict[str, Any] | None = None) -> None:
    """`canvas` is the UI format that `graph` was made of, which alone knows the subgraphs."""
    subgraphs = [node for node in unfold(canvas).all_nodes() if node.inside] if canvas and settings else []
    for setting in settings:
        try:
            _apply(graph, subgraphs, catalog, setting)
        except InputError as error:
            raise InputError(f"--set {setting}: {error}") from None
