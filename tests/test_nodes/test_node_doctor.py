"""TacitDoctor. Its checks are tested in test_examination.py."""

import logging
import sys

from comfyui_tacit import NODE_CLASS_MAPPINGS

from support.node_calls import outputs_of

Node = NODE_CLASS_MAPPINGS["TacitDoctor"]


def test_it_needs_no_wires_and_is_never_served_from_the_cache():
    assert (Node.INPUT_TYPES(), Node.RETURN_TYPES, Node.OUTPUT_NODE) == ({"required": {}}, ("STRING",), True)
    assert [Node.IS_CHANGED()] != [Node.IS_CHANGED()]


def test_a_fault_is_in_the_report_and_the_console_and_raises_nothing(monkeypatch, caplog):
    assert outputs_of(Node)[0].endswith("Nothing is at fault.")
    monkeypatch.setitem(sys.modules, "av", None)
    with caplog.at_level(logging.INFO):
        [report] = outputs_of(Node)
    assert report.endswith("At fault: av.")
    assert "Fix: Run `" in report
    assert report in caplog.text
