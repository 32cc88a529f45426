"""The engine's kernels' checks against a known answer."""

import torch
import torch.nn.functional as F

from .conv.arithmetic import DIRECT, Arithmetic
from .conv.fused_attention import FusedAttention
from .conv.kernel_route import SELF_TEST_LAYER, KernelMethod, KernelRoute
from .conv.layer import ConvWeights, new_output
from .conv.method import ConvCall
from .conv.winograd import Winograd
from .runtime.trust import check_none_wrong, trit_source

# Frames that overhang the tiles in every direction.
FRAMES, HEIGHT, WIDTH = 2, 19, 35
_NORM_TOLERANCE = 0.02
# Of the sums and of the norm. Winograd's rounding stays below the 1 by which a single wrong term would change a sum.
_EXACT, _BY_WINOGRAD = (0, _NORM_TOLERANCE), (0.9, 3 * _NORM_TOLERANCE)


def check_known_answer(route: KernelRoute, arithmetic: Arithmetic = DIRECT) -> None:
    """Raise RouteError unless `route` convolves correctly. The answer comes from the CPU, not from cuDNN or cuBLAS."""
    method = route.self_test_method(arithmetic)
    _check_convolution(method, method.workspace_bytes(HEIGHT, WIDTH), *(_BY_WINOGRAD if arithmetic.squares else _EXACT))


def check_winograd(winograd: Winograd) -> None:
    method = winograd.method(SELF_TEST_LAYER)
    winograd.route.prepare_methods([method])
    _check_convolution(method, method.winograd_bytes(HEIGHT, WIDTH, FRAMES, SELF_TEST_LAYER.time_taps), *_BY_WINOGRAD)


def check_attention(route: KernelRoute, attention: FusedAttention) -> None:
    """More keys than one round takes, and more queries than one block."""
    trits = trit_source(route)
    query, key, value = 4 * trits(140, attention.channels), *trits(2, 260, attention.channels)
    expected = torch.softmax(query @ key.T / attention.channels**0.5, dim=1) @ value
    operands = [operand.to(route.dtype).to(route.device) for operand in (query, key, value)]
    attention.attend([operands], operands[:1])
    check_none_wrong(~((operands[0].cpu() - expected).abs() <= _NORM_TOLERANCE))


def _check_convolution(method: KernelMethod, workspace_bytes: int, raw_tolerance: float, norm_tolerance: float) -> None:
    route, layer = method.route, method.layer
    trits = trit_source(route)
    # The sums are integers below 256, which even bf16 holds exactly.
    channels = layer.out_channels
    length = FRAMES * method.blocks.frames  # The first pair has only zeros before it.
    clip, residuals = trits(layer.in_channels, length, HEIGHT, WIDTH), trits(length, HEIGHT, WIDTH, channels)
    gain, shift = 8 + trits(channels), trits(channels) * (not layer.zero_shift)
    weight = trits(channels, layer.in_channels, layer.time_taps, 3, 3)
    weights = ConvWeights(weight, trits(channels), torch.stack([gain, shift]))
    large, added = (F.interpolate(own, scale_factor=layer.scale) for own in (clip, residuals.permute(3, 0, 1, 2)))
    padded = F.pad(large, (1, 1, 1, 1, layer.time_taps - 1, 0))
    raw = (F.conv3d(padded, weight, weights.bias) + added).permute(1, 2, 3, 0)
    normed = F.silu(F.normalize(raw, dim=-1) * gain + shift)

    def frames(clip: torch.Tensor, dtype: torch.dtype = route.dtype) -> list[torch.Tensor]:
        return list(clip.contiguous().to(dtype).view(route.dtype).to(route.device))

    packed = method.pack(ConvWeights(*(part.float().to(route.device) for part in weights)))
    inputs = frames(clip.permute(1, 2, 3, 0), method.arithmetic.operand_dtype(route.dtype))
    output = new_output(layer, inputs)
    workspace = torch.empty(workspace_bytes, dtype=torch.uint8, device=route.device)
    packed.convolve(ConvCall([], inputs, frames(residuals), output, workspace=workspace))
    got_raw, got_normed = (torch.stack([frame.cpu() for frame in part]).double() for part in output)
    check_none_wrong(~(((got_raw - raw).abs() <= raw_tolerance) & ((got_normed - normed).abs() <= norm_tolerance)))
