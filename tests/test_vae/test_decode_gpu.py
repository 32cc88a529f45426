"""Whole decodes on the kernels, against diffusers in fp32."""

import contextlib
import gc
import threading

import pytest
import torch

from comfyui_tacit.benchmarks.budget import allocator_capped_at
from comfyui_tacit.benchmarks.harness import rivals
from comfyui_tacit.benchmarks.harness.measure import error_against
from comfyui_tacit.benchmarks.seeded.weights import seeded_wan21, seeded_wan22
from comfyui_tacit.errors import OutOfMemoryError
from comfyui_tacit.kernels.runtime.compiler import cubin_of

from support.accuracy import assert_no_worse_than_stock
from support.checks import on_route, tacit_warnings
from support.models import CPU, job_of, latent_of, model_of, overflowing_fp16
from support.routes import GPU, GPU_WAYS, ONE_GPU_WAY_EACH, Way

pytestmark = pytest.mark.gpu("sm80")
# What `auto` takes in bf16.
BEST = "sm90" if torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0) else "sm80"


@pytest.fixture(scope="module")
def full_weights():
    return seeded_wan21()


@pytest.fixture(scope="module")
def decoder(full_weights):
    return model_of(full_weights, GPU, torch.bfloat16)


def allocated():
    gc.collect()
    torch.cuda.synchronize()
    return torch.cuda.memory_allocated()


@pytest.mark.parametrize("way", GPU_WAYS, indirect=True)
@pytest.mark.parametrize("size", [(1, 17, 45), (2, 1, 1), (3, 2, 3), (4, 45, 17), (11, 3, 17)], ids=str)
def test_no_further_from_fp32_than_stock(full_weights, size, way):
    assert_no_worse_than_stock(full_weights, latent_of(*size), way)


def test_route_torch_is_no_further_from_fp32_than_stock(full_weights):
    assert_no_worse_than_stock(full_weights, latent_of(3, 17, 22), Way("torch", GPU, torch.bfloat16))


@pytest.mark.parametrize(("width", "image_channels"), [(12, 3), (24, 4), (96, 4)])
@pytest.mark.parametrize("way", ONE_GPU_WAY_EACH, indirect=True)
def test_narrow_and_rgba_variants(way, width, image_channels):
    assert_no_worse_than_stock(seeded_wan21(width, image_channels), latent_of(3, 9, 13), way)


@pytest.mark.parametrize("way", GPU_WAYS, indirect=True)
@pytest.mark.parametrize("size", [(1, 1, 3), (2, 17, 45), (9, 22, 36)], ids=str)
def test_wan_22_is_no_further_from_fp32_than_stock(size, way):
    assert_no_worse_than_stock(seeded_wan22(width=64), latent_of(*size, channels=48), way)


@pytest.mark.parametrize("way", ONE_GPU_WAY_EACH, indirect=True)
def test_wan_22_at_full_width(way):
    assert_no_worse_than_stock(seeded_wan22(), latent_of(3, 11, 13, channels=48), way)


def test_auto_takes_the_kernel_and_calls_no_torch_convolution(decoder):
    # The self-tests convolve on the CPU.
    decoder.decode(latent_of(2, 1, 1))
    with on_route(BEST), torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        decoder.decode(latent_of(2, 5, 7))
    operations = {event.key for event in profile.key_averages()}
    assert "aten::copy_" in operations, "an empty profile would pass"
    assert "aten::scaled_dot_product_attention" not in operations
    assert not [name for name in operations if "convolution" in name or "cudnn" in name]


def test_same_bits_however_the_frames_are_asked_for(decoder):
    latent = latent_of(9, 17, 23, batch=2)
    with on_route(BEST):
        frames = decoder.decode(latent)
    assert torch.equal(decoder.decode(latent.to(GPU), output_device="cuda").cpu(), frames)
    assert torch.equal(torch.cat(list(decoder.stream(latent)), dim=1), frames.flatten(0, 1)[None])
    assert torch.equal(decoder.decode(latent[1:]), frames[1:])
    assert torch.equal(decoder.decode(latent[:, :, :3]), frames[:, :9])


