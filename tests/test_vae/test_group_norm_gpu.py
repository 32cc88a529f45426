"""The image VAEs, SeedVR2 and H3's encoder on the GPU: their error, their budgets and their overflows."""

import pytest
import torch

from comfyui_tacit import load_vae
from comfyui_tacit.benchmarks.budget import allocator_capped_at
from comfyui_tacit.benchmarks.harness import rivals
from comfyui_tacit.benchmarks.harness.measure import empty_the_gpu, error_against, widen_to_fp32
from comfyui_tacit.benchmarks.popular import latent_of
from comfyui_tacit.benchmarks.seeded.host_families import GROUP_NORM_FAMILIES
from comfyui_tacit.benchmarks.seeded.host_vae import seeded_vae
from comfyui_tacit.benchmarks.seeded.weights import seeded_weights
from comfyui_tacit.comfyui.accelerated_vae import accelerated
from comfyui_tacit.kernels.runtime.launch import launch_counts
from comfyui_tacit.vae.autoencoder import Autoencoder
from comfyui_tacit.vae.budget import GIB
from comfyui_tacit.vae.checkpoint import Checkpoint
from comfyui_tacit.vae.engine import fp16_range
from comfyui_tacit.vae.families import autoencoder_kl, seedvr2, wan21, wan22, wan_encoder
from comfyui_tacit.vae.options import Options

from support.accuracy import assert_no_worse
from support.checks import by_winograd, on_route, poisoned_allocations, tacit_warnings
from support.encoders import pixels_for, pixels_of
from support.host_families import narrow_vae
from support.models import NARROW_DECODERS, latent_for, seeded_like
from support.routes import BF16, FP16, FP32, GPU, GPU_WAYS, Way, opened, taking


@pytest.fixture(autouse=True)
def _inference():
    with torch.inference_mode():
        yield


def _as_frames(verb, result):
    result = result.movedim(1, -1) if verb == "encode" else result
    return result if result.ndim == 5 else result[None]


def _check_against_stock(name, vae, ways):
    inputs = {"encode": pixels_of(5, 224, 288)[0]}
    if name != "MiniMax H3":
        inputs["decode"] = latent_of(vae, (288, 224, 5))
    results = {verb: [getattr(vae, verb)(given)] for verb, given in inputs.items()}
    for way in ways:
        with taking(way), poisoned_allocations():
            opened(way, [])
            for verb, given in inputs.items():
                before = launch_counts.copy()
                results[verb].append(getattr(accelerated(vae, Options(way.name)), verb)(given))
                launched = {name.removesuffix("_pairs").removesuffix("_half") for name in launch_counts - before}
                assert {f"conv_{way.name}", "group_norm"} <= launched
                assert "conv_torch" not in launched
    with widen_to_fp32(vae):
        for verb, given in inputs.items():
            reference = _as_frames(verb, getattr(vae, verb)(given))
            stock, *ours = (error_against(reference, _as_frames(verb, own)) for own in results[verb])
            if ways[0].dtype == FP32:
                assert ours[0].worst_pixel <= 1e-4
            else:
                assert_no_worse(stock, *ours)


@pytest.mark.parametrize("name", ["Flux 2", "SeedVR2", "MiniMax H3"])
@pytest.mark.parametrize("way", GPU_WAYS)
def test_narrow_vaes_are_no_further_from_fp32_than_stock(comfyui, way, name):
    _check_against_stock(name, narrow_vae(name, GPU, way.dtype), [way])


@pytest.mark.gpu("sm90")
@pytest.mark.parametrize(("name", "dtype"), [("Flux 1", BF16), ("SDXL", BF16), ("Flux 2", FP16), ("SeedVR2", FP16)])
def test_so_are_the_published_widths(comfyui, name, dtype):
    vae, before = seeded_vae(GROUP_NORM_FAMILIES[name], GPU, dtype, drawn_on=GPU), launch_counts["attention"]
    _check_against_stock(name, vae, [Way("sm90", GPU, dtype), Way("sm80", GPU, dtype, "RTX 4090")])
    assert launch_counts["attention"] >= before + 4


@pytest.mark.gpu("sm90")
@pytest.mark.parametrize("way", [Way("sm90", GPU, BF16), Way("sm80", GPU, BF16, "RTX 4090")], ids=str, indirect=True)
def test_so_is_qwen_image_21_beside_diffusers(way):
    from diffusers import AutoencoderKLQwenImage21

    theirs = AutoencoderKLQwenImage21(base_dim=48, decoder_base_dim=48)
    theirs.load_state_dict(weights := seeded_like(theirs))
    ours = load_vae(weights, GPU, BF16)
    latent, pixels = latent_for(ours, 1, 13, 17), pixels_of(1, 208, 272, channels=4)

    def both_ways(dtype):
        torch.nn.Module.to(theirs, GPU, dtype)
        mean = theirs.encode((2 * pixels.movedim(-1, 1) - 1).to(GPU, dtype)).latent_dist.mode()
        return rivals.as_frames(theirs.decode(latent.to(GPU, dtype)).sample), mean.movedim(1, -1)

    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        references = both_ways(FP32)
    opened(way, [])
    with on_route(way.name), poisoned_allocations():
        results = ours.decode(latent, route=way.name), _as_frames("encode", ours.encode(pixels, route=way.name))
    for reference, *own in zip(references, both_ways(BF16), results, strict=True):
        assert_no_worse(*(error_against(reference, frames) for frames in own))


