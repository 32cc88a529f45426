"""The engine on the CPU, against diffusers in fp32."""

import contextlib
import copy
import gc
import itertools
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

from comfyui_tacit import TacitError, load_vae
from comfyui_tacit.benchmarks.harness.measure import error_against
from comfyui_tacit.benchmarks.harness.rivals import as_frames, diffusers_vae, reference_frames
from comfyui_tacit.benchmarks.seeded.weights import seeded_wan21
from comfyui_tacit.errors import DecodeError, InputError, OutOfMemoryError, RouteError
from comfyui_tacit.kernels.conv.attention import attend
from comfyui_tacit.kernels.conv.torch_route import TorchMethod
from comfyui_tacit.kernels.runtime.card import Card
from comfyui_tacit.vae import devices
from comfyui_tacit.vae.engine import memory, pool

from support.accuracy import assert_emulation_no_worse_than_stock
from support.checks import assert_same_pixels, tacit_warnings
from support.models import CPU, job_of, latent_of, model_of, overflowing_fp16
from support.routes import CPU_WAYS


@pytest.fixture(scope="module")
def decoder(vae_file):
    return load_vae(vae_file, "cpu")


@pytest.fixture
def live_pools(monkeypatch):
    """The blocks of working memory that have not been freed; `made` counts them all."""
    blocks, plain_empty = weakref.WeakSet(), pool.plain_empty
    blocks.made = 0

    def tracked(*args):
        block = plain_empty(*args)
        blocks.add(block.untyped_storage())
        blocks.made += 1
        return block

    monkeypatch.setattr(pool, "plain_empty", tracked)
    return blocks


@pytest.mark.parametrize("frames", [*range(1, 10), 17])
def test_clips_of_any_length(decoder, weights, frames):
    latent = latent_of(frames, 2, 3)
    result = decoder.decode(latent)
    assert (result.shape, result.dtype) == ((1, 4 * frames - 3, 16, 24, 3), torch.float32)
    assert_same_pixels(result, reference_frames(weights, latent))


@pytest.mark.parametrize("size", [(1, 1), (1, 45), (2, 17), (17, 3), (45, 2), (6, 10)], ids=str)
def test_odd_latent_sides(decoder, weights, size):
    latent = latent_of(2, *size)
    assert_same_pixels(decoder.decode(latent), reference_frames(weights, latent))


@pytest.mark.parametrize(("width", "image_channels"), [(96, 3), (12, 3), (24, 4)])
def test_full_width_narrow_and_rgba(width, image_channels, record_property):
    weights, latent = seeded_wan21(width, image_channels), latent_of(3, 4, 6)
    frames, reference = model_of(weights).decode(latent), reference_frames(weights, latent)
    record_property("worst pixel", error_against(reference, frames).worst_pixel)
    assert_same_pixels(frames, reference)


def test_each_batch_item_equals_its_own_decode(decoder):
    latent = latent_of(3, 2, 3, batch=3)
    assert torch.equal(decoder.decode(latent), torch.cat([decoder.decode(item[None]) for item in latent]))


def test_a_sliced_latent_is_decoded_and_left_as_it_was(decoder):
    whole = latent_of(6, 6, 8, channels=32)
    sliced, before = whole[:, ::2, 1::2, :3, ::2].transpose(3, 4), whole.clone()
    assert torch.equal(decoder.decode(sliced), decoder.decode(sliced.contiguous()))
    assert torch.equal(whole, before)


def test_a_4d_latent_is_a_batch_of_stills(decoder, weights):
    latent = latent_of(1, 3, 5, batch=2)
    assert_same_pixels(decoder.decode(latent[:, :, 0]), reference_frames(weights, latent))


def test_autocast_and_gradients_change_nothing(decoder):
    latent = latent_of(2, 2, 3)
    with torch.autocast("cpu", torch.bfloat16):
        frames = decoder.decode(latent.clone().requires_grad_())
    assert not frames.requires_grad
    assert torch.equal(frames, decoder.decode(latent))


def test_stream_gives_the_frames_of_decode(decoder):
    latent = latent_of(7, 2, 3, batch=2)
    chunks = list(decoder.stream(latent))
    assert max(chunk.shape[1] for chunk in chunks) <= 16
    assert torch.equal(torch.cat(chunks, dim=1)[0], decoder.decode(latent).flatten(0, 1))


def test_bf16_is_no_further_from_fp32_than_stock(weights):
    latent = latent_of(3, 4, 6)
    reference = reference_frames(weights, latent)
    stock = torch.nn.Module.to(diffusers_vae(weights), torch.bfloat16).decode(latent.bfloat16()).sample
    ours = error_against(reference, model_of(weights, dtype=torch.bfloat16).decode(latent))
    assert ours.whole <= error_against(reference, as_frames(stock)).whole


@pytest.mark.parametrize("way", CPU_WAYS[1:], indirect=True)
def test_the_emulated_kernels_decode(weights, way):
    assert_emulation_no_worse_than_stock(weights, latent_of(2, 1, 3), way)


