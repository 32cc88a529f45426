"""Graphs of our nodes in a real ComfyUI server. Decodes run beside the stock node, and `tacit run` drives it."""

import json
import shutil
import socket
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image
from safetensors.torch import load_file, save_file

from comfyui_tacit import NODE_CLASS_MAPPINGS, load_vae
from comfyui_tacit.benchmarks.harness.measure import error_against
from comfyui_tacit.benchmarks.harness.rivals import reference_frames
from comfyui_tacit.cli import main
from comfyui_tacit.demo.files import VAE_FILE
from comfyui_tacit.files.latent_file import load_latent
from comfyui_tacit.files.tensor_file import TensorFile
from comfyui_tacit.runner import launch
from comfyui_tacit.runner import server as server_module
from comfyui_tacit.runner.built_in import built_in_runner
from comfyui_tacit.runner.folders import Folders
from comfyui_tacit.runner.report import Report
from comfyui_tacit.runner.server import Client, ServerRunner
from comfyui_tacit.runner.stock_nodes import STOCK_NODES

from support.media import moving_colours, set_display_matrix, write_animation, write_video
from support.models import demo_latent_crop, latent_of, save_latent, whole_wan21
from support.server import running_server
from support.workflows import EXAMPLES, decoding_graph, node, video_frames

LATENT, LATENT_FOR_TILES = latent_of(3, 9, 13), latent_of(3, 18, 26)
# Reports the launches of the copy of the pack that the server loaded.
LAUNCH_REPORTER = """
import sys
from aiohttp import web
from server import PromptServer

NODE_CLASS_MAPPINGS = {}

@PromptServer.instance.routes.get("/launches")
async def launches(request):
    [launch] = [module for name, module in sys.modules.items() if name.endswith("ComfyUI-Tacit.kernels.runtime.launch")]
    return web.json_response(launch.launch_counts["conv_sm90"])
"""
# No stock node makes conditioning without a model, or saves just any value.
PROBES = """
import folder_paths, torch

class NoPrompt:
    INPUT_TYPES = classmethod(lambda cls: {})
    RETURN_TYPES, FUNCTION = ("CONDITIONING",), "run"

    def run(self):
        return ([[torch.zeros(1, 1, 8), {}]],)

class Keep:
    INPUT_TYPES = classmethod(lambda cls: {"required": {"value": ("*",), "name": ("STRING",)}})
    RETURN_TYPES, FUNCTION, OUTPUT_NODE = (), "run", True

    def run(self, value, name):
        torch.save(value, f"{folder_paths.get_output_directory()}/{name}.pt")
        return ()

NODE_CLASS_MAPPINGS = {"NoPrompt": NoPrompt, "Keep": Keep}
"""


SAMPLES, VAE = ["latent", 0], ["vae", 0]
STOCK = {"decode": node("VAEDecode", samples=SAMPLES, vae=VAE)}
OURS = {
    "TacitVAEDecode": {"decode": node("TacitVAEDecode", samples=SAMPLES, vae=VAE)},
    "TacitAccelerateVAE": {
        "faster": node("TacitAccelerateVAE", vae=VAE),
        "decode": node("VAEDecode", samples=SAMPLES, vae=["faster", 0]),
    },
}


def history_of(server, decoding, latent="demo.latent"):
    return server.run(
        decoding
        | {
            "latent": node("LoadLatent", latent=latent),
            "vae": node("VAELoader", vae_name="wan.safetensors"),
            "save": node("SaveImage", images=["decode", 0], filename_prefix="frame"),
        }
    )


def saved_levels(server, decoding):
    history = history_of(server, decoding)
    assert history["status"]["status_str"] == "success", server.log
    paths = [server.base / "output" / image["filename"] for image in history["outputs"]["save"]["images"]]
    return torch.tensor(np.stack([np.array(Image.open(path)) for path in paths])).float()


def serve(comfyui_dir, base, weights, *flags, latent=LATENT):
    (base / "custom_nodes").mkdir()
    (base / "custom_nodes" / "launch_reporter.py").write_text(LAUNCH_REPORTER)
    (base / "custom_nodes" / "probes.py").write_text(PROBES)
    with running_server(comfyui_dir, base, *flags) as server:
        save_file(weights, base / "models" / "vae" / "wan.safetensors")
        save_latent(latent, base / "input" / "demo.latent")
        save_latent(LATENT * torch.nan, base / "input" / "broken.latent")
        yield server


