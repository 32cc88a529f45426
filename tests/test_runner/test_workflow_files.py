"""Every form in which a workflow is saved, and the limits on it."""

import json
from pathlib import Path

import pytest
import torch
from PIL import Image
from PIL.PngImagePlugin import PngInfo
from safetensors.torch import save_file

from support.checks import tacit_warnings
from support.workflows import EXAMPLES, decoding_graph, node, without_browser_widgets

# Each holds what the browser saved for a script in support/drawn_graphs.py, and what it exported.
DRAWN = {path.stem: path for path in sorted(Path(__file__).with_name("graphs").glob("*.json"))}
YAML = (EXAMPLES / "yaml" / "decode_latent.yaml").read_text()


def drawn(name):
    return json.loads(DRAWN[name].read_text())["saved"]


def nodes_of(workflow, kind):
    return [entry for entry in workflow["nodes"] if entry["type"] == kind]


@pytest.mark.parametrize("name", DRAWN)
def test_the_ui_format_converts_to_what_the_browser_exports(tacit_run, name):
    assert tacit_run.converted(drawn(name)) == without_browser_widgets(json.loads(DRAWN[name].read_text())["exported"])


@pytest.mark.parametrize(
    ("values", "words"),
    [
        (["1,4", 7, "fp32", 0.5], "where its control mode belongs"),
        (["1,4", 7, "fixed", "fp32", 0.5, 3], "6 saved values and 5 places"),
        ([7, "1,4", "fixed", "fp32", 0.5], "input seed: '1,4' is not a number"),
    ],
)
def test_shifted_values_are_refused_by_node(tacit_run, values, words):
    workflow = json.loads((EXAMPLES / "conv3d.json").read_text())
    nodes_of(workflow, "TacitRandomTensor")[0]["widgets_values"] = values
    message = tacit_run.refusal(workflow)
    assert "node 1 (TacitRandomTensor)" in message
    assert words in message


def test_a_widget_that_is_newer_than_the_file_has_its_default(tacit_run):
    workflow = json.loads((EXAMPLES / "decode_latent.json").read_text())
    nodes_of(workflow, "TacitDecodeToVideo")[0]["widgets_values"] = [24, "a"]
    inputs = tacit_run.converted(workflow)["3"]["inputs"]
    assert (inputs["fps"], inputs["format"], inputs["route"], inputs["vram_budget"]) == (24, "mp4", "auto", 0)


def test_an_unknown_node_is_left_out_only_if_nothing_is_linked_to_it(tacit_run, caplog):
    workflow = drawn("reroutes_and_primitives")
    workflow["nodes"].append({"id": 90, "type": "Label (another pack)", "widgets_values": ["hello"]})
    assert "90" not in tacit_run.converted(workflow)
    assert "Node 90" in tacit_warnings(caplog)[0]
    nodes_of(workflow, "Reroute")[0]["type"] = "Detour"
    assert "(Detour): the built-in runner has no such node" in tacit_run.refusal(workflow)


def test_set_and_get_nodes_are_followed(tacit_run):
    workflow = drawn("reroutes_and_primitives")
    expected = tacit_run.converted(workflow)
    setter, getter = nodes_of(workflow, "Reroute")
    setter.update(type="SetNode", widgets_values=["vae"])
    getter.update(type="GetNode", widgets_values=["vae"], inputs=[])
    assert tacit_run.converted(workflow) == expected


def test_a_loop_of_reroutes_and_a_subgraph_inside_itself_are_refused(tacit_run):
    workflow = drawn("reroutes_and_primitives")
    near, far = nodes_of(workflow, "Reroute")
    near["inputs"][0]["link"] = far["outputs"][0]["links"][0]
    assert "loops" in tacit_run.refusal(workflow)
    workflow = drawn("nested_subgraphs")
    subgraph = workflow["definitions"]["subgraphs"][0]
    subgraph["nodes"].append({"id": 90, "type": subgraph["id"]})
    assert "holds itself" in tacit_run.refusal(workflow)


def test_subgraphs_that_multiply_are_refused(tacit_run):
    def uses(level):
        return [{"id": number, "type": f"level {level}"} for number in range(10)]

    subgraphs = [{"id": f"level {level}", "nodes": uses(level + 1)} for level in range(12)]
    assert "10,000 nodes" in tacit_run.refusal({"nodes": uses(0), "definitions": {"subgraphs": subgraphs}})


