"""Checks a whole graph before any of it runs."""

import graphlib
import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ..errors import InputError
from ..files.file_names import path_fault, prefix_fault, with_dates
from ..log import warn
from .catalog import GROWING, Catalog, InputSpec, types_match
from .graph import Graph, GraphError, Link, Node, Problem, nearest, suggestion
from .limits import MAX_PROBLEMS
from .values import as_text, checked_value, typed_by_looks

# A new node starts with another value, but a file that leaves the input out keeps its result.
_RELEASED_DEFAULTS = {("TacitDecodeToVideo", "fps"): 16.0}
# Looking for a misspelling compares two names at a time, so a huge graph gets it only within these.
_MOST_NAMES_TO_COMPARE, _MOST_UNDECLARED_TO_COMPARE = 200, 1000


def _sources(graph: Graph, node: Node) -> list[str]:
    return [link.node for link in node.links.values() if link.node in graph]


def _needed(graph: Graph, catalog: Catalog) -> set[str]:
    """As in ComfyUI, only what leads to an output runs. An unknown node may be an output."""
    waiting = [n.id for n in graph.values() if n.class_type not in catalog or catalog[n.class_type].is_output]
    needed = set()
    while waiting:
        if (node_id := waiting.pop()) not in needed:
            needed.add(node_id)
            waiting += _sources(graph, graph[node_id])
    return needed


def _sorted(graph: Graph) -> list[str]:
    return list(graphlib.TopologicalSorter({n.id: _sources(graph, n) for n in graph.values()}).static_order())


def running_order(graph: Graph, catalog: Catalog) -> list[Node]:
    needed = _needed(graph, catalog)
    return [graph[node_id] for node_id in _sorted(graph) if node_id in needed]


def _check_prefix(node: Node, prefix: str) -> None:
    if any(character < " " for character in prefix):
        raise InputError(f"{prefix!r} holds a control character, as \\n or \\t in quotes gives. Put / between folders.")
    # For other nodes, characters that Windows refuses are replaced, or are the server's to judge.
    if fault := prefix_fault(with_dates(prefix)) if node.class_type == "TacitDecodeToVideo" else path_fault(prefix):
        raise InputError(fault)
    # Another pack's node may fill it in by itself.
    if "%date:" in prefix and node.class_type.startswith("Save"):
        warn(f"{node} does not fill in %date:...%. Write %year%-%month%-%day% in its filename_prefix.")


def _fix_for_missing(spec: InputSpec) -> str:
    if not spec.widget_type:
        return f"Link it to a {spec.type} output that is not muted."
    return suggestion("", spec.choices) if spec.choices else "Give it a value."


