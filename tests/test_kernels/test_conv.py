"""Every route's fused convolution against torch's conv3d in float64."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from comfyui_tacit.benchmarks.seeded.weights import seeded_weights
from comfyui_tacit.kernels.conv.divisor import divisor_of
from comfyui_tacit.kernels.conv.layer import MAX_FRAMES, ConvLayer, new_output
from comfyui_tacit.kernels.conv.method import ConvCall
from comfyui_tacit.kernels.conv.problem import PADDING_MODES
from comfyui_tacit.kernels.layout.frames import new_frame, with_padding
from comfyui_tacit.vae.families import wan21

from support.checks import assert_within_rounding, on_route, poisoned_allocations
from support.fused_conv import check, expected_frames, in_kernel_layout, layers, random_problem, strided_layers
from support.models import EVERY_LTX_BLOCK, NARROW_HUNYUAN_15
from support.routes import GPU, GPU_WAYS, ONE_GPU_WAY_EACH, WAYS, opened

WAN_LAYERS = sorted(set(wan21.describe().layers), key=repr)


@pytest.mark.parametrize("layer", WAN_LAYERS, ids=lambda layer: "-".join(map(str, dataclasses.astuple(layer))))
@pytest.mark.parametrize("way", WAYS, indirect=True)
def test_wan_layers_on_odd_frames(way, layer):
    size = (17, 35)
    if way.is_emulated:
        # The same tiles, with less to sum.
        layer, size = dataclasses.replace(layer, in_channels=16), (3, 5)
    check(
        opened(way, [layer]),
        layer,
        size,
        history=min(1, layer.time_taps - 1),
        frames=2,
        with_residual=not layer.float_output,
    )


@pytest.mark.parametrize("way", WAYS, indirect=True)
def test_random_strided_layers(way):
    examples, in_channels, out_channels, side, most_frames = (
        (8, 20, 30, 18, 3) if way.is_emulated else (40, 100, 400, 40, MAX_FRAMES)
    )
    modes = ["zeros"] if way.name == "sm90" else PADDING_MODES

    @settings(max_examples=examples)
    @given(strided_layers(in_channels, out_channels, modes), st.tuples(*[st.integers(1, side)] * 2), st.data())
    def run(layer, made, data):
        frames, history = data.draw(st.integers(1, most_frames)), data.draw(st.integers(0, layer.time_taps - 1))
        part = [range(*sorted(data.draw(st.sets(st.integers(0, side), min_size=2, max_size=2)))) for side in made]
        size, part = [side * layer.stride for side in made], data.draw(st.sampled_from([None, part]))
        check(opened(way, [layer]), layer, size, history, frames, *data.draw(st.tuples(*[st.booleans()] * 2)), part)

    run()


@pytest.mark.parametrize("way", WAYS, indirect=True)
def test_random_layers(way):
    # Emulation is slow, so it gets fewer and smaller cases.
    examples, in_channels, out_channels, height, width, most_frames = (
        (15, 40, 110, 19, 19, 2) if way.is_emulated else (80, 100, 400, 36, 50, MAX_FRAMES)
    )

    @settings(max_examples=examples)
    @given(layers(in_channels, out_channels), st.tuples(st.integers(1, height), st.integers(1, width)), st.data())
    def run(layer, size, data):
        frames, history = data.draw(st.integers(1, most_frames)), data.draw(st.integers(0, layer.time_taps - 1))
        with_residual = not layer.float_output and data.draw(st.booleans())
        edges = [sorted(data.draw(st.sets(st.integers(0, side), min_size=2, max_size=2))) for side in size]
        part = data.draw(st.sampled_from([None, [range(*pair) for pair in edges]]))
        check(opened(way, [layer]), layer, size, history, frames, with_residual, data.draw(st.booleans()), part)

    run()


@pytest.mark.parametrize("padding_mode", PADDING_MODES[1:])
@pytest.mark.parametrize("way", WAYS, indirect=True)
def test_zeros_come_before_a_clip_whatever_lies_beside_it(way, padding_mode):
    layer = ConvLayer(8, 24, 3, 3, padding_mode=padding_mode)
    check(opened(way, [layer]), layer, (3, 4), history=0, frames=3, with_residual=False)


@pytest.mark.parametrize(
    ("channels", "padding_mode"), [(96, "zeros"), (192, "zeros"), (384, "zeros"), (32, "replicate"), (128, "reflect")]
)
@pytest.mark.parametrize("way", GPU_WAYS, indirect=True)
def test_more_tiles_than_the_card_runs_at_once(way, channels, padding_mode):
    layer = ConvLayer(channels, channels, 3, 3, norm=True, padding_mode=padding_mode)
    history = 0 if padding_mode == "zeros" else 2
    check(opened(way, [layer]), layer, (131, 203), history, frames=4, with_residual=True, in_place=True)


@given(st.integers(1, 2**30), st.integers(0, 2**31 - 1))
def test_a_divisor_is_exact_on_both_sides_of_a_multiple(value, number):
    divisor, multiple = divisor_of(value), number - number % value
    for dividend in (number, multiple, max(0, multiple - 1)):
        assert ((dividend * divisor.multiplier >> 32) + dividend) % 2**32 >> divisor.shift == dividend // value


@pytest.mark.parametrize("family", [wan21.describe(8), EVERY_LTX_BLOCK, NARROW_HUNYUAN_15], ids=lambda d: d.family)
def test_a_layer_promises_a_zero_shift_exactly_where_it_has_one(family):
    weights = seeded_weights(family.weight_shapes)
    zeros = [(stage.layer, not stage.norm.affine.read(weights)[1].any()) for stage in family.stages if stage.norm]
    assert any(is_zero for _, is_zero in zeros)
    assert all(layer.zero_shift == is_zero for layer, is_zero in zeros)


@pytest.mark.parametrize(("channels", "repeats"), [(12, 4), (12, 2), (3, 2), (520, 2)])
@pytest.mark.parametrize("way", WAYS, indirect=True)
def test_the_shortcut_around_an_upsampling(way, channels, repeats):
    small = in_kernel_layout(torch.randn(4, 7, 4 * channels // repeats).to(way.device, way.dtype))
    with poisoned_allocations():
        large = new_frame((4, 8, channels), small)
    opened(way, []).enlarge(small[1:, 2:], large)
    expected = F.pixel_shuffle(small[1:3, 2:6].permute(2, 0, 1).repeat_interleave(repeats, dim=0), 2)
    assert torch.equal(with_padding(large), F.pad(expected.permute(1, 2, 0), (0, -channels % 8)))


@pytest.mark.large
@pytest.mark.parametrize("way", ONE_GPU_WAY_EACH, indirect=True)
@pytest.mark.parametrize(
    "layer",
    [
        ConvLayer(96, 96, 1, 3, keeps_raw=False, norm=True),
        ConvLayer(32, 384, 1, 3, keeps_raw=False, norm=True),
        ConvLayer(32, 96, 1, 3, upsample=True, keeps_raw=False, norm=True),
    ],
    ids=["fused norm", "separate norm", "upsampling"],
)
def test_a_frame_past_2_to_the_32_elements(way, layer):
    scale, width = 1 + layer.upsample, 2001
    rows_to_2_32 = 2**32 // (width * scale * scale * layer.out_channels)
    height = rows_to_2_32 + 20
    route = opened(way, [layer])
    weights, *_ = random_problem(route, layer, (1, 1), 0, 1, with_residual=False)
    frame = torch.randn(height, width, layer.in_channels, device=GPU, dtype=route.dtype)
    residual = torch.randn(layer.output_shape(height, width), device=GPU, dtype=route.dtype)
    with on_route(way.name), poisoned_allocations():
        output = new_output(layer, [frame])
        route.method(layer).pack(weights).convolve(ConvCall([], [frame], [residual], output))
    [normed] = output.normed

    assert normed.numel() > 2**32
    for centre in (4, rows_to_2_32 // 4, rows_to_2_32 // 2, rows_to_2_32, height - 4):
        rows, output_rows = slice(centre - 4, centre + 4), slice((centre - 4) * scale, (centre + 4) * scale)
        _, expected = expected_frames(layer, weights, [], [frame[rows]], [residual[output_rows]])
        inner = slice(1, None if centre == height - 4 else -1)
        assert_within_rounding(normed[output_rows][inner], expected[0, inner], route.dtype, roundings=2)
