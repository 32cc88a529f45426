"""What the nodes declare for the browser, and what they send it. test_browser.py checks how that looks."""

import math
import re
import sys
from types import SimpleNamespace

import pytest
import torch
from PIL import Image

from comfyui_tacit import NODE_CLASS_MAPPINGS, InputError
from comfyui_tacit.comfyui import host
from comfyui_tacit.kernels.conv.torch_route import TorchMethod

from support.models import latent_of
from support.workflows import EXAMPLES

LATENT, PIXELS = latent_of(2, 2, 3), torch.zeros(5, 16, 24, 3)
OTHERS = {
    "TacitVAEDecode": lambda latent: {"samples": {"samples": latent}},
    "TacitDecodeToVideo": lambda latent: {"samples": {"samples": latent}, "fps": 16, "filename_prefix": "shown"},
    "TacitVAEEncode": lambda _: {"pixels": PIXELS},
    "TacitAccelerateVAE": lambda _: {},
}
DECODERS = ["TacitVAEDecode", "TacitDecodeToVideo"]


def run(name, vae, latent=LATENT, **inputs):
    node = NODE_CLASS_MAPPINGS[name]
    with torch.inference_mode():
        return getattr(node(), node.FUNCTION)(vae=vae, **OTHERS[name](latent), **inputs)


@pytest.fixture
def shown(monkeypatch):
    texts = []

    def send_sync(event, details, client):
        assert (event, details["node"], client) == ("tacit.text", "7", "a browser")
        texts.append(details["text"])

    instance = SimpleNamespace(client_id="a browser", last_node_id="7", send_sync=send_sync)
    monkeypatch.setitem(sys.modules, "server", SimpleNamespace(PromptServer=SimpleNamespace(instance=instance)))
    return texts


@pytest.mark.parametrize("name", [*DECODERS, "TacitVAEEncode"])
def test_a_node_shows_the_family_the_route_the_time_and_the_peak(host_vae, shown, name):
    run(name, host_vae)
    [text] = shown
    done = "encoded" if "Encode" in name else "decoded"
    what = r"Wan 2\.1, 24x16, 5 frames, route torch in fp32 on cpu"
    assert re.fullmatch(rf"Tacit {done} {what}\.\n\d+\.\d\d s, planned peak 0\.\d+ GiB\.", text)


def test_so_does_any_node_that_uses_an_accelerated_vae(host_vae, shown):
    [vae] = run("TacitAccelerateVAE", host_vae)
    with torch.inference_mode():
        vae.decode(vae.encode(PIXELS))
    assert [text.split(" Wan")[0] for text in shown[1:]] == ["Tacit encoded", "Tacit decoded"]


@pytest.mark.parametrize("name", OTHERS)
def test_a_node_says_on_every_run_that_it_left_the_vae_to_stock(unknown_vae, shown, name):
    for _ in range(2):
        run(name, unknown_vae, torch.zeros(1, 4, 2, 2))
    assert ["the stock way, because" in text for text in shown] == [True, True]


def test_a_node_says_on_every_run_what_it_fell_back_to(host_vae, shown, caplog):
    for _ in range(2):
        run("TacitVAEDecode", host_vae, algorithm="winograd")
    [warning] = (record.getMessage() for record in caplog.records if record.levelname == "WARNING")
    assert [warning.removeprefix("[Tacit] ") in text for text in shown] == [True, True]


def test_a_failure_replaces_the_last_runs_text(host_vae, shown, monkeypatch):
    monkeypatch.setattr(TorchMethod, "convolve", None)
    with pytest.raises(Exception, match="not callable"):
        run("TacitVAEDecode", host_vae)
    assert shown == ["Tacit did not finish."]


def test_the_doctor_shows_its_report(shown, monkeypatch):
    monkeypatch.setattr("comfyui_tacit.nodes.doctor.examine", list)
    assert NODE_CLASS_MAPPINGS["TacitDoctor"]().examine()["result"] == tuple(shown)


@pytest.mark.parametrize("name", DECODERS)
def test_the_wrong_latent_for_a_vae_off_the_engine_is_explained(unknown_vae, name):
    with pytest.raises(InputError, match=r"The latent has 16 channels .* this VAE takes 4\. Use the Wan 2\.1"):
        run(name, unknown_vae)


@pytest.mark.parametrize(
    ("name", "widget", "typed"),
    [*((name, "vram_budget", 0.04) for name in OTHERS), ("TacitRandomTensor", "scale", 0.00625)],
)
def test_a_widget_keeps_the_decimals_that_are_typed(name, widget, typed):
    _, options = NODE_CLASS_MAPPINGS[name].INPUT_TYPES()["optional"][widget]
    decimals = -math.floor(math.log10(options["step"]))  # As the browser works them out.
    assert round(typed, decimals) == typed


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    ("name", "function", "shapes"),
    [
        ("TacitConv3d", "conv3d.conv3d_with_report", {"x": (1, 2, 1, 1, 1), "weight": (2, 2, 1, 1, 1), "bias": (2,)}),
        ("TacitMatmul", "matmul.matmul_with_report", {"a": (2, 2), "b": (2, 2), "bias": (2,)}),
    ],
)
def test_a_cpu_computes_16_bit_operands_in_fp32(monkeypatch, name, function, shapes, dtype):
    module, attribute = function.split(".")
    module, node, given = sys.modules[f"comfyui_tacit.nodes.{module}"], NODE_CLASS_MAPPINGS[name], []
    compute = getattr(module, attribute)
    monkeypatch.setattr(module, attribute, lambda *args, **named: given.extend(args[:3]) or compute(*args, **named))
    for place in ("compute_device", "intermediate_device"):
        monkeypatch.setattr(host, place, lambda: torch.device("cpu"))
    operands = {operand: torch.ones(shape, dtype=dtype) for operand, shape in shapes.items()}
    result, report = getattr(node(), node.FUNCTION)(**operands)["result"]
    assert {operand.dtype for operand in given} == {torch.float32}
    assert (result.dtype, result.unique().item()) == (dtype, 3)
    assert "computed in fp32" in report


@pytest.mark.parametrize("template", sorted(EXAMPLES.glob("*.json")), ids=lambda path: path.stem)
def test_a_template_has_a_thumbnail(template):
    with Image.open(template.with_suffix(".jpg")) as thumbnail:
        assert thumbnail.format == "JPEG"


@pytest.mark.parametrize("name", NODE_CLASS_MAPPINGS)
def test_a_node_has_search_aliases(name):
    wanted = {"fast vae", "tiled"} if name in OTHERS else {"zluda"} if "GEMM" in name else set()
    assert wanted | {"tacit"} <= set(NODE_CLASS_MAPPINGS[name].SEARCH_ALIASES)
