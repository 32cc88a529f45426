"""Graphs that other packs, and older or newer ComfyUIs, have saved."""

import copy
import json
import time

import pytest

from comfyui_tacit import NODE_CLASS_MAPPINGS
from comfyui_tacit.errors import InputError
from comfyui_tacit.files import file_names
from comfyui_tacit.runner.catalog import Catalog, NodeSpec
from comfyui_tacit.runner.graph import to_api
from comfyui_tacit.runner.reading.documents import Document
from comfyui_tacit.runner.reading.loading import load_graph

from support.checks import tacit_warnings
from support.workflows import EXAMPLES, node

NUMBER, TEXT = ("INT", {"default": 0}), ("STRING", {"default": "ComfyUI"})
SIZE = {"width": NUMBER, "height": NUMBER}
CUSTOM_SIZE = {"custom_width": NUMBER, "custom_height": NUMBER}
CODECS = [{"key": "auto", "inputs": {}}, {"key": "h264", "inputs": {"required": {"crf": NUMBER}}}]
INPUTS = {
    "Source": {},
    "Seed Everywhere": {},
    "Player": {"optional": {"audio": ("AUDIO",)}},
    "SaveImage": {"required": {"filename_prefix": TEXT}},
    "SaveVideo": {"required": {"codec": ("COMFY_DYNAMICCOMBO_V3", {"options": CODECS})}},
    "CreateVideo": {"required": {"fps": ("FLOAT", {"default": 30})}, "optional": {"bit_depth": NUMBER}},
    "Sampler": {"required": {"seed": NUMBER, **SIZE}},
    "GetImageSize": {"hidden": {"unique_id": ["UNIQUE_ID"]}},
    "ImageCompare": {"required": {"compare_view": ("IMAGECOMPARE", {})}},
    "Painter": {"required": {"mask": ("STRING", {"widgetType": "PAINTER"}), **SIZE, "bg_color": ("COLOR", {})}},
    "Load3DAdvanced": {"required": {"model_file": TEXT, "viewport_state": ("LOAD_3D", {}), **SIZE}},
    "Load3D": {"required": {"model_file": TEXT, "image": ("LOAD_3D", {}), **SIZE}},
    "CustomCombo": {"required": {"choice": ("COMBO", {"options": []})}},
    "Scale": {"required": {"megapixels": ("FLOAT", {"default": 1}), "resolution_steps": ("INT", {"default": 1})}},
    "VHS_VideoCombine": {"required": {"filename_prefix": TEXT, "save_output": ("BOOLEAN", {"default": True})}},
    "VHS_LoadVideo": {"required": CUSTOM_SIZE},
    "VHS_LoadVideoFFmpegPath": {"required": CUSTOM_SIZE},
    "VHS_LoadVideoOfOld": {"required": {"force_size": TEXT, **CUSTOM_SIZE}},
}


def describe(name):
    info = {"display_name": name, "input": INPUTS[name], "output": ["*"], "output_node": name == "Player"}
    return NodeSpec.from_info(info, {})


def converted(content):
    document = Document(content, is_ui_format="nodes" in content)
    return to_api(load_graph(document, Catalog(INPUTS, describe, "unknown"), []))


def saved(number, kind, link=None, **rest):
    return {"id": number, "type": kind, "inputs": [{"name": "audio", "type": "AUDIO", "link": link}], **rest}


def inputs_of(kind, values=None, named=None):
    first = saved(1, kind, widgets_values=values, widgets_values_named=named, outputs=[{"links": [1]}])
    nodes = [first, saved(2, "Player", 1)]
    return converted({"nodes": nodes, "links": [[1, 1, 0, 2, 0]]})["1"]["inputs"]


BUTTONS = ["upload3dmodel", "uploadExtraResources", "clear"]


