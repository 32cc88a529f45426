"""Stability AI's own VAEs for SD 1.5 and SDXL, on a photograph. `make test-published` downloads them."""

import copy
import functools

import matplotlib.cbook
import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from comfyui_tacit import load_vae
from comfyui_tacit.benchmarks.harness.measure import error_against
from comfyui_tacit.benchmarks.harness.rivals import comfyui_vae
from comfyui_tacit.cli import main
from comfyui_tacit.comfyui.accelerated_vae import accelerated
from comfyui_tacit.files.hub import local_path
from comfyui_tacit.vae.options import Options

from support.checks import assert_same_pixels, by_row_pairs, poisoned_allocations, tacit_warnings
from support.routes import BF16, CPU, CPU_WAYS, FP16, FP32

SD15, SDXL = (f"hf://stabilityai/{name}/diffusion_pytorch_model.safetensors" for name in ("sd-vae-ft-mse", "sdxl-vae"))
BOTH = pytest.mark.parametrize("address", [SD15, SDXL], ids=["SD 1.5", "SDXL"])
pytestmark = [pytest.mark.published, pytest.mark.usefixtures("comfyui")]


@pytest.fixture(autouse=True)
def _inference():
    with torch.inference_mode():
        yield


def photograph(width, height):
    with Image.open(matplotlib.cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)) as image:
        return torch.from_numpy(np.array(image.resize((width, height))))[None] / 255


@functools.cache
def stock(address, dtype=FP32):
    return comfyui_vae(load_file(local_path(address)), CPU, dtype)


def teardown_module():
    stock.cache_clear()


@BOTH
def test_the_nodes_give_comfyuis_latent_and_picture(address, engine_calls):
    vae, pixels = stock(address), photograph(104, 120)
    # In fp32, ComfyUI's own SDXL encoder errs by about the tolerance.
    latent = copy.deepcopy(vae.first_stage_model).double().encode(2 * pixels.double().movedim(-1, 1) - 1).float()
    ours = accelerated(vae, Options())
    with poisoned_allocations():
        assert_same_pixels(ours.encode(pixels), latent, tolerance=1e-4 * float(latent.std()))
        encoding_calls = len(engine_calls)
        assert_same_pixels(ours.decode(latent), vae.decode(latent))
    assert 0 < encoding_calls < len(engine_calls)


@BOTH
def test_a_picture_survives_the_two_commands(address, tmp_path):
    pixels = (255 * photograph(104, 120)).round().byte()
    Image.fromarray(pixels[0].numpy()).save(tmp_path / "photograph.png")
    for verb, given, made in (("encode", "photograph.png", "a.latent"), ("decode", "a.latent", "pictures")):
        assert main([verb, str(tmp_path / given), "--vae", address, "--device", "cpu", "-o", str(tmp_path / made)]) == 0
    [picture] = (tmp_path / "pictures").iterdir()
    expected = 255 * stock(address).decode(stock(address).encode(pixels / 255))
    assert_same_pixels(torch.from_numpy(np.array(Image.open(picture)))[None].float(), expected, tolerance=0.6)


def test_sdxl_overflows_fp16_and_its_latent_is_right_all_the_same(caplog):
    pixels = photograph(32, 32)
    assert stock(SDXL, FP16).encode(pixels).isnan().any()
    latent, expected = load_vae(local_path(SDXL), CPU, FP16).encode(pixels[None]), stock(SDXL).encode(pixels)
    assert_same_pixels(latent, expected, tolerance=1e-4 * float(expected.std()))
    assert tacit_warnings(caplog) == ["[Tacit] The encoder overflowed fp16, so the encode is redone in fp32."]


@BOTH
@pytest.mark.parametrize("way", CPU_WAYS[1:2], indirect=True)
def test_a_geforces_kernels_decode_no_further_from_fp32_than_stock(address, way):
    latent = stock(address).encode(photograph(40, 48))
    reference = stock(address).decode(latent)[None]
    with by_row_pairs("half_pairs", "pairs"), poisoned_allocations():
        frames = load_vae(local_path(address), CPU, BF16).decode(latent, route=way.name)
    assert error_against(reference, frames).whole <= error_against(reference, stock(address, BF16).decode(latent)).whole
