"""`tacit bench conv3d`: the bare convolution beside cuDNN and im2col, and every route on Wan 2.1's layers."""

import functools
import statistics
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from ..errors import RouteError
from ..kernels.conv.layer import ConvLayer, ConvWeights, new_output
from ..kernels.conv.method import ConvCall
from ..kernels.conv3d.function import conv3d, conv3d_with_report
from ..kernels.routes import KERNEL_ROUTES, open_route, trusted_route
from .harness.measure import extra_mib, interleaved_ms, measured_row
from .harness.report import Report, Row

# From llama.cpp's pull request 16948: (in, out, width, height, frames), each 3x3x3 with a padding of 1, in fp16.
_LLAMA_SHAPES = (
    (320, 1280, 26, 38, 8), (1280, 1280, 26, 38, 8), (320, 1280, 52, 76, 8), (1280, 1280, 52, 76, 8),
    (320, 1280, 104, 152, 8), (1280, 1280, 104, 152, 8), (320, 1280, 208, 304, 4), (640, 1280, 208, 304, 4),
)  # fmt: skip
# (channels, width, height) at 832x480.
WAN_LAYERS, WAN_FRAMES = ((96, 832, 480), (192, 416, 240), (384, 208, 120)), 4
"""Channels, width and height; and the frames of one call."""
_SPEED_UPS = ("speed-up", "speed-up, last")

_Operands = tuple[torch.Tensor, torch.Tensor]


class _Case(NamedTuple):
    label: str
    x_shape: tuple[int, ...]
    weight_shape: tuple[int, ...]
    options: dict[str, Any]
    dtype: torch.dtype = torch.float16


_CLIP, _CUBE = (8, 120, 208), (3, 3, 3)
_OTHER_CASES = (
    _Case("small: 64 to 64, 32x32x4", (1, 64, 4, 32, 32), (64, 64, *_CUBE), {"padding": 1}),
    _Case("3 to 96", (1, 3, *_CLIP), (96, 3, *_CUBE), {"padding": 1}),
    _Case("96 to 3", (1, 96, *_CLIP), (3, 96, *_CUBE), {"padding": 1}),
    _Case("192 to 192", (1, 192, *_CLIP), (192, 192, *_CUBE), {"padding": 1}),
    _Case("the same, replicate", (1, 192, *_CLIP), (192, 192, *_CUBE), {"padding": 1, "padding_mode": "replicate"}),
    _Case("the same, stride 2", (1, 192, *_CLIP), (192, 192, *_CUBE), {"padding": 1, "stride": 2}),
    _Case("the same, dilation 2", (1, 192, *_CLIP), (192, 192, *_CUBE), {"padding": 2, "dilation": 2}),
    _Case("the same, 4 groups", (1, 192, *_CLIP), (192, 48, *_CUBE), {"padding": 1, "groups": 4}),
    _Case("the same, depthwise", (1, 192, *_CLIP), (192, 1, *_CUBE), {"padding": 1, "groups": 192}),
    _Case("the same, fp32", (1, 192, *_CLIP), (192, 192, *_CUBE), {"padding": 1}, torch.float32),
    _Case("1x1x1, 384 to 384", (1, 384, *_CLIP), (384, 384, 1, 1, 1), {}),
    _Case("384 to 384, 4x4x4, batch 256", (256, 384, 4, 4, 4), (384, 384, *_CUBE), {"padding": 1}),
    _Case("2-D, 256 to 256, 512x512", (1, 256, 512, 512), (256, 256, 3, 3), {"padding": 1}),
)


def _noise(shape: tuple[int, ...], dtype: torch.dtype, scale: float = 1) -> torch.Tensor:
    return torch.randn(shape, dtype=dtype, device="cuda").mul_(scale)


def _operands(x_shape: tuple[int, ...], weight_shape: tuple[int, ...], dtype: torch.dtype) -> _Operands:
    return _noise(x_shape, dtype), _noise(weight_shape, dtype, torch.Size(weight_shape[1:]).numel() ** -0.5)


def _channels_last(operands: _Operands) -> _Operands:
    x, weight = (tensor.movedim(1, -1).contiguous().movedim(-1, 1) for tensor in operands)
    return x, weight


def _cudnn(x: torch.Tensor, weight: torch.Tensor, padding: Any, autotuned: bool) -> torch.Tensor:
    with torch.backends.cudnn.flags(enabled=True, benchmark=autotuned, allow_tf32=False):
        return F.conv3d(x, weight, padding=padding)


