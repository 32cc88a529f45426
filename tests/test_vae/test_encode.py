"""Autoencoder.encode: against ComfyUI's and diffusers' own encoders, and with all that a caller can get wrong."""

import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from comfyui_tacit import BudgetError, DecodeError, InputError, UnknownVAEError, load_vae
from comfyui_tacit.benchmarks.harness.rivals import comfyui_vae
from comfyui_tacit.benchmarks.seeded.weights import seeded_weights
from comfyui_tacit.demo.files import VAE_FILE
from comfyui_tacit.vae.families import wan_encoder
from comfyui_tacit.vae.job import Job

from support.checks import assert_same_pixels, tacit_warnings
from support.encoders import ON_THE_ENGINE, encode_job_of, encoded, library_twin, pixels_of, shared_vae
from support.models import CPU, demo_latent_crop, latent_for, seeded_like

PIXELS = pixels_of(5, 16, 24)


@pytest.fixture(scope="module")
def wan(comfyui):
    return library_twin("Wan 2.1")


@pytest.mark.parametrize("name", ON_THE_ENGINE)
def test_random_sizes_give_what_vae_encode_gives(comfyui, name):
    stock, vae = shared_vae(name), library_twin(name)
    scale = vae.description.scale
    # The host cannot reflect a side of one latent pixel.
    side = st.integers(scale * (1 + (name == "LTX 2.0")), 3 * scale - 1)

    @settings(max_examples=5)
    @given(st.integers(1, 27), side, side)
    @torch.inference_mode()
    def run(frames, height, width):
        pixels = pixels_of(frames, height, width)
        assert_same_pixels(encoded(vae, pixels), stock.encode(pixels[0]))

    run()


@pytest.mark.parametrize(
    ("name", "options", "frames"),
    [
        ("AutoencoderKLWan", {"base_dim": 8}, 9),
        (
            "AutoencoderKLWan",
            {"base_dim": 8, "z_dim": 48, "is_residual": True, "patch_size": 2, "in_channels": 12, "out_channels": 12},
            9,
        ),
        # It masks its attention, so only a still is the same.
        ("AutoencoderKLHunyuanVideo15", {"block_out_channels": (8, 16, 32, 64, 64)}, 1),
    ],
)
@torch.inference_mode()
def test_diffusers_names_and_results(name, options, frames):
    import diffusers

    theirs, pixels = getattr(diffusers, name)(**options), pixels_of(frames, 32, 48)
    theirs.load_state_dict(seeded_like(theirs))
    expected = theirs.encode(2 * pixels.movedim(-1, 1) - 1).latent_dist.mode()
    assert_same_pixels(encoded(load_vae(theirs.state_dict(), CPU), pixels), expected)


@pytest.mark.parametrize(
    ("name", "host_format"),
    [("Wan 2.1", "Wan21"), ("Wan 2.2", "Wan22"), ("LTX 2.3", "LTXV"), ("HunyuanVideo 1.5", "HunyuanVideo15")],
)
def test_diffusers_format_is_what_the_samplers_work_in(comfyui, name, host_format):
    import comfy.latent_formats

    vae, sampler = library_twin(name), getattr(comfy.latent_formats, host_format)()
    pixels, latent = pixels_of(1, 32, 64), latent_for(vae, 1, 1, 2)
    assert_same_pixels(vae.encode(pixels, latent_format="diffusers"), sampler.process_in(vae.encode(pixels)))
    expected = vae.decode(sampler.process_out(latent))
    assert_same_pixels(vae.decode(latent, latent_format="diffusers"), expected)
    assert_same_pixels(torch.cat(list(vae.stream(latent, latent_format="diffusers")), 1), expected)


def test_the_trained_vae_gets_its_pictures_back():
    vae = load_vae(VAE_FILE, CPU)
    frames = vae.decode(demo_latent_crop(2, 8, 8))
    assert (vae.decode(vae.encode(frames)) - frames).square().mean().sqrt() < 0.25 * frames.std()


