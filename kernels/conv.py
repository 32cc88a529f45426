"""The fused convolution that every route implements.

It works on lists of (H, W, C) frames, is causal in time, and pads with zeros in time and space:

    raw    = convolve(frames) + bias + residual
    normed = silu(raw / |raw| * gain)            where |raw| is a pixel's length over its channels
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch

MAX_FRAMES = 8
"""The most new frames that one call takes."""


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

    def output_shape(self, height: int, width: int) -> tuple[int, int, int]:
        scale = 2 if self.upsample else 1
        return height * scale, width * scale, self.out_channels


class ConvWeights(NamedTuple):
    """Before packing: weight (frame_split * O, I, T, H, W), bias (frame_split * O) and gain (O, or empty)."""

    weight: torch.Tensor
    bias: torch.Tensor
    gain: torch.Tensor


class ConvOutput(NamedTuple):
    """One frame for each output frame, or none where the layer does not ask for them."""

    raw: list[torch.Tensor]
    normed: list[torch.Tensor]


class Route(Protocol):
    """One way to run convolutions, on one device in one dtype."""

    device: torch.device
    dtype: torch.dtype

    @property
    def name(self) -> str: ...

    def prepare(self, layers: Iterable[ConvLayer]) -> None:
        """Get ready to run `layers`, or raise RouteError with the reason."""

    def pack(self, layer: ConvLayer, weights: ConvWeights) -> ConvWeights:
        """Rearrange fp32 weights for `convolve`."""

    def convolve(
        self,
        layer: ConvLayer,
        packed: ConvWeights,
        history: list[torch.Tensor],
        frames: list[torch.Tensor],
        residuals: list[torch.Tensor],
    ) -> ConvOutput:
        """`history` is the `time_taps - 1` frames before `frames`, or fewer at the start of a clip.

        `residuals` is empty, or holds an earlier `raw` of this route for each output frame.
        """

    def scratch_bytes(self, layer: ConvLayer, height: int, width: int) -> int:
        """Memory that `convolve` needs beyond its inputs and outputs, for input frames of this size."""
