"""With any other of ComfyUI's conv3d VAEs, the nodes give ComfyUI's own pixels."""

import pytest
import torch

from comfyui_tacit import NODE_CLASS_MAPPINGS
from comfyui_tacit.benchmarks.seeded.host_vae import zero_noise

from support.checks import assert_same_pixels
from support.host_families import FAMILIES, narrow_vae
from support.models import latent_of


@pytest.mark.parametrize("name", FAMILIES)
@torch.inference_mode()
def test_the_nodes_match_the_hosts_fp32_decode(comfyui, engine_calls, name):
    vae, latent = zero_noise(narrow_vae(name)), latent_of(2, 2, 3, channels=FAMILIES[name].latent_channels)
    assert vae.latent_channels == latent.shape[1]
    assert any(isinstance(module, torch.nn.Conv3d) for module in vae.first_stage_model.modules())
    expected = vae.decode(latent)

    [images] = NODE_CLASS_MAPPINGS["TacitVAEDecode"]().decode({"samples": latent}, vae)
    assert_same_pixels(images, expected.flatten(0, 1))
    assert bool(engine_calls) == (name.startswith("LTX") or name in ("HunyuanVideo 1.5", "SeedVR2"))
    [accelerated] = NODE_CLASS_MAPPINGS["TacitAccelerateVAE"]().accelerate(vae)
    assert_same_pixels(accelerated.decode(latent), expected)
