"""Tiles, chunks, windows and the reuse of steady frames never change a latent, and an encode's budget holds."""

import dataclasses

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from comfyui_tacit.kernels.conv.torch_route import TorchMethod
from comfyui_tacit.vae.engine import engine
from comfyui_tacit.vae.engine.pool import Pool
from comfyui_tacit.vae.families import wan_encoder
from comfyui_tacit.vae.network import reach

from support.checks import assert_same_pixels, on_route
from support.encoders import NARROW_ENCODERS, encode_job_of, encoded, pixels_for, pixels_of
from support.models import CPU, seeded_model
from support.plans import Layout, clips_and_layouts, compute_nothing, cuts_of, planned_as, without_reuse, working_memory
from support.routes import CPU_WAYS, GPU_WAYS

FAMILIES = pytest.mark.parametrize("family", NARROW_ENCODERS.values(), ids=NARROW_ENCODERS)


@FAMILIES
def test_any_layout_gives_the_untiled_latent_with_or_without_reuse(family):
    model = seeded_model(family)

    @settings(max_examples=8)
    @given(clips_and_layouts(model, 6, 5))
    def run(case):
        pixels, layout = case
        with planned_as(layout):
            tiled = encoded(model, pixels)
        with without_reuse():
            assert_same_pixels(tiled, encoded(model, pixels), tolerance=2e-5)

    run()


@FAMILIES
def test_no_pattern_of_repeats_takes_a_slot_beyond_the_plan(family, monkeypatch):
    """conftest.py fails a test that does. Nothing is computed, so there is time for many."""
    compute_nothing(monkeypatch)
    model = seeded_model(family)

    @settings(max_examples=12)
    @given(clips_and_layouts(model, 14, 2, most_changes=8), st.sampled_from([1, 300, 1000, 3000]))
    def run(case, chunk_elements):
        pixels, layout = case
        with planned_as(dataclasses.replace(layout, chunk_elements=chunk_elements)):
            assert model.encode(pixels).shape[2] == 1 + (pixels.shape[1] - 1) // family.frame_scale

    run()


@FAMILIES
@pytest.mark.parametrize("way", GPU_WAYS, indirect=True)
def test_the_kernels_give_the_same_bits_in_any_layout_with_or_without_reuse(way, family):
    model = seeded_model(family, way.device, way.dtype)

    @settings(max_examples=5)
    @given(clips_and_layouts(model, 14, 22))
    def run(case):
        pixels, layout = case
        with without_reuse():
            whole = encoded(model, pixels, route=way.name)
        with planned_as(layout), on_route(way.name):
            assert torch.equal(encoded(model, pixels, route=way.name), whole)
        assert torch.equal(encoded(model, pixels.to(way.device), route=way.name), whole)

    run()


@pytest.mark.parametrize("way", CPU_WAYS[1:2], indirect=True)
def test_so_do_the_emulated_kernels(way):
    family = NARROW_ENCODERS["LTX"]
    model = seeded_model(family, dtype=way.dtype)
    pixels = pixels_for(model, 3, 3, 1, repeats=range(2, 9))
    with without_reuse(), on_route(way.name):
        whole = encoded(model, pixels, route=way.name)
    with planned_as(Layout(tuple(cuts_of(family)[:1]), ((3, 1), (2, 1)))):
        assert torch.equal(encoded(model, pixels, route=way.name), whole)
    assert_same_pixels(whole, seeded_model(family).encode(pixels), tolerance=0.03)


@pytest.mark.parametrize("family", list(NARROW_ENCODERS.values())[:3], ids=list(NARROW_ENCODERS)[:3])
@pytest.mark.parametrize("along", ["rows", "columns", "time"])
def test_parts_that_lie_beyond_the_reach_of_the_clips_edges(family, along):
    model, cut = seeded_model(family), cuts_of(family)[2]
    size, grid = {"rows": ((2, 33, 1), (3, 1)), "columns": ((2, 1, 33), (1, 3)), "time": ((34, 1, 1), (1, 1))}[along]
    stages, pixels = family.stages, pixels_for(model, *size)
    if along == "time":
        assert reach.needed_frames(stages, range(31, 34), [10**6] * len(stages))[0].start > 0
    with planned_as(Layout((cut,), (grid, grid), window=31)):
        tiled = encoded(model, pixels)
    assert_same_pixels(tiled, encoded(model, pixels), tolerance=2e-5)


