"""A graph in ComfyUI's API format, and the faults that one can have."""

import difflib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..errors import InputError
from .limits import MAX_NODES, TOO_MANY_NODES, abridged

_NODE_KEYS = ("class_type", "inputs", "_meta")
_PROBLEMS_TO_SHOW = 20


class Untyped(str):
    """Text from YAML or the command line. The input that receives it decides whether `007` or `no` is text."""


class Link(NamedTuple):
    node: str
    output: int | str
    """A position, or until the graph is checked, the output's name."""


@dataclass
class Node:
    id: str
    class_type: str
    inputs: dict[str, Any]
    title: str | None = None

    def __str__(self) -> str:
        return f"node {self.id} ({self.class_type})"

    @property
    def links(self) -> dict[str, Link]:
        return {name: value for name, value in self.inputs.items() if isinstance(value, Link)}


Graph = dict[str, Node]


@dataclass(frozen=True)
class Problem:
    node: str
    class_type: str | None
    input: str | None
    message: str

    def __str__(self) -> str:
        kind = f" ({self.class_type})" if self.class_type else ""
        return abridged(f"node {self.node}{kind}{f', input {self.input}' if self.input else ''}: {self.message}")


class GraphError(InputError):
    """Everything that is wrong with a graph."""

    def __init__(self, problems: Sequence[Problem]) -> None:
        self.problems = list(problems)
        lines = [str(problem) for problem in problems[:_PROBLEMS_TO_SHOW]]
        if len(problems) > len(lines):
            lines.append(f"and {len(problems) - len(lines)} more")
        heading = [f"The workflow has {len(problems)} problems:"] if len(problems) > 1 else []
        super().__init__("\n  ".join(heading + lines))


def nearest(name: str, known: Iterable[str]) -> str | None:
    by_folded = {candidate.casefold(): candidate for candidate in known}
    matches = difflib.get_close_matches(name[:200].casefold(), by_folded, n=1, cutoff=0.65)
    return by_folded[matches[0]] if matches else None


def suggestion(name: str, known: Iterable[Any]) -> str:
    """The nearest of `known`, or else the first few."""
    names = [str(candidate) for candidate in known]
    if match := nearest(name, names):
        return f"Did you mean {match}?"
    return f"Use one of: {', '.join(names[:10])}{', ...' * (len(names) > 10)}." if names else "There are none."


def as_link(value: list[Any]) -> Link | None:
    if len(value) != 2 or not all(type(part) is int or isinstance(part, str) for part in value):
        return None
    node, output = value
    is_position = isinstance(output, str) and output.isdecimal() and len(output) < 10
    return Link(str(node), int(output) if is_position else output)


def _node_from(node_id: str, entry: Any, strict: bool) -> Node | Problem:
    if not isinstance(entry, dict):
        return Problem(node_id, None, None, "this is not a node. Give it a class_type and inputs.")
    if strict and (extra := next((key for key in entry if key not in _NODE_KEYS), None)) is not None:
        return Problem(node_id, None, None, f"{extra!r} is no part of a node. Give a class_type and inputs.")
    class_type, inputs, meta = entry.get("class_type"), entry.get("inputs") or {}, entry.get("_meta")
    if not isinstance(class_type, str):
        return Problem(node_id, None, None, "it has no class_type. Add one, or export again with its pack installed.")
    if not isinstance(inputs, dict):
        return Problem(node_id, class_type, None, "its inputs must be names with values, such as `fps: 16`.")
    inputs = {name: (isinstance(value, list) and as_link(value)) or value for name, value in inputs.items()}
    title = meta.get("title") if isinstance(meta, dict) else None
    return Node(node_id, str(class_type), inputs, str(title) if title else None)


def from_api(entries: dict[str, Any], strict: bool) -> Graph:
    """With `strict`, a key that means nothing is taken for a typing mistake."""
    if len(entries) > MAX_NODES:
        raise InputError(TOO_MANY_NODES)
    parsed = [_node_from(node_id, entry, strict) for node_id, entry in entries.items()]
    if problems := [item for item in parsed if isinstance(item, Problem)]:
        raise GraphError(problems)
    return {node.id: node for node in parsed if isinstance(node, Node)}


def to_api(graph: Graph) -> dict[str, Any]:
    return {
        node.id: {
            "class_type": node.class_type,
            "inputs": node.inputs | {name: list(link) for name, link in node.links.items()},
            **({"_meta": {"title": node.title}} if node.title else {}),
        }
        for node in graph.values()
    }
