"""Graphs of our nodes in a real ComfyUI server. Decodes run beside the stock node, and `tacit run` drives it."""

import json
import shutil
import socket
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

from comfyui_tacit import NODE_CLASS_MAPPINGS
from comfyui_tacit.benchmarks.harness.measure import error_against
from comfyui_tacit.benchmarks.harness.rivals import reference_frames
from comfyui_tacit.runner import launch
from comfyui_tacit.runner import server as server_module
from comfyui_tacit.runner.built_in import built_in_runner
from comfyui_tacit.runner.folders import Folders
from comfyui_tacit.runner.report import Report
from comfyui_tacit.runner.server import Client, ServerRunner
from comfyui_tacit.runner.stock_nodes import STOCK_NODES

from support.models import latent_of, save_latent, whole_wan21
from support.server import running_server
from support.workflows import EXAMPLES, decoding_graph, node, video_frames

LATENT = latent_of(3, 9, 13)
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


def serve(comfyui_dir, base, weights, *flags):
    (base / "custom_nodes").mkdir()
    (base / "custom_nodes" / "launch_reporter.py").write_text(LAUNCH_REPORTER)
    with running_server(comfyui_dir, base, *flags) as server:
        save_file(weights, base / "models" / "vae" / "wan.safetensors")
        save_latent(LATENT, base / "input" / "demo.latent")
        save_latent(LATENT * torch.nan, base / "input" / "broken.latent")
        yield server


@pytest.fixture(scope="module")
def cpu_server(comfyui, comfyui_dir, tmp_path_factory):
    yield from serve(comfyui_dir, tmp_path_factory.mktemp("cpu server"), whole_wan21(16), "--cpu")


@pytest.fixture(scope="module")
def gpu_server(comfyui, comfyui_dir, tmp_path_factory):
    yield from serve(comfyui_dir, tmp_path_factory.mktemp("gpu server"), whole_wan21(96))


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
    [there] = tacit_run.files(demo, "--device", "cpu", "--comfyui", comfyui_dir)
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
    reference = (reference_frames(whole_wan21(96), LATENT.cuda()) * 255).floor()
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
        "faster": node("TacitAccelerateVAE", vae=VAE, vram_budget=0.218),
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