def _published(description, dtype=BF16):
    return Autoencoder(Checkpoint(description, seeded_weights(description.weight_shapes, drawn_on=GPU)), GPU, dtype)


@pytest.mark.gpu("sm90")
@pytest.mark.large
@pytest.mark.parametrize("way", [Way("sm90", GPU, BF16), Way("sm80", GPU, BF16, "RTX 4090")], ids=str, indirect=True)
@pytest.mark.parametrize(
    ("describe", "size"),
    [
        (autoencoder_kl.describe, (2, 125, 131)),
        (autoencoder_kl.describe_encoder, (2, 125, 131)),
        (seedvr2.describe, (3, 45, 53)),
        (seedvr2.describe_encoder, (3, 45, 53)),
    ],
)
def test_a_budget_is_never_exceeded_and_changes_no_bit(way, describe, size, caplog):
    vae, budget = _published(describe()), int(0.6 * GIB)
    run, given = (vae.encode, pixels_for) if vae.description.encodes else (vae.decode, latent_for)
    given = given(vae, *size)
    opened(way, [])
    empty_the_gpu()
    before, launched = torch.cuda.memory_reserved(), launch_counts["group_totals"]
    with on_route(way.name), allocator_capped_at(before + budget, GPU):
        banded = run(given, vram_budget=budget, route=way.name)
    assert torch.cuda.max_memory_reserved() - before <= budget
    assert not tacit_warnings(caplog)
    in_bands, launched = launch_counts["group_totals"] - launched, launch_counts["group_totals"]
    assert torch.equal(banded, run(given, route=way.name))
    assert in_bands > launch_counts["group_totals"] - launched


@pytest.mark.gpu("sm80")
@pytest.mark.parametrize(
    "description",
    [wan21.describe(), wan22.describe(128), wan_encoder.describe_22(32)],
    ids=["Wan 2.1", "Wan 2.2", "encode"],
)
def test_a_still_has_the_same_bits_alone_in_a_batch_and_as_a_clips_first_frame(description):
    vae = _published(description)
    if description.encodes:
        pixels = pixels_for(vae, 2, 9, 11, batch=3)
        clips, batch, alone = vae.encode(pixels)[:, :, :1], vae.encode(pixels[:, :1]), vae.encode(pixels[2:, :1])
    else:
        latent = latent_for(vae, 2, 9, 11, batch=3)
        clips, batch, alone = vae.decode(latent)[:, :1], vae.decode(latent[:, :, :1]), vae.decode(latent[2:, :, :1])
    assert torch.equal(batch, clips)
    assert torch.equal(batch[2:], alone)


@pytest.mark.gpu("sm80")
@pytest.mark.parametrize("way", [Way("sm80", GPU, FP16), Way("sm80", GPU, FP16, "RTX 4090")], ids=str, indirect=True)
def test_a_stream_that_overflows_fp16_as_sdxls_does_ends_in_right_pixels(way, caplog):
    description, key = NARROW_DECODERS["Flux 2"], "decoder.up.1.upsample.conv.weight"
    weights = seeded_weights(description.weight_shapes)
    checkpoint = Checkpoint(description, weights | {key: weights[key] * 2**16})
    vae = Autoencoder(checkpoint, GPU, FP16)
    latent = latent_for(vae, 1, 9, 11)
    with on_route(way.name):
        frames = vae.decode(latent, route=way.name)
    assert "overflowed fp16, so the decode is redone in bf16" in tacit_warnings(caplog)[-1]
    assert error_against(Autoencoder(checkpoint, "cpu").decode(latent), frames).whole < 0.02


@pytest.mark.gpu("sm80")
@pytest.mark.parametrize("way", [Way("sm80", GPU, BF16, "RTX 4090")], ids=str, indirect=True)
def test_so_does_a_norm_whose_result_overflows_fp16(way, caplog, monkeypatch):
    monkeypatch.setattr(fp16_range, "fits_fp16", lambda *_, **__: True)  # As if a few pixels were far above the rest.
    description, key = NARROW_DECODERS["Flux 2"], "decoder.up.0.block.1.norm1.weight"
    weights = seeded_weights(description.weight_shapes)
    vae = Autoencoder(Checkpoint(description, weights | {key: weights[key] * 2**16}), GPU, BF16)
    latent = latent_for(vae, 1, 9, 11)
    assert torch.equal(vae.decode(latent, route=way.name), vae.decode(latent, route=way.name, algorithm="direct"))
    assert "overflowed under algorithm auto" in tacit_warnings(caplog)[0]


@pytest.mark.gpu("sm90")
def test_winograd_takes_a_group_norm_too():
    vae = _published(seedvr2.describe())
    latent = latent_for(vae, 4, 40, 48)
    with by_winograd("sm90"):
        frames = vae.decode(latent, algorithm="winograd")
    assert error_against(vae.decode(latent), frames).whole < 0.02