@pytest.mark.parametrize(
    ("kind", "values", "expected"),
    [
        ("GetImageSize", ["width: 64, height: 64\n batch size: 1"], {}),
        ("ImageCompare", [{"before": "/view"}], {"compare_view": {"__value__": ["", ""]}}),
        ("ImageCompare", [], {"compare_view": {"__value__": ["", ""]}}),
        ("Painter", ["", 512, 256, "#000000"], {"mask": "", "width": 512, "height": 256, "bg_color": "#000000"}),
        (
            "CustomCombo",
            ["b", 1, "a", "b", ""],
            {"choice": "b", "index": 1, "option1": "a", "option2": "b", "option3": ""},
        ),
        (
            "CustomCombo",
            ["b", "a", "b", ""],
            {"choice": "b", "index": 1, "option1": "a", "option2": "b", "option3": ""},
        ),
        (
            "Load3DAdvanced",
            ["a", *BUTTONS, "", 8, 9],
            {"model_file": "a", "viewport_state": "", "width": 8, "height": 9},
        ),
        ("VHS_VideoCombine", {"save_image": False}, {"filename_prefix": "ComfyUI", "save_output": False}),
    ],
)
def test_widgets_that_the_browser_draws_in_its_own_way(kind, values, expected):
    assert inputs_of(kind, values) == expected


@pytest.mark.parametrize(
    ("kind", "values", "named", "words"),
    [
        ("CreateVideo", [24, 8, "sRGB"], None, "3 saved values and 2 places"),
        ("GetImageSize", [{"lora": "a"}], None, "1 saved values and 0 places"),
        ("Source", [{"lora": "a"}], {"lora_1": {"lora": "a"}}, "only the browser knows its widget lora_1"),
        ("Load3D", ["a", *BUTTONS, "", 8, 9], None, "input image: the browser records or renders it"),
        ("Random Unmuter (rgthree)", None, None, "picks a node to unmute"),
    ],
)
def test_what_cannot_be_known_is_refused(kind, values, named, words):
    with pytest.raises(InputError, match=words):
        inputs_of(kind, values, named)


SEEDED = {"seed": 1, "control_after_generate": "fixed"}


@pytest.mark.parametrize(
    ("kind", "values", "named", "expected", "warning"),
    [
        ("SaveImage", None, {"filename_prefix": "cat"}, ["cat"], None),
        ("SaveImage", ["dog"], {"filename_prefix": "cat"}, ["dog"], "one filename_prefix in widgets_values and"),
        ("SaveVideo", None, {"codec": "h264", "codec.crf": 7}, ["h264", 7], None),
        ("CreateVideo", [24, 8, "sRGB"], {"fps": 24, "bit_depth": 8, "space": "sRGB"}, [24, 8], "'sRGB' is dropped"),
        ("CreateVideo", [24, 5], {"fps": 24, "loops": 5}, [24, 0], "no widget loops"),
        ("Sampler", [1, "fixed", 2, 3], {**SEEDED, "width": 2, "height": 3}, [1, 2, 3], None),
        ("Sampler", [1, "fixed", 3, 2], {**SEEDED, "height": 3, "width": 2}, [1, 2, 3], None),
        ("Sampler", [1, "fixed", 2, 3], {"height": 3, **SEEDED, "width": 2}, [1, 2, 3], None),
        ("Sampler", [1, "fixed", 3, 2], {**SEEDED, "width": 2, "height": 3}, [1, 3, 2], "one width, height in"),
        ("Sampler", [1, "fixed", 9, 2], {**SEEDED, "height": 3, "width": 2}, [1, 2, 3], "one height in"),
    ],
)
def test_values_that_are_saved_by_name(caplog, kind, values, named, expected, warning):
    assert list(inputs_of(kind, values, named).values()) == expected
    assert [warning in message for message in tacit_warnings(caplog)] == [True] * bool(warning)


