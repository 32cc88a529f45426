"""`tacit run` with the built-in runner: running, checking and guarding."""

import json
import os
import re
import runpy
import weakref

import numpy as np
import pytest
import torch
from PIL import Image, ImageSequence
from safetensors.torch import save_file

from comfyui_tacit import NODE_CLASS_MAPPINGS, cli, load_vae
from comfyui_tacit.demo.files import VAE_FILE, WORKFLOW_FILE
from comfyui_tacit.files import file_names
from comfyui_tacit.kernels.conv.torch_route import TorchMethod
from comfyui_tacit.runner import stock_nodes
from comfyui_tacit.runner.folders import Folders
from comfyui_tacit.runner.output_names import OutputNames

from support.checks import tacit_warnings
from support.folders import refusing_new_files
from support.models import demo_latent_crop, latent_of, save_latent
from support.workflows import EXAMPLES, decoding_graph, node, video_frames


@pytest.fixture
def levels():
    return (load_vae(VAE_FILE).decode(demo_latent_crop(2, 2, 3))[0] * 255).byte().numpy()


def pictures(paths):
    return np.stack([np.array(Image.open(path)) for path in paths])


@pytest.mark.parametrize("decoder", ["TacitVAEDecode", "VAEDecode"])
@pytest.mark.parametrize("vae", ["vae", "faster", "safe"])
def test_a_graph_saves_the_decoders_frames(tacit_run, levels, decoder, vae):
    graph = decoding_graph() | {
        "faster": node("TacitAccelerateVAE", vae=["vae", 0]),
        "safe": node("TacitSafeGEMMVAE", vae=["vae", 0]),
        "decode": node(decoder, samples=["latent", 0], vae=[vae, 0]),
    }
    assert np.array_equal(pictures(tacit_run.files(graph)), levels)
    ran = {entry["id"] for entry in json.loads(tacit_run.out)["nodes"]}
    assert ran == {"latent", "vae", vae, "decode", "save"}
    assert f"s  decode ({decoder})" in tacit_run.err
    assert "/5" in tacit_run.err


def test_a_run_says_which_route_decoded(tacit_run, caplog):
    tacit_run.files(decoding_graph())
    assert re.search(r"Decoding Wan 2\.1, 24x16, 5 frames, route \w+ in", caplog.text)


def test_an_animation_holds_every_frame(tacit_run, levels):
    encoding = {"fps": 10, "lossless": True, "quality": 80, "method": "fastest"}
    save = node("SaveAnimatedWEBP", images=["decode", 0], filename_prefix="a/%width%", **encoding)
    [path] = tacit_run.files(decoding_graph() | {"save": save})
    assert path == tacit_run.output / "a" / "24_00001_.webp"
    with Image.open(path) as image:
        assert np.array_equal([np.array(frame.convert("RGB")) for frame in ImageSequence.Iterator(image)], levels)


def test_a_second_run_keeps_the_first_runs_files(tacit_run):
    first, second = (tacit_run.files(decoding_graph()) for _ in range(2))
    assert [path.name for path in first + second] == [f"frame_{number:05}_.png" for number in range(1, 11)]


def test_a_run_takes_no_name_that_another_is_still_writing(tacit_run):
    other_run = OutputNames(Folders(tacit_run.folder, tacit_run.folder, tacit_run.output))
    [unfinished] = other_run.new_paths("video/Tacit", ".mp4")
    [path] = tacit_run.files(json.loads((EXAMPLES / "decode_latent.json").read_text()))
    assert (unfinished.name, path.name) == ("Tacit_00001_.mp4", "Tacit_00002_.mp4")
    other_run.release()
    assert list(path.parent.iterdir()) == [path]


def test_ctrl_c_among_the_pictures_leaves_no_part_of_the_clip(tacit_run, monkeypatch):
    def interrupted(images):
        yield Image.new("RGB", (2, 2))
        raise KeyboardInterrupt

    monkeypatch.setattr(stock_nodes, "_pictures", interrupted)
    assert tacit_run(decoding_graph()) == 130
    assert not list(tacit_run.output.iterdir())


