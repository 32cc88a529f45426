"""Flux, SDXL, SeedVR2 and MiniMax H3's encoder, against ComfyUI's own and in diffusers' naming."""

import functools
import pickle
import re

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from comfyui_tacit import NODE_CLASS_MAPPINGS, InputError, UnknownVAEError, load_vae
from comfyui_tacit.comfyui import host_vae
from comfyui_tacit.comfyui.accelerated_vae import accelerated
from comfyui_tacit.comfyui.decoding import decoder_for
from comfyui_tacit.kernels.runtime.card import standing_in_for
from comfyui_tacit.vae.families.minimax_h3 import MOSAIC
from comfyui_tacit.vae.mosaic_job import tile_spans
from comfyui_tacit.vae.options import Options

from support.checks import assert_same_pixels, on_route, poisoned_allocations, tacit_warnings
from support.emulator import RTX_4090
from support.encoders import GROUP_NORM_ENCODERS, encoded, library_twin, pixels_for, pixels_of, shared_vae
from support.host_families import narrow_vae
from support.models import NARROW_DECODERS, job_of, latent_for, latent_of, seeded_like, seeded_model
from support.plans import layouts, planned_as, working_memory
from support.routes import CPU_WAYS

IMAGE_VAES = ["SDXL", "Flux 1", "Flux 2"]
pytestmark = pytest.mark.usefixtures("comfyui")


@pytest.fixture(autouse=True)
def _inference():
    with torch.inference_mode():
        yield


@pytest.mark.parametrize("name", IMAGE_VAES)
def test_a_batch_of_images_goes_both_ways_as_in_the_host(name, engine_calls):
    vae = shared_vae(name)
    latent, pixels = latent_of(1, 3, 5, 3, vae.latent_channels)[:, :, 0], pixels_of(3, 37, 53)[0]
    with poisoned_allocations():
        [images] = NODE_CLASS_MAPPINGS["TacitVAEDecode"]().decode({"samples": latent}, vae)
    assert len(engine_calls) == len(decoder_for(vae, "auto").description.layers), "the batch shares each launch"
    assert_same_pixels(images, vae.decode(latent))
    engine_calls.clear()
    with poisoned_allocations():
        [latent] = NODE_CLASS_MAPPINGS["TacitVAEEncode"]().encode(pixels, vae)
    assert engine_calls
    assert_same_pixels(latent["samples"], vae.encode(pixels))


def test_an_accelerated_image_vae_keeps_the_hosts_shapes(engine_calls):
    vae = shared_vae("Flux 1")
    ours, latent, pixels = accelerated(vae, Options()), latent_of(2, 2, 3, batch=2), pixels_of(2, 16, 24)[0]
    calls = [
        lambda own: own.decode(latent),
        lambda own: own.first_stage_model.decode(latent[:, :, 0]),
        lambda own: own.first_stage_model.encode(2 * pixels.movedim(-1, 1) - 1),
    ]
    for call in calls:
        engine_calls.clear()
        assert_same_pixels(call(ours), call(vae))
        assert engine_calls


def test_on_rtx_20_an_image_vae_that_has_overflowed_fp16_stays_in_fp32(monkeypatch, caplog):
    monkeypatch.setattr(host_vae, "card_of", lambda _: standing_in_for("RTX 2060", RTX_4090))
    vae, latent = narrow_vae("SDXL"), latent_of(1, 2, 2, channels=4)[:, :, 0]
    vae.first_stage_model.decoder.up[1].upsample.conv.weight *= 2**16
    assert job_of(host_vae.autoencoder_of(vae), latent).route.dtype == torch.float16
    assert_same_pixels(accelerated(vae, Options()).decode(latent), vae.decode(latent))
    assert tacit_warnings(caplog) == ["[Tacit] The decoder overflowed fp16, so the decode is redone in fp32."]
    assert job_of(host_vae.autoencoder_of(vae), latent).route.dtype == torch.float32