def test_a_subgraphs_values_do_not_shift_past_a_widget_that_the_host_lacks(caplog):
    names = ["loops", "fps"]
    slots = [{"name": name, "type": "INT", "widget": {"name": name}, "link": link} for link, name in enumerate(names)]
    inner = {"id": 1, "type": "CreateVideo", "inputs": slots, "widgets_values_named": {"loops": 1, "fps": 2}}
    subgraph = {
        "id": "s",
        "inputs": [{"name": name, "type": "INT", "linkIds": [link]} for link, name in enumerate(names)],
        "nodes": [inner, saved(2, "Player")],
        "links": [[link, -10, link, 1, link] for link in range(2)],
    }
    outer = {"id": 7, "type": "s", "widgets_values": [5, 24], "widgets_values_named": {"loops": 5, "fps": 24}}
    assert converted({"nodes": [outer], "definitions": {"subgraphs": [subgraph]}})["7:1"]["inputs"]["fps"] == 24
    assert "value 5 is dropped" in tacit_warnings(caplog)[-1]


def test_a_custom_combos_index_follows_the_choice_on_its_subgraph():
    slot = {"name": "choice", "type": "COMBO", "widget": {"name": "choice"}, "link": 1}
    subgraph = {
        "id": "s",
        "inputs": [{"name": "choice", "type": "COMBO", "linkIds": [1]}],
        "nodes": [saved(1, "CustomCombo", widgets_values=["a", 0, "a", "b", ""], inputs=[slot]), saved(2, "Player")],
        "links": [[1, -10, 0, 1, 0]],
    }
    outer = {"id": 7, "type": "s", "widgets_values": ["b"]}
    inputs = converted({"nodes": [outer], "definitions": {"subgraphs": [subgraph]}})["7:1"]["inputs"]
    assert (inputs["choice"], inputs["index"]) == ("b", 1)


@pytest.mark.parametrize("kind", ["VHS_LoadVideo", "VHS_LoadVideoFFmpegPath"])
@pytest.mark.parametrize(
    ("size", "width", "height"),
    [
        *(("Disabled", 0, 0), ("Custom Width", 512, 0), ("Custom Height", 0, 384), ("Custom", 512, 384)),
        *(("256x?", 256, 0), ("?x256", 0, 256), ("256x128", 256, 128)),
    ],
)
def test_an_old_video_loaders_size_counts_only_where_it_did(kind, size, width, height):
    values = {"force_size": size, "custom_width": 512, "custom_height": 384}
    assert inputs_of(kind, values) == {"custom_width": width, "custom_height": height}
    assert inputs_of("VHS_LoadVideoOfOld", values) == values


def test_video_combine_gets_todays_date():
    prefix = inputs_of("VHS_VideoCombine", {"filename_prefix": "%date:yyyy-MM-dd%/a"})["filename_prefix"]
    assert prefix == time.strftime("%Y-%m-%d/a")


@pytest.mark.parametrize("is_windows", [False, True])
def test_the_video_node_fills_in_the_date_itself(tacit_run, monkeypatch, caplog, is_windows):
    monkeypatch.setattr(file_names, "_IS_WINDOWS", is_windows)
    prefix, graph = "%date:yyyy-MM-dd%/a", json.loads((EXAMPLES / "api" / "decode_latent.json").read_text())
    assert NODE_CLASS_MAPPINGS["TacitDecodeToVideo"].VALIDATE_INPUTS(prefix) is True
    [path] = tacit_run.files(graph, "--set", f"TacitDecodeToVideo.filename_prefix={prefix}")
    assert path == tacit_run.output / time.strftime("%Y-%m-%d") / "a_00001_.mp4"
    assert not tacit_warnings(caplog)


ENTRY = {"upstream": "4", "upstream_slot": 0, "downstream": 3, "downstream_slot": 0, "controller": 5, "type": "AUDIO"}