def test_on_windows_a_name_loses_the_characters_that_no_file_may_have(tacit_run, monkeypatch):
    monkeypatch.setattr(file_names, "_IS_WINDOWS", True)
    first = tacit_run.files(decoding_graph(), "--set", "save.filename_prefix=12:30/why?")[0]
    assert first == tacit_run.output / "12_30" / "why__00001_.png"


@pytest.mark.parametrize("character", '<>:"|?*')
def test_on_windows_the_video_node_refuses_those_characters_up_front(tacit_run, monkeypatch, character):
    name, video_node = f"video/take{character}1", NODE_CLASS_MAPPINGS["TacitDecodeToVideo"]
    monkeypatch.setattr(file_names, "_IS_WINDOWS", False)
    assert video_node.VALIDATE_INPUTS(name) is True
    monkeypatch.setattr(file_names, "_IS_WINDOWS", True)
    assert video_node.VALIDATE_INPUTS("video\\%width%") is True
    assert f"holds {character!r}, which Windows" in video_node.VALIDATE_INPUTS(name)
    assert "input filename_prefix" in tacit_run.refusal(WORKFLOW_FILE, "--set", f"3.filename_prefix={name}")


def test_an_output_folder_that_cannot_be_written_is_explained(tacit_run):
    with refusing_new_files():
        assert "Choose another --output-dir" in tacit_run.refusal(decoding_graph())
    tacit_run.output.mkdir()
    (tacit_run.output / "a").touch()
    assert "Cannot make the folder" in tacit_run.refusal(decoding_graph(), "--set", "save.filename_prefix=a/b")


def test_every_form_of_the_demo_gives_the_same_video(tacit_run):
    options = ("--input-dir", tacit_run.folder, "--models-dir", tacit_run.folder)
    forms = ("decode_latent.json", "api/decode_latent.json", "yaml/decode_latent.yaml")
    ui, api, yaml = (video_frames(*tacit_run.files(EXAMPLES / form, *options)) for form in forms)
    assert ui.shape == (5, 16, 24, 3)
    assert np.array_equal(ui, api)
    assert np.array_equal(ui, yaml)


def test_the_demo_module_finds_its_files_from_any_folder(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["demo", "--dry-run"])
    # The console script would take over this process's signals.
    monkeypatch.setattr(cli, "console_script", cli.main)
    runpy.run_module("comfyui_tacit.demo", run_name="__main__")
    assert json.loads(capsys.readouterr().out)["2"]["inputs"] == {"vae_name": VAE_FILE.name}


@pytest.mark.parametrize(("form", "x"), [("conv3d.json", "Input"), ("yaml/conv3d.yaml", "x")])
def test_the_convolution_example_prints_its_report_once(tacit_run, form, x):
    assert tacit_run(EXAMPLES / form, "--set", f"{x}.shape=1,96,2,4,4", "--set", "TacitConv3d.stride=1,2,2") == 0
    assert tacit_run.out.count("-> 1x96x2x2x2 fp16") == 1


def test_two_nodes_that_show_the_same_text_both_print_it(tacit_run):
    assert tacit_run({side: node("PreviewAny", source="512") for side in ("width", "height")}) == 0
    assert tacit_run.out.split() == ["512", "512"]


def test_the_matmul_example_runs(tacit_run):
    assert tacit_run(EXAMPLES / "unaligned_matmul.json", "--set", "A.shape=9,511") == 0
    assert "-> 9x1023 fp16" in tacit_run.out


def test_every_node_of_the_pack_is_known(tacit_run):
    graph = {name: node(name) for name in NODE_CLASS_MAPPINGS}
    assert "no such node" not in tacit_run.refusal(graph)


def test_files_are_found_in_the_named_folders_and_with_windows_slashes(tacit_run, tmp_path):
    (tmp_path / "models" / "vae" / "wan").mkdir(parents=True)
    (tacit_run.folder / "demo_vae.safetensors").rename(tmp_path / "models" / "vae" / "wan" / "a.safetensors")
    save_file({"w": torch.ones(2, 3)}, tmp_path / "w.safetensors")
    (tacit_run.folder / "demo.latent").rename(tmp_path / "demo.latent")
    graph = decoding_graph() | {
        "vae": node("VAELoader", vae_name="wan\\a.safetensors"),
        "tensor": node("TacitLoadTensor", file="w.safetensors"),
        "shown": node("PreviewAny", source=["tensor", 1]),
    }
    assert tacit_run(graph, "--input-dir", tmp_path, "--models-dir", tmp_path / "models") == 0
    assert "2x3 fp32" in tacit_run.out