def test_cancel_stops_within_a_chunk_and_frees_its_frames(weights, live_pools):
    model, latent, seen = model_of(weights), latent_of(12, 2, 2), []
    expected = job_of(model, latent).collect(CPU)

    def cancel(done, total):
        seen.append((done, total))
        raise InterruptedError

    with pytest.raises(InterruptedError) as held:
        job_of(model, latent).collect(CPU, progress=cancel)
    gc.collect()
    [(done, total)] = seen
    assert done <= 16 < total == 45
    assert held.tb is not None
    assert not live_pools
    assert torch.equal(job_of(model, latent).collect(CPU), expected)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("method", ["decode", "stream"])
def test_a_broken_latent_is_blamed_on_the_sampler_at_once(decoder, method, value):
    latent = latent_of(3, 2, 2)
    latent[0, 5, 2, 1, 1] = value
    with pytest.raises(TacitError, match=r"already broken.* 1 of .*sampler"):
        getattr(decoder, method)(latent)


@pytest.mark.parametrize(
    ("latent", "message"),
    [
        (latent_of(1, 2, 2, channels=48), r"48 channels.*takes 16.*Wan 2\.2 VAE"),
        (latent_of(3, 2, 2)[0], "batch axis"),
        (torch.zeros(16, 2, 2), r"shape \(16, 2, 2\)"),
        (latent_of(0, 2, 2), "empty"),
        (latent_of(1, 2, 2).long(), "int64"),
        ({"samples": latent_of(1, 2, 2)}, '"samples" entry'),
    ],
)
def test_unusable_latents(decoder, latent, message):
    with pytest.raises(InputError, match=message):
        decoder.decode(latent)


def test_fp16_overflow_is_redone_in_a_wider_type(weights, caplog):
    weights, latent = overflowing_fp16(weights), latent_of(2, 2, 3)
    frames = model_of(weights, dtype=torch.float16).decode(latent)
    [warning] = tacit_warnings(caplog)
    assert "overflowed fp16" in warning
    assert_same_pixels(frames, reference_frames(weights, latent))


def test_a_late_overflow_neither_repeats_nor_loses_a_frame(weights, caplog):
    latent = latent_of(10, 1, 2, batch=2)
    latent[1, :, -1] *= 1e6
    frames = torch.cat(list(model_of(weights, dtype=torch.float16).stream(latent)), dim=1)
    assert len(tacit_warnings(caplog)) == 1
    assert_same_pixels(frames[0], reference_frames(weights, latent).flatten(0, 1), tolerance=0.03)


def test_damaged_weights_are_named(weights):
    damaged = weights | {"decoder.conv1.bias": weights["decoder.conv1.bias"] * torch.nan}
    with pytest.raises(DecodeError, match=r"decoder\.conv1\.bias holds NaN"):
        model_of(damaged).decode(latent_of(1, 2, 2))


def fail_convolutions(monkeypatch, error, when):
    """Raise `error` wherever `when(number of the call, frames)` holds."""
    convolve, calls = TorchMethod.convolve, itertools.count()

    def failing(method, weights, call):
        if when(next(calls), call.frames):
            raise copy.copy(error)
        return convolve(method, weights, call)

    monkeypatch.setattr(TorchMethod, "convolve", failing)


@pytest.mark.parametrize(
    "error",
    [
        torch.cuda.OutOfMemoryError(),
        RuntimeError("CUDA error: out of memory"),
        RuntimeError("MPS backend out of memory (MPS allocated: 8.9 GB)"),
        RuntimeError("DefaultCPUAllocator: not enough memory: you tried to allocate 1024 bytes."),
    ],
    ids=["cuda", "pinned", "mps", "cpu"],
)
def test_out_of_memory_is_redone_in_less_with_the_same_pixels(weights, monkeypatch, caplog, error):
    model, latent = model_of(weights), latent_of(3, 6, 8)
    roomy, retried = job_of(model, latent), job_of(model, latent)
    expected = roomy.collect(CPU)
    fail_convolutions(monkeypatch, error, lambda call, _: call == 30)
    assert_same_pixels(retried.collect(CPU), expected, tolerance=1e-5)
    assert retried.plan.peak_bytes < 0.7 * roomy.plan.peak_bytes
    [warning] = tacit_warnings(caplog)
    assert "Pixels stay the same" in warning


def test_a_late_retry_neither_repeats_nor_loses_a_frame_and_can_be_cancelled(weights, monkeypatch, engine_calls):
    model, latent, reports = model_of(weights), latent_of(10, 4, 5, batch=2), []
    expected = job_of(model, latent).collect(CPU)
    last_call = len(engine_calls) - 1
    fail_convolutions(monkeypatch, torch.cuda.OutOfMemoryError(), lambda call, _: call == last_call)
    engine_calls.clear()
    chunks = list(job_of(model, latent).stream(CPU, lambda *_: reports.append(len(engine_calls))))
    assert all(len(chunk) for chunk in chunks)
    assert_same_pixels(torch.cat(chunks), expected.flatten(0, 1), tolerance=1e-5)
    assert max(b - a for a, b in itertools.pairwise(reports)) < 2 * len(model.description.layers)