def test_the_library_takes_stills_as_clips_of_one_frame():
    vae, ours = shared_vae("SDXL"), library_twin("SDXL")
    latent, pixels = latent_of(1, 2, 3, 2, channels=4)[:, :, 0], pixels_of(1, 16, 24, batch=2)
    assert_same_pixels(ours.decode(latent), vae.decode(latent)[:, None])
    assert_same_pixels(ours.encode(pixels), vae.encode(pixels[:, 0]))
    assert [tuple(chunk.shape) for chunk in ours.stream(latent)] == [(1, 1, 16, 24, 3)] * 2
    assert torch.equal(pickle.loads(pickle.dumps(ours)).decode(latent), ours.decode(latent))
    with pytest.raises(InputError, match=r"ambiguous for this VAE: SD 1\.5 and SDXL"):
        ours.decode(latent, latent_format="diffusers")


@pytest.mark.parametrize("kind", ["AutoencoderKL", "old attention names", "AutoencoderKLFlux2"])
def test_diffusers_files(kind):
    import diffusers

    theirs = getattr(diffusers, kind, diffusers.AutoencoderKL)(
        down_block_types=("DownEncoderBlock2D",) * 4, up_block_types=("UpDecoderBlock2D",) * 4,
        block_out_channels=(32, 32, 64, 64), layers_per_block=2, latent_channels=4,
    )  # fmt: skip
    weights = {key: weight.float() for key, weight in seeded_like(theirs).items()}
    theirs.load_state_dict(weights)
    if kind == "old attention names":
        old = {"to_q": "query", "to_k": "key", "to_v": "value", "to_out.0": "proj_attn"}
        weights = {re.sub("|".join(old), lambda match: old[match[0]], key): value for key, value in weights.items()}
    ours, pixels = load_vae(weights, "cpu"), pixels_of(1, 48, 16)
    mean = latent = theirs.encode(2 * pixels[0].movedim(-1, 1) - 1).latent_dist.mode()
    if kind == "AutoencoderKLFlux2":  # Its pipeline folds and standardises.
        statistics = theirs.bn.running_mean, theirs.bn.running_var
        latent = torch.nn.functional.batch_norm(torch.pixel_unshuffle(mean, 2), *statistics, eps=1e-4)
    assert_same_pixels(ours.encode(pixels), latent)
    assert_same_pixels(ours.decode(latent)[0], (theirs.decode(mean).sample.movedim(1, -1) / 2 + 0.5).clamp(0, 1))


@pytest.mark.parametrize("frames", [1, 2, 4])
def test_seedvr2_goes_both_ways_as_in_the_host(frames, engine_calls):
    vae = shared_vae("SeedVR2")
    ours, latent, pixels = accelerated(vae, Options()), latent_of(frames, 3, 1), pixels_of(4 * frames - 2, 8, 24)[0]
    for call in (lambda own: own.decode(latent), lambda own: own.decode(latent.flatten(1, 2))):
        assert_same_pixels(call(ours), call(vae))
    assert engine_calls
    engine_calls.clear()
    kept = pixels[: 4 * frames - 3]
    assert_same_pixels(ours.encode(kept), vae.encode(kept))
    assert engine_calls
    assert_same_pixels(ours.encode(pixels), vae.encode(pixels))
    assert_same_pixels(library_twin("SeedVR2").encode(kept[None]), vae.encode(kept))


def test_sides_that_the_host_does_not_crop_are_left_to_it(engine_calls, caplog):
    vae, pixels = shared_vae("SeedVR2"), pixels_of(1, 19, 21)[0]
    assert torch.equal(accelerated(vae, Options()).encode(pixels), vae.encode(pixels))
    assert not engine_calls
    assert "not multiples of 8, and it does not crop them" in tacit_warnings(caplog)[0]


@pytest.mark.parametrize(
    ("frames", "height", "width", "latents"), [(1, 101, 80, 1), (3, 32, 64, 2), (20, 32, 32, 7), (25, 32, 32, 7)]
)
def test_h3_encodes_in_the_models_own_tiles_and_parts(frames, height, width, latents, engine_calls, caplog):
    vae, pixels = shared_vae("MiniMax H3"), pixels_of(frames, height, width)[0]
    with poisoned_allocations():
        [latent] = NODE_CLASS_MAPPINGS["TacitVAEEncode"]().encode(pixels, vae)
    assert engine_calls
    assert latent["samples"].shape[2] == latents
    assert_same_pixels(latent["samples"], vae.encode(pixels))
    lost = ["[Tacit] MiniMax H3 encodes 17n+5 frames, so the last 3 of the 25 frames are dropped."] * (frames == 25)
    assert tacit_warnings(caplog) == lost