class _Checker:
    def __init__(self, graph: Graph, catalog: Catalog, strict: bool) -> None:
        # A copy, in which values get their declared types.
        self.graph = {node.id: replace(node, inputs=dict(node.inputs)) for node in graph.values()}
        self._catalog, self._strict = catalog, strict
        self._undeclared = 0

    def problems(self) -> Iterator[Problem]:
        yield from self._cycle()
        needed = _needed(self.graph, self._catalog)
        for node in self.graph.values():
            if node.class_type not in self._catalog:
                yield Problem(node.id, node.class_type, None, self._catalog.why_unknown(node.class_type))
            elif node.id in needed:
                yield from self._input_problems(node)

    def _cycle(self) -> Iterator[Problem]:
        try:
            _sorted(self.graph)
        except graphlib.CycleError as error:
            cycle = error.args[1]
            node = self.graph[cycle[1]]
            name = next(name for name, link in node.links.items() if link.node == cycle[0])
            yield Problem(node.id, node.class_type, name, f"the links form a cycle, {' -> '.join(cycle)}. Remove one.")

    def _input_problems(self, node: Node) -> Iterator[Problem]:
        specs = self._catalog[node.class_type].inputs_given(node.inputs)
        for name, value in list(node.inputs.items()):
            try:
                node.inputs[name] = self._checked_input(node, name, value, specs)
            except InputError as error:
                yield Problem(node.id, node.class_type, name, str(error))
        for spec in specs.values():
            if not spec.required or spec.name in node.inputs or spec.type == GROWING:
                continue
            undeclared = (name for name in node.inputs if name not in specs)
            is_misspelt = nearest(spec.name, itertools.islice(undeclared, _MOST_NAMES_TO_COMPARE))
            # The node may have gained it since the graph was saved.
            if "default" in spec.options and spec.widget_type and (self._strict or not is_misspelt):
                default = _RELEASED_DEFAULTS.get((node.class_type, spec.name), spec.default)
                if not self._strict:
                    warn(f"{node} was saved without {spec.name}, which takes its default, {default!r:.80}.")
                node.inputs[spec.name] = default
                continue
            yield Problem(node.id, node.class_type, spec.name, f"it is missing. {_fix_for_missing(spec)}")

    def _checked_input(self, node: Node, name: str, value: Any, specs: dict[str, InputSpec]) -> Any:
        spec = specs.get(name)
        if spec is None:
            self._note_undeclared(node, name, specs)
        if isinstance(value, Link):
            return self._checked_link(value, spec)
        if spec is None:
            return typed_by_looks(value)
        if not value and (spec.type in ("WEBCAM", "AUDIO_RECORD") or (spec.type, name) == ("LOAD_3D", "image")):
            raise InputError("the browser records or renders it as it queues a graph. Use Export (API).")
        if value is None and (spec.required or self._strict):
            raise InputError('it has no value. Give it one; empty text is written "".')
        if value is None and not spec.widget_type:
            return None
        check = self._catalog[node.class_type].checks.get(name)
        value = as_text(value) if check else checked_value(spec, value)
        if name == "filename_prefix" and isinstance(value, str):
            _check_prefix(node, value)
        if check and (fault := check(value)):
            raise InputError(fault)
        return value

    def _note_undeclared(self, node: Node, name: str, specs: dict[str, InputSpec]) -> None:
        group = specs.get(name.rpartition(".")[0])
        if group and group.type == GROWING:
            return
        if self._strict:
            raise InputError(f"there is no such input. {suggestion(name, specs)}")
        self._undeclared += 1
        if self._undeclared > _MOST_UNDECLARED_TO_COMPARE:
            return
        # The browser exports its own widgets too, such as previews, so only a near miss is worth a word.
        if match := nearest(name, (declared for declared in specs if declared not in node.inputs)):
            warn(f"{node} has no input {name}, so it is ignored. Did you mean {match}?")

    def _checked_link(self, link: Link, spec: InputSpec | None) -> Link:
        source = self.graph.get(link.node)
        if source is None:
            fix = suggestion(link.node, self.graph) if len(self.graph) <= _MOST_NAMES_TO_COMPARE else "Link another."
            raise InputError(f"it links to node {link.node}, which does not exist. {fix}")
        if source.class_type not in self._catalog:
            return link
        outputs = self._catalog[source.class_type]
        names = [name.casefold() for name in outputs.output_names]
        position = link.output
        if isinstance(position, str):
            position = names.index(position.casefold()) if position.casefold() in names else -1
        if not 0 <= position < len(outputs.output_types):
            listed = ", ".join(f"{index} ({name})" for index, name in enumerate(outputs.output_names))
            raise InputError(f"{source} has no output {link.output}. It has {listed or 'none'}.")
        given = outputs.output_types[position]
        if spec and not types_match(given, spec.type):
            raise InputError(f"it takes {spec.type}, but output {position} of {source} is {given}. Link another.")
        return Link(link.node, position)


def checked_graph(graph: Graph, catalog: Catalog, strict: bool) -> Graph:
    """`graph` with typed values and numbered outputs, or a GraphError.

    `strict` is for graphs written by hand: an unknown input is an error, and one left out needs no warning.
    """
    checker = _Checker(graph, catalog, strict)
    if problems := [problem for problem, _ in zip(checker.problems(), range(MAX_PROBLEMS), strict=False)]:
        raise GraphError(problems)
    if not _needed(graph, catalog):
        raise InputError("The workflow has no output node, so nothing would run. Add or unmute one, such as SaveImage.")
    return checker.graph