def test_a_result_is_freed_once_its_readers_have_run(tacit_run, monkeypatch):
    seen, alive = [], []

    def show(self, source):
        alive.append([reference() is not None for reference in seen])
        if isinstance(source, torch.Tensor):
            seen.append(weakref.ref(source))
        return ("",)

    monkeypatch.setattr(stock_nodes.PreviewAny, "run", show)
    graph = {
        "x": node("TacitRandomTensor", shape="4"),
        "first": node("PreviewAny", source=["x", 0]),
        "second": node("PreviewAny", source=["first", 0]),
    }
    assert tacit_run(graph) == 0
    assert alive == [[], [False]]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"decode": node("TacitVaeDecod")}, "nearest name is TacitVAEDecode"),
        ({"other": node("KSampler")}, "node other (KSampler): the built-in runner has no such node. If ComfyUI has it"),
        ({"decode": node("VAEDecode", samples=["vae", 0], vae=["vae", 0])}, "input samples: it takes LATENT, but"),
        ({"decode": node("VAEDecode", samples=["latnt", 0], vae=["vae", 0])}, "Did you mean latent?"),
        ({"decode": node("VAEDecode", samples=["latent", 1], vae=["vae", 0])}, "has no output 1"),
        ({"decode": node("VAEDecode", samples=["latent", -1], vae=["vae", 0])}, "has no output -1"),
        ({"decode": node("VAEDecode", samples="latent", vae=["vae", 0])}, "Write it as [node, 0]"),
        ({"decode": node("VAEDecode", samples=["latent"], vae=["vae", 0])}, "is not a link"),
        ({"decode": node("VAEDecode", samples=["latent", 0])}, "input vae: it is missing"),
        ({"vae": node("TacitAccelerateVAE", vae=["vae", 0])}, "input vae: the links form a cycle, vae -> vae"),
        ({"latent": node("LoadLatent", latent="clap.latent")}, "input latent: there is no file 'clap.latent'"),
        ({"latent": node("LoadLatent", latent="x" * 5000)}, "there is no file"),
        ({"vae": node("VAELoader", vae_name="graph.json")}, "neither a safetensors nor a torch file"),
        ({"save": node("TacitRandomTensor", shape="1")}, "no output node"),
        ({"save": {"inputs": {}}}, "node save: it has no class_type"),
    ],
)
def test_a_fault_is_named_before_anything_runs(tacit_run, engine_calls, change, words):
    assert words in tacit_run.refusal(decoding_graph() | change)
    assert not engine_calls


def test_all_faults_are_listed_at_once_and_as_json(tacit_run):
    inputs = {"shape": ["x"], "seed": 1.5, "dtype": "fp61", "scale": 1e4}
    graph = {"x": node("TacitRandomTensor", **inputs), "shown": node("PreviewAny", source=["x", 0])}
    assert "4 problems" in tacit_run.refusal(graph, "--json")
    summary = json.loads(tacit_run.out)
    assert summary["status"] == "error"
    assert [(problem["node"], problem["input"]) for problem in summary["problems"]] == [("x", name) for name in inputs]


def test_a_misspelt_input_in_json_is_pointed_out(tacit_run, caplog):
    graph = decoding_graph()
    graph["decode"]["inputs"]["rout"] = "torch"
    assert tacit_run(graph) == 0
    assert "Did you mean route?" in tacit_warnings(caplog)[0]


def test_a_date_that_only_the_browser_fills_in_is_pointed_out(tacit_run, caplog):
    tacit_run.converted(decoding_graph(), "--set", "save.filename_prefix=%date:yyyy%")
    assert "%year%" in tacit_warnings(caplog)[0]