@pytest.mark.parametrize("way", CPU_WAYS[-1:], indirect=True)
def test_the_kernels_encode_h3_as_the_host_does(way):
    pixels = pixels_of(5, 32, 32)
    with on_route(way.name):
        latent = encoded(library_twin("MiniMax H3"), pixels, route=way.name)
    assert_same_pixels(latent, shared_vae("MiniMax H3").encode(pixels[0]))


def test_h3s_tiles_lie_where_the_hosts_do(monkeypatch):
    network = shared_vae("MiniMax H3").first_stage_model
    monkeypatch.setattr(network, "tile_size", MOSAIC.tile)
    monkeypatch.setattr(network, "tile_overlap_min", MOSAIC.least_overlap)
    for side in range(16, 4100, 16):
        starts, lengths, _ = network.split_tiles(side)
        spans = tile_spans(side, MOSAIC, 16)
        assert [(16 * span.start, 16 * len(span)) for span in spans] == list(zip(starts, lengths, strict=True))


def test_h3s_decoder_is_left_untouched(caplog):
    vae = shared_vae("MiniMax H3")
    assert decoder_for(vae, "auto").is_stock
    assert not decoder_for(vae, "sm80").is_stock, "a forced route still takes what it can"
    assert accelerated(vae, Options()) is not vae, "its encoder still gains"
    assert "MiniMax H3's decoder is a transformer" in tacit_warnings(caplog)[0]
    ours = load_vae(vae.get_sd(), "cpu")
    assert_same_pixels(ours.encode(pixels := pixels_of(1, 32, 32, batch=2)), torch.cat([*map(vae.encode, pixels)]))
    with pytest.raises(UnknownVAEError, match="Tacit runs only its encoder"):
        ours.decode(latent_of(1, 2, 2, channels=24))


def test_h3_with_other_clips_is_left_to_the_host(engine_calls):
    vae, pixels = narrow_vae("MiniMax H3"), pixels_of(2, 32, 32)[0]
    vae.first_stage_model.clip_length, vae.first_stage_model.token_drop = 5, 0
    assert torch.equal(accelerated(vae, Options()).encode(pixels), vae.encode(pixels))
    assert not engine_calls


NETWORKS = {
    "Flux 2, decode": NARROW_DECODERS["Flux 2"],
    "Flux 2, encode": GROUP_NORM_ENCODERS["Flux 2"],
    "SeedVR2, decode": NARROW_DECODERS["SeedVR2"],
    "SeedVR2, encode": GROUP_NORM_ENCODERS["SeedVR2"],
}


@functools.cache
def _run_and_result(name):
    model = seeded_model(description := NETWORKS[name])
    if description.encodes:
        pixels = pixels_for(model, 3, 3, 1, repeats=[2] if description.images_only else range(2, 8))
        run, size = functools.partial(encoded, model, pixels), pixels.shape[1:4]
    else:
        size = 2, 3, 1
        run = functools.partial(model.decode, latent_for(model, *size))
    return run, size, run()


@pytest.mark.parametrize("name", NETWORKS)
@settings(max_examples=3)
@given(data=st.data())
def test_bands_use_the_whole_frames_statistics(name, data):
    run, size, expected = _run_and_result(name)
    layout = data.draw(layouts(NETWORKS[name], size).filter(lambda layout: max(layout.grids) > (1, 1)))
    with planned_as(layout), poisoned_allocations():
        assert_same_pixels(run(), expected)


def test_a_small_budget_holds():
    model = seeded_model(NARROW_DECODERS["Flux 2"])
    latent = latent_for(model, 1, 24, 4)
    expected = model.decode(latent)
    job = model.job(latent, Options())
    assert job.least_bytes - job.resident_bytes < (job.wanted_bytes - job.resident_bytes) / 2
    budget = (3 * job.least_bytes + job.wanted_bytes) // 4
    with working_memory() as live:
        assert_same_pixels(model.decode(latent, vram_budget=budget), expected)
    assert live.peak <= budget - job.resident_bytes
