"""Winograd's squares, which `auto` takes on Hopper: right sums, and the same bits in any plan."""

import dataclasses

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from comfyui_tacit.benchmarks.budget import allocator_capped_at
from comfyui_tacit.benchmarks.harness.measure import empty_the_gpu, error_against
from comfyui_tacit.benchmarks.seeded.weights import seeded_wan22
from comfyui_tacit.kernels.conv.arithmetic import DIRECT, Arithmetic
from comfyui_tacit.kernels.conv.kernel_route import KernelRoute, method_of
from comfyui_tacit.kernels.conv.layer import ConvLayer
from comfyui_tacit.kernels.conv.pipeline import Sm80Route
from comfyui_tacit.kernels.conv.problem import PADDING_MODES
from comfyui_tacit.kernels.conv.winograd_squares import WinogradSquares
from comfyui_tacit.kernels.routes import KERNEL_ROUTES
from comfyui_tacit.kernels.runtime.card import Card
from comfyui_tacit.vae.budget import GIB
from comfyui_tacit.vae.families import ltx, wan22
from comfyui_tacit.vae.families.ltx_config import Block, Config
from comfyui_tacit.vae.network import reach
from comfyui_tacit.vae.planner.program import fastest_program

from support.accuracy import assert_no_worse_than_stock
from support.checks import by_winograd, poisoned_allocations, tacit_warnings
from support.fused_conv import check
from support.models import CPU, LTX_BLOCKS, job_of, latent_for, latent_of, seeded_model
from support.plans import Layout, layouts, planned_as
from support.routes import BF16, CPU_WAYS, GPU, GPU_WAYS, opened

SQUARES = Arithmetic(fp16_operands=True, squares=True)
EMULATED_AND_ON_HOPPER = pytest.mark.parametrize("way", [CPU_WAYS[1], GPU_WAYS[0]], indirect=True)


@pytest.fixture(autouse=True)
def on_sm80_too(monkeypatch):
    """The emulator cannot run sm90. Only the product's kernel differs."""

    def method(route, layer, arithmetic=DIRECT):
        if arithmetic.squares:
            return method_of(WinogradSquares, route, layer, arithmetic)
        return KernelRoute.method(route, layer, arithmetic)

    monkeypatch.setattr(Sm80Route, "has_squares", True)
    monkeypatch.setattr(Sm80Route, "method", method)


def in_every_layer(family):
    return dataclasses.replace(family, narrowest_squares=0)


@EMULATED_AND_ON_HOPPER
def test_random_layers_on_any_grid(way):
    examples, channels, side, most_frames = (6, 40, 7, 2) if way.is_emulated else (40, 300, 40, 8)
    route = opened(way, [])

    @settings(max_examples=examples)
    @given(st.tuples(*[st.integers(1, side)] * 2), st.tuples(*[st.integers(-9, 9)] * 2), st.data())
    def run(size, square, data):
        widths = data.draw(st.tuples(*[st.integers(4, channels)] * 2))
        mode = data.draw(st.sampled_from(PADDING_MODES))
        layer = ConvLayer(*widths, data.draw(st.sampled_from([1, 3])), 3, norm=True, padding_mode=mode)
        lengths = data.draw(st.integers(0, layer.time_taps - 1)), data.draw(st.integers(1, most_frames))
        edges = [sorted(data.draw(st.sets(st.integers(0, side), min_size=2, max_size=2))) for side in size]
        part = data.draw(st.sampled_from([None, [range(*pair) for pair in edges]]))
        check(route, layer, size, *lengths, True, data.draw(st.booleans()), part, route, SQUARES, square=square)

    run()


def test_a_halo_grows_by_two_pixels_a_layer():
    route = KERNEL_ROUTES["sm90"](Card("H100", (9, 0), 132), GPU, BF16)
    family = ltx.describe(Config((Block("res_x", layers=5),), patch=1), width=256)
    ten_layers = fastest_program(family, route, lambda _: True).stages[1:-1]
    assert reach.held_pixels(ten_layers, range(102, 106), 200)[0] == range(102 - 19, 106 + 19)


@pytest.mark.parametrize("way", CPU_WAYS[1:2], indirect=True)
@pytest.mark.parametrize(("size", "grid"), [((16, 2), (3, 1)), ((1, 14), (1, 3))])
def test_tiles_and_windows_change_no_bit_and_a_plain_halo_would(way, size, grid, monkeypatch, caplog):
    blocks = (Block("res_x"),)
    vae = seeded_model(in_every_layer(ltx.describe(Config(blocks, padding_mode="reflect", patch=1), 8)), CPU, BF16)
    latent = latent_for(vae, 2, *size)

    def in_tiles():
        with planned_as(Layout((), (grid,), window=1)), poisoned_allocations():
            return vae.decode(latent, route=way.name)

    with by_winograd(way.name), poisoned_allocations():
        whole = vae.decode(latent, route=way.name)
    assert torch.equal(in_tiles(), whole)
    assert 0 < error_against(vae.decode(latent, route=way.name, algorithm="direct"), whole).worst_pixel < 0.02
    assert not tacit_warnings(caplog)
    monkeypatch.setattr(reach, "SQUARE", 1)
    assert not torch.equal(in_tiles(), whole)


@pytest.mark.gpu("sm90")
@pytest.mark.parametrize(
    "family",
    [
        ltx.describe(Config(LTX_BLOCKS, padding_mode="reflect", timestep=0.05, noise_share=0.025, patch=2), width=96),
        wan22.describe(96),
    ],
    ids=lambda family: family.family,
)
def test_the_same_bits_in_any_layout(family):
    vae = seeded_model(in_every_layer(family), GPU, BF16)

    @settings(max_examples=8)
    @given(st.tuples(st.integers(2, 5), st.integers(1, 60), st.integers(1, 60)), st.data())
    def run(size, data):
        latent = latent_for(vae, *size)
        with planned_as(data.draw(layouts(vae.description, size))), by_winograd("sm90"), poisoned_allocations():
            tiled = vae.decode(latent, output_device=GPU)
        assert torch.equal(tiled, vae.decode(latent, output_device=GPU))

    run()


@pytest.mark.parametrize("way", GPU_WAYS[:1], indirect=True)
def test_no_further_from_fp32_than_stock(way):
    with by_winograd(way.name):
        assert_no_worse_than_stock(seeded_wan22(), latent_of(3, 13, 18, channels=48), way)


@pytest.mark.gpu("sm90")
def test_a_still_has_the_bits_of_a_clips_first_frame():
    vae = seeded_model(wan22.describe(128), GPU, BF16)
    latent = latent_for(vae, 3, 9, 14)
    with by_winograd("sm90"), poisoned_allocations():
        still = vae.decode(latent[:, :, :1])
    assert torch.equal(still, vae.decode(latent)[:, :1])


@pytest.mark.gpu("sm90")
@pytest.mark.parametrize("budget", [0.4, 1.5])
def test_a_budget_is_never_exceeded_and_changes_no_bit(budget):
    vae = seeded_model(wan22.describe(128), GPU, BF16)
    latent = latent_for(vae, 4, 45, 79)
    decode = job_of(vae, latent, "sm90", int(budget * GIB))
    empty_the_gpu()
    before = torch.cuda.memory_reserved()
    with by_winograd("sm90"), allocator_capped_at(before + budget * GIB, GPU):
        frames = decode.collect(CPU)
    assert torch.cuda.max_memory_reserved() - before <= budget * GIB
    assert max(section.tiles for section in decode.plan.sections) > 1
    assert torch.equal(frames, vae.decode(latent))