def test_set_takes_each_inputs_own_type(tacit_run):
    settings = ["video.fps=23.976", "video.filename_prefix=007=a.b", "video.vae=[faster, 0]"]
    graph = decoding_graph() | {
        "faster": node("TacitAccelerateVAE", vae=["vae", 0]),
        "video": node("TacitDecodeToVideo", samples=["latent", 0]),
    }
    inputs = tacit_run.converted(graph, *(f"--set={setting}" for setting in settings))["video"]["inputs"]
    assert inputs == {"samples": ["latent", 0], "vae": ["faster", 0], "fps": 23.976, "filename_prefix": "007=a.b"}
    assert not tacit_run.output.exists()


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("route=torch", "ID.INPUT=VALUE"),
        ("decod.route=torch", "Did you mean decode?"),
        ("decode.rote=torch", "Did you mean route?"),
        ("decode.vae=[vea, 0]", "node vea, which does not exist. Did you mean vae?"),
        ("decode.route=fast", "not a choice"),
        ("SaveImage.filename_prefix=a", "fits nodes save, again"),
    ],
)
def test_a_bad_setting_is_refused(tacit_run, setting, words):
    assert words in tacit_run.refusal(decoding_graph() | {"again": decoding_graph()["save"]}, "--set", setting)


@pytest.mark.parametrize("name", ["../a", "a/../../b", "..\\a", "{folder}/a", "C:a", "", "a\0"])
def test_no_name_leads_out_of_the_output_folder(tacit_run, tmp_path, name):
    graph = decoding_graph()
    graph["save"]["inputs"]["filename_prefix"] = name.format(folder=tmp_path)
    assert "input filename_prefix" in tacit_run.refusal(graph)
    assert not list(tmp_path.rglob("*.png"))


def test_nor_does_a_name_that_comes_from_another_node(tacit_run, tmp_path):
    graph = decoding_graph() | {"name": node("PreviewAny", source="../a")}
    graph["save"]["inputs"]["filename_prefix"] = ["name", 0]
    assert "outside the output folder" in tacit_run.refusal(graph)
    assert not list(tmp_path.rglob("*.png"))


@pytest.mark.skipif(os.name == "nt", reason="links need privileges on Windows")
def test_nor_does_a_link_in_it(tacit_run, tmp_path):
    tacit_run.output.mkdir()
    (tmp_path / "elsewhere").mkdir()
    (tacit_run.output / "link").symlink_to(tmp_path / "elsewhere")
    assert "a link to outside" in tacit_run.refusal(decoding_graph(), "--set", "save.filename_prefix=link/a")


def test_no_name_reads_outside_the_input_folder(tacit_run, tmp_path):
    outside = save_latent(latent_of(1, 2, 2), tmp_path / "a.latent")
    for name, words in ((outside, "is a full path"), ("../a.latent", "is outside")):
        assert words in tacit_run.refusal(decoding_graph(), "--set", f"latent.latent={name}")


def test_a_torch_file_is_opened_only_by_a_torch_that_does_so_safely(tacit_run, weights, monkeypatch):
    torch.save(weights, tacit_run.folder / "vae.pth")
    assert tacit_run.converted(decoding_graph(), "--set", "vae.vae_name=vae.pth")
    monkeypatch.setattr(stock_nodes, "_UNPICKLING_IS_SAFE", False)
    assert "Use safetensors" in tacit_run.refusal(decoding_graph(), "--set", "vae.vae_name=vae.pth")


@pytest.mark.parametrize(
    ("error", "status", "outcome", "words"),
    [
        (RuntimeError("boom"), 1, "error", "node 3 (TacitDecodeToVideo) failed with RuntimeError: boom"),
        (KeyboardInterrupt(), 130, "interrupted", "interrupted"),
    ],
)
def test_a_failure_while_running_leaves_only_the_latent(tacit_run, monkeypatch, error, status, outcome, words):
    def fail(*args):
        raise error

    monkeypatch.setattr(TorchMethod, "convolve", fail)
    assert tacit_run(json.loads((EXAMPLES / "decode_latent.json").read_text()), "--json") == status
    assert words in tacit_run.err
    assert json.loads(tacit_run.out)["status"] == outcome
    assert [path.suffix for path in tacit_run.output.rglob("*") if path.is_file()] == [".latent"] * (outcome == "error")


def test_out_of_memory_saves_the_latent(tacit_run, monkeypatch):
    def fail(*args):
        raise torch.cuda.OutOfMemoryError

    monkeypatch.setattr(TorchMethod, "convolve", fail)
    assert tacit_run(decoding_graph()) == 1
    assert str(tacit_run.output / "latents" / "Tacit_00001_.latent") in tacit_run.err