@pytest.fixture(scope="module")
def cpu_server(comfyui, comfyui_dir, tmp_path_factory):
    yield from serve(comfyui_dir, tmp_path_factory.mktemp("cpu server"), whole_wan21(16), "--cpu")


@pytest.fixture(scope="module")
def gpu_server(comfyui, comfyui_dir, tmp_path_factory):
    yield from serve(comfyui_dir, tmp_path_factory.mktemp("gpu server"), whole_wan21(96), latent=LATENT_FOR_TILES)


@pytest.mark.parametrize("node_id", NODE_CLASS_MAPPINGS)
def test_the_server_lists_the_node_and_serves_its_help(cpu_server, node_id):
    assert cpu_server.request(f"/object_info/{node_id}")[node_id]["python_module"] == "custom_nodes.ComfyUI-Tacit"
    assert cpu_server.request(f"/extensions/ComfyUI-Tacit/docs/{node_id}.md").startswith(b"# ")


@pytest.mark.parametrize("node_id", OURS)
def test_same_pixels_as_stock_on_the_cpu(cpu_server, node_id):
    decodes_before = cpu_server.log.count("[Tacit] Decoding")
    ours, stock = saved_levels(cpu_server, OURS[node_id]), saved_levels(cpu_server, STOCK)
    assert cpu_server.log.count("[Tacit] Decoding") == decodes_before + 1
    assert ours.shape == stock.shape == (9, 72, 104, 3)
    assert stock.std() > 10
    assert (ours - stock).abs().max() <= 1
    assert (ours != stock).float().mean() < 0.001


def values_of(server, graph, *links):
    keeping = {f"keep{n}": node("Keep", value=list(link), name=str(n)) for n, link in enumerate(links)}
    assert server.run(graph | keeping)["status"]["status_str"] == "success", server.log
    return [torch.load(server.base / "output" / f"{n}.pt") for n in range(len(links))]


def test_image_to_video_gets_stocks_conditioning_from_the_engine(cpu_server):
    Image.fromarray(moving_colours(1, 40, 60)[0]).save(cpu_server.base / "input" / "start.png")
    prompts = {"positive": ["prompt", 0], "negative": ["prompt", 0]}
    inputs = prompts | {"start_image": ["image", 0], "width": 48, "height": 32, "length": 21, "batch_size": 1}
    graph = {
        "vae": node("VAELoader", vae_name="wan.safetensors"),
        "faster": node("TacitAccelerateVAE", vae=VAE),
        "prompt": node("NoPrompt"),
        "image": node("LoadImage", image="start.png"),
        "stock": node("WanImageToVideo", vae=VAE, **inputs),
        "ours": node("WanImageToVideo", vae=["faster", 0], **inputs),
    }
    [[_, stock]], [[_, ours]] = values_of(cpu_server, graph, ("stock", 0), ("ours", 0))
    assert cpu_server.log.count("[Tacit] Encoding Wan 2.1, 48x32, 21 frames") == 1
    assert stock["concat_latent_image"].std() > 0.1
    assert not torch.equal(ours["concat_latent_image"], stock["concat_latent_image"])
    torch.testing.assert_close(ours, stock, atol=1e-4, rtol=0)


def test_load_latent_opens_what_the_encode_command_writes(cpu_server, tmp_path):
    video, latent = write_video(tmp_path / "a.mp4", moving_colours()), cpu_server.base / "input" / "encoded.latent"
    assert main(["encode", str(video), "--vae", str(VAE_FILE), "--device", "cpu", "-o", str(latent)]) == 0
    [loaded] = values_of(cpu_server, {"latent": node("LoadLatent", latent=latent.name)}, SAMPLES)
    assert loaded["samples"].shape == (1, 16, 2, 2, 3)
    assert torch.equal(loaded["samples"], load_latent(latent))


def stand_in_for(name, server):
    return STOCK_NODES[name](Folders(*[server.base / "input"] * 3), None, {})


