"""A VAE whose 12 channels are the colours of 2x2 pixels."""

import numpy as np
from PIL import Image
from safetensors.torch import save_file

from comfyui_tacit.benchmarks.seeded.weights import seeded_wan21
from comfyui_tacit.files.latent_file import load_latent

from support.models import model_of
from support.workflows import decoding_graph


def _graph_with(tacit_run, weights):
    save_file(weights, tacit_run.folder / "other.safetensors")
    graph = decoding_graph()
    graph["vae"]["inputs"]["vae_name"] = "other.safetensors"
    return graph


def test_save_image_writes_them_at_twice_the_size(tacit_run):
    weights = seeded_wan21(8, image_channels=12)
    assert tacit_run(_graph_with(tacit_run, weights)) == 0
    saved = np.stack([Image.open(path) for path in sorted(tacit_run.output.rglob("*.png"))])
    [frames] = model_of(weights).decode(load_latent(tacit_run.folder / "demo.latent"))
    assert saved.shape == (5, 32, 48, 3)
    # Channel 4c + 2y + x holds colour c of the pixel at row y and column x.
    assert np.abs(saved[:, 1::2, ::2] - 255 * frames[..., 2::4].numpy()).max() < 1.5


def test_other_counts_are_refused(tacit_run):
    assert tacit_run(_graph_with(tacit_run, seeded_wan21(8, image_channels=5))) == 2
    assert "5 channels, which no picture holds" in tacit_run.err
