"""Applies `--set ID.INPUT=VALUE`."""

import re
from typing import Any

from ...errors import InputError
from ..catalog import GROWING, Catalog, InputSpec
from ..graph import Graph, Node, Untyped, as_link, suggestion

_LINK = re.compile(r"""\[\s*["']?(.+?)["']?\s*,\s*["']?(\w+)["']?\s*\]""")


def _nodes_called(graph: Graph, name: str) -> list[Node]:
    if name in graph:
        return [graph[name]]
    return [node for node in graph.values() if name in (node.title, node.class_type)]


def _target(graph: Graph, path: str) -> tuple[Node, str]:
    # Both a node's name and an input's may hold dots.
    for dot in reversed([index for index, character in enumerate(path) if character == "."]):
        nodes = _nodes_called(graph, path[:dot])
        if len(nodes) > 1:
            raise InputError(f"{path[:dot]} fits nodes {', '.join(node.id for node in nodes)}. Use one of those ids.")
        if nodes:
            return nodes[0], path[dot + 1 :]
    name = path.partition(".")[0]
    names = dict.fromkeys([*graph, *(node.class_type for node in graph.values())])
    raise InputError(f"there is no node {name}. {suggestion(name, names)}")


def _value(graph: Graph, text: str, spec: InputSpec | None) -> Any:
    match = _LINK.fullmatch(text)
    # Text may look like a link, but not where only a link will do.
    is_link = match and (match[1] in graph or (spec and not spec.widget_type and spec.type != "*"))
    return as_link(list(match.groups())) if match and is_link else Untyped(text)


def _apply(graph: Graph, catalog: Catalog, setting: str) -> None:
    path, equals, text = setting.partition("=")
    if not equals or "." not in path:
        raise InputError("write it as ID.INPUT=VALUE, such as video.fps=24.")
    node, name = _target(graph, path)
    specs: dict[str, InputSpec] = {}
    if node.class_type in catalog:
        specs = catalog[node.class_type].inputs_given(node.inputs)
        group = specs.get(name.rpartition(".")[0])
        if name not in specs and name not in node.inputs and not (group and group.type == GROWING):
            raise InputError(f"{node} has no input {name}. {suggestion(name, specs)}")
    node.inputs[name] = _value(graph, text, specs.get(name))


def apply_overrides(graph: Graph, catalog: Catalog, settings: list[str]) -> None:
    for setting in settings:
        try:
            _apply(graph, catalog, setting)
        except InputError as error:
            raise InputError(f"--set {setting}: {error}") from None
