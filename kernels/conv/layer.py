"""The fused convolution that every route implements.

It works on lists of (H, W, C) frames, each of which ends a window of `time_taps`:

    raw    = convolve(frames) + bias + residual
    normed = silu(raw / |raw| * gain + shift)    where |raw| is a pixel's length over its channels

With groups, the norm is instead a GroupNorm over each whole frame.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from ..layout.frames import ceil_div, new_frame

MAX_FRAMES = 8
"""The most new frames that one call takes."""

TINY = 1e-24


@dataclass(frozen=True)
class ConvLayer:
    """A layer's structure: everything but its values and the size of its frames."""

    in_channels: int
    out_channels: int
    time_taps: int
    space_taps: int
    upsample: bool = False
    """Enlarge the input 2x by repeating pixels first."""
    frame_split: int = 1
    """Each input frame gives this many output frames, from consecutive blocks of `out_channels` filters."""
    keeps_raw: bool = True
    norm: bool = False
    silu: bool = True
    float_output: bool = False
    """`raw` is contiguous fp32. Such a layer has no residual and no norm."""
    pixel_split: int = 1
    """Each pixel gives a square of this side, row by row, from consecutive blocks of a frame's filters."""
    padding_mode: str = "zeros"
    epsilon: float = TINY
    """Added to the square of a pixel's length, or to a group's variance."""
    zero_shift: bool = False
    """A promise that the norm's shift is all zeros, which lets a kernel skip it."""
    fp16_normed: bool = False
    """`normed` holds fp16 bits whatever its dtype says. Only routes on tensor cores can write and read those."""
    stride: int = 1
    time_stride: int = 1
    """Only every so many frames of a call, from its first, end a window."""
    pads_in_front: bool = True
    """Without, only the right and the bottom are padded."""
    norm_groups: int = 0
    """A layer that has any splits no frames."""
    near_taps: bool = False
    """A promise that each pixel of a 2x2 split has zeros for all but the 2x2 of its 3x3 taps that are nearest to it."""

    @property
    def has_four_phases(self) -> bool:
        """Whether the kernels run it as four 2x2 convolutions, with 4/9 of the work."""
        return self.upsample or self.near_taps

    @property
    def is_strided(self) -> bool:
        return self.stride * self.time_stride > 1

    @property
    def leading_padding(self) -> int:
        """Above and to the left."""
        return (self.space_taps - 1) // 2 * self.pads_in_front

    @property
    def scale(self) -> int:
        return 2 if self.upsample else self.pixel_split

    @property
    def filters(self) -> int:
        return self.frame_split * self.pixel_split**2 * self.out_channels

    @property
    def weight_count(self) -> int:
        return self.filters * self.in_channels * self.time_taps * self.space_taps**2

    def output_shape(self, height: int, width: int) -> tuple[int, int, int]:
        return ceil_div(height * self.scale, self.stride), ceil_div(width * self.scale, self.stride), self.out_channels


class ConvWeights(NamedTuple):
    """Before packing: weight (filters, I, T, H, W), bias (filters), and gain over shift (2, O) or nothing (0, O)."""

    weight: torch.Tensor
    bias: torch.Tensor
    affine: torch.Tensor


class ConvOutput(NamedTuple):
    """One frame for each output frame, or none where the layer does not ask for them."""

    raw: list[torch.Tensor]
    normed: list[torch.Tensor]


def new_output(layer: ConvLayer, frames: list[torch.Tensor]) -> ConvOutput:
    """Room for all that `layer` makes of `frames`."""
    like, count = frames[0], len(frames[:: layer.time_stride]) * layer.frame_split
    shape = layer.output_shape(*like.shape[:2])
    if layer.float_output:
        return ConvOutput([like.new_empty(shape, dtype=torch.float32) for _ in range(count)], [])
    return ConvOutput(
        *([new_frame(shape, like) for _ in range(count * kept)] for kept in (layer.keeps_raw, layer.norm))
    )
