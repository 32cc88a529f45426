"""Whole encodes on the GPU: no further from fp32 than ComfyUI is, and within their budget."""

import pytest
import torch
from safetensors.torch import load_file

from comfyui_tacit import load_vae
from comfyui_tacit.benchmarks.budget import allocator_capped_at
from comfyui_tacit.benchmarks.geforce import CLIPS
from comfyui_tacit.benchmarks.harness.measure import empty_the_gpu, error_against, widen_to_fp32
from comfyui_tacit.benchmarks.seeded.host_families import FAMILIES, WAN_FAMILIES
from comfyui_tacit.benchmarks.seeded.host_vae import seeded_vae
from comfyui_tacit.benchmarks.seeded.weights import seeded_pixels, seeded_weights
from comfyui_tacit.comfyui.encoding import encode
from comfyui_tacit.demo.files import LATENT_FILE, VAE_FILE
from comfyui_tacit.files.latent_file import load_latent
from comfyui_tacit.kernels.runtime.launch import launch_counts
from comfyui_tacit.vae.autoencoder import Autoencoder
from comfyui_tacit.vae.budget import GIB
from comfyui_tacit.vae.checkpoint import Checkpoint, read_checkpoint
from comfyui_tacit.vae.engine.pixel_frames import _Uploads
from comfyui_tacit.vae.engine.upload_stream import UploadStream
from comfyui_tacit.vae.network.direction import ENCODE
from comfyui_tacit.vae.options import Options

from support.accuracy import assert_no_worse
from support.checks import by_winograd, on_route, poisoned_allocations, tacit_warnings
from support.encoders import ON_THE_ENGINE, encode_job_of, pixels_of
from support.host_families import narrow_vae
from support.models import CPU
from support.routes import BF16, FP16, GPU, GPU_WAYS, Way, opened, taking


@torch.inference_mode()
def errors(vae, pixels, ways, algorithm="auto"):
    """Stock's, and then ours for each of `ways`. This is the last use of `vae`."""
    latents = [vae.encode(pixels)]
    for way in ways:
        with taking(way):
            opened(way, [])
            with on_route(way.name), poisoned_allocations():
                latents.append(encode(vae, pixels, Options(way.name, algorithm=algorithm)))
    with widen_to_fp32(vae):
        reference = vae.encode(pixels)
    return [error_against(reference.movedim(1, -1), latent.movedim(1, -1)) for latent in latents]


@pytest.mark.parametrize("name", ON_THE_ENGINE)
@pytest.mark.parametrize("way", GPU_WAYS)
def test_narrow_vaes_are_no_further_from_fp32_than_stock(comfyui, way, name):
    stock, ours = errors(narrow_vae(name, GPU, way.dtype), pixels_of(17, 224, 352)[0], [way])
    if way.dtype == torch.float32:
        assert ours.worst_pixel <= 1e-4
    else:
        assert_no_worse(stock, ours)


@pytest.mark.gpu("sm90")
@pytest.mark.large
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize("name", ["Wan 2.1", "Wan 2.2", "LTX 2.3", "HunyuanVideo 1.5"])
def test_so_are_the_published_widths(comfyui, name, dtype):
    vae = seeded_vae((WAN_FAMILIES | FAMILIES)[name], GPU, dtype, drawn_on=GPU)
    ways = [Way("sm90", GPU, dtype), Way("sm80", GPU, dtype, "RTX 4090")]
    assert_no_worse(*errors(vae, pixels_of(17, 224, 352)[0], ways))


@pytest.mark.gpu("sm90")
@pytest.mark.large
def test_so_is_winograd_in_bf16(comfyui):
    vae = seeded_vae(WAN_FAMILIES["Wan 2.2"], GPU, BF16, drawn_on=GPU)
    with by_winograd("sm90"):
        assert_no_worse(*errors(vae, pixels_of(33, 480, 832)[0], [Way("sm90", GPU, BF16)], "winograd"))


def encoder_of(clip):
    family = clip.describe()
    return Autoencoder(Checkpoint(family, seeded_weights(family.weight_shapes, drawn_on=GPU)), GPU, BF16)


@pytest.mark.gpu("sm80")
@pytest.mark.large
@pytest.mark.parametrize(("clip", "budget"), list(zip(CLIPS[1:8:2], (0.4, 0.6, 0.8, 1), strict=True)), ids=str)
def test_a_budget_is_never_exceeded_and_changes_no_bit(clip, budget, caplog):
    vae, pixels = encoder_of(clip), seeded_pixels(832, 480, 25)[None]
    job = encode_job_of(vae, pixels, budget=int(budget * GIB))
    empty_the_gpu()
    before = torch.cuda.memory_reserved()
    with on_route(job.route.name), allocator_capped_at(before + budget * GIB, GPU):
        latent = job.latent(CPU)
    assert job.route.name != "torch"
    assert len(job.plan.sections) > 1
    assert torch.cuda.max_memory_reserved() - before <= budget * GIB
    assert not tacit_warnings(caplog)
    assert torch.equal(latent, vae.encode(pixels))


@pytest.mark.gpu("sm80")
def test_one_directions_weights_make_way_for_the_others_budget():
    vae, latent = load_vae(VAE_FILE, GPU), load_latent(LATENT_FILE)[:, :, :2]
    pixels = vae.decode(latent)
    decoder_bytes = vae.job(latent, Options()).resident_bytes
    expected = vae.encode(pixels)
    both = vae.job(latent, Options()).resident_bytes
    job = encode_job_of(vae, pixels, budget=encode_job_of(vae, pixels).least_bytes)
    assert torch.equal(job.latent(CPU), expected)
    assert job.resident_bytes <= both - decoder_bytes < both
    packed = launch_counts["pack_weights"]
    assert torch.equal(vae.decode(latent), pixels)
    assert launch_counts["pack_weights"] == packed


@pytest.mark.gpu("sm80")
@pytest.mark.parametrize("late", ["uploads", "kernels"])
def test_uploads_and_kernels_wait_for_each_other(late, monkeypatch):
    vae, pixels = load_vae(VAE_FILE, GPU), pixels_of(33, 64, 96)
    expected, upload = vae.encode(pixels), _Uploads.of

    def delayed(uploads, picture):
        with torch.cuda.stream(uploads._stream._own if late == "uploads" else torch.cuda.current_stream()):
            torch.cuda._sleep(5_000_000)
        return upload(uploads, picture)

    vae.encode(1 - pixels)  # So that stale buffers hold other pictures.
    monkeypatch.setattr(_Uploads, "of", delayed)
    assert torch.equal(vae.encode(pixels), expected)


@pytest.mark.gpu("sm80")
def test_kernels_wait_for_weights_that_arrive_late(monkeypatch):
    pixels, copy, copies = pixels_of(9, 64, 96), UploadStream.copy, []
    vae = Autoencoder(read_checkpoint(load_file(VAE_FILE), {}, ENCODE), GPU, resident=False)
    expected = load_vae(VAE_FILE, GPU).encode(pixels)

    def delayed(stream, *args):
        copies.append(stream)
        with torch.cuda.stream(stream._own):
            torch.cuda._sleep(5_000_000)
        copy(stream, *args)

    assert torch.equal(vae.encode(pixels), expected)
    monkeypatch.setattr(UploadStream, "copy", delayed)
    with poisoned_allocations():
        assert torch.equal(vae.encode(pixels.to(GPU)), expected)
    assert len(copies) > 10
