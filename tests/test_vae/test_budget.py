"""A budget is a promise: the planner keeps within it, and so does the decode."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.attention import SDPBackend, sdpa_kernel

from comfyui_tacit.benchmarks.budget import allocator_capped_at
from comfyui_tacit.benchmarks.harness.measure import empty_the_gpu
from comfyui_tacit.benchmarks.seeded.weights import seeded_wan21, seeded_wan22
from comfyui_tacit.errors import BudgetError, InputError, OutOfMemoryError
from comfyui_tacit.kernels.conv import attention
from comfyui_tacit.kernels.routes import KERNEL_ROUTES
from comfyui_tacit.vae import job
from comfyui_tacit.vae.budget import GIB, MIB, from_gibibytes, parse_size
from comfyui_tacit.vae.engine import memory
from comfyui_tacit.vae.families import hunyuan15, ltx, wan21, wan22
from comfyui_tacit.vae.job import Job
from comfyui_tacit.vae.planner.plan import HOST_BYTES, Planner
from comfyui_tacit.vae.planner.program import program_of

from support.checks import assert_same_pixels, on_route
from support.models import (
    CPU,
    EVERY_LTX_BLOCK,
    NARROW_HUNYUAN_15,
    job_of,
    latent_for,
    latent_of,
    model_of,
    overflowing_fp16,
    seeded_model,
)
from support.plans import Layout, host_buffers, planned_as, working_memory
from support.routes import GPU, RTX_3060


@pytest.fixture
def planner_on_a_card(monkeypatch):
    monkeypatch.setattr(attention, "card_of", lambda _: RTX_3060)
    route = KERNEL_ROUTES["sm80"](RTX_3060, GPU, torch.bfloat16)
    return lambda family, *latent_size: Planner(program_of(family.describe(), route), latent_size)


@pytest.mark.parametrize(
    ("family", "size", "budget"),
    [(wan21, (60, 104), 0.75), (wan21, (90, 160), 1.5), (wan21, (136, 240), 3), (wan22, (44, 80), 3)],
)
@pytest.mark.parametrize("frames", [21, 204, 2000])
def test_real_sizes_fit_at_any_length_with_bounded_host_memory(planner_on_a_card, family, size, budget, frames):
    planner = planner_on_a_card(family, frames, *size)
    plan = planner.plan(budget * GIB, streaming=True)
    assert plan.peak_bytes <= budget * GIB < planner.unlimited.peak_bytes
    assert plan.host_bytes <= HOST_BYTES
    assert plan.cost < 2 * planner.unlimited.cost


def test_a_large_card_never_tiles_and_more_memory_is_never_slower(planner_on_a_card):
    planner = planner_on_a_card(wan21, 21, 90, 160)
    plans = [planner.plan(budget * GIB) for budget in (0.5, 1, 2, 4, 6, math.inf)]
    assert [plan.cost for plan in plans] == sorted((plan.cost for plan in plans), reverse=True)
    [section] = plans[-2].sections
    assert (section.tiles, plans[-2].host_bytes) == (1, 0)
    assert planner_on_a_card(wan21, 204, 90, 160).unlimited.peak_bytes == plans[-1].peak_bytes


def test_a_little_more_ram_is_not_refused_at_three_times_the_work(planner_on_a_card):
    planner = planner_on_a_card(wan21, 21, 270, 480)
    smaller, larger = (planner.plan(budget * GIB, streaming=True) for budget in (3, 6.5))
    assert larger.cost <= smaller.cost


def test_when_ram_is_short_the_plan_does_not_ask_for_more(planner_on_a_card):
    planner = planner_on_a_card(wan22, 204, 68, 120)
    short, usual = (planner.plan(3 * GIB, True, host_bytes) for host_bytes in (GIB / 2, HOST_BYTES))
    assert short.host_bytes < usual.host_bytes


def test_every_budget_from_the_least_up_has_a_plan(planner_on_a_card):
    @settings(max_examples=15)
    @given(
        st.sampled_from([wan21, wan22, ltx, hunyuan15]),
        st.tuples(st.integers(1, 300), st.integers(1, 200), st.integers(1, 200)),
        st.just(0) | st.floats(0, 1),
        st.booleans(),
    )
    def run(family, size, share, streaming):
        planner = planner_on_a_card(family, *size)
        budget = planner.least_budget + share * (planner.unlimited.peak_bytes - planner.least_budget)
        assert planner.plan(budget, streaming).peak_bytes <= budget

    run()


@pytest.mark.parametrize("seeded", [seeded_wan21, seeded_wan22])
@pytest.mark.parametrize(("frames", "share"), [(3, 1), (3, 0.4), (12, 0.4)])
def test_the_measured_peak_is_within_the_budget_and_near_the_prediction(seeded, frames, share):
    model = model_of(seeded(width=8))
    latent = latent_for(model, frames, 10, 12)
    budget = int(share * job_of(model, latent[:, :, :3]).wanted_bytes)
    decode = job_of(model, latent, budget=budget)
    with working_memory() as allocations:
        decode.collect(CPU)
    assert allocations.peak <= decode.plan.peak_bytes <= budget
    assert decode.plan.peak_bytes <= 1.15 * allocations.peak


@pytest.mark.parametrize("description", [EVERY_LTX_BLOCK, NARROW_HUNYUAN_15], ids=["LTX", "HunyuanVideo 1.5"])
@pytest.mark.parametrize("share", [0.3, 1])
def test_look_ahead_noise_and_whole_clip_attention_are_counted(description, share):
    model = seeded_model(description)
    latent = latent_for(model, 10, 6, 7)
    roomy = job_of(model, latent)
    decode = job_of(model, latent, budget=roomy.least_bytes + share * (roomy.wanted_bytes - roomy.least_bytes))
    # The scaled latent is the host's, as the latent itself is.
    with working_memory() as allocations:
        decode.collect(CPU)
    assert decode.plan.peak_bytes / 1.3 <= allocations.peak <= decode.plan.peak_bytes + latent.nbytes


def test_look_ahead_takes_no_more_memory_in_a_longer_clip(planner_on_a_card):
    short, long = (planner_on_a_card(ltx, frames, 22, 38).unlimited for frames in (16, 160))
    assert short.peak_bytes == long.peak_bytes


def test_a_long_stream_holds_a_window_on_the_host_and_not_the_clip(weights, monkeypatch):
    model, latent = model_of(weights), latent_of(24, 6, 8)
    roomy = job_of(model, latent)
    expected = roomy.collect(CPU)[0]
    monkeypatch.setattr(job, "HOST_BYTES", expected.nbytes * 2 // 3)
    decode = job_of(model, latent, budget=roomy.least_bytes + (roomy.wanted_bytes - roomy.least_bytes) // 6)
    with host_buffers() as buffers:
        frames = torch.cat(list(decode.stream(CPU)))
    assert decode.plan.sections[-1].tiles > 1
    assert 0 < buffers.peak <= decode.plan.host_bytes <= job.HOST_BYTES
    assert_same_pixels(frames, expected, tolerance=1e-5)


def test_attention_that_stores_its_scores_goes_in_blocks_that_the_plan_counts(weights, monkeypatch):
    model, latent = model_of(weights), latent_of(1, 9, 11)
    expected = job_of(model, latent).collect(CPU)
    monkeypatch.setattr(attention, "_is_fused", lambda *_: False)
    monkeypatch.setattr(attention, "_UNFUSED_QUERIES", 40)
    assert_same_pixels(job_of(model, latent).collect(CPU), expected, tolerance=1e-5)

    qkv, output = torch.randn(900, 24).chunk(3, dim=1), torch.empty(900, 8)
    monkeypatch.setattr(attention, "_without_cudnn", lambda: sdpa_kernel(SDPBackend.MATH))
    with working_memory() as allocations:
        attention.attend(qkv, output)
    assert 40 * 900 * 4 < allocations.peak <= attention.attention_scratch_bytes(900, 8, CPU, torch.float32)


def test_with_no_budget_it_takes_what_is_free(weights, monkeypatch):
    model, latent = model_of(weights), latent_of(2, 16, 16)
    decode = job_of(model, latent)
    free = decode.wanted_bytes // 2
    monkeypatch.setattr(job, "_ALWAYS_FREE", 0)
    monkeypatch.setattr(memory, "_free_host_bytes", lambda: free)
    next(decode.stream(CPU))
    assert decode.plan.peak_bytes <= free
    assert "exact tiles" in str(decode)


@pytest.mark.parametrize("method", ["decode", "stream"])
def test_a_budget_below_the_minimum_is_refused_at_once_with_the_minimum(weights, engine_calls, method):
    model, latent = model_of(weights), latent_of(1, 3, 3)
    least = job_of(model, latent).least_bytes
    with pytest.raises(BudgetError, match=rf"Wan 2\.1 at 24x24 needs at least 0\.01 GiB \({least:,} bytes\)"):
        getattr(model, method)(latent, vram_budget=least - 1)
    assert not engine_calls
    assert_same_pixels(model.decode(latent, vram_budget=least), model.decode(latent), tolerance=1e-5)


@pytest.mark.parametrize("budget", ["2GiB", True, math.nan, [2]])
def test_a_budget_that_is_no_number(weights, budget):
    with pytest.raises(InputError, match="number of bytes"):
        model_of(weights).decode(latent_of(1, 1, 1), vram_budget=budget)


def test_an_overflow_does_not_break_the_budget(weights):
    model, latent = model_of(overflowing_fp16(weights), dtype=torch.float16), latent_of(1, 2, 3)
    with pytest.raises(OutOfMemoryError, match=r"overflowed fp16, and in fp32 it needs"):
        model.decode(latent, vram_budget=job_of(model, latent).least_bytes)


@pytest.mark.parametrize("streaming", [False, True], ids=["collected", "streamed"])
@pytest.mark.parametrize("failure", ["memory", "overflow"])
def test_a_failure_in_any_tile_neither_repeats_nor_loses_a_frame(weights, monkeypatch, failure, streaming):
    model, latent = model_of(weights, dtype=torch.float16), latent_of(3, 1, 2, batch=2)
    expected, finished = job_of(model_of(weights), latent).collect(CPU).flatten(0, 1), Job._finished

    def failing(decode, item, part):
        if (item, part.window.start, part.tile, part.place.frames.stop) == spots[0]:
            spots.pop(0)
            if failure == "memory":
                raise torch.cuda.OutOfMemoryError
            part.pixels.fill_(torch.inf)
        return finished(decode, item, part)

    monkeypatch.setattr(Job, "_finished", failing)
    monkeypatch.setattr(Job, "least_bytes", 0)
    for tile in (0, 1):
        spots = [(1, 5, tile, 9), None]
        with planned_as(Layout((), ((1, 2),), chunk_elements=1, window=5)):
            decode = job_of(model, latent)
            frames = torch.cat(list(decode.stream(CPU))) if streaming else decode.collect(CPU).flatten(0, 1)
        assert spots == [None]
        assert_same_pixels(frames, expected, tolerance=0.03)


def test_a_retry_does_not_count_the_written_frames_twice(weights, monkeypatch):
    decode, finished, plan, allowances = (
        job_of(model_of(weights), latent_of(2, 4, 4, batch=2)),
        Job._finished,
        Planner.plan,
        [],
    )
    item_bytes = math.prod(decode.shape[1:]) * 4

    def failing(decode, item, part):
        if item and len(allowances) == 1:
            monkeypatch.setattr(memory, "_free_host_bytes", lambda: GIB + item_bytes)
            raise torch.cuda.OutOfMemoryError
        return finished(decode, item, part)

    monkeypatch.setattr(Job, "_finished", failing)
    monkeypatch.setattr(Planner, "plan", lambda *args: allowances.append(args[-1]) or plan(*args))
    decode.collect(CPU)
    assert allowances[1:] == [GIB / 2]


def test_closing_a_stream_ends_the_decode(weights, monkeypatch):
    kept, stream = [], Job.stream  # As Python 3.12 keeps a closed generator's variables.
    monkeypatch.setattr(Job, "stream", lambda *args: kept.append(stream(*args)) or kept[0])
    chunks = model_of(weights).stream(latent_of(12, 1, 1))
    next(chunks)
    chunks.close()
    assert next(kept[0], None) is None


def test_tiles_that_ram_cannot_hold_are_refused(weights, monkeypatch):
    decode = job_of(model_of(weights), latent_of(2, 16, 16), budget=4 * MIB)
    monkeypatch.setattr(memory, "_free_host_bytes", lambda: 1000)
    with pytest.raises(OutOfMemoryError, match=r"in tiles needs another .* of RAM"):
        next(decode.stream(CPU))


@pytest.mark.parametrize(
    ("text", "size"), [("2GiB", 2 * GIB), (" 1.5 gb ", 1.5 * GIB), ("750M", 750 * MIB), (".5G", GIB / 2)]
)
def test_sizes_as_people_type_them(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize(
    "text", ["2", "GiB", "-1GiB", "0MiB", "1,5GiB", "2 gigs", "infGiB", "", pytest.param("9" * 305 + "G", id="huge")]
)
def test_sizes_that_would_be_a_guess(text):
    with pytest.raises(InputError, match="such as 2GiB"):
        parse_size(text)


def test_a_nodes_budget():
    assert [from_gibibytes(0), from_gibibytes(0.75)] == [None, 768 * MIB]
    for budget in (-1, math.nan, math.inf, 1e305):
        with pytest.raises(InputError, match="no vram_budget"):
            from_gibibytes(budget)


@pytest.mark.gpu("sm80")
@pytest.mark.parametrize("capped", [True, False], ids=["capped", "left to itself"])
@pytest.mark.parametrize(
    ("route", "seeded", "width", "size", "budget"),
    [
        ("sm80", seeded_wan21, 96, (5, 60, 104), 0.75),
        ("sm80", seeded_wan21, 96, (50, 30, 52), 0.35),
        ("sm80", seeded_wan21, 96, (1, 166, 166), 1),
        ("sm80", seeded_wan22, 128, (30, 22, 36), 0.6),
        pytest.param("sm90", seeded_wan22, 128, (3, 44, 80), 2, marks=pytest.mark.gpu("sm90")),
    ],
)
def test_on_the_gpu_the_allocator_stays_within_the_budget(monkeypatch, route, seeded, width, size, budget, capped):
    monkeypatch.setattr(job, "HOST_BYTES", 100 * MIB)
    weights, budget = seeded(width), int(budget * GIB)
    model = model_of(weights, GPU, torch.bfloat16)
    latent = latent_for(model, *size)
    expected = job_of(model, latent, route).collect(CPU)[0]
    decode = job_of(model_of(weights, GPU, torch.bfloat16), latent, route, budget)
    del model
    empty_the_gpu()
    before = torch.cuda.memory_reserved()
    with on_route(route), allocator_capped_at(before + budget if capped else None, GPU):
        frames = torch.cat(list(decode.stream(CPU)))
    peak = torch.cuda.max_memory_reserved() - before
    assert decode.plan.sections[-1].tiles > 1
    assert peak <= budget
    assert abs(decode.plan.peak_bytes - peak) <= 0.15 * peak
    assert torch.equal(frames, expected)
