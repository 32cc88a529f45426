"""Upsampling by box sums against float64. Only Hopper takes it; emulated, the zero taps are multiplied too."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from comfyui_tacit import RouteError
from comfyui_tacit.benchmarks.harness.measure import error_against
from comfyui_tacit.kernels.conv import box_upsampling
from comfyui_tacit.kernels.conv.arithmetic import DIRECT, Arithmetic
from comfyui_tacit.kernels.conv.box_upsampling import BoxUpsampling
from comfyui_tacit.kernels.conv.kernel_route import KernelMethod, KernelRoute, method_of
from comfyui_tacit.kernels.conv.layer import ConvLayer, new_output
from comfyui_tacit.kernels.conv.method import ConvCall
from comfyui_tacit.kernels.runtime.launch import launch_counts
from comfyui_tacit.kernels.self_test import check_known_answer
from comfyui_tacit.vae.families import wan22

from support.checks import assert_within_rounding, on_route, poisoned_allocations
from support.fused_conv import expected_frames, in_kernel_layout, random_problem
from support.models import latent_for, seeded_model
from support.plans import Layout, cuts_of, planned_as
from support.routes import CPU_WAYS, GPU_WAYS, opened

BOX_SUMS = Arithmetic(box_sums=True)
ON_HOPPER = pytest.mark.parametrize("way", GPU_WAYS[:2], indirect=True)
EVERYWHERE = pytest.mark.parametrize("way", [CPU_WAYS[1], *GPU_WAYS[:2]], indirect=True)


def upsampled(route, layer, weights, frames, shortcuts, part):
    rows, columns = part
    before = launch_counts["box_sums"]
    with on_route(route.name), poisoned_allocations():
        output = new_output(layer, [frame[: len(rows), : len(columns)] for frame in frames])
        packed = method_of(BoxUpsampling, route, layer, BOX_SUMS).pack(weights)
        workspace = frames[0].new_empty(packed.method.workspace_bytes(len(rows), len(columns)) // 2).view(torch.uint8)
        packed.convolve(ConvCall([], frames, shortcuts, output, (rows.start, columns.start), workspace))
    assert launch_counts["box_sums"] >= before + len(frames)
    return output


def check(route, layer, size, frames, shortcut_ratio, part):
    weights, _, inputs, _ = random_problem(route, layer, size, 0, frames, with_residual=False)
    noise = torch.randn(frames, *size, layer.out_channels * shortcut_ratio, generator=torch.Generator().manual_seed(1))
    shortcuts = [in_kernel_layout(frame.to(route.device, route.dtype)) for frame in noise if shortcut_ratio]
    spread = [frame.permute(2, 0, 1).repeat_interleave(4 // shortcut_ratio, dim=0) for frame in shortcuts]
    residuals = [F.pixel_shuffle(frame, 2).permute(1, 2, 0) for frame in spread]
    crop = (slice(None), *(slice(2 * span.start, 2 * span.stop) for span in part))
    raw, normed = (own[crop] for own in expected_frames(layer, weights, [], inputs, residuals))

    output = upsampled(route, layer, weights, inputs, shortcuts, part)
    if layer.keeps_raw:
        assert_within_rounding(torch.stack(output.raw), raw, route.dtype)
    stored = torch.stack(output.normed).view(torch.float16 if layer.fp16_normed else route.dtype)
    assert_within_rounding(stored, normed, route.dtype, roundings=2)


@EVERYWHERE
def test_random_layers_in_one_band_and_in_several(way, monkeypatch):
    examples, in_channels, widths, side = (
        (8, 20, [3, 20, 270], 6) if way.is_emulated else (40, 100, [200, 316, 384], 50)
    )

    @settings(max_examples=examples)
    @given(st.integers(1, in_channels), st.sampled_from(widths), st.tuples(*[st.integers(1, side)] * 2), st.data())
    def run(in_channels, channels, size, data):
        flags = {name: data.draw(st.booleans()) for name in ("keeps_raw", "silu", "fp16_normed")}
        layer = ConvLayer(in_channels, channels, 1, 3, upsample=True, norm=True, **flags)
        edges = [sorted(data.draw(st.sets(st.integers(0, side), min_size=2, max_size=2))) for side in size]
        part = data.draw(st.sampled_from([list(map(range, size)), list(itertools.starmap(range, edges))]))
        monkeypatch.setattr(box_upsampling, "_BAND_BYTES", data.draw(st.sampled_from([2**28, 2**19, 1])))
        check(opened(way, []), layer, size, data.draw(st.integers(1, 2)), data.draw(st.integers(0, 2)), part)

    run()


@ON_HOPPER
@pytest.mark.parametrize("channels", [288, 512, 1152])
def test_several_tiles_to_a_block(way, channels):
    layer, size = ConvLayer(channels, channels, 1, 3, upsample=True, norm=True), (67, 101)
    check(opened(way, []), layer, size, 2, 2, list(map(range, size)))


@EVERYWHERE
def test_a_flat_frame_stays_exactly_flat_and_any_part_has_the_same_bits(way, monkeypatch):
    route, layer = opened(way, []), ConvLayer(16, 200, 1, 3, upsample=True, norm=True)
    weights, _, [frame], _ = random_problem(route, layer, (5, 6), 0, 1, with_residual=False)
    flat = upsampled(route, layer, weights, [frame[:1, :1].repeat(4, 4, 1)], [], (range(1, 3), range(1, 3)))
    whole = upsampled(route, layer, weights, [frame], [], (range(5), range(6)))
    monkeypatch.setattr(box_upsampling, "_BAND_BYTES", 1)
    part = upsampled(route, layer, weights, [frame], [], (range(1, 5), range(3, 5)))
    for [of_flat], [of_whole], [of_part] in zip(flat, whole, part, strict=True):
        assert of_flat.float().std() > 0.1
        assert torch.equal(of_flat, of_flat[:1, :1].expand_as(of_flat))
        assert torch.equal(of_part, of_whole[2:, 6:10])


@pytest.mark.parametrize("way", [CPU_WAYS[1]], indirect=True)
def test_a_decode_agrees_with_fp32_and_has_the_same_bits_in_tiles(way, monkeypatch):
    def method(route, layer, arithmetic=DIRECT):
        return method_of(BoxUpsampling if arithmetic.box_sums else KernelMethod, route, layer, arithmetic)

    monkeypatch.setattr(KernelRoute, "fastest_upsampling", lambda *_: BOX_SUMS)
    monkeypatch.setattr(KernelRoute, "method", method)
    family, before = wan22.describe(3), launch_counts["box_sums"]
    vae = seeded_model(family, way.device, way.dtype)
    latent = latent_for(vae, 1, 2, 2)
    with poisoned_allocations():
        whole = vae.decode(latent, route=way.name)
        assert launch_counts["box_sums"] == before + 3
        with planned_as(Layout((cuts_of(family)[-1],), ((1, 1), (2, 2)))):
            assert torch.equal(vae.decode(latent, route=way.name), whole)
    assert error_against(seeded_model(family).decode(latent), whole).whole < 0.02


@ON_HOPPER
def test_the_self_test_passes_and_catches_swapped_phases(way, monkeypatch):
    route, by_parity = opened(way, []), box_upsampling._by_parity
    check_known_answer(route, BOX_SUMS)
    monkeypatch.setattr(box_upsampling, "_by_parity", lambda *args: by_parity(*args)[::-1])
    with pytest.raises(RouteError, match="self-test got"):
        check_known_answer(route, BOX_SUMS)
