"""The charts, from made-up figures."""

import json
from xml.etree import ElementTree

import pytest

from comfyui_tacit.benchmarks.harness.charts import main


def row(decoder, seconds, peak, frames_on=None):
    return {"decoder": decoder, "seconds": seconds, "peak GiB": peak} | ({"frames on": frames_on} if frames_on else {})


DECODE = {
    "Decode 832x480x81": [
        row("Tacit", 0.5, 2.0, "host"),
        row("Tacit", 0.25, 3.0, "GPU"),
        row("Tacit, route torch", 1.5, 4.0, "host"),
        {"decoder": "ComfyUI VAE.decode", "frames on": "host", "note": "out of memory"},
    ]
}
BUDGET = {
    "Wan 2.1 1280x720x81 within a budget": [
        row("Tacit", 1.0, 5.0),
        row("Tacit", 1.5, 1.0),
        {"decoder": "Tacit", "budget GiB": "0.5", "note": "out of memory"},
        row("ComfyUI tiled, 256 px", 9.0, 1.0),
    ]
}


def saved(path, tables, card="Card 9000"):
    path.write_text(json.dumps({"Machine": [{"card": card}], **tables}))
    return str(path)


def texts(path):
    return [text.text for text in ElementTree.parse(path).iterfind(".//{*}text")]


def test_the_bars_are_for_frames_on_the_host_and_a_chart_without_tables_is_skipped(tmp_path):
    main([saved(tmp_path / "a.json", DECODE), "--output", str(tmp_path / "docs")])
    [chart] = (tmp_path / "docs").iterdir()
    *labels, title = texts(chart)
    assert chart.name == "decode.svg"
    assert "Card 9000" in title
    assert set(labels) == {"832x480, 81 frames", "Tacit", "0.50 s, 2.0 GiB", "ComfyUI VAE.decode", "out of memory"}


def test_the_budget_chart_names_what_failed_and_is_the_same_each_time(tmp_path):
    first, second = tmp_path / "first" / "budget.svg", tmp_path / "second" / "budget.svg"
    for chart in (first, second):
        main([saved(tmp_path / "a.json", BUDGET), "--output", str(chart.parent)])
    assert {"Wan 2.1 1280x720x81", "ComfyUI tiled, 256 px", "Tacit in 0.5 GiB: out of memory"} <= set(texts(first))
    assert first.read_bytes() == second.read_bytes()


def test_two_cards_in_one_chart_and_other_json_are_refused(tmp_path):
    other = saved(tmp_path / "b.json", {"Decode 1280x720x81": []}, card="Card 100")
    with pytest.raises(SystemExit, match="Card 100 and Card 9000"):
        main([saved(tmp_path / "a.json", DECODE), other, "--output", str(tmp_path)])
    (tmp_path / "b.json").write_text("{}")
    with pytest.raises(SystemExit, match="tacit bench --json"):
        main([other, "--output", str(tmp_path)])
