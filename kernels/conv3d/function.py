"""The public convolution."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from ...errors import UnsuitedRouteError
from ..algorithms import check_algorithm
from ..conv.arithmetic import DIRECT, Arithmetic
from ..conv.kernel_route import KernelRoute
from ..conv.problem import Problem
from ..conv.torch_route import torch_convolve
from ..layout.frames import round_up
from ..layout.tensors import is_plain
from ..routes import check_route_name, cudnn_serves, first_ready
from ..runtime.card import card_of
from ..runtime.fallback import forced_route_error
from .arguments import Call, Padding, Sizes, checked_call
from .choice import why_torch_is_faster
from .fastest import with_fastest_arithmetic


class Conv3dReport(NamedTuple):
    route: str
    reason: str = ""
    """Why `auto` chose torch."""
    channel_padding: str = "none"
    arithmetic: Arithmetic = DIRECT


def conv3d(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    *,
    padding_mode: str = "zeros",
    route: str = "auto",
    algorithm: str = "direct",
) -> torch.Tensor:
    """As torch's conv3d, or its conv2d for a 4-D weight. The result is channels-last if `x` is.

    `padding` also takes ((front, back), (top, bottom), (left, right)), and `padding_mode` is zeros, replicate or
    reflect. A forced route that cannot serve raises; `auto` takes the fastest that can, and keeps fp32 in fp32.

    The `direct` algorithm sums every product in fp32. Any other is faster on RTX cards, for more rounding error: it
    measures 16-bit operands, and takes 3x3 taps as row pairs if they fit fp16.
    """
    options = {"padding_mode": padding_mode, "route": route, "algorithm": algorithm}
    return conv3d_with_report(x, weight, bias, stride, padding, dilation, groups, **options)[0]


def conv3d_with_report(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    *,
    padding_mode: str = "zeros",
    route: str = "auto",
    algorithm: str = "direct",
) -> tuple[torch.Tensor, Conv3dReport]:
    check_route_name(route)
    check_algorithm(algorithm)
    call = checked_call(x, weight, bias, stride, padding, dilation, groups, padding_mode)
    kernels, reason = _choose(call, route)
    if kernels:
        call = call if algorithm == "direct" else with_fastest_arithmetic(kernels, call)
        output = on_kernels(kernels, call)
        report = Conv3dReport(kernels.name, "", _channel_padding(kernels, call.problem), call.problem.arithmetic)
    else:
        output, report = _on_torch(call), Conv3dReport("torch", reason)
    return output.squeeze(call.added_dims) if call.added_dims else output, report


def _is_traced() -> bool:
    """Safe GEMM's dispatch mode records nothing."""
    modes = _get_current_dispatch_mode_stack()
    return torch.jit.is_tracing() or not all(getattr(mode, "only_routes_products", False) for mode in modes)


def why_only_torch_can(tensors: Sequence[torch.Tensor], route: str) -> str | None:
    """A forced route raises the reason instead."""
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        reason = "the kernels compute no gradients, and an input asks for them"
    elif _is_traced():  # A trace would record the allocations and miss the launch.
        reason = "torch is tracing the call, and cannot see into the kernels"
    elif not all(map(is_plain, tensors)):
        reason = "the kernels read plain memory, and an input is a tensor subclass or a wrapper"
    else:
        return None
    if route != "auto":
        raise forced_route_error(route, UnsuitedRouteError(reason))
    return reason


def _choose(call: Call, route: str) -> tuple[KernelRoute | None, str]:
    if route == "torch":
        return None, ""
    device, dtype = call.x.device, call.x.dtype
    reason = why_only_torch_can([tensor for tensor in (call.x, call.weight, call.bias) if tensor is not None], route)
    if route == "auto" and not reason:
        card = card_of(device)
        if card is None or dtype == torch.float64:
            reason = f"the kernels do not serve {dtype} on {device}"
        elif cudnn_serves(card, dtype):
            reason = why_torch_is_faster(call.problem, card, dtype)
    if reason:
        return None, reason
    kernels = first_ready(route, device, dtype, lambda kernels: kernels.prepare_clip(call.problem))
    return kernels, "" if kernels else "no kernel route can run here"


def _memory_format(call: Call) -> torch.memory_format:
    return torch.channels_last_3d if call.channels_last else torch.contiguous_format


def on_kernels(kernels: KernelRoute, call: Call) -> torch.Tensor:
    shape = (len(call.x), len(call.weight), *(axis.output for axis in call.problem.axes))
    output = torch.empty(shape, dtype=call.x.dtype, device=call.x.device, memory_format=_memory_format(call))
    if output.numel():
        kernels.convolve_clip(call.problem, call.x, call.weight, call.bias, output)
    return output


def _on_torch(call: Call) -> torch.Tensor:
    problem, x = call.problem, call.x
    zeros = problem.padding_mode == "zeros"
    # torch pads with zeros, evenly, for free. The rest needs a copy.
    even = [min(pair) if zeros else 0 for pair in call.padding]
    rest = [side - free for pair, free in zip(call.padding[::-1], even[::-1], strict=True) for side in pair]
    if any(rest):
        # Autocast pads in fp32.
        x = F.pad(x, rest, mode="constant" if zeros else problem.padding_mode).to(x.dtype)
    strides, dilations = [axis.stride for axis in problem.axes], [axis.dilation for axis in problem.axes]
    if 2 in call.added_dims:
        # As a 3-D convolution of one frame it would be several times slower.
        planar = (strides[1:], even[1:], dilations[1:], problem.groups)
        output = torch_convolve(x[:, :, 0], call.weight[:, :, 0], call.bias, *planar).unsqueeze(2)
    else:
        output = torch_convolve(x, call.weight, call.bias, strides, even, dilations, problem.groups)
    return output.to(memory_format=_memory_format(call)) if call.channels_last else output.contiguous()


def _channel_padding(kernels: KernelRoute, problem: Problem) -> str:
    tile = kernels.choose_tile(problem)
    sides = ((problem.in_channels, tile.block_k, "in"), (problem.out_channels, tile.channels, "out"))
    padded = [f"{count} -> {round_up(count, unit)} {side}" for count, unit, side in sides if count % unit]
    return ", ".join(padded) or "none"
