"""The mode that runs another network's conv3d calls on the kernels."""

from unittest.mock import Mock

import pytest
import torch
import torch.nn.functional as F

from comfyui_tacit.errors import RouteError
from comfyui_tacit.kernels.conv.kernel_route import KernelRoute
from comfyui_tacit.kernels.conv.problem import Axis, Problem
from comfyui_tacit.kernels.conv3d import mode as conv3d_mode
from comfyui_tacit.kernels.conv3d.choice import route_that_beats_stock
from comfyui_tacit.kernels.conv3d.mode import Conv3dMode
from comfyui_tacit.kernels.runtime import launch
from comfyui_tacit.kernels.runtime.card import Card

from support.checks import assert_within_rounding, on_route, tacit_warnings
from support.emulator import RTX_4090, emulating
from support.faults import failing_cublas
from support.routes import BF16, CPU, FP16, FP32, GPU
from support.torch_calls import source

_random = source(CPU, FP32)
X, WEIGHT, BIAS = _random(1, 8, 3, 4, 5), _random(8, 8, 3, 3, 3), _random(8)
EXPECTED = F.conv3d(X.double(), WEIGHT.double(), BIAS.double(), padding=1)
NO_ENGINE = "FIND was unable to find an engine to execute this computation"
H100, B200 = Card("NVIDIA H100", (9, 0), 132), Card("NVIDIA B200", (10, 0), 148)
RTX_2060, ZLUDA = Card("NVIDIA GeForce RTX 2060", (7, 5), 30), Card("AMD Radeon [ZLUDA]", (8, 8), 48)


def convolve(x=X):
    return F.conv3d(x, WEIGHT, BIAS, padding=1)


def with_layout(tensor, last):
    return tensor.contiguous(memory_format=torch.channels_last_3d) if last else tensor


@pytest.fixture
def emulated():
    with emulating():
        yield


@pytest.fixture
def kernels_are_faster(emulated, monkeypatch):
    rule = Mock(return_value="simt")
    monkeypatch.setattr(conv3d_mode, "card_of", lambda device: RTX_4090)
    monkeypatch.setattr(conv3d_mode, "route_that_beats_stock", rule)
    return rule


def failing_torch(message):
    return failing_cublas(message=message, convolutions=True)


def fail_kernels(monkeypatch, error):
    monkeypatch.setattr(KernelRoute, "convolve_clip", Mock(side_effect=error))


@pytest.mark.parametrize("weight_last", [False, True])
@pytest.mark.parametrize("x_last", [False, True])
@pytest.mark.parametrize(
    ("device", "dtype", "route"), [(CPU, FP32, "simt"), pytest.param(GPU, FP16, "sm80", marks=pytest.mark.gpu("sm80"))]
)
def test_the_result_has_torchs_values_and_strides(request, device, dtype, route, x_last, weight_last):
    if device == CPU:
        request.getfixturevalue("emulated")
    # A batch, since torch's CPU backend for one small item ignores the layout.
    x, weight = with_layout(torch.cat([X, -X]), x_last), with_layout(WEIGHT, weight_last)
    operands = [tensor.to(device, dtype) for tensor in (x, weight, BIAS)]
    with Conv3dMode(route), on_route(route):
        result = F.conv3d(*operands, padding=(0, 1, 1))
    assert result.stride() == F.conv3d(*operands, padding=(0, 1, 1)).stride()
    assert_within_rounding(result, F.conv3d(*(tensor.double() for tensor in operands), padding=(0, 1, 1)), dtype)


def test_every_way_of_calling_is_understood(emulated):
    switches = {"benchmark": False, "deterministic": False, "allow_tf32": True}
    with Conv3dMode("simt") as mode:
        direct = torch.cudnn_convolution(X, WEIGHT, (1, 1, 1), (2, 1, 1), (1, 1, 1), 1, **switches)
        named = torch.conv3d(input=X, weight=WEIGHT, bias=BIAS, padding="same")
        unbatched = convolve(X[0])
        F.conv2d(X[:, :, 0], WEIGHT[:, :, 0])
    assert mode.calls_by_route == {"simt": 3}
    assert_within_rounding(direct + BIAS.view(-1, 1, 1, 1), EXPECTED[:, :, ::2], FP32)
    assert_within_rounding(named, EXPECTED, FP32)
    assert_within_rounding(unbatched, EXPECTED[0], FP32)


def test_auto_leaves_torch_its_own_call(emulated, monkeypatch):
    monkeypatch.setattr(conv3d_mode, "card_of", lambda device: RTX_4090)
    with Conv3dMode("auto") as mode:
        result = convolve()
    assert mode.calls_by_route == {"torch": 1}
    assert torch.equal(result, convolve())


def test_auto_takes_the_faster_kernels_and_decides_once_for_a_shape(kernels_are_faster):
    with Conv3dMode("auto"), on_route("simt"):
        results = [convolve(), convolve(X.clone()), convolve(X[:, :, :2])]
    assert kernels_are_faster.call_count == 2
    assert_within_rounding(results[1], EXPECTED, FP32)


