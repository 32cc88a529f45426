"""Every route's fused convolution against torch's conv3d in float64."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from comfyui_tacit.errors import InputError, RouteError
from comfyui_tacit.kernels.conv import MAX_FRAMES, ConvLayer, ConvWeights
from comfyui_tacit.kernels.frames import in_kernel_layout
from comfyui_tacit.kernels.routes import open_route
from comfyui_tacit.vae import wan21

from support.checks import on_route, poisoned_allocations, tacit_warnings

GPU = torch.device("cuda", 0)
ROUTES = [
    pytest.param("torch", torch.device("cpu"), torch.float32, id="torch-fp32"),
    pytest.param("sm90", GPU, torch.bfloat16, id="sm90-bf16", marks=pytest.mark.hopper),
    pytest.param("sm90", GPU, torch.float16, id="sm90-fp16", marks=pytest.mark.hopper),
]
WAN_LAYERS = sorted(set(wan21.describe().layers), key=repr)


def expected_frames(layer, weights, history, frames, residuals):
    clip = torch.stack(history + frames).double().permute(3, 0, 1, 2)
    if layer.upsample:
        clip = clip.repeat_interleave(2, dim=2).repeat_interleave(2, dim=3)
    clip = F.pad(clip, (layer.space_taps // 2,) * 4 + (layer.time_taps - 1 - len(history), 0))
    raw = F.conv3d(clip[None], weights.weight.double(), weights.bias.double())[0]
    raw = raw.unflatten(0, (layer.frame_split, -1)).permute(2, 0, 3, 4, 1).flatten(0, 1)
    if residuals:
        raw = raw + torch.stack(residuals)
    normed = raw / raw.norm(dim=-1, keepdim=True) * weights.gain
    return raw, F.silu(normed) if layer.silu else normed


def assert_within_rounding(frames, expected, epsilon):
    difference = torch.stack(frames).double() - expected
    assert difference.norm() <= epsilon * expected.norm() + 1e-3 * epsilon
    assert (difference.abs() <= 2 * epsilon * (expected.abs() + expected.square().mean().sqrt())).all()


def random_problem(route, layer, size, history, frames, with_residual):
    generator = torch.Generator(route.device).manual_seed(0)

    def noise(*shape, scale=1.0):
        return (torch.randn(shape, generator=generator, device=route.device) * scale).to(route.dtype)

    filters, kernel = layer.out_channels * layer.frame_split, (layer.time_taps, layer.space_taps, layer.space_taps)
    fan_in = layer.in_channels * layer.time_taps * layer.space_taps**2
    weights = ConvWeights(
        noise(filters, layer.in_channels, *kernel, scale=fan_in**-0.5).float(),
        noise(filters).float(),
        (1 + noise(layer.out_channels, scale=0.2).float()) * layer.out_channels**0.5,
    )
    inputs = [noise(*size, layer.in_channels) for _ in range(history + frames)]
    count = frames * layer.frame_split if with_residual else 0
    residuals = [in_kernel_layout(noise(*layer.output_shape(*size)), route.dtype) for _ in range(count)]
    return weights, inputs[:history], inputs[history:], residuals


def check(route, layer, size, history, frames, with_residual):
    weights, *tensors = random_problem(route, layer, size, history, frames, with_residual)
    packed = route.pack(layer, weights)
    with on_route(route.name), poisoned_allocations():
        output = route.convolve(layer, packed, *tensors)

    # fp32 sums of thousands of terms err by several roundings; a 16-bit result by one.
    epsilon = max(torch.finfo(route.dtype).eps, 1e-5)
    raw, normed = expected_frames(layer, weights, *tensors)
    assert (len(output.raw), len(output.normed)) == (len(raw) * layer.keeps_raw, len(raw) * layer.norm)
    if layer.keeps_raw:
        assert_within_rounding(output.raw, raw, 2e-5 if layer.float_output else epsilon)
    if layer.norm:
        assert_within_rounding(output.normed, normed, 2 * epsilon)


@pytest.mark.parametrize("layer", WAN_LAYERS, ids=lambda layer: "-".join(map(str, dataclasses.astuple(layer))))
@pytest.mark.parametrize(("name", "device", "dtype"), ROUTES)
def test_wan_layers_on_odd_frames(name, device, dtype, layer):
    route = open_route(name, device, dtype, WAN_LAYERS)
    check(route, layer, (17, 35), history=min(1, layer.time_taps - 1), frames=2, with_residual=not layer.float_output)


@st.composite
def layers(draw):
    in_channels, time_taps = draw(st.integers(1, 100)), draw(st.integers(1, 3))
    kind = draw(st.sampled_from(["plain", "plain", "upsample", "split", "head"]))
    if kind == "head":
        return ConvLayer(in_channels, draw(st.integers(1, 12)), time_taps, 3, float_output=True)
    out_channels = draw(st.integers(4, 400))
    space_taps = 3 if kind == "upsample" else draw(st.sampled_from([1, 3]))
    keeps_raw, norm = draw(st.sampled_from([(True, False), (True, True), (False, True)]))
    options = {"upsample": kind == "upsample", "frame_split": 2 if kind == "split" else 1, "silu": draw(st.booleans())}
    return ConvLayer(in_channels, out_channels, time_taps, space_taps, keeps_raw=keeps_raw, norm=norm, **options)


@pytest.mark.parametrize(("name", "device", "dtype"), ROUTES)
@settings(max_examples=80)
@given(layer=layers(), size=st.tuples(st.integers(1, 36), st.integers(1, 50)), data=st.data())
def test_random_layers(name, device, dtype, layer, size, data):
    history, frames = data.draw(st.integers(0, layer.time_taps - 1)), data.draw(st.integers(1, MAX_FRAMES))
    with_residual = not layer.float_output and data.draw(st.booleans())
    check(open_route(name, device, dtype, [layer]), layer, size, history, frames, with_residual)


@pytest.mark.hopper
@pytest.mark.parametrize("channels", [96, 192, 384])
def test_blocks_that_loop_over_many_tiles(channels):
    layer = ConvLayer(channels, channels, 3, 3, norm=True)
    check(open_route("sm90", GPU, torch.bfloat16, [layer]), layer, (131, 203), history=0, frames=4, with_residual=True)


@pytest.mark.hopper
@pytest.mark.large
@pytest.mark.parametrize(
    "layer",
    [
        ConvLayer(96, 96, 1, 3, keeps_raw=False, norm=True),
        ConvLayer(32, 384, 1, 3, keeps_raw=False, norm=True),
        ConvLayer(32, 96, 1, 3, upsample=True, keeps_raw=False, norm=True),
    ],
    ids=["fused norm", "separate norm", "upsampling"],
)
def test_a_frame_past_2_to_the_32_elements(layer):
    scale, width = 1 + layer.upsample, 2001
    rows_to_2_32 = 2**32 // (width * scale * scale * layer.out_channels)
    height = rows_to_2_32 + 20
    route = open_route("sm90", GPU, torch.bfloat16, [layer])
    weights, *_ = random_problem(route, layer, (1, 1), 0, 1, with_residual=False)
    frame = torch.randn(height, width, layer.in_channels, device=GPU, dtype=route.dtype)
    residual = torch.randn(layer.output_shape(height, width), device=GPU, dtype=route.dtype)
    with on_route("sm90"), poisoned_allocations():
        [normed] = route.convolve(layer, route.pack(layer, weights), [], [frame], [residual]).normed

    assert normed.numel() > 2**32
    for centre in (4, rows_to_2_32 // 4, rows_to_2_32 // 2, rows_to_2_32, height - 4):
        rows, output_rows = slice(centre - 4, centre + 4), slice((centre - 4) * scale, (centre + 4) * scale)
        _, expected = expected_frames(layer, weights, [], [frame[rows]], [residual[output_rows]])
        inner = slice(1, None if centre == height - 4 else -1)
        assert_within_rounding([normed[output_rows][inner]], expected[:, inner], 2 * torch.finfo(route.dtype).eps)


def test_a_forced_route_says_why_it_cannot_serve():
    with pytest.raises(RouteError, match=r"needs a Hopper card.*cpu"):
        open_route("sm90", torch.device("cpu"), torch.bfloat16, WAN_LAYERS)


def test_an_unknown_route_lists_the_known_ones():
    with pytest.raises(InputError, match="auto, sm90, torch"):
        open_route("fastest", torch.device("cpu"), torch.float32, WAN_LAYERS)


def test_auto_falls_back_and_says_so_once(monkeypatch, caplog):
    from comfyui_tacit.kernels.card import Card

    monkeypatch.setattr("comfyui_tacit.kernels.conv_sm90.card_of", lambda _: Card("GeForce RTX 4070", (8, 9), 46))
    assert [open_route("auto", GPU, torch.bfloat16, WAN_LAYERS).name for _ in range(2)] == ["torch", "torch"]
    [warning] = tacit_warnings(caplog)
    assert "RTX 4070" in warning


def test_route_torch_outlives_a_failing_cudnn(monkeypatch, caplog):
    real_conv2d = F.conv2d

    def conv2d(*args, **kwargs):
        if torch.backends.cudnn.enabled:
            raise RuntimeError("GET was unable to find an engine to execute this computation")
        return real_conv2d(*args, **kwargs)

    monkeypatch.setattr(F, "conv2d", conv2d)
    layer = ConvLayer(8, 8, 3, 3)
    check(open_route("torch", torch.device("cpu"), torch.float32, [layer]), layer, (5, 7), 0, 3, with_residual=False)
    assert len(tacit_warnings(caplog)) == 1
    assert torch.backends.cudnn.enabled
