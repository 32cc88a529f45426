"""Tiles, chunks and windows never change the picture."""

import copy
import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from comfyui_tacit.errors import DecodeError
from comfyui_tacit.vae.engine import engine
from comfyui_tacit.vae.engine.running_stage import RunningStage
from comfyui_tacit.vae.families import hunyuan15, ltx, ltx_config, wan21, wan22
from comfyui_tacit.vae.network import reach
from comfyui_tacit.vae.network.steps import LATENT
from comfyui_tacit.vae.planner.plan import Planner
from comfyui_tacit.vae.planner.program import program_of

from support.checks import assert_same_pixels, on_route, poisoned_allocations
from support.models import (
    CPU,
    EVERY_LTX_BLOCK,
    LTX_BLOCKS,
    NARROW_HUNYUAN_15,
    job_of,
    latent_for,
    model_of,
    seeded_model,
)
from support.plans import Layout, cuts_of, layouts, planned_as
from support.routes import CPU_WAYS, GPU, GPU_WAYS

ENDLESS = [10**6] * 100
_NARROW = {
    "Wan 2.1": wan21.describe(4),
    "Wan 2.2": wan22.describe(4),
    "LTX": EVERY_LTX_BLOCK,
    "HunyuanVideo 1.5": NARROW_HUNYUAN_15,
}
FAMILIES = pytest.mark.parametrize("family", _NARROW.values(), ids=_NARROW)
WAN = pytest.mark.parametrize("family", [_NARROW["Wan 2.1"], _NARROW["Wan 2.2"]], ids=["Wan 2.1", "Wan 2.2"])


def sizes(frames, side):
    return st.tuples(st.integers(1, frames), st.integers(1, side), st.integers(1, side))


def decoded(model, latent, streaming=False, **options):
    with poisoned_allocations():
        if streaming:
            return torch.cat(list(job_of(model, latent, **options).stream(CPU))).unflatten(0, (len(latent), -1))
        return job_of(model, latent, **options).collect(CPU)


@FAMILIES
def test_any_layout_gives_the_untiled_pixels(family):
    model = seeded_model(family)

    @settings(max_examples=25)
    @given(sizes(4, 9), st.booleans(), st.data())
    def run(size, streaming, data):
        latent = latent_for(model, *size)
        with planned_as(data.draw(layouts(model.description, size, most_tiles=2))):
            tiled = decoded(model, latent, streaming)
        assert_same_pixels(tiled, decoded(model, latent), tolerance=1e-5)

    run()


@WAN
def test_any_budget_gives_the_untiled_pixels(family):
    model, tile_counts = seeded_model(family), set()

    @settings(max_examples=6)
    @given(st.tuples(st.integers(1, 3), st.integers(4, 20), st.integers(4, 20)), st.floats(0.1, 1), st.booleans())
    def run(size, share, streaming):
        latent = latent_for(model, *size)
        roomy = job_of(model, latent)
        budget = int(roomy.least_bytes + share * (roomy.wanted_bytes - roomy.least_bytes))
        tile_counts.add(Planner(program_of(model.description, roomy.route), size).plan(budget).sections[-1].tiles)
        assert_same_pixels(decoded(model, latent, streaming, budget=budget), roomy.collect(CPU), tolerance=1e-5)

    run()
    assert max(tile_counts) > 1


@pytest.mark.parametrize(
    "family",
    [*_NARROW.values(), ltx.describe(ltx_config.Config(LTX_BLOCKS, causal=True, patch=1), 4)],
    ids=[*_NARROW, "causal LTX"],
)
def test_windows_that_start_beyond_the_reach_of_the_first_frame(family):
    model = seeded_model(family)
    latent = latent_for(model, 46, 1, 2, batch=2)
    after_attention = family.stages[cuts_of(family)[0] :]
    assert reach.needed_frames(after_attention, range(170, 181), ENDLESS)[0].start > 0
    with planned_as(Layout((cuts_of(model.description)[-1],), ((1, 1), (1, 2)), window=85)):
        windowed = decoded(model, latent, streaming=True)
    assert_same_pixels(windowed, decoded(model, latent), tolerance=1e-5)


