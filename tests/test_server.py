"""Graphs of our nodes in a real ComfyUI server. Decodes run beside the stock node."""

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

from comfyui_tacit import NODE_CLASS_MAPPINGS
from comfyui_tacit.benchmarks.measure import error_against
from comfyui_tacit.benchmarks.rivals import reference_frames

from support.models import latent_of, save_latent, whole_wan21
from support.server import running_server

LATENT = latent_of(3, 9, 13)
# Reports the launches of the copy of the pack that the server loaded.
LAUNCH_REPORTER = """
import sys
from aiohttp import web
from server import PromptServer

NODE_CLASS_MAPPINGS = {}

@PromptServer.instance.routes.get("/launches")
async def launches(request):
    [launch] = [module for name, module in sys.modules.items() if name.endswith("ComfyUI-Tacit.kernels.launch")]
    return web.json_response(launch.launch_counts["conv_sm90"])
"""


def node(class_type, **inputs):
    return {"class_type": class_type, "inputs": inputs}


SAMPLES, VAE = ["latent", 0], ["vae", 0]
STOCK = {"decode": node("VAEDecode", samples=SAMPLES, vae=VAE)}
OURS = {
    "TacitVAEDecode": {"decode": node("TacitVAEDecode", samples=SAMPLES, vae=VAE)},
    "TacitAccelerateVAE": {
        "faster": node("TacitAccelerateVAE", vae=VAE),
        "decode": node("VAEDecode", samples=SAMPLES, vae=["faster", 0]),
    },
}


def history_of(server, decoding, latent="clip.latent"):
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
        save_latent(LATENT, base / "input" / "clip.latent")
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
    stock_tiled = saved_levels(gpu_server, {"decode": node("VAEDecodeTiled", samples=SAMPLES, vae=VAE, **tiles)})
    before = gpu_server.request("/launches")
    tiled = {"decode": node("VAEDecodeTiled", samples=SAMPLES, vae=["faster", 0], **tiles)}
    assert error_against(stock_tiled[None], saved_levels(gpu_server, OURS["TacitAccelerateVAE"] | tiled)).whole < 0.03
    assert gpu_server.request("/launches") > before
