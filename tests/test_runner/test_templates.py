"""ComfyUI's official templates. `make test-templates` downloads them, runs these, and prints the counts."""

import collections
import json
import logging

import pytest

from comfyui_tacit.errors import InputError
from comfyui_tacit.runner.graph import GraphError, Link, to_api
from comfyui_tacit.runner.reading.documents import read_document
from comfyui_tacit.runner.reading.ui_canvas import unfold
from comfyui_tacit.runner.reading.ui_graph import from_ui
from comfyui_tacit.runner.server import Client, ServerRunner
from comfyui_tacit.runner.validation import checked_graph

from support.browser import browser_at
from support.server import ROOT, running_server

pytestmark = pytest.mark.browser
LACKING, RUNS = "refused for a node that the host lacks", "passes every check but for its files"
# The inputs for which the browser's export is not the one to follow.
BROWSERS_FAULTS = {
    # A primitive outside a subgraph shows 5, and the browser exports the 3 that was left inside.
    "template_contact_sheet-step_3.app": {"duration"},
    # The browser exports a model's name as the aspect ratio.
    "templates_graphic_design_recomposer": {"model.aspect_ratio"},
}


@pytest.fixture(scope="module")
def server(comfyui_dir, tmp_path_factory):
    # Half of the templates have a paid API node. Nothing is queued, so none is called.
    with running_server(comfyui_dir, tmp_path_factory.mktemp("host"), "--cpu", front_end=True, api_nodes=True) as host:
        yield host


@pytest.fixture(scope="module")
def catalog(server):
    return ServerRunner(Client(server.url), None, None, fetches=False).catalog


@pytest.fixture
def outcomes(caplog):
    caplog.set_level(logging.ERROR)
    names = collections.defaultdict(list)
    yield names
    for outcome, templates in sorted(names.items()):
        print(f"\n{len(templates):4} {outcome}", *(templates if len(templates) < 20 else ()), sep="\n       ", end="")


def templates_of(release):
    paths = sorted((ROOT / ".venv" / "templates" / release).glob("*/templates/*.json"))
    assert paths, "Run `make test-templates`."
    return {path.stem: read_document(path).content for path in paths if '"last_node_id"' in path.read_text("utf-8")}


def convert(workflow, catalog):
    """The graph, if there is one, and what would come of running it."""
    graph = None
    try:
        graph = from_ui(workflow, catalog)
        checked_graph(graph, catalog, strict=False)
    except GraphError as error:
        problems = [problem for problem in error.problems if "there is no file" not in problem.message]
        if any(problem.class_type not in catalog for problem in problems):
            return graph, LACKING
        if problems:
            return graph, f"refused {'by the checks' if graph else 'as it is converted'}"
    except InputError:
        return graph, "refused, since no output node is switched on"
    return graph, RUNS


def differing_inputs(workflow, ours, exported, catalog):
    # The browser exports the inside of a bypassed subgraph that lies in another, though nothing links to it.
    bypassed = tuple(f"{node.id}:" for node in unfold(workflow).all_nodes() if node.is_bypassed)
    exported = {key: entry for key, entry in exported.items() if not key.startswith(bypassed)}
    assert len(ours) == len(exported)
    # Where two subgraphs use one id, the browser renumbers the second.
    renumbered = zip((key for key in ours if key not in exported), (k for k in exported if k not in ours), strict=True)
    ids = {key: key for key in ours} | dict(renumbered)
    for key, entry in ours.items():
        theirs = exported[ids[key]]
        assert entry["class_type"] == theirs["class_type"]
        inputs = {name: [ids[v[0]], v[1]] if isinstance(v, list) else v for name, v in entry["inputs"].items()}
        declared = catalog[entry["class_type"]].inputs_given(inputs)
        links = [name for name, value in theirs["inputs"].items() if isinstance(value, list)]
        # The browser also exports widgets of its own, which no node reads, and what its 3D views render.
        names = {*inputs, *links, *declared} - {name for name, spec in declared.items() if spec.type == "LOAD_3D"}
        yield from (name for name in names if inputs.get(name) != theirs["inputs"].get(name))


def test_a_pinned_template_converts_as_the_browser_exports_it_or_lacks_a_node(server, catalog, outcomes):
    differences = {}
    with browser_at(server.url) as browser:
        for name, workflow in templates_of("pinned").items():
            graph, outcome = convert(workflow, catalog)
            outcomes[f"pinned: {outcome}"].append(name)
            if outcome != LACKING:
                assert graph, name
                browser.open_in_one_tab(workflow)
                differing = set(differing_inputs(workflow, to_api(graph), browser.export(), catalog))
                outcomes[f"pinned: {'differs from' if differing else 'equals'} the browser's export"].append(name)
                differences |= {name: differing} if differing else {}
    assert differences == BROWSERS_FAULTS


def is_shifted(node, inputs, named):
    """Whether an input that no link feeds has, in place of its own value, that of another widget."""
    given = {name: inputs[name] for name in named.keys() & inputs.keys() if not node.wire_into(name)}
    others = [json.dumps(value) for value in named.values()]
    return any(not isinstance(v, Link) and v != named[name] and json.dumps(v) in others for name, v in given.items())


def test_no_newest_template_runs_with_a_shifted_value(catalog, outcomes):
    templates, shifted = templates_of("newest"), []
    pinned = {
        (n.type, json.dumps(n.values)) for old in templates_of("pinned").values() for n in unfold(old).all_nodes()
    }
    nodes = {name: list(unfold(workflow).all_nodes()) for name, workflow in templates.items()}
    # A node that is saved without names is judged by those of its like in other templates.
    layouts = collections.defaultdict(set)
    for node in (node for group in nodes.values() for node in group if node.named_values):
        layouts[node.type, len(node.named_values)].add(tuple(node.named_values))
    for name, workflow in templates.items():
        graph, outcome = convert(workflow, catalog)
        outcomes[f"newest: {outcome}"].append(name)
        for node in (node for node in nodes[name] if outcome == RUNS and node.id in graph and node.values):
            if not node.named_values and (node.type, json.dumps(node.values)) in pinned:
                outcomes["newest: nodes that are as in a pinned template"].append(node.type)
                continue
            alike = [dict(zip(names, node.values, strict=True)) for names in layouts[node.type, len(node.values)]]
            readings = [node.named_values] if node.named_values else alike
            outcomes[f"newest: nodes {'with' if readings else 'without'} names to check by"].append(node.type)
            if readings and all(is_shifted(node, graph[node.id].inputs, named) for named in readings):
                shifted.append(f"{name}: {node}")
    assert shifted == []