@pytest.mark.parametrize(
    ("repeats", "saved"), [(range(2, 81), 0.75), (range(2, 80), 0.74), (range(1, 70), 0.6), (range(20, 60), 0.25)]
)
@pytest.mark.parametrize("tiled", [False, True])
def test_steady_frames_save_wan_21_its_work_wherever_they_lie(repeats, saved, tiled, monkeypatch):
    def work_of(pixels):
        def counted(method, weights, call):
            made = call.output.raw or call.output.normed
            work.append(len(made) * made[0][..., 0].numel() * at_full_width[method.layer].weight_count)
            convolve(method, weights, call)

        work, convolve = [], TorchMethod.convolve
        layout = (
            Layout(tuple(cuts_of(family)[:3]), ((1, 2), (2, 1), (1, 1), (1, 1))) if tiled else Layout((), ((1, 1),))
        )
        with monkeypatch.context() as patch, planned_as(layout):
            patch.setattr(TorchMethod, "convolve", counted)
            return encoded(model, pixels), sum(work)

    family = NARROW_ENCODERS["Wan 2.1"]
    at_full_width = dict(zip(family.layers, wan_encoder.describe_21().layers, strict=True))
    model, pixels = seeded_model(family), pixels_of(81, 8, 8, repeats=repeats)
    latent, work = work_of(pixels)
    with without_reuse():
        expected, all_work = work_of(pixels)
    assert torch.equal(latent, expected)
    assert work <= (1.01 - saved) * all_work


def test_a_frame_that_differs_in_one_value_is_no_repeat():
    model, pixels = seeded_model(NARROW_ENCODERS["LTX"]), pixels_of(41, 8, 8, repeats=range(1, 41))
    steady = model.encode(pixels)
    pixels[0, 40, 0, 0, 0] += 0.1
    changed = model.encode(pixels)
    assert torch.equal(changed[:, :, :-1], steady[:, :, :-1])
    assert not torch.equal(changed, steady)


@FAMILIES
@pytest.mark.parametrize("share", [0, 0.4, 1])
def test_the_measured_peak_is_within_the_budget(family, share):
    model = seeded_model(family)
    pixels = pixels_for(model, 4, 3, 3, repeats=range(3, 10))
    roomy = encode_job_of(model, pixels)
    budget = roomy.least_bytes + (0.1 + 0.9 * share) * (roomy.wanted_bytes - roomy.least_bytes)
    tight = encode_job_of(model, pixels, budget=budget)
    with working_memory() as allocations:
        latent = tight.latent(CPU)
    # On a CPU the biases that are read for packing lie beside the rest.
    assert allocations.peak - latent.nbytes - 1024 <= tight.plan.peak_bytes <= budget
    assert_same_pixels(latent, roomy.latent(CPU), tolerance=2e-5)


@pytest.mark.parametrize("family", list(NARROW_ENCODERS.values())[:3], ids=list(NARROW_ENCODERS)[:3])
def test_memory_does_not_grow_with_the_clip(family):
    model = seeded_model(family)
    short, long = (encode_job_of(model, torch.empty(1, 1, 64, 96, 3).expand(1, n, -1, -1, -1)) for n in (81, 813))
    assert (short.wanted_bytes, short.least_bytes) == (long.wanted_bytes, long.least_bytes)


@settings(max_examples=50)
@given(st.sampled_from([range(6), range(18), range(31)]), st.integers(1, 200), st.data())
def test_tiles_cover_a_side_once(part, side, data):
    stages, count = wan_encoder.describe_21().stages[: part.stop], data.draw(st.integers(1, min(side, 16)))
    parts = reach.tile_parts(stages, side, count)
    assert (len(parts), all(parts)) == (count, True)
    assert [pixel for own in parts for pixel in own] == list(range(side))


def test_outer_tiles_take_more_and_hold_as_much_as_inner_ones():
    stages = wan_encoder.describe_21().stages[:18]

    def held(parts):
        return [len(reach.held_pixels(stages, own, 160)[0]) for own in parts]

    balanced, even = held(reach.tile_parts(stages, 160, 3)), held(reach.even_parts(160, 3))
    assert max(balanced) < max(even)
    assert max(balanced) - min(balanced) <= 8


def test_the_items_of_a_batch_share_one_pool(monkeypatch):
    model, pools = seeded_model(wan_encoder.describe_21(4)), []
    pixels = torch.cat([pixels_of(5, 16, 16), 1 - pixels_of(5, 16, 16)])
    apart = torch.cat([model.encode(clip[None]) for clip in pixels])
    monkeypatch.setattr(engine, "Pool", lambda *args: pools.append(args) or Pool(*args))
    assert torch.equal(model.encode(pixels), apart)
    assert len(pools) == 1
