"""With any other of ComfyUI's conv3d VAEs, the nodes give ComfyUI's own pixels."""

import pytest
import torch

from comfyui_tacit import NODE_CLASS_MAPPINGS

from support.checks import assert_same_pixels
from support.host_families import FAMILIES, narrow_vae
from support.models import latent_of


def seeded(decode, *args, **kwargs):
    """Some versions of LTX add noise from torch's global generator."""
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        return decode(*args, **kwargs)


@pytest.mark.parametrize("name", FAMILIES)
@torch.inference_mode()
def test_the_nodes_match_the_hosts_fp32_decode(comfyui, name):
    vae, latent = narrow_vae(name), latent_of(2, 2, 3, channels=FAMILIES[name].latent_channels)
    assert vae.latent_channels == latent.shape[1]
    assert any(isinstance(module, torch.nn.Conv3d) for module in vae.first_stage_model.modules())
    expected = seeded(vae.decode, latent)

    [images] = seeded(NODE_CLASS_MAPPINGS["TacitVAEDecode"]().decode, {"samples": latent}, vae)
    assert_same_pixels(images, expected.flatten(0, 1))
    [accelerated] = NODE_CLASS_MAPPINGS["TacitAccelerateVAE"]().accelerate(vae)
    assert_same_pixels(seeded(accelerated.decode, latent), expected)