@pytest.mark.parametrize("family", [wan21, wan22])
def test_the_halo_in_latent_pixels_and_frames(family):
    description = family.describe()
    after_attention, after_lowest_level, *_ = (description.stages[cut:] for cut in cuts_of(description))
    assert reach.held_pixels(after_attention, range(400, 480), 800)[0] == range(50 - 15, 60 + 15)
    assert reach.held_pixels(after_lowest_level, range(400, 480), 800)[0] == range(50 - 7, 60 + 7)
    assert reach.needed_frames(after_lowest_level, range(397, 401), ENDLESS)[0] == range(100 - 16, 101)


def spoilt_by_nan(model, latent, layout, monkeypatch, point):
    """The pixels that turn NaN if one value does between the sections. That shows reach, however faint."""
    fetch = engine.HostFrames.fetch

    def fetch_spoilt(host_frames, frame, values, held):
        if LATENT not in values:
            for clip in host_frames._clips.values():
                if point[0] in host_frames._frames:
                    clip[(point[0] - host_frames._frames.start, *point[1:])] = torch.nan
        fetch(host_frames, frame, values, held)

    with monkeypatch.context() as patch, planned_as(layout):
        patch.setattr(engine.HostFrames, "fetch", fetch_spoilt)
        patch.setattr("comfyui_tacit.vae.job.math.isfinite", lambda _: True)
        return job_of(model, latent).collect(CPU).isnan()


def with_reach_cut_short(stage, **reaches):
    """Makes a function of reach.py believe that `stage` reads less."""
    short = copy.copy(stage)
    vars(short).update(reaches)
    return lambda function: lambda stages, *args: function([short if s is stage else s for s in stages], *args)


@WAN
@pytest.mark.parametrize(
    ("size", "grid", "window", "point"),
    [
        ((1, 1, 36), (1, 2), None, (0, 0, 18 - 15)),
        ((1, 1, 36), (1, 2), None, (0, 0, 17 + 15)),
        ((1, 36, 1), (2, 1), None, (0, 18 - 15, 0)),
        ((1, 36, 1), (2, 1), None, (0, 17 + 15, 0)),
        ((36, 1, 1), (1, 1), 137, (35 - 32, 0, 0)),
    ],
    ids=["left", "right", "above", "below", "earlier"],
)
def test_the_outermost_value_of_a_halo_arrives_and_a_halo_one_short_would_show(
    family, monkeypatch, size, grid, window, point
):
    model = seeded_model(family)
    latent, cut = latent_for(model, *size), cuts_of(model.description)[0]

    def spoilt(grid, window):
        return spoilt_by_nan(model, latent, Layout((cut,), ((1, 1), grid), window=window), monkeypatch, point)

    expected = spoilt((1, 1), None)
    assert expected.any()
    assert torch.equal(spoilt(grid, window), expected)

    claiming_less = with_reach_cut_short(family.stages[cut], reach_in_space=0, reach_in_time=1)
    for name in ("held_pixels", "needed_frames"):
        monkeypatch.setattr(engine, name, claiming_less(getattr(reach, name)))
    assert not torch.equal(spoilt(grid, window), expected)


@pytest.mark.parametrize(
    ("size", "grid", "window", "reach_name"),
    [
        ((1, 1, 12), (1, 2), None, "reach_in_space"),
        ((1, 12, 1), (2, 1), None, "reach_in_space"),
        ((12, 1, 1), (1, 1), 23, "reach_in_time"),
        ((12, 1, 1), (1, 1), 23, "look_ahead"),
    ],
    ids=["across", "down", "earlier", "later"],
)
def test_every_value_within_reach_arrives_past_a_split_and_a_look_ahead(monkeypatch, size, grid, window, reach_name):
    model = seeded_model(EVERY_LTX_BLOCK)
    latent, cut = latent_for(model, *size), cuts_of(EVERY_LTX_BLOCK)[0]
    points = list(itertools.product(*map(range, size)))

    def spoilt(grid, window):
        layout = Layout((cut,), ((1, 1), grid), window=window)
        return torch.stack([spoilt_by_nan(model, latent, layout, monkeypatch, point) for point in points])

    expected = spoilt((1, 1), None)
    assert expected.any()
    assert not expected[0].all()
    assert torch.equal(spoilt(grid, window), expected)

    stage = EVERY_LTX_BLOCK.stages[cut]
    claiming_less = with_reach_cut_short(stage, **{reach_name: 0})
    for name in ("held_pixels", "needed_frames"):
        monkeypatch.setattr(engine, name, claiming_less(getattr(reach, name)))
    assert not torch.equal(spoilt(grid, window), expected)