def test_each_batch_item_equals_its_own_encode(wan):
    pixels = pixels_of(5, 8, 16, batch=3)
    assert torch.equal(encoded(wan, pixels), torch.cat([wan.encode(item[None]) for item in pixels]))


def test_bytes_halves_and_views_are_read_as_their_values_and_left_alone(wan):
    in_bytes = (PIXELS * 255).byte()
    assert torch.equal(wan.encode(in_bytes), wan.encode(in_bytes / 255))
    for pixels in (PIXELS.half(), PIXELS.double(), PIXELS.movedim(-1, 1).contiguous().movedim(1, -1)):
        before = pixels.clone()
        assert torch.equal(wan.encode(pixels), wan.encode(before.float().contiguous()))
        assert torch.equal(pixels, before)


def test_autocast_and_gradients_change_nothing(wan):
    with torch.autocast("cpu"):
        latent = library_twin("Wan 2.1").encode(PIXELS.clone().requires_grad_())
    assert torch.equal(latent, wan.encode(PIXELS))
    assert not latent.requires_grad


def test_what_is_left_out_is_said(wan, caplog):
    pixels = pixels_of(31, 13, 21, channels=4)
    assert torch.equal(wan.encode(pixels), wan.encode(pixels[:, :29, 2:10, 2:18, :3]))
    assert tacit_warnings(caplog) == [
        "[Tacit] Wan 2.1 encodes 4n+1 frames, so the last 2 of the 31 frames are dropped.",
        "[Tacit] Wan 2.1 encodes sides that are multiples of 8, so 21x13 is cropped to 16x8.",
        "[Tacit] This Wan 2.1 VAE holds no transparency, so the alpha channel is dropped.",
    ]


@torch.inference_mode()
def test_a_vae_with_alpha_takes_rgb_as_opaque(comfyui):
    from comfy.ldm.wan.vae import WanVAE

    weights = seeded_like(WanVAE(8, 16, temperal_downsample=[False, True, True], image_channels=4, conv_out_channels=4))
    vae, expected = load_vae(weights, CPU), comfyui_vae(weights, CPU, torch.float32).encode(PIXELS[0])
    assert_same_pixels(encoded(vae, PIXELS), expected)
    assert torch.equal(vae.encode((PIXELS * 255).byte()), vae.encode((PIXELS * 255).byte() / 255))


@pytest.mark.parametrize(
    ("pixels", "words"),
    [
        (PIXELS[:, :0], "no frames"),
        (PIXELS[:0], "no frames"),
        (PIXELS[:, :, :7], r"24x7.*8x8\. Enlarge"),
        (PIXELS[..., :1], r"have 1 channel .*takes 3\. Convert"),
        (PIXELS.movedim(-1, 1), "24 channels.*channels last"),
        (PIXELS[0], r"\(5, 16, 24, 3\).*pixels\[None\]"),
        (PIXELS.long(), "int64.*uint8"),
        (PIXELS.numpy(), "torch tensor, not a ndarray"),
    ],
)
def test_unusable_pixels(wan, pixels, words):
    with pytest.raises(InputError, match=words):
        wan.encode(pixels)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("name", ["Wan 2.1", "Wan 2.2", "LTX 2.3", "HunyuanVideo 1.5"])
def test_one_broken_pixel_is_blamed_on_its_maker(comfyui, name, value, caplog):
    pixels = pixels_of(9, 32, 32)
    pixels[0, 8, 31, 31, 2] = value
    with pytest.raises(InputError, match="frame 8, counting from 0, holds NaN or infinity"):
        library_twin(name).encode(pixels)
    assert not tacit_warnings(caplog)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"latent_format": "musubi"}, InputError, "comfyui, diffusers"),
        ({"algorithm": "fft"}, InputError, "no algorithm"),
        ({"progress": 1}, InputError, "progress must be"),
        ({"vram_budget": 1000}, BudgetError, "encoding Wan 2.1 at 24x16 needs at least"),
    ],
)
def test_unusable_options(wan, options, error, words):
    with pytest.raises(error, match=words):
        wan.encode(PIXELS, **options)