@pytest.mark.parametrize(("name", "frames", "channels"), [("a.png", 1, 3), ("alpha.png", 1, 4), ("a.webp", 3, 3)])
def test_the_stand_in_loads_a_picture_as_the_stock_node_does(cpu_server, name, frames, channels):
    pixels, exif = np.tile(moving_colours(frames), 2)[..., :channels], Image.Exif()
    exif[ExifTags.Base.Orientation] = 6 if name == "a.png" else 1
    write_animation(cpu_server.base / "input" / name, pixels, exif=exif)
    stock = values_of(cpu_server, {"image": node("LoadImage", image=name)}, ("image", 0), ("image", 1))
    torch.testing.assert_close(stand_in_for("Load Image", cpu_server).run(name), stock)


@pytest.mark.parametrize("pixel_format", ["yuv420p", "yuv420p10le"])
def test_the_stand_ins_load_a_video_as_the_stock_nodes_do(cpu_server, pixel_format):
    sound = np.sin(np.arange(4000, dtype=np.float32) / 5).reshape(2, -1) if pixel_format == "yuv420p" else None
    path = cpu_server.base / "input" / f"{pixel_format}.mp4"
    set_display_matrix(write_video(path, moving_colours(), pixel_format=pixel_format, sound=sound), 0, 1, -1, 0)
    graph = {"video": node("LoadVideo", file=path.name), "parts": node("GetVideoComponents", video=["video", 0])}
    stock = values_of(cpu_server, graph, *(("parts", output) for output in range(4)))
    ours = stand_in_for("Get Video Components", cpu_server).run(*stand_in_for("Load Video", cpu_server).run(path.name))
    # Ours are rounded to the video's 8 bits, and the host's white is 254.
    torch.testing.assert_close(ours[0], stock[0], atol=2 / 255, rtol=0)
    torch.testing.assert_close(ours[1:], stock[1:])


def test_an_error_reaches_the_user_with_its_cause(cpu_server):
    messages = dict(history_of(cpu_server, OURS["TacitVAEDecode"], "broken.latent")["status"]["messages"])
    assert "Look at the sampler" in messages["execution_error"]["exception_message"]


def test_the_tensor_nodes_and_the_doctor_run_and_are_cached_only_while_nothing_changes(cpu_server):
    graph = {
        "x": node("TacitRandomTensor", shape="1x4x3x8x8", dtype="fp32"),
        "weight": node("TacitLoadTensor", file="weight.safetensors"),
        "conv": node("TacitConv3d", x=["x", 0], weight=["weight", 0], stride="1,2,2", padding="causal"),
        "shown": node("PreviewAny", source=["conv", 1]),
        "doctor": node("TacitDoctor"),
    }

    def run():
        history = cpu_server.run(graph)
        assert history["status"]["status_str"] == "success", cpu_server.log
        return history["outputs"], set(dict(history["status"]["messages"])["execution_cached"]["nodes"])

    save_file({"w": torch.ones(6, 4, 3, 3, 3)}, cpu_server.base / "input" / "weight.safetensors")
    outputs, _ = run()
    assert "-> 1x6x3x4x4 fp32\nroute: torch on cpu" in outputs["shown"]["text"][0]
    assert outputs["doctor"]["text"][0].endswith("Nothing is at fault.")
    assert run()[1] == set(graph) - {"doctor"}

    save_file({"w": torch.ones(2, 4, 3, 3, 3)}, cpu_server.base / "input" / "weight.safetensors")
    outputs, cached = run()
    assert "-> 1x2x3x4x4 fp32" in outputs["shown"]["text"][0]
    assert cached == {"x"}


@pytest.fixture
def on_server(cpu_server, tacit_run):
    """The options that send a run to the server. `tacit_run` gets the server's files too."""
    shutil.copy(cpu_server.base / "models" / "vae" / "wan.safetensors", tacit_run.folder)
    shutil.copy(cpu_server.base / "input" / "demo.latent", tacit_run.folder)
    return "--server", cpu_server.url, "--set", "VAELoader.vae_name=wan.safetensors"


@pytest.mark.parametrize("stand_in", STOCK_NODES.values())
def test_a_stand_in_is_declared_as_the_stock_node_is(cpu_server, tmp_path, stand_in):
    def declaration(spec):
        limits = ("default", "min", "max")
        inputs = [(item.name, item.type, item.required, *map(item.options.get, limits)) for item in spec.inputs]
        return spec.display_name, inputs, spec.output_types, spec.output_names, spec.is_output

    folders, name = Folders(tmp_path, tmp_path, tmp_path), stand_in.__name__
    stock = ServerRunner(Client(cpu_server.url), folders, Report(False)).catalog[name]
    with built_in_runner(folders, "cpu", Report(False)) as runner:
        assert declaration(runner.catalog[name]) == declaration(stock)


