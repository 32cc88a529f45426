"""Qwen-Image 2.1 against diffusers, and the stills of video VAEs."""

import pytest
import torch

from comfyui_tacit import load_vae
from comfyui_tacit.vae.families import qwen21, wan21, wan22
from comfyui_tacit.vae.options import Options

from support.checks import assert_same_pixels, poisoned_allocations
from support.encoders import NARROW_ENCODERS, encoded, pixels_for, pixels_of
from support.models import latent_for, latent_of, seeded_like, seeded_model


@pytest.fixture(scope="module")
def theirs():
    from diffusers import AutoencoderKLQwenImage21

    vae = AutoencoderKLQwenImage21(base_dim=8, decoder_base_dim=6).requires_grad_(False)
    vae.load_state_dict(seeded_like(vae))
    return vae


def _as_in_comfyui(weights):
    """The original names, and 3-D convolutions with one tap in time."""
    renamed = {qwen21.ENCODER.original_name(qwen21.DECODER.original_name(key)): value for key, value in weights.items()}
    is_2d = ("resample", "middle.1")
    return {k: v[:, :, None] if v.ndim == 4 and not any(map(k.count, is_2d)) else v for k, v in renamed.items()}


@pytest.mark.parametrize("naming", [dict, _as_in_comfyui])
def test_qwen_image_21_goes_both_ways_as_in_diffusers(theirs, naming):
    ours = load_vae(naming(theirs.state_dict()), "cpu")
    assert ours.description.family == "Qwen-Image 2.1"
    latent, pixels = latent_of(1, 3, 1, batch=2, channels=64), pixels_of(1, 16, 48, batch=2, channels=4)
    with poisoned_allocations():
        assert_same_pixels(ours.decode(latent[:, :, 0]), theirs.decode(latent).sample.movedim(1, -1) / 2 + 0.5)
    expected = theirs.encode(2 * pixels.movedim(-1, 1) - 1).latent_dist.mode()[:, :, 0]
    assert_same_pixels(encoded(ours, pixels), expected)
    mean, deviation = (torch.tensor(theirs.config[key]).view(-1, 1, 1) for key in ("latents_mean", "latents_std"))
    assert_same_pixels(ours.encode(pixels, latent_format="diffusers"), (expected - mean) / deviation)


@pytest.mark.parametrize(
    "description",
    [wan21.describe(8), wan22.describe(8), NARROW_ENCODERS["Wan 2.1"], NARROW_ENCODERS["Wan 2.2"]],
    ids=lambda description: f"{description.family} {description.direction.verb}",
)
def test_stills_share_launches_and_are_the_first_frames_of_clips(description, engine_calls):
    model = seeded_model(description)
    if description.encodes:
        pixels = pixels_for(model, 2, 2, 3, batch=3)
        expected, run = model.encode(pixels)[:, :, :1], lambda: model.encode(pixels[:, :1])
    else:
        latent = latent_for(model, 2, 2, 3, batch=3)
        expected, run = model.decode(latent)[:, :1], lambda: model.decode(latent[:, :, :1])
    engine_calls.clear()
    with poisoned_allocations():
        assert_same_pixels(run(), expected)
    assert len(engine_calls) <= len(description.layers)
    assert {layer.time_taps for layer in engine_calls} == {1}


def test_progress_and_streaming_go_still_by_still():
    model, seen = seeded_model(wan21.describe(8)), []
    latent = latent_for(model, 1, 2, 3, batch=11)
    chunks = list(model.stream(latent, progress=lambda *counts: seen.append(counts)))
    assert torch.equal(torch.cat(chunks), model.decode(latent))
    assert len(chunks) == 11
    assert seen[0] < seen[-1] == (11, 11)
    assert "11 frames" in str(model.job(latent, Options()))
