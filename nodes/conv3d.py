"""The TacitConv3d node."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from ..comfyui import host
from ..comfyui.inputs import CATEGORY, REPORT_TOOLTIP, ROUTE_INPUT, TENSOR
from ..comfyui.operands import check_operand, widening_note, working_dtype
from ..comfyui.reports import describe, timed, with_report
from ..comfyui.sizes import parse_padding, parse_per_axis
from ..errors import InputError
from ..kernels.algorithms import ALGORITHMS
from ..kernels.conv3d.function import conv3d_with_report
from ..vae.devices import choose_device


def _check_operands(**operands: Any) -> None:
    for name, operand in operands.items():
        check_operand(name, operand)
    if operands["weight"].ndim not in (4, 5):
        raise InputError(
            f"weight is {describe(operands['weight'])}. Give it the axes (out channels, in channels / groups, time, "
            "height, width), or leave out time for a 2-D convolution."
        )


def _rough_bytes(x: torch.Tensor, weight: torch.Tensor, groups: int, stride: Sequence[int]) -> int:
    """The operands and the result, each with room for a copy in another layout."""
    pixels = x.numel() // max(1, weight.shape[1] * groups)
    return 2 * x.element_size() * (x.numel() + weight.numel() + pixels * len(weight) // math.prod(stride))


class TacitConv3d:
    DESCRIPTION = "Convolves a tensor on Tacit's implicit conv3d kernels, and reports the route and the time."
    CATEGORY = CATEGORY
    FUNCTION = "convolve"
    RETURN_TYPES = (TENSOR, "STRING")
    RETURN_NAMES = ("tensor", "report")
    OUTPUT_TOOLTIPS = ("Batch, out channels, frames, height, width, in the dtype of x.", REPORT_TOOLTIP)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        weight = "Out channels, in channels / groups, time, height, width. Without time, the convolution is 2-D."
        per_axis = "One number, or one each for time, height and width, such as 1,2,2."
        padding = (
            "same keeps the size. causal does too, but pads only before the first frame. "
            "Also valid, one number, one per axis, or (before, after) pairs such as (2,0),(1,1),(1,1)."
        )
        groups = "Splits the channels into this many independent convolutions."
        padding_mode = "What the padding holds: zeros, copies of the edge, or its mirror image."
        algorithm = (
            "direct sums every product in fp32. auto is faster on RTX cards for 3x3 taps in 16 bits, and has more "
            "rounding error. Here winograd is the same as auto."
        )
        return {
            "required": {
                "x": (TENSOR, {"tooltip": "Batch, channels, frames, height, width. Its dtype is the one computed in."}),
                "weight": (TENSOR, {"tooltip": weight}),
            },
            "optional": {
                "bias": (TENSOR, {"tooltip": "One value for each out channel."}),
                "stride": ("STRING", {"default": "1", "tooltip": f"The step between outputs. {per_axis}"}),
                "padding": ("STRING", {"default": "0", "tooltip": padding}),
                "dilation": ("STRING", {"default": "1", "tooltip": f"The step between the kernel's taps. {per_axis}"}),
                "groups": ("INT", {"default": 1, "min": 1, "max": 2**20, "tooltip": groups}),
                "padding_mode": (["zeros", "replicate", "reflect"], {"default": "zeros", "tooltip": padding_mode}),
                "route": ROUTE_INPUT,
                "algorithm": (list(ALGORITHMS), {"default": "direct", "tooltip": algorithm}),
            },
        }

    def convolve(
        self,
        x: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None = None,
        stride: str = "1",
        padding: str = "0",
        dilation: str = "1",
        groups: int = 1,
        padding_mode: str = "zeros",
        route: str = "auto",
        algorithm: str = "direct",
    ) -> dict[str, Any]:
        _check_operands(x=x, weight=weight, **({} if bias is None else {"bias": bias}))
        kernel = weight.shape[2:]
        strides = parse_per_axis("stride", stride, len(kernel))
        dilations = parse_per_axis("dilation", dilation, len(kernel))
        pads = parse_padding(padding, kernel, dilations)

        device = choose_device(host.compute_device())
        if device.type != "cpu":
            host.request_memory(device, _rough_bytes(x, weight, groups, strides))
        weight, dtype = weight.to(device, x.dtype), working_dtype(x, device)
        run = functools.partial(
            conv3d_with_report,
            x.to(device, dtype),
            weight.to(dtype),
            None if bias is None else bias.to(device, x.dtype).to(dtype),
            strides,
            pads,
            dilations,
            groups,
            padding_mode=padding_mode,
            route=route,
            algorithm=algorithm,
        )
        (result, report), seconds = timed(run, device)
        result = result.to(host.intermediate_device(), x.dtype)

        operations = 2 * result.numel() * math.prod(weight.shape[1:])
        lines = [
            f"{describe(x)} with weight {describe(weight)} -> {describe(result)}",
            f"route: {report.route} on {device}" + (f", because {report.reason}" if report.reason else ""),
            f"padding: {pads}, {padding_mode}",
            f"channel padding: {report.channel_padding}",
            f"time: {seconds * 1e3:.3f} ms, {operations / seconds / 1e12:.3g} TFLOP/s",
            *widening_note(x, dtype),
        ]
        if algorithm != "direct":
            lines.append(f"arithmetic: {report.arithmetic}")
        return with_report(result, report="\n".join(lines))
