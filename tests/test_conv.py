"""Every route's fused convolution against torch's conv3d in float64."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from comfyui_tacit.kernels.conv import MAX_FRAMES, TINY, ConvLayer, ConvOutput, ConvWeights, new_output
from comfyui_tacit.kernels.frames import new_frame, zero_padding
from comfyui_tacit.kernels.problem import PADDING_MODES
from comfyui_tacit.vae import wan21

from support.checks import assert_within_rounding, on_route, poisoned_allocations
from support.routes import GPU, GPU_WAYS, ONE_GPU_WAY_EACH, WAYS, opened

WAN_LAYERS = sorted(set(wan21.describe().layers), key=repr)


def expected_frames(layer, weights, history, frames, residuals):
    clip = torch.stack(history + frames).double().permute(3, 0, 1, 2)
    if layer.upsample:
        clip = clip.repeat_interleave(2, dim=2).repeat_interleave(2, dim=3)
    for axis in (2, 3):
        # torch refuses to reflect a single pixel.
        mode = {"zeros": "constant", "reflect": "reflect" if clip.shape[axis] > 1 else "replicate"}
        sides = [layer.space_taps // 2 * (axis == padded) for padded in (3, 3, 2, 2)]
        clip = F.pad(clip, sides, mode.get(layer.padding_mode, layer.padding_mode))
    clip = F.pad(clip, (0,) * 4 + (layer.time_taps - 1 - len(history), 0))
    raw = F.conv3d(clip[None], weights.weight.double(), weights.bias.double())[0]
    raw = raw.unflatten(0, (layer.frame_split, layer.pixel_split, layer.pixel_split, -1))
    raw = raw.permute(4, 0, 5, 1, 6, 2, 3).flatten(4, 5).flatten(2, 3).flatten(0, 1)
    if residuals:
        raw = raw + torch.stack(residuals)
    normed = raw / (raw.square().sum(-1, keepdim=True) + layer.epsilon).sqrt() * weights.affine[0] + weights.affine[1]
    return raw, F.silu(normed) if layer.silu else normed


def in_kernel_layout(frame):
    copy = new_frame(frame.shape, frame).copy_(frame)
    zero_padding(copy)
    return copy


def random_problem(route, layer, size, history, frames, with_residual):
    generator = torch.Generator(route.device).manual_seed(0)

    def noise(*shape, scale=1.0):
        return (torch.randn(shape, generator=generator, device=route.device) * scale).to(route.dtype)

    filters, kernel = layer.filters, (layer.time_taps, layer.space_taps, layer.space_taps)
    fan_in = layer.in_channels * layer.time_taps * layer.space_taps**2
    gain = 1 + noise(layer.out_channels, scale=0.2).float()
    weights = ConvWeights(
        noise(filters, layer.in_channels, *kernel, scale=fan_in**-0.5).float(),
        noise(filters).float(),
        torch.stack([gain * layer.out_channels**0.5, noise(layer.out_channels, scale=0.2).float()]),
    )
    inputs = [in_kernel_layout(noise(*size, layer.in_channels)) for _ in range(history + frames)]
    count = frames * layer.frame_split if with_residual else 0
    residuals = [noise(*layer.output_shape(*size)) for _ in range(count)]
    return weights, inputs[:history], inputs[history:], residuals


def check(route, layer, size, history, frames, with_residual, in_place=False, part=None):
    """`part` is the rows and columns of the input for which there is output."""
    weights, earlier, inputs, residuals = random_problem(route, layer, size, history, frames, with_residual)
    raw, normed = expected_frames(layer, weights, earlier, inputs, residuals)
    rows, columns = part or map(range, size)
    crop = (..., *(slice(span.start * layer.scale, span.stop * layer.scale) for span in (rows, columns)), slice(None))
    raw, normed = raw[crop], normed[crop]
    packed = route.pack(layer, weights)
    assert all(part.nbytes <= size for part, size in zip(packed, route.packed_bytes(layer), strict=True))
    with on_route(route.name), poisoned_allocations():
        residuals = [in_kernel_layout(frame[crop]) for frame in residuals]
        output = new_output(layer, [frame[: len(rows), : len(columns)] for frame in inputs])
        if in_place and residuals:
            output = ConvOutput(residuals, output.normed) if layer.keeps_raw else ConvOutput([], residuals)
        route.convolve(layer, packed, earlier, inputs, residuals, output, (rows.start, columns.start))

    assert (len(output.raw), len(output.normed)) == (len(raw) * layer.keeps_raw, len(raw) * layer.norm)
    if layer.keeps_raw:
        assert_within_rounding(
            torch.stack(output.raw), raw, *((torch.float32, 2) if layer.float_output else (route.dtype, 1))
        )
    if layer.norm:
        assert_within_rounding(torch.stack(output.normed), normed, route.dtype, roundings=2)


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


@st.composite
def layers(draw, most_in, most_out):
    in_channels, time_taps = draw(st.integers(1, most_in)), draw(st.integers(1, 3))
    kind = draw(st.sampled_from(["plain", "plain", "upsample", "split", "split", "head"]))
    padding_mode = "zeros" if kind == "upsample" else draw(st.sampled_from(PADDING_MODES))
    if kind == "head":
        out_channels = draw(st.integers(1, 12) | st.just(48))
        return ConvLayer(in_channels, out_channels, time_taps, 3, float_output=True, padding_mode=padding_mode)
    keeps_raw, norm = draw(st.sampled_from([(True, False), (True, True), (False, True)]))
    frame_split, pixel_split = draw(st.sampled_from([(2, 1), (1, 2), (2, 2)])) if kind == "split" else (1, 1)
    return ConvLayer(
        in_channels,
        draw(st.integers(4, most_out // pixel_split)),
        time_taps,
        space_taps=3 if kind == "upsample" else draw(st.sampled_from([1, 3, 3])),
        upsample=kind == "upsample",
        frame_split=frame_split,
        keeps_raw=keeps_raw,
        norm=norm,
        silu=draw(st.booleans()),
        pixel_split=pixel_split,
        padding_mode=padding_mode,
        epsilon=draw(st.sampled_from([TINY, 30.0])),
    )


@pytest.mark.parametrize("way", WAYS, indirect=True)
def test_random_layers(way):
    # Emulation is slow, so it gets fewer and smaller cases.
    examples, in_channels, out_channels, height, width, most_frames = (
        (15, 40, 110, 19, 19, 2) if way.is_emulated else (80, 100, 400, 36, 50, MAX_FRAMES)
    )

    @settings(max_examples=examples)
    @given(layers(in_channels, out_channels), st.tuples(st.integers(1, height), st.integers(1, width)), st.data())
    def run(layer, size, data):
        history, frames = layer.time_taps - 1, data.draw(st.integers(1, most_frames))
        history = data.draw(st.integers(0, history)) if layer.padding_mode == "zeros" else history
        with_residual = not layer.float_output and data.draw(st.booleans())
        edges = [sorted(data.draw(st.sets(st.integers(0, side), min_size=2, max_size=2))) for side in size]
        part = data.draw(st.sampled_from([None, [range(*pair) for pair in edges]]))
        check(opened(way, [layer]), layer, size, history, frames, with_residual, data.draw(st.booleans()), part)

    run()


@pytest.mark.parametrize(
    ("channels", "padding_mode"), [(96, "zeros"), (192, "zeros"), (384, "zeros"), (32, "replicate"), (128, "reflect")]
)
@pytest.mark.parametrize("way", GPU_WAYS, indirect=True)
def test_more_tiles_than_the_card_runs_at_once(way, channels, padding_mode):
    layer = ConvLayer(channels, channels, 3, 3, norm=True, padding_mode=padding_mode)
    history = 0 if padding_mode == "zeros" else 2
    check(opened(way, [layer]), layer, (131, 203), history, frames=4, with_residual=True, in_place=True)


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
        route.convolve(layer, route.pack(layer, weights), [], [frame], [residual], output)
    [normed] = output.normed

    assert normed.numel() > 2**32
    for centre in (4, rows_to_2_32 // 4, rows_to_2_32 // 2, rows_to_2_32, height - 4):
        rows, output_rows = slice(centre - 4, centre + 4), slice((centre - 4) * scale, (centre + 4) * scale)
        _, expected = expected_frames(layer, weights, [], [frame[rows]], [residual[output_rows]])
        inner = slice(1, None if centre == height - 4 else -1)
        assert_within_rounding(normed[output_rows][inner], expected[0, inner], route.dtype, roundings=2)
