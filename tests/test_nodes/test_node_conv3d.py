"""TacitConv3d."""

import re

import pytest
import torch
import torch.nn.functional as F

from comfyui_tacit import NODE_CLASS_MAPPINGS
from comfyui_tacit.errors import InputError, RouteError
from comfyui_tacit.kernels.routes import KERNEL_ROUTES

from support.emulator import emulating
from support.node_calls import outputs_of, widget_defaults

Node = NODE_CLASS_MAPPINGS["TacitConv3d"]
pytestmark = pytest.mark.usefixtures("comfyui")

_generator = torch.Generator().manual_seed(0)
X, WEIGHT, BIAS = (torch.randn(shape, generator=_generator) for shape in [(2, 4, 5, 9, 8), (6, 4, 3, 3, 3), (6,)])


def run(**inputs):
    return outputs_of(Node, **{"x": X, "weight": WEIGHT} | inputs)


def test_saved_workflows_rely_on_these_names_and_their_order():
    inputs = Node.INPUT_TYPES()
    assert list(inputs["required"]) == ["x", "weight"]
    assert " ".join(inputs["optional"]) == "bias stride padding dilation groups padding_mode route algorithm"
    assert Node.RETURN_TYPES == ("TENSOR", "STRING")


@pytest.mark.parametrize(
    ("inputs", "expected"),
    [
        ({}, F.conv3d(X, WEIGHT)),
        (widget_defaults(Node), F.conv3d(X, WEIGHT)),
        ({"bias": BIAS, "stride": "(1, 2, 3)", "padding": "0x1x2"}, F.conv3d(X, WEIGHT, BIAS, (1, 2, 3), (0, 1, 2))),
        ({"padding": "same", "dilation": "1,2,1"}, F.conv3d(X, WEIGHT, padding="same", dilation=(1, 2, 1))),
        ({"weight": WEIGHT[:, :2], "groups": 2}, F.conv3d(X, WEIGHT[:, :2], groups=2)),
        (
            {"padding": "causal", "padding_mode": "replicate"},
            F.conv3d(F.pad(X, (1, 1, 1, 1, 2, 0), "replicate"), WEIGHT),
        ),
        (
            {"padding": "(0,1),(2,0),(1,3)", "padding_mode": "reflect"},
            F.conv3d(F.pad(X, (1, 3, 2, 0, 0, 1), "reflect"), WEIGHT),
        ),
        (
            {"x": X[:, :, 0], "weight": WEIGHT[:, :, 0], "stride": "2,1", "padding": "1"},
            F.conv2d(X[:, :, 0], WEIGHT[:, :, 0], None, (2, 1), 1),
        ),
        ({"weight": WEIGHT.half(), "bias": BIAS.double()}, F.conv3d(X, WEIGHT.half().float(), BIAS)),
    ],
)
def test_equals_torch(monkeypatch, inputs, expected):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    torch.testing.assert_close(run(**inputs)[0], expected, rtol=0, atol=1e-4)


def test_the_report_gives_route_padding_and_time():
    shapes, route, padding, channel_padding, time = run(padding="causal", route="torch")[1].splitlines()
    assert shapes == "2x4x5x9x8 fp32 with weight 6x4x3x3x3 fp32 -> 2x6x5x9x8 fp32"
    assert re.fullmatch(r"route: torch on \S+", route)
    assert (padding, channel_padding) == ("padding: ((2, 0), (1, 1), (1, 1)), zeros", "channel padding: none")
    assert float(re.fullmatch(r"time: (\S+) ms, \S+ TFLOP/s", time)[1]) > 0


@pytest.mark.parametrize(
    ("inputs", "words"),
    [
        ({"x": {"samples": X}}, "x is a dict"),
        ({"bias": [1.0]}, "bias is a list"),
        ({"weight": WEIGHT.to(torch.int8)}, "weight is 6x4x3x3x3 int8"),
        ({"x": X.int()}, "int32"),
        ({"weight": BIAS}, "weight is 6 fp32"),
        ({"weight": WEIGHT[:, :3]}, "channels"),
        ({"stride": "1,2"}, "stride '1,2'"),
        ({"dilation": "0"}, "dilation '0'"),
        ({"padding": "full"}, "padding 'full'"),
        ({"padding_mode": "circular"}, "circular"),
        ({"route": "fastest"}, "no route"),
    ],
)
def test_bad_input(inputs, words):
    with pytest.raises(InputError, match=words):
        run(**inputs)


def test_the_report_names_a_kernel_route_and_the_channels_that_it_padded(monkeypatch):
    monkeypatch.setattr("comfy.model_management.get_torch_device", lambda: torch.device("cpu"))
    with emulating():
        result, report = run(route="simt")
    torch.testing.assert_close(result, F.conv3d(X, WEIGHT), rtol=0, atol=1e-4)
    assert re.search(r"route: simt on cpu\n.*\nchannel padding: 4 -> \d+ in, 6 -> \d+ out", report)


def test_the_report_says_what_auto_came_to():
    assert run(route="torch", algorithm="auto")[1].endswith("\narithmetic: direct")


def test_a_forced_route_that_cannot_serve_does_not_fall_back():
    with pytest.raises(RouteError, match="sm90"):
        run(route="sm90")


@pytest.mark.parametrize("route", [pytest.param(name, marks=pytest.mark.gpu(name)) for name in KERNEL_ROUTES])
def test_each_route_runs_on_the_card_and_leaves_its_result_on_the_host(route):
    x, weight = X.half(), WEIGHT.half()
    result, report = run(x=x, weight=weight, padding="1", route=route)
    assert f"route: {route} on cuda:0" in report
    torch.testing.assert_close(result, F.conv3d(x.float(), weight.float(), padding=1).half(), rtol=2e-3, atol=2e-3)
