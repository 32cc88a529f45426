"""The public conv3d on every route, against torch's in float64."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.fx.experimental.proxy_tensor import make_fx

from comfyui_tacit import conv3d
from comfyui_tacit.errors import InputError, RouteError, UnsuitedRouteError
from comfyui_tacit.kernels.conv3d.function import conv3d_with_report

from support.checks import assert_within_rounding, on_route, poisoned_allocations, tacit_warnings
from support.routes import BF16, CPU, FP16, FP32, GPU, GPU_WAYS, ONE_GPU_WAY_EACH, WAYS, Way, opened

ON_CPU = Way("torch", CPU, FP32)


def strided(tensor):
    """Every other element of a larger tensor, starting off any alignment, with NaN between."""
    larger = tensor.new_full([2 * side + 1 for side in tensor.shape], torch.nan)
    return larger[(slice(1, None, 2),) * tensor.ndim].copy_(tensor)


def misaligned(tensor):
    storage = tensor.new_full([tensor.numel() + 2], torch.nan)
    return storage[1:-1].view(tensor.movedim(1, -1).shape).movedim(-1, 1).copy_(tensor)


LAYOUTS = {
    "contiguous": lambda tensor: tensor,
    "channels-last": lambda tensor: tensor.movedim(1, -1).contiguous().movedim(-1, 1),
    "misaligned channels-last": misaligned,
    "strided": strided,
    "transposed": lambda tensor: tensor.mT.contiguous().mT,
}


def operands(way, x_shape, weight_shape):
    generator = torch.Generator(way.device).manual_seed(0)
    x, weight, bias = (
        torch.randn(shape, generator=generator, device=way.device)
        for shape in (x_shape, weight_shape, weight_shape[:1])
    )
    return [tensor.to(way.dtype) for tensor in (x, weight / math.prod(weight_shape[1:]) ** 0.5, bias)]


def expected_of(x, weight, bias, stride=1, padding=((0, 0),) * 3, dilation=1, groups=1, padding_mode="zeros"):
    sides = [side for pair in padding[::-1] for side in pair]
    padded = F.pad(x.double(), sides, mode="constant" if padding_mode == "zeros" else padding_mode)
    return F.conv3d(padded, weight.double(), None if bias is None else bias.double(), stride, 0, dilation, groups)


def run(way, *arguments, **options):
    opened(way, [])
    with on_route(way.name), poisoned_allocations():
        return conv3d(*arguments, **options, route=way.name)


def check(way, x, weight, bias, **options):
    result = run(way, x, weight, bias, **options)
    assert result.dtype == way.dtype
    # torch rounds once more, after it adds the bias.
    assert_within_rounding(result, expected_of(x, weight, bias, **options), way.dtype, 1 + (way.name == "torch"))
    return result


@st.composite
def axes(draw, longest, mode, plain):
    """(length, taps, stride, dilation, padding)."""
    taps, stride, dilation = (3, 1, 1) if plain else (draw(st.integers(1, most)) for most in (5, 4, 3))
    length = draw(st.integers(1, longest))
    most = min(4, length - 1) if mode == "reflect" else 4
    padding = (draw(st.integers(0, most)), draw(st.integers(0, most)))
    return max(length, (taps - 1) * dilation + 1 - sum(padding)), taps, stride, dilation, padding


@pytest.mark.parametrize("way", WAYS, indirect=True)
def test_random_problems(way):
    # Emulation is slow, so it gets fewer and smaller cases.
    examples, most_channels, longest = (20, 36, (2, 18, 18)) if way.is_emulated else (150, 200, (6, 40, 45))
    if way.name == "torch":
        most_channels = 36  # It has no tiles to cross.
    channels = st.integers(1, most_channels) | st.integers(1, most_channels // 8).map(lambda runs: 8 * runs)

    @settings(max_examples=examples)
    @given(st.data())
    def one(data):
        mode = data.draw(st.sampled_from(["zeros", "zeros", "replicate", "reflect"]))
        shares_patch = data.draw(st.booleans())
        drawn = [data.draw(axes(most, mode, shares_patch and axis > 0)) for axis, most in enumerate(longest)]
        sides, kernel, stride, dilation, padding = zip(*drawn, strict=True)
        if way.name == "sm90" and mode != "zeros":
            # In height and width it pads one pixel deep, and only a shared patch.
            sides = (sides[0], *(side + sum(pair) for side, pair in zip(sides[1:], padding[1:], strict=True)))
            padding = (padding[0], *(tuple(min(depth, int(shares_patch)) for depth in pair) for pair in padding[1:]))
        batch, groups = (data.draw(st.sampled_from([1, 1, 2, 3][: 3 if way.is_emulated else 4])) for _ in range(2))
        ins, outs = data.draw(channels), data.draw(channels)
        x, weight, bias = operands(way, (batch, groups * ins, *sides), (groups * outs, ins, *kernel))
        x, weight = (LAYOUTS[data.draw(st.sampled_from(["channels-last", *LAYOUTS]))](t) for t in (x, weight))
        bias = data.draw(st.sampled_from([bias, None, strided(bias)]))
        check(way, x, weight, bias, stride=stride, padding=padding, dilation=dilation, groups=groups, padding_mode=mode)

    one()


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("way", WAYS, indirect=True)
def test_the_result_is_channels_last_only_if_the_input_is(way, layout):
    x, weight, bias = operands(way, (2, 8, 2, 3, 5), (16, 8, 1, 3, 3))
    result = check(way, LAYOUTS[layout](x), weight, bias, padding=((0, 0), (1, 1), (1, 1)))
    assert result.is_contiguous(memory_format=torch.channels_last_3d if "last" in layout else torch.contiguous_format)


@pytest.mark.parametrize("mode", ["replicate", "reflect"])
@pytest.mark.parametrize("taps", [2, 3])
@pytest.mark.parametrize("way", WAYS, indirect=True)
def test_padding_with_the_inputs_own_pixels(way, mode, taps):
    x, weight, bias = operands(way, (1, 5, 3, 4, 19), (7, 5, taps, taps, taps))
    options = {"padding": ((2, 0), (1, 3), (2, 1)), "padding_mode": mode}
    if way.name == "sm90":
        with pytest.raises(UnsuitedRouteError, match=f"pads height and width by {mode} only one pixel deep"):
            conv3d(x, weight, bias, **options, route="sm90")
    else:
        check(way, x, weight, bias, **options)


@pytest.mark.parametrize("way", WAYS, indirect=True)
def test_frames_that_see_only_padding_are_the_bias(way):
    x, weight, bias = operands(way, (2, 8, 1, 3, 3), (8, 8, 2, 1, 1))
    result = check(way, x, weight, bias, padding=((4, 4), (0, 0), (0, 0)), dilation=(2, 1, 1))
    assert torch.equal(result[1, :, 0, 2, 2], bias)


@pytest.mark.parametrize("way", WAYS, indirect=True)
def test_nan_reaches_only_the_outputs_that_read_it(way):
    x, weight, bias = operands(way, (2, 16, 3, 5, 6), (6, 8, 2, 3, 3))
    x[0, 8, 2, 4, 5], x[1, 7, 0, 0, 0] = torch.nan, torch.inf
    result = run(way, LAYOUTS["channels-last"](x), weight, bias, padding=1, groups=2)
    assert torch.equal(
        result.isnan().cpu(), F.conv3d(x.cpu().double(), weight.cpu().double(), padding=1, groups=2).isnan()
    )


@pytest.mark.parametrize("batched", [True, False])
@pytest.mark.parametrize("way", WAYS, indirect=True)
def test_2d_convolution(way, batched):
    x, weight, bias = operands(way, (2, 4, 9, 11) if batched else (4, 9, 11), (6, 2, 3, 2))
    options = {"stride": (2, 1), "padding": (1, 2), "dilation": (1, 2), "groups": 2}
    expected = F.conv2d(x.double(), weight.double(), bias.double(), **options)
    assert_within_rounding(run(way, x, weight, bias, **options), expected, way.dtype)


@pytest.mark.parametrize("way", WAYS, indirect=True)
def test_an_empty_batch(way):
    x, weight, bias = operands(way, (0, 4, 3, 4, 5), (6, 4, 3, 3, 3))
    assert conv3d(x, weight, bias, route=way.name).shape == (0, 6, 1, 2, 3)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("padding", ["same", "valid", 2, (1,), [0, 1, 2]], ids=str)
@pytest.mark.parametrize("batched", [True, False])
def test_torchs_own_spellings(padding, batched):
    x, weight, bias = operands(ON_CPU, (1, 4, 6, 7, 8)[not batched :], (6, 4, 2, 3, 4))
    options = {"padding": padding, "dilation": (3, 1, 1)}
    torch.testing.assert_close(conv3d(x, weight, bias, **options), F.conv3d(x, weight, bias, **options))


@pytest.mark.parametrize("mode", ["zeros", "replicate"])
def test_autocast_is_as_torchs(mode):
    x, weight, bias = operands(ON_CPU, (1, 4, 3, 4, 5), (6, 4, 3, 3, 3))
    with torch.autocast("cpu", BF16):
        expected = F.conv3d(F.pad(x, (1,) * 6, mode.replace("zeros", "constant")), weight.bfloat16(), bias)
        torch.testing.assert_close(conv3d(x, weight.bfloat16(), bias, padding=1, padding_mode=mode), expected)


def test_a_traced_call_is_left_to_torch():
    x, weight, _ = operands(ON_CPU, (1, 4, 3, 4, 5), (6, 4, 3, 3, 3))
    with pytest.raises(RouteError, match="tracing"):
        make_fx(lambda x: conv3d(x, weight, route="simt"))(x)


@pytest.mark.parametrize("layout", ["contiguous", "channels-last"])
@pytest.mark.parametrize("way", WAYS[1:], indirect=True)
def test_sums_are_rounded_once_to_the_nearest(way, layout):
    # Whole numbers, whose sums fp32 holds exactly and 16 bits do not.
    x, weight, bias = ((16 * part / part.std()).round() for part in operands(way, (1, 8, 3, 6, 7), (8, 8, 3, 3, 3)))
    expected = expected_of(x, weight, bias)
    assert not torch.equal(expected.half().double(), expected)
    assert torch.equal(run(way, LAYOUTS[layout](x), weight, bias), expected.to(way.dtype))


@pytest.mark.parametrize("device", [CPU, pytest.param(GPU, marks=pytest.mark.gpu)], ids=str)
def test_gradients_go_to_torch(device):
    x, weight, bias = operands(Way("torch", device, torch.float64), (1, 2, 3, 4, 3), (2, 2, 2, 3, 3))
    weight.requires_grad_()
    options = {"padding": ((1, 0), (1, 1), (0, 2)), "padding_mode": "reflect"}
    assert "gradients" in conv3d_with_report(x.float(), weight.float(), **options)[1].reason
    assert torch.autograd.gradcheck(lambda weight: conv3d(x, weight, bias, **options), weight)
    with pytest.raises(RouteError, match="no gradients"):
        conv3d(x.float(), weight.float(), route="simt")


def test_vmap_goes_to_torch():
    x, weight, _ = operands(ON_CPU, (2, 1, 4, 3, 4, 5), (6, 4, 3, 3, 3))
    torch.testing.assert_close(torch.vmap(lambda item: conv3d(item, weight))(x)[:, 0], F.conv3d(x[:, 0], weight))
    with pytest.raises(RouteError, match="plain memory"):
        torch.vmap(lambda item: conv3d(item, weight, route="simt"))(x)


X, WEIGHT = torch.zeros(1, 4, 3, 5, 5), torch.zeros(6, 4, 3, 3, 3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x": [1.0]}, "x must be a torch tensor"),
        ({"x": X.long()}, "floating point, not torch.int64"),
        ({"weight": WEIGHT.half()}, "weight is torch.float16"),
        ({"weight": WEIGHT.to("meta")}, "on meta"),
        ({"x": X[0, 0]}, r"must be \(batch, channels"),
        ({"x": X[:, :3]}, "x needs 4 channels"),
        ({"x": X[:, :, :0]}, "only the batch may be empty"),
        ({"x": X[:, :, :2]}, "spans 3 in frames, but the input has 2"),
        ({"weight": WEIGHT[:, :1], "groups": 4}, "6 filters.*4 groups"),
        ({"bias": torch.zeros(5)}, "each of the 6 filters"),
        ({"stride": 0}, "stride must be at least 1"),
        ({"stride": (1, 2)}, "one for each of frames, height, width"),
        ({"dilation": 1.5}, "whole numbers"),
        ({"padding": -1}, "at least 0"),
        ({"padding": ((1, 2, 3), 0, 0)}, r"\(before, after\)"),
        ({"padding": "full"}, '"same" or "valid"'),
        ({"padding": "same", "stride": 2}, "stride of 1"),
        ({"padding": 3, "padding_mode": "reflect"}, "Cannot reflect 3 in frames"),
        ({"padding_mode": "circular"}, "zeros, replicate, reflect"),
        ({"route": "fastest"}, "auto, sm90, sm80, sm75, simt, torch"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(InputError, match=message):
        conv3d(**{"x": X, "weight": WEIGHT} | arguments)


@pytest.mark.parametrize(
    "fault", ["GET was unable to find an engine to execute this computation", "miopenStatusInternalError"]
)
def test_route_torch_outlives_a_failing_cudnn(monkeypatch, caplog, fault):
    real = torch._convolution

    def failing(*arguments, cudnn_enabled, **options):
        if cudnn_enabled:
            raise RuntimeError(fault)
        return real(*arguments, cudnn_enabled=False, **options)

    monkeypatch.setattr(torch, "_convolution", failing)
    for _ in range(2):
        check(ON_CPU, *operands(ON_CPU, (1, 4, 3, 5, 5), (6, 4, 3, 3, 3)))
    assert len(tacit_warnings(caplog)) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("route", ["auto", "torch"])
def test_fp32_stays_fp32_although_torch_allows_tf32(route):
    x, weight, bias = operands(Way(route, GPU, FP32), (1, 96, 4, 48, 48), (96, 96, 3, 3, 3))
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=True):
        assert_within_rounding(conv3d(x, weight, bias, route=route), expected_of(x, weight, bias), FP32)


@pytest.mark.gpu("sm90")
@pytest.mark.parametrize(
    ("options", "route"),
    [({}, "sm90"), ({"padding_mode": "reflect"}, "sm90"), ({"groups": 96}, "torch")],
    ids=["plain", "reflect", "depthwise"],
)
def test_what_auto_takes_on_hopper(options, route, caplog):
    x, weight, bias = operands(
        Way("auto", GPU, BF16), (1, 96, 4, 240, 416), (96, 96 // options.get("groups", 1), 3, 3, 3)
    )
    conv3d(x, weight, bias, padding=1, **options)
    with on_route(route):
        assert conv3d_with_report(x, weight, bias, padding=1, **options)[1].route == route
    assert not tacit_warnings(caplog)


@pytest.mark.parametrize("way", GPU_WAYS, indirect=True)
def test_channels_last_takes_only_the_output_and_the_packed_weights(way):
    x, weight, bias = operands(way, (1, 64, 4, 96, 128), (192, 64, 3, 3, 3))
    x = LAYOUTS["channels-last"](x)
    opened(way, [])
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    result = run(way, x, weight, bias, padding=1)
    assert (
        torch.cuda.max_memory_allocated() - before <= result.nbytes + weight.nbytes + 2**21 < result.nbytes + x.nbytes
    )


@pytest.mark.parametrize("way", ONE_GPU_WAY_EACH, indirect=True)
def test_it_runs_on_torchs_current_stream(way):
    x, weight, bias = operands(way, (1, 16, 3, 9, 9), (16, 16, 3, 3, 3))
    expected, late = run(way, x, weight, bias), torch.zeros_like(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        assert torch.equal(run(way, late.copy_(x), weight, bias), expected)


@pytest.mark.large
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last_3d], ids=["first", "last"])
@pytest.mark.parametrize("way", ONE_GPU_WAY_EACH, indirect=True)
def test_tensors_past_2_to_the_31_and_32_elements(way, layout):
    channels, frames, height, width = 32, 35, 1001, 2003
    _, weight, bias = operands(way, (1,), (channels, channels, 3, 3, 3))
    x = torch.empty(2, channels, frames, height, width, device=GPU, dtype=FP16, memory_format=layout).normal_()
    result = run(way, x, weight, bias, padding=1)
    assert result.numel() > 2**32
    # Every channel of every frame, so both limits are crossed in either layout.
    for item in (slice(0, 1), slice(1, 2)):
        expected = expected_of(x[item, ..., -9:, -9:], weight, bias, padding=((1, 1), (0, 1), (0, 1)))
        assert_within_rounding(result[item, ..., -8:, -8:], expected, FP16)
    assert not any(plane.isnan().any() for plane in result.unbind(2))
