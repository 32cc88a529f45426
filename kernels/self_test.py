"""A route's check against a known answer: a kernel that loads may still be wrong on a machine that we never saw."""

import zlib
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F

from ..errors import RouteError
from .conv.layer import ConvLayer, Convolve, ConvWeights, Route, new_output

if TYPE_CHECKING:
    from .conv.kernel_route import KernelRoute
    from .gemm.route import GemmRoute

# Wan 2.1's main kernel, on frames that overhang its tiles in every direction.
LAYER = ConvLayer(in_channels=40, out_channels=96, time_taps=3, space_taps=3, norm=True)
FRAMES, HEIGHT, WIDTH = 2, 19, 35
_NORM_TOLERANCE = 0.02


def _trit_source(route: "Route | GemmRoute") -> Callable[..., torch.Tensor]:
    # Seeded by the route, or one that wrote nothing could pass on what another left in the same memory.
    generator = torch.Generator("cpu").manual_seed(zlib.crc32(f"{route.name} {route.dtype}".encode()))
    return lambda *shape: torch.randint(-1, 2, shape, generator=generator, dtype=torch.float64, device="cpu")


def _check_none(wrong: torch.Tensor) -> None:
    if wrong.any():
        raise RouteError(
            f"its self-test got {int(wrong.sum())} of {wrong.numel()} values wrong. "
            "Update the driver, undo any overclocking, and report it with the output of `tacit doctor`"
        )


def check_known_answer(route: "KernelRoute") -> None:
    """Raise RouteError unless `route` convolves correctly. The answer comes from the CPU, not from cuDNN or cuBLAS."""
    _check_convolution(route, route.self_test_layer, route.convolve, raw_tolerance=0, norm_tolerance=_NORM_TOLERANCE)


def check_winograd(route: Route, convolve: Convolve) -> None:
    """Its rounding stays below the 1 by which a single wrong term would change a sum."""
    _check_convolution(route, LAYER, convolve, raw_tolerance=0.9, norm_tolerance=3 * _NORM_TOLERANCE)


def _check_convolution(
    route: Route, layer: ConvLayer, convolve: Convolve, raw_tolerance: float, norm_tolerance: float
) -> None:
    trits = _trit_source(route)
    # The sums are integers below 256, which even bf16 holds exactly.
    channels = layer.out_channels
    clip, residuals = trits(layer.in_channels, FRAMES, HEIGHT, WIDTH), trits(FRAMES, HEIGHT, WIDTH, channels)
    gain, shift = 8 + trits(channels), trits(channels) * (not layer.zero_shift)
    weights = ConvWeights(trits(channels, layer.in_channels, 3, 3, 3), trits(channels), torch.stack([gain, shift]))
    raw = F.conv3d(F.pad(clip, (1, 1, 1, 1, 2, 0)), weights.weight, weights.bias).permute(1, 2, 3, 0) + residuals
    normed = F.silu(F.normalize(raw, dim=-1) * gain + shift)

    def frames(clip: torch.Tensor) -> list[torch.Tensor]:
        return list(clip.contiguous().to(route.dtype).to(route.device))

    packed = route.pack(layer, ConvWeights(*(part.float().to(route.device) for part in weights)))
    inputs = frames(clip.permute(1, 2, 3, 0))
    output = new_output(layer, inputs)
    convolve(layer, packed, [], inputs, frames(residuals), output)
    got_raw, got_normed = (torch.stack([frame.cpu() for frame in part]).double() for part in output)
    _check_none(~(((got_raw - raw).abs() <= raw_tolerance) & ((got_normed - normed).abs() <= norm_tolerance)))


def check_known_product(route: "GemmRoute") -> None:
    """The same for matrix products, with B stored either way."""
    trits = _trit_source(route)
    a, b, bias = trits(2, 35, 136), trits(2, 136, 40), trits(40)
    expected = a @ b + bias
    a, b, bias = (operand.to(route.dtype).to(route.device) for operand in (a, b, bias))
    for stored in (b, b.mT.contiguous().mT):
        _check_none(route.product(a, stored, bias).cpu() != expected)