def test_on_another_thread_and_stream(decoder):
    latent, results = latent_of(3, 11, 13), []

    def decode():
        with torch.cuda.stream(torch.cuda.Stream()):
            results.append(decoder.decode(latent))

    with on_route(BEST):
        threads = [threading.Thread(target=decode) for _ in range(2)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert [torch.equal(frames, decoder.decode(latent)) for frames in results] == [True, True]


def test_a_new_resolution_compiles_nothing(decoder):
    decoder.decode(latent_of(2, 4, 4))
    kernels = cubin_of.cache_info().currsize
    with on_route(BEST):
        decoder.decode(latent_of(5, 37, 29))
    assert cubin_of.cache_info().currsize == kernels


def test_fp16_overflow_is_redone_in_bf16(full_weights, caplog):
    weights, latent = overflowing_fp16(full_weights), latent_of(3, 5, 7)
    with on_route(BEST):
        frames = model_of(weights, GPU, torch.float16).decode(latent)
    [warning] = tacit_warnings(caplog)
    assert "redone in bf16" in warning
    assert error_against(rivals.reference_frames(weights, latent.to(GPU)), frames).worst_frame < 0.03


@pytest.mark.parametrize("route", [BEST, "torch"])
@pytest.mark.parametrize("size", [(1, 166, 166), (9, 60, 104), (30, 20, 32)], ids=str)
def test_the_memory_request_covers_the_peak(full_weights, size, route):
    job = job_of(model_of(full_weights, GPU, torch.bfloat16), latent_of(*size), route)
    before = allocated()
    torch.cuda.reset_peak_memory_stats()
    with on_route(route):
        job.collect(CPU)
    peak = torch.cuda.max_memory_allocated() - before
    assert peak <= job.wanted_bytes <= 1.5 * peak + 2**27


def test_cancelling_frees_the_memory(full_weights):
    model, latent = model_of(full_weights, GPU, torch.bfloat16), latent_of(9, 30, 52)
    with on_route(BEST):
        expected = job_of(model, latent).collect(CPU)
    before = allocated()

    def cancel(done, total):
        raise InterruptedError

    with pytest.raises(InterruptedError) as held:
        job_of(model, latent).collect(CPU, progress=cancel)
    # The traceback is still alive, as it is while ComfyUI reports it.
    assert held.tb is not None
    assert allocated() - before < 2**25
    assert torch.equal(job_of(model, latent).collect(CPU), expected)


def test_on_a_nearly_full_card_it_tiles_and_on_a_full_one_it_says_how_much_is_needed(full_weights):
    decoder, latent = model_of(full_weights, GPU, torch.bfloat16), latent_of(5, 90, 160)
    expected, before = decoder.decode(latent), allocated()
    torch.cuda.empty_cache()
    reserved = torch.cuda.memory_reserved()
    with on_route(BEST), allocator_capped_at(reserved + 2**30, GPU):
        assert torch.equal(decoder.decode(latent), expected)
    job_of(decoder, latent)._model.park()  # Or the room of the weights would do for the smallest plan.
    torch.cuda.empty_cache()
    reserved = torch.cuda.memory_reserved()
    with allocator_capped_at(reserved + 2**24, GPU):
        # Earlier tests may have left room within blocks that are still in use.
        filling = []
        with contextlib.suppress(torch.cuda.OutOfMemoryError):
            while True:
                filling.append(torch.empty(2**24, dtype=torch.uint8, device=GPU))
        with pytest.raises(OutOfMemoryError, match=r"needs 0\.\d+ GiB"):
            decoder.decode(latent)
        filling.clear()
    # The smallest plan has parked the weights, and the next decode brings them back.
    assert allocated() <= before
    assert torch.equal(decoder.decode(latent), expected)
    assert allocated() == pytest.approx(before, abs=2**20)  # The allocator leaves a block whole if less would remain.


def test_running_out_of_memory_all_the_same_is_redone_in_less(decoder, monkeypatch, caplog):
    latent = latent_of(5, 60, 104)
    expected = decoder.decode(latent)
    monkeypatch.setattr("comfyui_tacit.vae.job.free_bytes", lambda _: 2**40)
    torch.cuda.empty_cache()
    with on_route(BEST), allocator_capped_at(torch.cuda.memory_reserved() + 2**30, GPU):
        assert torch.equal(decoder.decode(latent), expected)
    assert "Pixels stay the same" in tacit_warnings(caplog)[0]


@pytest.mark.large
def test_the_last_frame_of_a_result_past_2_to_the_32_elements(decoder):
    # Beyond the decoder's reach in time, a latent that repeats gives frames that repeat.
    period = latent_of(8, 90, 160)
    with on_route(BEST):
        frames = decoder.decode(period.repeat(1, 1, 49, 1, 1), output_device="cuda")
    assert frames.numel() > 2**32
    assert torch.equal(frames[0, -32:], frames[0, -32 * 41 : -32 * 40])
    assert frames[0, -1].std() > 0.02