def _im2col_gemm(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """For channels-last operands, whose columns are quickest to gather."""
    windows = F.pad(x[0].movedim(0, -1), (0, 0, 1, 1, 1, 1, 1, 1)).unfold(0, 3, 1).unfold(1, 3, 1).unfold(2, 3, 1)
    return windows.movedim(3, -1).reshape(-1, weight[0].numel()) @ weight.movedim(1, -1).flatten(1).T


def _best_route(device: torch.device, dtype: torch.dtype, case: _Case | None = None) -> str:
    """The fastest kernel route that serves `case`, whatever `auto` would make of it."""
    for name in KERNEL_ROUTES:
        try:
            trusted_route(name, device, dtype)
            if case:
                conv3d(*_operands(case.x_shape, case.weight_shape, dtype), **case.options, route=name)
        except RouteError as error:
            reason = error
        else:
            return name
    raise RouteError(f"No kernel route runs here: {reason}. `tacit doctor` says more.")


def _llama_row(shape: tuple[int, ...], route: str) -> Row:
    ins, outs, width, height, frames = shape
    first = _operands((1, ins, frames, height, width), (outs, ins, *_CUBE), torch.float16)
    last = _channels_last(first)
    runs: dict[str, Callable[[], torch.Tensor]] = {
        "Tacit": lambda: conv3d(*first, padding=1, route=route),
        "cuDNN": lambda: _cudnn(*first, 1, autotuned=False),
        "Tacit, last": lambda: conv3d(*last, padding=1, route=route),
        "cuDNN, last": lambda: _cudnn(*last, 1, autotuned=True),
        "im2col": lambda: _im2col_gemm(*last),
    }
    try:
        runs["im2col"]()
    except torch.cuda.OutOfMemoryError:
        del runs["im2col"]
    ms = interleaved_ms(runs)
    reference = runs["cuDNN"]().float()
    return {
        **{name: f"{ms[name]:.3f} / {extra_mib(run):.0f}" for name, run in runs.items()},
        **{label: ms[f"cuDNN{s}"] / ms[f"Tacit{s}"] for label, s in zip(_SPEED_UPS, ("", ", last"), strict=True)},
        "worst difference": max(float((runs[name]() - reference).abs().max()) for name in ("Tacit", "Tacit, last")),
    }


def _llama_rows(route: str) -> list[Row]:
    label = "in, out, W, H, D"
    rows = [measured_row({label: ", ".join(map(str, shape))}, _llama_row, shape, route) for shape in _LLAMA_SHAPES]
    measured: list[Any] = [row for row in rows if _SPEED_UPS[0] in row]
    means = {column: statistics.geometric_mean(row[column] for row in measured) for column in _SPEED_UPS if measured}
    return [*rows, {label: "geometric mean", **means}]


def _wan_row(name: str, device: torch.device, dtype: torch.dtype, channels: int, width: int, height: int) -> Row:
    layer = ConvLayer(channels, channels, 3, 3, keeps_raw=False, norm=True, zero_shift=True)
    route = open_route(name, device, dtype, [layer])
    first = _operands((1, channels, WAN_FRAMES + 2, height, width), (channels, channels, *_CUBE), dtype)
    x, weight = _channels_last(first)
    bias, gain = _noise((2, channels), torch.float32)
    packed = route.method(layer).pack(ConvWeights(weight.float(), bias, torch.stack([gain, torch.zeros_like(gain)])))
    frames = list(x[0].movedim(0, -1))
    ms = interleaved_ms(
        {
            "Tacit": lambda: packed.convolve(ConvCall(frames[:2], frames[2:], [], new_output(layer, frames[2:]))),
            "cuDNN": lambda: _cudnn(*first, (0, 1, 1), autotuned=False),
            "cuDNN, last": lambda: _cudnn(x, weight, (0, 1, 1), autotuned=True),
        }
    )
    return {who: round(2 * weight.numel() * WAN_FRAMES * height * width / ms[who] / 1e9) for who in ms}


def _wan_rows(device: torch.device) -> list[Row]:
    rows: list[Row] = []
    for name, route in KERNEL_ROUTES.items():
        dtype = route.dtypes[0]
        labels = {"route": name, "dtype": str(dtype).removeprefix("torch.")}
        try:
            trusted_route(name, device, dtype)
        except RouteError as reason:
            rows.append({**labels, "note": str(reason)})
            continue
        for sizes in WAN_LAYERS:
            layer = {"layer": "{} at {}x{}".format(*sizes)}
            rows.append(measured_row(labels | layer, _wan_row, name, device, dtype, *sizes))
    return rows


def _other_row(case: _Case, device: torch.device) -> Row:
    route = _best_route(device, case.dtype, case)
    first = _operands(case.x_shape, case.weight_shape, case.dtype)
    runs = {
        who + layout: functools.partial(conv3d, *operands, **case.options, route=name)
        for layout, operands in (("", first), (", last", _channels_last(first)))
        for who, name in (("kernel", route), ("torch", "torch"))
    }
    choices = [conv3d_with_report(*operands, **case.options)[1].route for operands in (first, _channels_last(first))]
    return {"route": route, **interleaved_ms(runs), "auto takes": " / ".join(choices)}


@torch.inference_mode()
def run(report: Report) -> None:
    device, route = report.device, _best_route(report.device, torch.float16)
    torch.manual_seed(0)
    report.add(
        f"3x3x3 in fp16 on route {route}: ms / MiB beyond the operands and the output. "
        '"last" is channels-last, where cuDNN is also autotuned',
        _llama_rows(route),
    )
    report.add(
        "Wan 2.1's layers in TFLOP/s. Tacit has channels-last frames and packed weights, and also does the norm and "
        "SiLU. cuDNN has TF32 off",
        _wan_rows(device),
    )
    report.add(
        "Other convolutions in ms, at 208x120x8 and 3x3x3 in fp16 unless stated",
        [measured_row({"convolution": case.label}, _other_row, case, device) for case in _OTHER_CASES],
    )