def test_a_saved_picture_runs_again(tacit_run):
    first = tacit_run.files(drawn("bypassed_subgraph"))
    second = tacit_run.files(first[0], "--input-dir", tacit_run.folder, "--models-dir", tacit_run.folder)
    assert [Image.open(path).tobytes() for path in first] == [Image.open(path).tobytes() for path in second]
    assert json.loads(Image.open(first[0]).info["workflow"]) == drawn("bypassed_subgraph")


def test_a_picture_holds_no_canvas_with_the_values_from_before_set(tacit_run):
    first = tacit_run.files(drawn("bypassed_subgraph"), "--set", "SaveImage.filename_prefix=changed")[0]
    texts = Image.open(first).info
    assert "changed" in texts["prompt"]
    assert "workflow" not in texts


@pytest.mark.parametrize("key", ["prompt", "workflow"])
def test_the_workflow_inside_a_png_or_a_latent_may_hold_nan(tacit_run, key):
    workflow = decoding_graph() if key == "prompt" else drawn("nested_subgraphs")
    expected = tacit_run.converted(workflow)
    workflow["save" if key == "prompt" else "extra"]["is_changed"] = [float("nan")]
    texts = PngInfo()
    texts.add_text(key, json.dumps(workflow))
    Image.new("RGB", (4, 4)).save(tacit_run.folder / "a.png", pnginfo=texts)
    save_file({"latent_tensor": torch.ones(1)}, tacit_run.folder / "a.latent", {key: json.dumps(workflow)})
    assert tacit_run.converted(tacit_run.folder / "a.png") == expected
    assert tacit_run.converted(tacit_run.folder / "a.latent") == expected


def test_a_png_or_latent_without_a_workflow_says_so(tacit_run):
    Image.new("RGB", (4, 4)).save(tacit_run.folder / "a.png")
    assert "holds no workflow" in tacit_run.refusal(tacit_run.folder / "a.png")
    assert "tacit decode" in tacit_run.refusal(tacit_run.folder / "demo.latent")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("form", ["decode_latent.json", "api/decode_latent.json", "yaml/decode_latent.yaml"])
def test_encodings_and_line_endings_change_nothing(tacit_run, form, encoding):
    text, name = (EXAMPLES / form).read_text().replace("video/Tacit", "vidéo"), Path(form).name
    expected = tacit_run.converted(tacit_run.save(name, text))
    assert tacit_run.converted(tacit_run.save(name, text.replace("\n", "\r\n").encode(encoding))) == expected
    assert "vidéo" in str(expected)


def test_a_markdown_fence_and_points_after_whole_numbers_change_nothing(tacit_run):
    text = (EXAMPLES / "decode_latent.json").read_text()
    expected = tacit_run.converted(json.loads(text))
    assert tacit_run.converted(tacit_run.save("a.json", f"```json\n{text}```\n")) == expected
    assert tacit_run.converted(json.loads(text, parse_int=float)) == expected


@pytest.mark.parametrize("word", ["no", "007", "12:30", "1e3", "2024-01-31"])
def test_an_unquoted_word_in_yaml_stays_as_written(tacit_run, monkeypatch, word):
    monkeypatch.setattr("comfyui_tacit.files.file_names._IS_WINDOWS", False)
    path = tacit_run.save("a.yaml", YAML.replace("video/Tacit", word).replace("fps: 16", "fps: 024"))
    inputs = tacit_run.converted(path)["video"]["inputs"]
    assert (inputs["filename_prefix"], inputs["fps"]) == (word, 24)


def test_yaml_has_anchors_merges_and_defaults(tacit_run):
    text = YAML.replace("nodes:", "x-shared: &shared {samples: [latent, LATENT], vae: [vae, 0], fps: 8}\nnodes:")
    text += "  slow:\n    class_type: TacitDecodeToVideo\n    inputs: {<<: *shared, fps: 4}\n"
    inputs = tacit_run.converted(tacit_run.save("a.yml", text))["slow"]["inputs"]
    assert inputs == {"samples": ["latent", 0], "vae": ["vae", 0], "fps": 4, "filename_prefix": "video/Tacit"}