@pytest.mark.parametrize("route", ["auto", "simt"])
def test_a_first_call_waits_for_one_round_of_compiling(kernels_are_faster, route):
    rounds = []
    with pytest.MonkeyPatch.context() as patch, Conv3dMode(route) as mode:
        patch.setattr(launch, "compile_all", rounds.append)
        convolve()
    assert mode.calls_by_route == {"simt": 1}
    assert rounds[0] == set().union(*rounds)


def test_gradients_are_torchs_or_refused(kernels_are_faster):
    x = X.clone().requires_grad_()
    with Conv3dMode("auto"):
        convolve()
        assert convolve(x).requires_grad
    with Conv3dMode("simt"), pytest.raises(RouteError, match=r"Route simt cannot run.*gradients"):
        convolve(x)


@pytest.mark.parametrize("route", ["auto", "simt"])
def test_a_wrong_shape_gets_torchs_own_error(kernels_are_faster, route):
    with Conv3dMode(route), pytest.raises(RuntimeError, match="to have 8 channels"):
        convolve(X[:, :4])


@pytest.mark.parametrize("message", [NO_ENGINE, "cuDNN error: CUDNN_STATUS_NOT_SUPPORTED", "CUDA out of memory."])
def test_the_kernels_serve_what_torch_fails_on_and_it_is_not_asked_again(emulated, caplog, message):
    with failing_torch(message) as refused, Conv3dMode("auto"), on_route("simt"):
        results = [convolve(), convolve()]
    assert len(refused) == 1
    for result in results:
        assert_within_rounding(result, EXPECTED, FP32)
    [warning] = tacit_warnings(caplog)
    assert "route simt runs it instead" in warning


@pytest.mark.parametrize("message", ["something else", "cuDNN error: an illegal memory access was encountered"])
def test_other_errors_are_passed_on(emulated, message):
    with failing_torch(message), Conv3dMode("auto"), pytest.raises(RuntimeError, match=message):
        convolve()


def test_without_kernels_torchs_error_is_passed_on():
    with failing_torch(NO_ENGINE), Conv3dMode("auto"), pytest.raises(RuntimeError, match=NO_ENGINE):
        convolve()


@pytest.mark.parametrize("error", [torch.cuda.OutOfMemoryError(), RouteError("the driver could not launch")])
def test_when_the_kernels_fail_only_auto_turns_to_torch(kernels_are_faster, monkeypatch, error):
    fail_kernels(monkeypatch, error)
    with Conv3dMode("auto"):
        result = convolve()
    assert torch.equal(result, convolve())
    with Conv3dMode("simt"), pytest.raises(type(error)):
        convolve()


def test_when_neither_has_room_the_error_is_torchs_out_of_memory(emulated, monkeypatch):
    fail_kernels(monkeypatch, torch.cuda.OutOfMemoryError())
    with failing_torch(NO_ENGINE), Conv3dMode("auto"):
        for _ in range(2):
            with pytest.raises(torch.cuda.OutOfMemoryError):
                convolve()


@pytest.mark.parametrize(
    ("card", "dtype", "taps", "cudnn", "route"),
    [
        (H100, BF16, 3, True, "sm90"), (RTX_4090, FP16, 3, True, "sm80"), (RTX_2060, FP16, 3, True, "sm75"),
        (H100, BF16, 1, True, None), (B200, BF16, 3, True, None),
        (H100, FP32, 3, True, None), (RTX_2060, FP32, 3, True, "simt"),
        (B200, BF16, 3, False, "sm80"), (B200, BF16, 1, False, None), (ZLUDA, FP16, 3, False, None),
    ],
)  # fmt: skip
def test_which_route_beats_stock_on_a_large_layer(monkeypatch, card, dtype, taps, cudnn, route):
    monkeypatch.setattr("comfyui_tacit.kernels.routes.has_cudnn", lambda: cudnn)
    problem = Problem(*(Axis(side, side, taps, padding=taps // 2) for side in (16, 256, 256)), 512, 512)
    assert route_that_beats_stock(problem, card, dtype) == route


@pytest.mark.gpu("sm90")
@pytest.mark.parametrize(("dtype", "route"), [(BF16, "sm90"), (FP32, "torch")])
def test_on_the_gpu_auto_needs_no_more_memory_than_stock(dtype, route):
    random = source(GPU, dtype)
    x, weight = random(1, 256, 10, 130, 226), random(256, 256, 3, 3, 3)

    def result_and_peak():
        torch.cuda.reset_peak_memory_stats()
        return F.conv3d(x, weight).cpu(), torch.cuda.max_memory_allocated()

    expected, stock_peak = result_and_peak()
    with Conv3dMode("auto") as mode:
        result, peak = result_and_peak()
    assert mode.calls_by_route == {route: 1}
    assert peak <= stock_peak
    assert_within_rounding(result, expected.double(), dtype, roundings=0 if route == "torch" else 1)
