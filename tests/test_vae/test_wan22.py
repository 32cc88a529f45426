"""Wan 2.2 on the CPU, against diffusers and ComfyUI."""

import functools

import pytest
import torch
from safetensors.torch import save_file

from comfyui_tacit import NODE_CLASS_MAPPINGS, load_vae
from comfyui_tacit.benchmarks.harness.rivals import comfyui_vae, diffusers_vae, reference_frames
from comfyui_tacit.benchmarks.seeded.weights import seeded_wan22
from comfyui_tacit.errors import InputError, UnknownVAEError

from support.accuracy import assert_emulation_no_worse_than_stock
from support.checks import assert_same_pixels, poisoned_allocations, tacit_warnings
from support.models import CPU, latent_of, model_of, seeded_like
from support.routes import CPU_WAYS

latent_22 = functools.partial(latent_of, channels=48)


@pytest.fixture(scope="module")
def weights():
    return seeded_wan22(width=8)


@pytest.mark.parametrize("size", [(1, 1, 1), (2, 3, 5), (3, 17, 2), (6, 2, 3), (10, 1, 2)], ids=str)
def test_equals_diffusers(weights, size):
    latent = latent_22(*size)
    with poisoned_allocations():
        frames = model_of(weights).decode(latent)
    assert frames.shape == (1, 4 * size[0] - 3, 16 * size[1], 16 * size[2], 3)
    assert_same_pixels(frames, reference_frames(weights, latent))


@pytest.mark.parametrize("way", CPU_WAYS[1:], indirect=True)
def test_the_emulated_kernels_are_no_further_from_fp32_than_stock(way):
    assert_emulation_no_worse_than_stock(seeded_wan22(width=6), latent_22(2, 1, 2), way)


def test_the_node_equals_comfyuis_own_decode(comfyui, monkeypatch, engine_calls, caplog):
    from comfy.ldm.wan.vae2_2 import WanVAE

    # ComfyUI builds this family at its full width only.
    def narrow(**options):
        return WanVAE(**options | {"dim": 8, "dec_dim": 8})

    monkeypatch.setattr("comfy.ldm.wan.vae2_2.WanVAE", narrow)
    weights = seeded_like(narrow(z_dim=48, temperal_downsample=[False, True, True]))
    vae, latent = comfyui_vae(weights, CPU, torch.float32), latent_22(3, 3, 5, batch=2)
    with torch.inference_mode():
        [images] = NODE_CLASS_MAPPINGS["TacitVAEDecode"]().decode({"samples": latent}, vae)
        assert engine_calls
        assert_same_pixels(images, vae.decode(latent).flatten(0, 1))
    assert not tacit_warnings(caplog)


def test_files_in_either_naming_decode_alike(weights, tmp_path):
    latent, results = latent_22(2, 2, 3), []
    for name, stored in [("original", weights), ("diffusers", diffusers_vae(weights).state_dict())]:
        save_file(dict(stored), tmp_path / f"{name}.safetensors")
        results.append(load_vae(tmp_path / f"{name}.safetensors", "cpu").decode(latent))
    assert torch.equal(*results)


def test_a_vae_that_only_shares_its_keys_is_refused(weights):
    others = {key: value for key, value in weights.items() if "time_conv" not in key}
    with pytest.raises(UnknownVAEError, match=r"resembles the Wan 2\.2 VAE, but .*time_conv"):
        model_of(others)


def test_a_wan_21_latent_is_refused_with_the_vae_that_fits(weights):
    with pytest.raises(InputError, match=r"16 channels.*Wan 2\.2 VAE takes 48.*Wan 2\.1"):
        model_of(weights).decode(latent_of(1, 2, 2))