ALIAS_BOMB = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(30))
ALIAS_TOWER = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(100))
BAD_FILES = {
    "reads version 1": ("a.yaml", YAML.replace("tacit_workflow: 1", "tacit_workflow: 2")),
    "Did you mean fps?": ("a.yaml", YAML.replace("fps:", "fsp:")),
    "'input' is no part of a node": ("a.yaml", YAML.replace("inputs:", "input:")),
    "'vae' appears twice": ("a.yaml", YAML.replace("  video:", "  vae:")),
    "not tabs": ("a.yaml", YAML.replace("      fps", "\tfps")),
    "no-break space": ("a.yaml", YAML.replace("workflow: 1", "workflow:\xa01")),
    "a backslash starts an escape": ("a.yaml", YAML.replace("video/Tacit", r'"video\Tacit"')),
    "Use single quotes": ("a.yaml", YAML.replace("video/Tacit", r'"video\Untitled"')),
    "holds a control character": ("a.yaml", YAML.replace("video/Tacit", r'"video\new"')),
    "Use one of: default, fastest": ("a.yaml", f"{YAML}  webp: {{class_type: SaveAnimatedWEBP}}"),
    "is not allowed": ("a.yaml", "a: !!python/object/apply:builtins.print [hello]"),
    "2 YAML documents": ("a.yaml", f"{YAML}---\n{YAML}"),
    "Save the file as UTF-8": ("a.yaml", YAML.replace("Tacit\n", "é\n").encode("cp1252")),
    "aliases written out": ("a.yaml", ALIAS_BOMB),
    "must come after": ("a.yaml", "a: &a [*a]"),
    "limit of 64 levels": ("a.yaml", ALIAS_TOWER),
    "nests deeper": ("a.yaml", "a: " + "[" * 100 + "]" * 100),
    "deeper than": ("a.json", "[" * 100_000),
    "64 levels": ("a.json", '{"a":' * 100 + "1" + "}" * 100),
    "limit of 1 MiB": ("a.yaml", YAML + "#" * 2**20),
    "limit of 16 MiB": ("a.json", " " * 2**24 + "{}"),
    "10,000 nodes": ("a.json", json.dumps(dict.fromkeys(range(10_001), 0))),
    "appears twice in one object": ("a.json", '{"1": {}, "1": {}}'),
    "line 2, column 1": ("a.json", '{"1": {},\n}'),
    "cut off": ("a.json", json.dumps(decoding_graph())[:50]),
    "is empty": ("a.json", ""),
    "not a workflow": ("a.json", "[1, 2]"),
    "HTML page": ("a.json", "<!DOCTYPE html>"),
    "not as ComfyUI saves it": ("a.json", '{"nodes": [3]}'),
    "damaged or oversized PNG": ("a.png", b"\x89PNG\r\n"),
}


@pytest.mark.parametrize("words", BAD_FILES)
def test_a_bad_file_is_refused_with_its_cause(tacit_run, words):
    assert words in tacit_run.refusal(tacit_run.save(*BAD_FILES[words]))


def test_millions_of_empty_lists_are_refused_before_they_are_built(tacit_run, monkeypatch):
    path = tacit_run.save("a.json", "[" + "[]," * 5_500_000 + "[]]")
    monkeypatch.setattr("comfyui_tacit.runner.reading.json_text._check_nesting", None)
    assert "limit of 1,000,000 opening brackets" in tacit_run.refusal(path)


def test_a_tensor_of_many_short_axes_is_previewed_in_a_line(tacit_run):
    graph = {"x": node("TacitRandomTensor", shape="6,6,6,6,6,6,6,6"), "show": node("PreviewAny", source=["x", 0])}
    assert tacit_run(tacit_run.save("a.yaml", json.dumps({"tacit_workflow": 1, "nodes": graph}))) == 0
    assert "A tensor of 6x6x6x6x6x6x6x6" in tacit_run.out
    assert len(tacit_run.out) < 200


def test_a_tensor_that_is_no_latent_is_refused_from_its_header(tacit_run, monkeypatch):
    save_file({"latent_tensor": torch.ones(9, 9)}, tacit_run.folder / "demo.latent")
    monkeypatch.delattr("comfyui_tacit.files.latent_file._floats")
    assert "shape (9, 9), so it is no latent" in tacit_run.refusal(decoding_graph())


def test_of_several_merges_in_yaml_the_first_wins(tacit_run):
    text = YAML.replace("fps: 16", "<<: [{fps: 8}, {fps: 4, format: webm}]")
    inputs = tacit_run.converted(tacit_run.save("a.yaml", text))["video"]["inputs"]
    assert (inputs["fps"], inputs["format"]) == (8, "webm")


def test_a_settings_line_end_is_dropped_and_its_spaces_count_only_in_text(tacit_run):
    settings = (
        "video.format = webm\r",
        "video.vae=[vae, 0] ",
        "latent.latent=demo.latent\r",
        "video.filename_prefix= a\r",
    )
    graph = tacit_run.converted(tacit_run.save("a.yaml", YAML), *(f"--set={setting}" for setting in settings))
    assert (graph["video"]["inputs"]["format"], graph["video"]["inputs"]["filename_prefix"]) == ("webm", " a")
