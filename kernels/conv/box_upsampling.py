"""A 3x3 convolution after 2x nearest upsampling, in 9 products for each small pixel where folding takes 16.

Repeating pixels is the same as putting zeros between them and then summing each 2x2 box, and that sum can as well come
after the convolution. Along one axis, with taps g and small pixels x:

    term[2i] = g0 x[i-1] + g2 x[i]      term[2i+1] = g1 x[i]      output[n] = term[n] + term[n+1]

The convolution kernel stores the terms. The pass that a wide layer needs anyway for its norm sums them, and also
enlarges the shortcut. An output reads nothing beyond the layer's reach, so no bit depends on the plan.
"""

import ctypes
import functools
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from ..layout.enlarge import SmallFrame, small_frame
from ..layout.frames import RUN, addresses, bytes_of, ceil_div, round_up
from ..runtime.compiler import Variant
from ..runtime.launch import fields, load_kernel
from ..runtime.target import Target
from .kernel_route import KernelMethod
from .layer import ConvOutput, ConvWeights
from .method import ConvCall
from .pack_weights import four_phases

_THREADS, _LANES = 128, 32
# A larger frame's terms are made in bands of rows.
_BAND_BYTES = 256 * 2**20


class _Params(ctypes.Structure):
    _fields_ = (
        ("shortcut", SmallFrame),
        *fields(ctypes.c_void_p, "terms raw normed gain shift"),
        *fields(ctypes.c_uint32, "runs height width silu as_fp16"),
        ("epsilon", ctypes.c_float),
    )


@functools.cache
def box_sums_variant(target: Target) -> Variant:
    return target.variant("box_sums", {"THREADS": _THREADS, "PARAMS_BYTES": ctypes.sizeof(_Params)})


def _by_parity(kernel: torch.Tensor, dim: int) -> list[torch.Tensor]:
    before, centre, after = kernel.unbind(dim)
    return [torch.stack([before, after], dim), torch.stack([centre, torch.zeros_like(centre)], dim)]


@dataclass(frozen=True, eq=False)
class BoxUpsampling(KernelMethod):
    """For a layer with one time tap and a channel norm."""

    enlarges_residuals = needs_workspace = True

    @property
    def variants(self) -> tuple[Variant, ...]:
        return self.variant, box_sums_variant(self.route.target)

    def _row_bytes(self, width: int) -> int:
        """Of the terms of one small row."""
        return 4 * (width + 1) * round_up(self.layer.out_channels, RUN) * bytes_of(self.route.dtype)

    def workspace_bytes(self, height: int, width: int) -> int:
        row = self._row_bytes(width)
        return min((height + 1) * row, max(_BAND_BYTES, 2 * row))

    def _in_phases(self, weight: torch.Tensor, bias: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        # Every box holds one term of each phase.
        return four_phases(weight, _by_parity), F.pad(bias, (3 * len(bias), 0))

    def convolve(self, weights: ConvWeights, call: ConvCall) -> None:
        layer, (top, left), (raws, normeds) = self.layer, call.corner, call.output
        height, width, channels = len(normeds[0]) // 2, normeds[0].shape[1] // 2, layer.out_channels
        bands = ceil_div(height, self.workspace_bytes(height, width) // self._row_bytes(width) - 1)
        step, affine = ceil_div(height, bands), addresses(weights.affine)
        assert call.workspace is not None
        band = call.workspace[: (step + 1) * self._row_bytes(width)]
        scratch = band.view(self.route.dtype).view(2 * step + 2, 2 * width + 2, -1)
        kernel = load_kernel(box_sums_variant(self.route.target), scratch.device)
        for index, (frame, raw, normed) in enumerate(zip(call.frames, raws or normeds, normeds, strict=True)):
            for first in range(0, height, step):
                rows = min(step, height - first)
                terms = ConvOutput([scratch[: 2 * rows + 2]], [])
                self._launch(weights, ConvCall([], [frame], [], terms, (top + first, left)), terms)
                shortcut = SmallFrame()
                if call.residuals:
                    shortcut = small_frame(call.residuals[index][top + first :, left:], channels)
                params = _Params(
                    shortcut, *addresses((scratch, raw[2 * first], normed[2 * first])), *affine,
                    ceil_div(channels, RUN), rows, width, layer.silu, layer.fp16_normed, layer.epsilon,
                )  # fmt: skip
                kernel.launch((ceil_div(rows * width * _LANES, _THREADS), 1), _THREADS, params)
