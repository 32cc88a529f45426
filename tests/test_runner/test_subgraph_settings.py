"""`--set` on the widgets that a subgraph's node shows."""

import json
from pathlib import Path

import pytest


@pytest.fixture
def saved():
    """Nodes 7 and `undefined` use one subgraph. Its `padding` leads through subgraph 6 to node 3."""
    return json.loads((Path(__file__).with_name("graphs") / "nested_subgraphs.json").read_text())["saved"]


def node_in(canvas, node_id):
    return next(node for node in canvas["nodes"] if node["id"] == node_id)


def changes(tacit_run, saved, setting):
    before, after = tacit_run.converted(saved), tacit_run.converted(saved, "--set", setting)
    inputs = ((node_id, name, value) for node_id, node in after.items() for name, value in node["inputs"].items())
    return {f"{node_id}.{name}": value for node_id, name, value in inputs if before[node_id]["inputs"][name] != value}


@pytest.mark.parametrize(
    ("setting", "changed"),
    [
        ("7.padding=007", {"7:6:3.padding": "007"}),
        ("Left.seed=5", {"7:2.seed": 5}),
        ("7.noise=5", {"7:2.seed": 5}),
        ("7:6.stride=2", {"7:6:3.stride": "2"}),
    ],
)
def test_it_reaches_that_use_of_the_subgraph_by_id_title_or_label(tacit_run, saved, setting, changed):
    node_in(saved, 7)["title"] = "Left"
    saved["definitions"]["subgraphs"][1]["inputs"][1]["label"] = "noise"
    assert changes(tacit_run, saved, setting) == changed


def test_a_link_reaches_every_reader_through_a_reroute(tacit_run, saved):
    outer = saved["definitions"]["subgraphs"][1]
    link = next(link for link in outer["links"] if link["target_id"] == 4 and link["origin_id"] == 2)
    link.update(origin_id=90, origin_slot=0)
    outer["links"].append({"id": 91, "origin_id": -10, "origin_slot": 0, "target_id": 90, "target_slot": 0})
    outer["nodes"].append({"id": 90, "type": "Reroute", "inputs": [{"name": "", "type": "*", "link": 91}]})
    assert changes(tacit_run, saved, "7.x=[7:2, 0]") == {"7:6:3.x": ["7:2", 0], "7:4.weight": ["7:2", 0]}


def test_an_older_files_widget_is_reached(tacit_run, saved):
    node_in(saved, 7).update(properties={"proxyWidgets": [["4", "padding_mode"]]}, widgets_values=[])
    assert changes(tacit_run, saved, "7.padding_mode=reflect") == {"7:4.padding_mode": "reflect"}


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("7.pading=1", "Did you mean padding?"),
        ("New Subgraph.seed=1", "fits nodes 7, 7:6,"),
        ("7.seed=a", "not a number"),
    ],
)
def test_a_wrong_one_is_refused(tacit_run, saved, setting, words):
    assert words in tacit_run.refusal(saved, "--set", setting)


def test_one_that_would_change_nothing_is_refused(tacit_run, saved):
    node_in(saved["definitions"]["subgraphs"][1], 2)["mode"] = 2
    assert "leads to no node that runs" in tacit_run.refusal(saved, "--set", "7.seed=1")