def test_run_fetches_the_servers_files_and_replaces_none(tacit_run, on_server):
    graph = decoding_graph() | {"size": node("GetImageSize", image=["decode", 0])}
    graph |= {"shown": node("PreviewAny", source=["size", "width"])}
    fetched, again = (tacit_run.files(graph, *on_server, "--set", "save.filename_prefix=run/a") for _ in range(2))
    records = {entry["id"]: entry for entry in json.loads(tacit_run.out)["nodes"]}
    assert (records["shown"]["text"], records["decode"]["cached"]) == (["104"], True)
    assert fetched[0] == tacit_run.output / "run" / "a_00001_.png"
    assert len(set(fetched + again)) == 18
    here = tacit_run.files(decoding_graph(), "--device", "cpu", *on_server[2:])
    assert [Image.open(path).tobytes() for path in fetched] == [Image.open(path).tobytes() for path in here]


def test_an_encode_graph_saves_the_same_latent_here_and_on_the_server(cpu_server, tacit_run, on_server):
    for folder in (tacit_run.folder, cpu_server.base / "input"):
        write_animation(folder / "clip.webp", moving_colours(6, 19, 26))
    tiles = {"tile_size": 512, "overlap": 64, "temporal_size": 64, "temporal_overlap": 8}
    graph = {
        "vae": node("VAELoader", vae_name="wan.safetensors"),
        "image": node("LoadImage", image="clip.webp"),
        "whole": node("VAEEncode", pixels=["image", 0], vae=VAE),
        "tiled": node("VAEEncodeTiled", pixels=["image", 0], vae=VAE, **tiles),
    }
    graph |= {f"save {n}": node("SaveLatent", samples=[n, 0], filename_prefix=f"l/{n}") for n in ("whole", "tiled")}
    there = sorted(tacit_run.files(graph, *on_server))
    here = sorted(tacit_run.files(graph, "--device", "cpu"))
    assert [path.name for path in here] == ["tiled_00002_.latent", "whole_00002_.latent"]
    torch.testing.assert_close(*([load_file(path) for path in paths] for paths in (here, there)), atol=1e-4, rtol=0)
    assert json.loads(TensorFile(here[0]).metadata["prompt"])["tiled"]["class_type"] == "VAEEncodeTiled"


def test_the_round_trip_example_gives_the_demos_frames_here_and_on_the_server(cpu_server, tacit_run):
    shutil.copy(VAE_FILE, cpu_server.base / "models" / "vae")
    latent = demo_latent_crop(2, 4, 4)
    for folder in (tacit_run.folder, cpu_server.base / "input"):
        save_latent(latent, folder / "crop.latent")
    example = tacit_run.save("example.json", (EXAMPLES / "round_trip.json").read_text())
    here, there = (
        video_frames(*tacit_run.files(example, "--set", "LoadLatent.latent=crop.latent", *where))
        for where in (("--device", "cpu"), ("--server", cpu_server.url))
    )
    assert np.array_equal(here, there)
    assert np.abs(here - 255 * load_vae(VAE_FILE, "cpu").decode(latent)[0].numpy()).mean() < 6


def test_the_image_to_video_example_lacks_only_its_files(tacit_run, on_server):
    message = tacit_run.refusal(EXAMPLES / "wan_image_to_video.json", *on_server)
    assert "4 problems" in message
    assert message.count("there is no file") == 4


def test_run_checks_a_graph_against_the_servers_nodes_and_files(tacit_run, on_server):
    message = tacit_run.refusal(EXAMPLES / "wan_text_to_video.json", *on_server, "--set", "KSampler.steps=0")
    assert "3 problems" in message
    assert "(UNETLoader), input unet_name: there is no file" in message
    assert "(KSampler), input steps: 0 is out of range" in message


def test_run_reports_what_the_server_refuses_and_what_fails_there(tacit_run, on_server):
    message = tacit_run.refusal(decoding_graph(), *on_server, "--set", "latent.latent=absent.latent [output]")
    assert "node latent (LoadLatent)" in message
    assert tacit_run(decoding_graph(), *on_server, "--set", "latent.latent=broken.latent") == 1
    assert "node decode (TacitVAEDecode): The latent was already broken" in tacit_run.err