def test_when_nothing_fits_it_says_how_much_is_needed_and_holds_nothing(decoder, live_pools, monkeypatch):
    fail_convolutions(monkeypatch, torch.cuda.OutOfMemoryError(), lambda call, _: call >= 20)
    with pytest.raises(OutOfMemoryError, match=r"needs 0\.\d+ GiB") as held:
        decoder.decode(latent_of(3, 2, 2))
    assert held.tb is not None
    assert live_pools.made
    assert not live_pools


GIB = 2**30
MEMINFO = f"MemTotal: {64 * 2**20} kB\nMemAvailable: {{}} kB\nSwapFree: {{}} kB\nHugePages_Total: 0\n".format
PLENTY = {"meminfo": MEMINFO(60 * 2**20, 0)}
MACHINES = {
    "plenty": (PLENTY | {"memory.max": "max\n"}, True),
    "ram in use": ({"meminfo": MEMINFO(100, 0)}, False),
    "swap": ({"meminfo": MEMINFO(100, 100)}, True),
    "full container": (PLENTY | {"memory.max": f"{GIB}\n", "memory.stat": f"anon {GIB - 1000}\n"}, False),
    "container full of cache": (PLENTY | {"memory.max": f"{GIB}\n", "memory.stat": f"anon 9\nfile {GIB}\n"}, True),
    "cgroup v1": (PLENTY | {"memory/memory.limit_in_bytes": "9000\n", "memory/memory.stat": "total_rss 9\n"}, False),
    "windows, which can page": ({"total": GIB}, True),
    "windows, hopeless": ({"total": 100_000}, False),
}


@pytest.mark.parametrize("machine", MACHINES)
def test_frames_that_ram_cannot_hold_are_refused_at_once(decoder, engine_calls, monkeypatch, tmp_path, machine):
    files, fits = MACHINES[machine]
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(str(text))
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=files["total"], available=1000))
    monkeypatch.setattr("psutil.swap_memory", lambda: SimpleNamespace(free=1000))
    monkeypatch.setattr(memory, "_MEMINFO", tmp_path / "meminfo")
    monkeypatch.setattr(memory, "_CGROUP", tmp_path)
    latent = latent_of(3, 4, 6)  # 162 KiB of frames
    with contextlib.nullcontext() if fits else pytest.raises(OutOfMemoryError, match=r"of RAM.*tacit decode"):
        decoder.decode(latent)
    assert bool(engine_calls) == fits
    assert next(decoder.stream(latent)).numel()


def test_a_forced_route_does_not_fall_back(decoder):
    with pytest.raises(RouteError, match="NVIDIA card"):
        decoder.decode(latent_of(1, 2, 2), route="sm90")


@pytest.mark.parametrize(("capability", "expected"), [((7, 5), torch.float16), ((8, 6), torch.bfloat16)])
@pytest.mark.parametrize("asked", [None, torch.bfloat16])
def test_bf16_runs_as_fp16_on_a_card_without_it(monkeypatch, asked, capability, expected):
    monkeypatch.setattr(devices, "card_of", lambda _: Card("a card", capability, 40))
    assert devices.choose_dtype(asked, torch.device("cuda", 0)) == expected


@pytest.mark.parametrize(("options", "message"), [({"device": "cuda:99"}, "cuda:99"), ({"dtype": torch.int8}, "int8")])
def test_unusable_devices_and_dtypes(vae_file, options, message):
    with pytest.raises(InputError, match=message):
        load_vae(vae_file, **options)


@pytest.mark.parametrize("method", ["decode", "stream"])
def test_the_decoder_hands_on_its_seed_and_algorithm(vae_file, job_seeds, job_algorithms, method):
    getattr(load_vae(vae_file, "cpu"), method)(latent_of(1, 1, 1), seed=7, algorithm="winograd")
    assert (job_seeds, job_algorithms) == ([7], ["winograd"])


def test_a_windows_that_cannot_tell_its_swap_still_decodes(decoder, monkeypatch, tmp_path):
    def no_counters():
        raise RuntimeError("PdhAddEnglishCounterW failed. Performance counters may be disabled.")

    expected = decoder.decode(latent_of(1, 2, 2))
    monkeypatch.setattr(memory, "_MEMINFO", tmp_path / "absent")
    monkeypatch.setattr("psutil.swap_memory", no_counters)
    assert torch.equal(decoder.decode(latent_of(1, 2, 2)), expected)


def test_threads_leave_torchs_attention_flags_as_they_were():
    first_is_in, second_is_in, first_is_out = (threading.Event() for _ in range(3))

    def attend_between(enter, leave):
        def waiting(query, key, value):
            enter.set()
            leave.wait(0.2)
            return query

        attend([torch.ones(2, 8)] * 3, torch.empty(2, 8), attention=waiting)

    assert torch.backends.cuda.cudnn_sdp_enabled()
    with ThreadPoolExecutor() as pool:
        first = pool.submit(attend_between, first_is_in, second_is_in)
        first_is_in.wait()
        second = pool.submit(attend_between, second_is_in, first_is_out)
        first.result()
        first_is_out.set()
        second.result()
    assert torch.backends.cuda.cudnn_sdp_enabled()