@FAMILIES
@pytest.mark.parametrize("way", CPU_WAYS[1:2], indirect=True)
def test_emulated_kernels_give_the_same_bits_in_tiles(family, way):
    model = seeded_model(family, dtype=way.dtype)
    latent = latent_for(model, 2, 1, 3)
    with on_route(way.name), planned_as(Layout((cuts_of(model.description)[-1],), ((1, 1), (1, 2)), window=3)):
        tiled = decoded(model, latent, route=way.name)
    assert torch.equal(tiled, decoded(model, latent, route=way.name))


@pytest.mark.parametrize("way", GPU_WAYS, indirect=True)
@pytest.mark.parametrize(
    ("family", "side"),
    [
        (wan21.describe(), 40),
        (wan21.describe(12), 40),
        (wan22.describe(64), 40),
        (EVERY_LTX_BLOCK, 40),
        (ltx.describe(ltx_config.VERSION_0_9_5, 32), 16),
        (hunyuan15.describe((256, 256, 128, 64, 32)), 20),
    ],
    ids=lambda value: getattr(value, "family", value),
)
def test_the_kernels_give_the_same_bits_in_any_layout(family, side, way):
    model = seeded_model(family, GPU, way.dtype)

    @settings(max_examples=10)
    @given(sizes(7, side), st.booleans(), st.data())
    def run(size, streaming, data):
        latent = latent_for(model, *size)
        with on_route(way.name), planned_as(data.draw(layouts(model.description, size))):
            tiled = decoded(model, latent, streaming, route=way.name)
        assert tiled.std() > 0.02
        assert torch.equal(tiled, decoded(model, latent, route=way.name))

    run()


def test_a_repeat_too_many_is_an_error_and_not_shifted_pixels(monkeypatch):
    admitted = RunningStage.admitted

    def with_a_surplus(stage, frames):
        longer = admitted(stage, frames)
        return longer + longer[-1:] if len(longer) > len(frames) else longer

    monkeypatch.setattr(RunningStage, "admitted", with_a_surplus)
    model = seeded_model(EVERY_LTX_BLOCK)
    with pytest.raises(DecodeError, match="lost count of its frames"):
        decoded(model, latent_for(model, 4, 1, 2))


@FAMILIES
@pytest.mark.parametrize("streaming", [False, True])
def test_a_frame_too_few_is_an_error_and_not_a_shorter_or_unwritten_clip(monkeypatch, family, streaming):
    def without_the_first_latent_frame(*arguments):
        latent_frames, *others = reach.needed_frames(*arguments)
        return [latent_frames[1:], *others]

    monkeypatch.setattr(engine, "needed_frames", without_the_first_latent_frame)
    model = seeded_model(family)
    with pytest.raises(DecodeError, match="lost count of its frames"):
        decoded(model, latent_for(model, 4, 1, 2), streaming)


def test_a_stream_that_starts_in_inference_mode_goes_on_outside_it(weights):
    model = model_of(weights)
    latent = latent_for(model, 3, 1, 2)
    with planned_as(Layout((), ((1, 2),), chunk_elements=1)):
        chunks = job_of(model, latent).stream(CPU)
        with torch.inference_mode():
            first = next(chunks)
        frames = torch.cat([first, *chunks])
    assert_same_pixels(frames, decoded(model, latent)[0], tolerance=1e-5)


def test_progress_rises_steadily_through_tiles_and_cancel_works_in_the_first_section(weights):
    model, seen = model_of(weights), []
    latent = latent_for(model, 4, 4, 4, batch=2)
    with planned_as(Layout((cuts_of(model.description)[1],), ((1, 1), (2, 2)), chunk_elements=1)):
        job_of(model, latent).collect(CPU, progress=lambda done, total: seen.append(done))
    assert seen[:4] == [0] * 4
    assert seen == sorted(seen)
    assert set(seen) == set(range(27))