def half_of(weights, *prefixes):
    return {key: weight for key, weight in weights.items() if key.startswith(prefixes)}


def test_each_direction_is_recognised_by_itself(wan):
    weights, latent = shared_vae("Wan 2.1").get_sd(), latent_for(wan, 1, 1, 2)
    encoder, decoder = half_of(weights, "encoder.", "conv1."), half_of(weights, "decoder.", "conv2.")
    assert torch.equal(load_vae(encoder, CPU).encode(PIXELS), wan.encode(PIXELS))
    with pytest.raises(UnknownVAEError, match="only an encoder"):
        load_vae(encoder, CPU).decode(latent)
    for rest, words in [
        ({}, r"holds a decoder but no encoder\. Give the whole VAE"),
        (encoder | {"conv1.bias": torch.zeros(3)}, r"Cannot encode.*conv1\.bias has shape"),
        (encoder | {"conv1.bias": torch.zeros(32).char()}, "quantised"),
    ]:
        vae = load_vae(decoder | rest, CPU)
        assert torch.equal(vae.decode(latent), wan.decode(latent))
        with pytest.raises(InputError, match=words):
            vae.encode(PIXELS)


def test_a_full_checkpoint_and_a_pickle_encode(comfyui):
    vae, pixels = library_twin("LTX 2.3"), pixels_of(1, 32, 32)
    assert torch.equal(pickle.loads(pickle.dumps(vae)).encode(pixels), vae.encode(pixels))
    whole = {f"vae.{key}": weight for key, weight in shared_vae("LTX 0.9.5").get_sd().items()}
    whole["text_encoders.t5.encoder.embedding.weight"] = torch.zeros(2, 2)
    assert torch.equal(load_vae(whole, CPU).encode(pixels), library_twin("LTX 0.9.5").encode(pixels))


def test_progress_counts_pictures_and_raising_in_it_cancels(wan):
    def record(done, total):
        seen.append((done, total))

    def cancel(done, total):
        record(done, total)
        raise KeyboardInterrupt

    pixels, seen = pixels_of(33, 8, 8, batch=2), []
    expected = wan.encode(pixels, progress=record)
    done, totals = zip(*seen, strict=True)
    assert (set(totals), done[-1], done.count(66)) == ({66}, 66, 1)
    assert list(done) == sorted(done)
    assert len(set(done)) >= 10

    seen.clear()
    with pytest.raises(KeyboardInterrupt):
        wan.encode(pixels, progress=cancel)
    assert seen[0][0] < 10
    assert torch.equal(wan.encode(pixels), expected)


def test_an_overflow_of_fp16_is_redone_in_a_wider_type(caplog):
    weights = seeded_weights(wan_encoder.describe_21(8).weight_shapes)
    weights["encoder.downsamples.2.resample.1.weight"] *= 60_000
    latent = load_vae(weights, CPU, torch.float16).encode(PIXELS)
    assert torch.equal(latent, load_vae(weights, CPU).encode(PIXELS))
    assert tacit_warnings(caplog) == ["[Tacit] The encoder overflowed fp16, so the encode is redone in fp32."]

    weights["conv1.bias"][0] = torch.nan
    with pytest.raises(DecodeError, match=r"damaged: conv1\.bias"):
        load_vae(weights, CPU).encode(PIXELS)


def test_out_of_memory_goes_on_from_the_last_whole_frame(wan, monkeypatch, caplog):
    def failing_once(job, item, part, finished=Job._finished):
        starts.append(part.place.frames.start)
        if len(starts) == 3:
            raise torch.cuda.OutOfMemoryError
        return finished(job, item, part)

    pixels, starts = pixels_of(81, 16, 16), []
    expected, job = wan.encode(pixels), encode_job_of(wan, pixels)
    monkeypatch.setattr(Job, "_finished", failing_once)
    assert_same_pixels(job.latent(CPU), expected, tolerance=1e-5)
    assert starts[3] == starts[2] > 0
    [warning] = tacit_warnings(caplog)
    assert "so the encode goes on in" in warning