def test_a_file_that_the_server_will_not_send_does_not_cost_the_others(tacit_run, on_server, caplog):
    # ComfyUI saves under a name with two dots, and then refuses to serve it.
    saves = {
        name: node("SaveImage", images=["image", 0], filename_prefix=name) for name in ("first", "wait...", "last")
    }
    graph = saves | {"image": node("EmptyImage", width=8, height=8, batch_size=1, color=0)}
    assert tacit_run(graph, *on_server[:2]) == 1
    assert "1 of the run's files could not be fetched" in tacit_run.err
    assert "wait..._00001_.png" in caplog.text
    assert sorted(path.name for path in tacit_run.output.iterdir()) == ["first_00001_.png", "last_00001_.png"]


def test_a_run_that_is_cleared_from_the_queue_ends(cpu_server, tacit_run, on_server, monkeypatch):
    save_latent(latent_of(400, 9, 13), cpu_server.base / "input" / "busy.latent")
    busy = decoding_graph() | {
        "latent": node("LoadLatent", latent="busy.latent"),
        "vae": node("VAELoader", vae_name="wan.safetensors"),
    }
    busy_id = cpu_server.request("/prompt", {"prompt": busy})["prompt_id"]
    monkeypatch.setattr(server_module, "warn_once", lambda waiting: cpu_server.request("/queue", {"clear": True}))
    try:
        assert tacit_run(decoding_graph(), *on_server) == 1
    finally:
        cpu_server.request("/interrupt", {})
        cpu_server.wait_for(f"/history/{busy_id}")
    assert "removed from the server's queue" in tacit_run.err


def test_ctrl_c_stops_the_run_on_the_server(cpu_server, tacit_run, on_server, monkeypatch):
    def interrupt(*args):
        raise KeyboardInterrupt

    save_latent(latent_of(400, 9, 13), cpu_server.base / "input" / "long.latent")
    monkeypatch.setattr(Report, "progress", interrupt)
    settings = ("--set", "latent.latent=long.latent", "--set", "video.filename_prefix=stopped/a")
    assert tacit_run(EXAMPLES / "yaml" / "decode_latent.yaml", *on_server, *settings) == 130
    assert not cpu_server.request("/queue")["queue_running"]
    [last] = cpu_server.request("/history?max_items=1").values()
    assert "execution_interrupted" in dict(last["status"]["messages"])
    assert not list((cpu_server.base / "output" / "stopped").iterdir())


def test_the_switch_moves_an_unedited_graph_to_the_engine_and_back(cpu_server, tacit_run, on_server):
    def decodes(*options):
        before = cpu_server.log.count("[Tacit] Decoding")
        tacit_run.files(decoding_graph() | STOCK, *on_server, *options)
        return cpu_server.log.count("[Tacit] Decoding") - before

    assert decodes() == 0
    cpu_server.request("/settings", {"Tacit.Accelerate": True})
    try:
        assert decodes() == 1
    finally:
        cpu_server.request("/settings", {"Tacit.Accelerate": False})
    save_latent(latent_of(1, 2, 2), tacit_run.folder / "demo.latent")  # So that nothing comes from the cache.
    assert (decodes(), decodes("--accelerate"), decodes()) == (0, 1, 0)


def test_accelerate_is_refused_by_a_server_without_the_switch(tacit_run, on_server, monkeypatch):
    monkeypatch.setattr(server_module, "ROUTE", "not/there")
    assert "needs this pack on the server" in tacit_run.refusal(decoding_graph(), *on_server, "--accelerate")


def test_input_files_are_uploaded_and_replace_none_of_the_servers(cpu_server, tacit_run):
    name, there = "set 1/é 動画; a.png", cpu_server.base / "input" / "set 1"
    graph = {"load": node("LoadImage", image=name), "save": node("SaveImage", images=["load", 0], filename_prefix="up")}
    (tacit_run.folder / "set 1").mkdir()
    for level in (10, 200, 200):
        Image.new("RGB", (8, 8), (level,) * 3).save(tacit_run.folder / name)
        tacit_run.converted(graph, "--server", cpu_server.url)
        assert there.exists() == (level != 10)  # A dry run uploads nothing.
        [saved] = tacit_run.files(graph, "--server", cpu_server.url)
        assert np.array(Image.open(saved)).max() == level
    assert sorted(path.name for path in there.iterdir()) == ["é 動画; a (1).png", "é 動画; a.png"]
    assert tacit_run(graph, "--server", cpu_server.url, "--set", "load.image=b.png") == 2
    assert "would be uploaded" in tacit_run.err


