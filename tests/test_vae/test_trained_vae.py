"""Accuracy on the demo's trained weights, whose activations are not the even noise that seeded weights give."""

import pytest
import torch
from safetensors.torch import load_file

from comfyui_tacit import load_vae
from comfyui_tacit.benchmarks.harness import rivals
from comfyui_tacit.demo.files import LATENT_FILE, VAE_FILE
from comfyui_tacit.demo.train import scenes
from comfyui_tacit.demo.train.step import signed
from comfyui_tacit.demo.train.trainer import psnr
from comfyui_tacit.files.latent_file import load_latent

from support.accuracy import assert_no_worse_than_stock
from support.checks import assert_same_pixels
from support.models import CPU, demo_latent_crop
from support.routes import GPU_WAYS


@pytest.fixture(scope="module")
def decoder():
    return load_vae(VAE_FILE, CPU, torch.float32)


def test_fp32_on_the_cpu_agrees_with_diffusers(decoder):
    latent = demo_latent_crop(3, 9, 13)
    assert_same_pixels(decoder.decode(latent), rivals.reference_frames(load_file(VAE_FILE), latent), tolerance=1e-4)


def test_the_latent_decodes_to_the_scene_that_it_was_made_from(decoder, monkeypatch):
    monkeypatch.setattr(scenes, "FRAMES", 5)
    [frames] = decoder.decode(load_latent(LATENT_FILE)[:, :, :2])
    # A picture that is one frame late scores 27 dB.
    assert min(map(psnr, signed(scenes.demo_clip(CPU)), 2 * frames - 1)) > 38


@pytest.mark.parametrize("way", GPU_WAYS, indirect=True)
def test_no_further_from_fp32_than_stock(way):
    assert_no_worse_than_stock(load_file(VAE_FILE), load_latent(LATENT_FILE), way)
