"""How a convolution kernel multiplies and sums, and which operands are safe in fp16."""

from typing import NamedTuple

import torch


class Arithmetic(NamedTuple):
    """The default is the direct algorithm: every product, in the route's dtype, summed in fp32."""

    row_pairs: bool = False
    """Winograd F(2,3) down the rows, for 3x3 taps."""
    half_sums: bool = False
    """Short chains of row pairs' products are summed in fp16. The operands must be fp16 too."""
    fp16_operands: bool = False
    """The input frames and the weights are fp16, whatever the route's dtype is."""
    frame_pairs: bool = False
    """Winograd F(2,3) along time, for three time taps."""
    box_sums: bool = False
    """An upsampling as in box_upsampling.py."""
    squares: bool = False
    """Winograd F(4x4), as in winograd_squares.py."""

    def __str__(self) -> str:
        return f"{self.name}, {'fp16 chains' if self.half_sums else 'fp32 sums'}" if self.row_pairs else self.name

    @property
    def name(self) -> str:
        if self.has_pairs:
            return "row pairs" if self.row_pairs else "frame pairs"
        return "box sums" if self.box_sums else "squares" if self.squares else "direct"

    @property
    def has_pairs(self) -> bool:
        return self.row_pairs or self.frame_pairs

    @property
    def relative_time(self) -> float:
        """Beside the direct algorithm's, on the cards that take this arithmetic."""
        if self.row_pairs:
            return 0.45 if self.half_sums else 0.85
        return 0.78 if self.frame_pairs else 0.65 if self.box_sums else 1

    def operand_dtype(self, route_dtype: torch.dtype) -> torch.dtype:
        return torch.float16 if self.fp16_operands else route_dtype


DIRECT = Arithmetic()

_FP16_MAX = torch.finfo(torch.float16).max
# Below this, values lose digits as fp16's subnormal numbers.
FAINT = 1e-4
_SAMPLES = 4096


class Magnitudes(NamedTuple):
    longest: float
    """The greatest Euclidean length of a pixel, or of a filter."""
    typical: float
    """Of one value."""


def typical_magnitude(values: torch.Tensor) -> float:
    return float(values.flatten()[:: values.numel() // _SAMPLES | 1].float().abs().mean())


def fits_fp16(pixels: Magnitudes, filters: Magnitudes, time_taps: int) -> bool:
    """Whether pairs can neither overflow fp16 nor lose digits. NaN gives False."""
    # A product reads the sum of two pixels for each tap across and in time. Its taps are no longer than the filter, so
    # by Cauchy and Schwarz this bounds any part of its sum.
    chain = 2 * pixels.longest * (3 * time_taps) ** 0.5 * filters.longest
    # Winograd's squares stay within that bound too. Half the range is left for rounding.
    has_room = all(value < _FP16_MAX / 2 for value in (2 * pixels.longest, filters.longest, chain))
    return has_room and all(
        value >= FAINT for value in (pixels.typical, filters.typical, pixels.typical * filters.typical)
    )