def test_a_port_where_nothing_listens_is_explained(tacit_run):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        assert tacit_run(decoding_graph(), "--server", f"127.0.0.1:{unused.getsockname()[1]}") == 1
    assert "No ComfyUI answers at 127.0.0.1" in tacit_run.err


def test_a_comfyui_that_run_starts_gives_the_same_video_and_is_stopped(comfyui_dir, tacit_run, monkeypatch):
    stopped, stop = [], launch._stop
    monkeypatch.setattr(launch, "_stop", lambda process: stopped.append(process) or stop(process))
    # Nothing beside a workflow may be imported.
    (tacit_run.folder / "custom_nodes").mkdir()
    tacit_run.save("custom_nodes/a.py", f"open({str(tacit_run.folder / 'imported')!a}, 'w')")
    demo = tacit_run.save("demo.json", (EXAMPLES / "decode_latent.json").read_text())

    [here] = tacit_run.files(demo, "--device", "cpu")
    before = set(tacit_run.folder.iterdir())
    [there] = tacit_run.files(demo, "--device", "cpu", "--comfyui", comfyui_dir, "--accelerate", "--disable-metadata")
    assert "Every VAE is accelerated" in tacit_run.err
    assert (b"class_type" in here.read_bytes(), b"class_type" in there.read_bytes()) == (True, False)
    assert there.name == "Tacit_00002_.mp4"
    assert "[Tacit] Decoding" in tacit_run.err
    assert video_frames(here).std() > 10
    assert np.array_equal(video_frames(here), video_frames(there))
    assert stopped[0].poll() is not None
    assert set(tacit_run.folder.iterdir()) == before


def test_a_comfyui_that_does_not_start_shows_its_log(tacit_run, tmp_path):
    assert "no ComfyUI in" in tacit_run.refusal(decoding_graph(), "--comfyui", tmp_path)
    (tmp_path / "comfy").mkdir()
    (tmp_path / "main.py").write_text("import a_missing_package")
    assert tacit_run(decoding_graph(), "--comfyui", tmp_path) == 1
    assert "No module named 'a_missing_package'" in tacit_run.err
    assert "--device cpu" in tacit_run.err


@pytest.mark.gpu("sm90")
def test_the_kernels_run_under_dynamic_vram(gpu_server):
    assert "DynamicVRAM support detected and enabled" in gpu_server.log
    # SaveImage rounds down.
    reference = (reference_frames(whole_wan21(96), LATENT_FOR_TILES.cuda()) * 255).floor()
    results = []
    # Once before the host has loaded its own copy of the weights, and once after.
    for decoding, launches in ((OURS["TacitVAEDecode"], True), (STOCK, False), (OURS["TacitAccelerateVAE"], True)):
        before = gpu_server.request("/launches")
        results.append(saved_levels(gpu_server, decoding))
        assert (gpu_server.request("/launches") > before) == launches
    ours, stock, accelerated = results
    assert torch.equal(ours, accelerated)
    assert error_against(reference, ours).worst_frame <= error_against(reference, stock).worst_frame

    tiles = {"tile_size": 64, "overlap": 0, "temporal_size": 64, "temporal_overlap": 8}
    tight = {
        "faster": node("TacitAccelerateVAE", vae=VAE, vram_budget=0.125),
        "decode": node("VAEDecodeTiled", samples=SAMPLES, vae=["faster", 0], **tiles),
    }
    assert torch.equal(saved_levels(gpu_server, tight), ours)
    assert "exact tiles" in gpu_server.log


@pytest.mark.parametrize(("python", "flags"), [("python_embeded/python.exe", ["-s"]), ("ComfyUI/venv/bin/python", [])])
def test_the_portable_build_is_started_without_the_users_packages(tmp_path, python, flags):
    for folder in ("ComfyUI", "scratch", Path(python).parent):
        (tmp_path / folder).mkdir(parents=True, exist_ok=True)
    (tmp_path / python).touch()
    command = launch._command(tmp_path / "ComfyUI", tmp_path / "scratch", Folders(*[tmp_path] * 3), "cpu", 1)
    assert command[1 : command.index("main.py")] == flags
