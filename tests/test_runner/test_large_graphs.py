"""Large graphs cost in proportion to their size, and their faults get short messages."""

import cProfile
import json
import pstats

import pytest

from support.workflows import node


def drawn(node_id, kind, source=None, value="1"):
    inputs = [] if source is None else [{"name": "source", "type": "*", "link": node_id}]
    return {"id": node_id, "type": kind, "inputs": inputs, "widgets_values": [value], "source": source}


def canvas(nodes):
    links = [[saved["id"], saved["source"], 0, saved["id"], 0, "*"] for saved in nodes if saved["inputs"]]
    return {"nodes": nodes, "links": links}


def set_and_get_nodes(count):
    nodes = [drawn("x", "TacitRandomTensor")]
    for n in range(count):
        nodes += [drawn(f"set{n}", "SetNode", "x", n), drawn(f"get{n}", "GetNode", None, n)]
        nodes += [drawn(f"show{n}", "PreviewAny", f"get{n}")]
    return canvas(nodes)


def names_from_other_nodes(count):
    return canvas([drawn(n, "SaveImage", value="%Sampler.seed%") for n in range(count)])


def broken_links(count):
    return {f"node {n}": node("PreviewAny", source=[f"nod {n}", 0]) for n in range(count)}


def calls_to_check(tacit_run, graph):
    """Unlike a time, it is the same on a busy machine."""
    with cProfile.Profile() as profile:
        tacit_run(graph, "--dry-run")
    return pstats.Stats(profile).total_calls


@pytest.mark.parametrize("graph", [set_and_get_nodes, names_from_other_nodes, broken_links])
def test_ten_times_the_nodes_take_about_ten_times_the_work(tacit_run, graph):
    tacit_run(graph(1), "--dry-run")  # It imports.
    assert calls_to_check(tacit_run, graph(300)) < 12 * calls_to_check(tacit_run, graph(30))


def test_only_so_many_unknown_inputs_are_compared_with_the_known(tacit_run, monkeypatch):
    compared = []
    monkeypatch.setattr("comfyui_tacit.runner.validation.nearest", lambda name, known: compared.append(name))
    tacit_run.converted({"a": node("TacitDoctor", **{f"input{n}": 0 for n in range(2000)})})
    assert len(compared) == 1000


def test_a_million_plain_values_are_refused_before_they_are_built(tacit_run):
    assert "1,000,000 opening brackets and commas" in tacit_run.refusal(tacit_run.save("a.json", "[" + "0," * 10**6))


LONG_FAULTS = {
    "no such node": {"a": node("x" * 99_999)},
    "Remove one": {str(n): node("PreviewAny", source=[str((n + 1) % 500), 0]) for n in range(500)},
    "Update Tacit": {"tacit_workflow": "x" * 99_999},
}


@pytest.mark.parametrize("ending", LONG_FAULTS)
def test_a_long_message_is_abridged_and_keeps_its_fix(tacit_run, ending):
    message = tacit_run.refusal(tacit_run.save("a.json", json.dumps(LONG_FAULTS[ending])))
    assert ending in message
    assert len(message) < 1300