def broadcasting(kind, entries, **changes):
    sender = saved(5, kind, 1, outputs=[{"type": "AUDIO"}]) | changes
    nodes = [{"id": 4, "type": "Source"}, sender, saved(3, "Player")]
    return {"nodes": nodes, "links": [[1, 4, 0, 5, 0]], "extra": {} if entries is None else {"ue_links": entries}}


@pytest.mark.parametrize("kind", ["Anything Everywhere", "Anything Everywhere3", "Prompts Everywhere"])
def test_a_listed_broadcast_becomes_a_link_in_a_subgraph_too(kind):
    workflow = broadcasting(kind, [ENTRY])
    before = copy.deepcopy(workflow)
    assert converted(workflow)["3"]["inputs"] == {"audio": ["4", 0]}
    assert workflow == before
    outer = {"nodes": [{"id": 1, "type": "s"}], "definitions": {"subgraphs": [workflow | {"id": "s"}]}}
    assert converted(outer)["1:3"]["inputs"] == {"audio": ["1:4", 0]}


@pytest.mark.parametrize("entries", [None, [], [ENTRY | {"downstream_slot": 1}], [ENTRY | {"type": "VAE"}]])
@pytest.mark.parametrize("kind", ["Anything Everywhere?", "Seed Everywhere", "Source"])
def test_a_broadcast_that_is_unlisted_or_out_of_date_is_refused_by_name(kind, entries):
    with pytest.raises(InputError, match="does not say which inputs it feeds") as raised:
        converted(broadcasting(kind, entries, properties={"ue_convert": kind == "Source"}))
    assert f"node 5 ({kind})" in str(raised.value)


@pytest.mark.parametrize(
    ("entries", "changes"), [([ENTRY], {"mode": 4}), (None, {"inputs": [{"name": "a", "type": "VAE", "link": 1}]})]
)
def test_a_broadcast_that_is_off_or_that_nothing_takes_changes_nothing(entries, changes):
    assert converted(broadcasting("Anything Everywhere", entries, **changes))["3"]["inputs"] == {}


@pytest.mark.parametrize("control", ["Fast Bypasser", "Fast Muter", "Mute / Bypass Repeater", "Mute / Bypass Relay"])
def test_rgthrees_reroute_is_followed_and_its_controls_are_dropped(control):
    reroute, control = saved(2, "Reroute (rgthree)", 1), saved(4, f"{control} (rgthree)", 3)
    nodes = [saved(1, "Source"), reroute, saved(3, "Player", 2), control]
    graph = converted({"nodes": nodes, "links": [[1, 1, 0, 2, 0], [2, 2, 0, 3, 0], [3, 1, 0, 4, 0]]})
    assert {name: entry["inputs"] for name, entry in graph.items()} == {"1": {}, "3": {"audio": ["1", 0]}}


def test_an_input_that_is_newer_than_the_prompt_has_its_default_unless_it_is_misspelt(caplog):
    player = {"2": node("Player", audio=["1", 0])}
    assert converted(player | {"1": node("Scale", megapixels=2)})["1"]["inputs"]["resolution_steps"] == 1
    assert "resolution_steps, which takes its default, 1" in tacit_warnings(caplog)[0]
    with pytest.raises(InputError, match="resolution_steps: it is missing"):
        converted(player | {"1": node("Scale", megapixels=2, resolution_step=8)})


def test_a_node_without_a_display_name_is_titled_by_its_type():
    def nameless(name):
        return NodeSpec.from_info({"display_name": None, "input": INPUTS[name], "output": [], "output_node": True}, {})

    nodes = [saved(1, "Scale", widgets_values=[1, 8]), saved(2, "SaveImage", widgets_values=["%Scale.megapixels%"])]
    document = Document({"nodes": nodes, "links": []}, is_ui_format=True)
    saver = to_api(load_graph(document, Catalog(INPUTS, nameless, "unknown"), []))["2"]
    assert (saver["_meta"], saver["inputs"]) == ({"title": "SaveImage"}, {"filename_prefix": "1"})
