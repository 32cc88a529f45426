"""Whole clips with frames in pairs: each frame keeps its place in a pair, and few go without their partner."""

import collections
import dataclasses

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from comfyui_tacit.benchmarks.harness.measure import error_against, widen_to_fp32
from comfyui_tacit.benchmarks.seeded.host_vae import published_vae
from comfyui_tacit.comfyui.accelerated_vae import accelerated
from comfyui_tacit.kernels.conv.arithmetic import Arithmetic
from comfyui_tacit.kernels.conv.torch_route import TorchMethod
from comfyui_tacit.vae.families import hunyuan15, hunyuan15_encoder, ltx, ltx_encoder, wan21, wan22, wan_encoder
from comfyui_tacit.vae.families.ltx_config import Block, Config
from comfyui_tacit.vae.options import Options

from support.accuracy import assert_no_worse
from support.checks import assert_same_pixels, by_frame_pairs, poisoned_allocations
from support.encoders import NARROW_ENCODERS, pixels_for
from support.models import EVERY_LTX_BLOCK, LTX_BLOCKS, NARROW_HUNYUAN_15, latent_for, latent_of, seeded_model
from support.plans import Layout, clips_and_layouts, compute_nothing, layouts, planned_as, without_reuse
from support.routes import BF16, FP16, GPU

NARROW = {"Wan 2.1": wan21.describe(4), "LTX": EVERY_LTX_BLOCK, "HunyuanVideo 1.5": NARROW_HUNYUAN_15}
NARROW |= {f"{name} encoder": family for name, family in NARROW_ENCODERS.items()}
FAMILIES = pytest.mark.parametrize("family", NARROW.values(), ids=NARROW)

_LTX_ENCODER = (
    Block("res_x"),
    Block("compress_space_res", multiplier=2, residual=True),
    Block("compress_time_res", multiplier=2, residual=True),
    Block("res_x"),
)
WIDE = {
    "Wan 2.1": wan21.describe(),
    "Wan 2.2": wan22.describe(128),
    "LTX": ltx.describe(Config(LTX_BLOCKS, timestep=0.05, noise_share=0.025, patch=2), width=96),
    "HunyuanVideo 1.5": hunyuan15.describe((256, 128, 128, 128, 128)),
    "Wan 2.2 encoder": wan_encoder.describe_22(96),
    "LTX encoder": ltx_encoder.describe(Config(_LTX_ENCODER, padding_mode="zeros", causal=True, patch=2), width=128),
    "HunyuanVideo 1.5 encoder": hunyuan15_encoder.describe((128, 128, 128, 256, 256)),
}


@pytest.fixture
def calls(monkeypatch):
    """Torch's route claims to pair frames, and notes for each layer the frames that had a partner and the others."""
    counts, convolve = collections.Counter(), TorchMethod.convolve

    def arithmetic(method):
        layer = method.layer
        return Arithmetic(frame_pairs=(layer.time_taps, layer.space_taps, layer.is_strided) == (3, 3, False))

    def noted(method, weights, call):
        convolve(method, weights, call)
        if not method.arithmetic.frame_pairs:
            return
        paired = (len(call.frames) - call.ends_pair) // 2 * 2
        counts[id(weights), "paired"] += paired
        counts[id(weights), "alone"] += len(call.frames) - paired
        # A pair's two frames round differently. This makes the difference large.
        for outputs in call.output:
            for index, frame in enumerate(outputs):
                frame.mul_(1.05 if (index // method.layer.frame_split + call.ends_pair) % 2 else 1)

    monkeypatch.setattr(TorchMethod, "arithmetic", property(arithmetic))
    monkeypatch.setattr(TorchMethod, "convolve", noted)
    return counts


def result_of(model, given):
    with poisoned_allocations():
        return model.encode(given) if model.description.encodes else model.decode(given)


@st.composite
def cases(draw, model, most_frames, longest_side, with_repeats=False):
    if model.description.encodes:
        most_changes = 6 if with_repeats else None
        given, layout = draw(clips_and_layouts(model, most_frames, longest_side, most_changes, fewest_frames=2))
    else:
        size = draw(st.tuples(st.integers(2, most_frames), *[st.integers(1, longest_side)] * 2))
        given, layout = latent_for(model, *size), draw(layouts(model.description, size, most_tiles=2))
    elements = draw(st.sampled_from([1, 300, 1000, 3000, 100_000, 18_000_000]))
    return given, dataclasses.replace(layout, chunk_elements=elements, in_pairs=draw(st.integers(0, 3)) > 0)


@FAMILIES
def test_a_frame_keeps_its_place_in_a_pair_in_any_layout(family, calls):
    model = seeded_model(family)

    @settings(max_examples=4)
    @given(cases(model, 5, 2))
    def run(case):
        given, layout = case
        with planned_as(layout):
            tiled = result_of(model, given)
        assert_same_pixels(tiled, result_of(model, given), tolerance=5e-5)

    run()
    assert calls


@FAMILIES
def test_pairs_take_no_slot_beyond_the_plan(family, calls, monkeypatch):
    """conftest.py fails a test that does. Nothing is computed, so there is time for many."""
    compute_nothing(monkeypatch)
    model = seeded_model(family)

    @settings(max_examples=10)
    @given(cases(model, 11, 2, with_repeats=True))
    def run(case):
        given, layout = case
        with planned_as(layout):
            frames = result_of(model, given).shape[2 if family.encodes else 1]
        assert frames > 1

    run()


@FAMILIES
@pytest.mark.parametrize("chunk_elements", [1, 1000])
def test_only_a_clips_first_and_last_frames_go_alone(family, chunk_elements, calls):
    model = seeded_model(family)
    with planned_as(Layout((), ((1, 1),), chunk_elements, in_pairs=True)):
        result_of(model, (pixels_for if family.encodes else latent_for)(model, 7, 1, 1))
    assert max(count for (_, kind), count in calls.items() if kind == "alone") <= 2
    assert min(count for (_, kind), count in calls.items() if kind == "paired") >= 6


@pytest.mark.gpu("sm90")
@pytest.mark.parametrize(("name", "dtype"), [("LTX 2.0", BF16), ("HunyuanVideo 1.5", BF16), ("HunyuanVideo 1.5", FP16)])
@torch.inference_mode()
def test_the_published_widths_are_no_further_from_fp32_than_stock(comfyui, name, dtype):
    vae = published_vae(name, GPU, dtype)
    latent = latent_of(4, 6, 9, channels=vae.latent_channels)
    with by_frame_pairs(), poisoned_allocations():
        ours = accelerated(vae, Options()).decode(latent)
    stock = vae.decode(latent)
    with widen_to_fp32(vae):
        reference = vae.decode(latent)
    assert_no_worse(error_against(reference, stock), error_against(reference, ours))


@pytest.mark.gpu("sm90")
@pytest.mark.parametrize("family", WIDE.values(), ids=WIDE)
def test_the_kernel_gives_the_same_bits_in_any_layout(family):
    model = seeded_model(family, GPU, BF16)

    @settings(max_examples=8)
    @given(cases(model, 7, 5, with_repeats=True))
    def run(case):
        given, layout = case
        with planned_as(layout), by_frame_pairs():
            tiled = result_of(model, given)
        with without_reuse():
            assert torch.equal(tiled, result_of(model, given))

    run()
