"""How many tiles one Winograd call has, and what they take in its workspace. Plain numbers, with no tensors."""

import functools
from dataclasses import dataclass

import torch

from ..gemm.route import SLAB_UNIT
from ..layout.frames import RUN, bytes_of, ceil_div, round_up
from .layer import ConvLayer
from .winograd_transforms import KERNEL, LINES, TileShape

# Of everything that is transformed. bf16 has too few digits for what the transforms amplify.
TRANSFORMED_DTYPE = torch.float16
ELEMENT_BYTES = bytes_of(TRANSFORMED_DTYPE)
MOST_BAND_BYTES = 2 * 2**30
"""Tiles go in bands, and each band reads all the weights again."""
# Slabs in space lie a whole frame apart, so one product's share of a band has to stay in the L2 cache.
_MOST_BAND_BYTES_IN_SPACE = 512 * 2**20


@dataclass(frozen=True)
class Sizes:
    """In elements, unless a name says bytes."""

    layer: ConvLayer
    height: int
    width: int
    frames: int
    time_taps: int
    shape: TileShape

    @functools.cached_property
    def lines(self) -> int:
        return self.frames if self.shape.along_time else self.height

    @functools.cached_property
    def sheets(self) -> int:
        return self.height if self.shape.along_time else self.frames

    @functools.cached_property
    def slabs(self) -> int:
        return KERNEL if self.shape.along_time else self.time_taps

    @functools.cached_property
    def tiles_across(self) -> int:
        return ceil_div(self.width, self.shape.width)

    @functools.cached_property
    def tiles(self) -> int:
        """In one sheet."""
        return ceil_div(self.lines, LINES) * self.tiles_across

    @functools.cached_property
    def slab(self) -> int:
        return round_up(self.layer.in_channels, SLAB_UNIT)

    @functools.cached_property
    def channels(self) -> int:
        return round_up(self.layer.out_channels, RUN)

    @functools.cached_property
    def columns(self) -> int:
        return self.layer.filters // self.layer.out_channels * self.channels

    @functools.cached_property
    def input_sheets(self) -> int:
        return self.sheets + self.slabs - 1

    @functools.cached_property
    def weights(self) -> int:
        return self.shape.products * self.columns * self.slabs * self.slab

    @functools.cached_property
    def per_tile(self) -> int:
        return self.shape.products * (self.input_sheets * self.slab + self.sheets * self.columns)

    def workspace_bytes(self, band_bytes: int) -> int:
        """Enough for any smaller call too."""
        return (self.weights + self._tiles_in_band(band_bytes) * self.per_tile) * ELEMENT_BYTES

    def bands(self, workspace_bytes: int) -> range:
        """The first tile of each."""
        band_bytes = workspace_bytes - self.weights * ELEMENT_BYTES
        assert band_bytes >= self.per_tile * ELEMENT_BYTES
        return range(0, self.tiles, self._tiles_in_band(band_bytes))

    def _tiles_in_band(self, band_bytes: int) -> int:
        """One at least, and the bands are as even as they can be."""
        limit = min(band_bytes, MOST_BAND_BYTES if self.shape.along_time else _MOST_BAND_BYTES_IN_SPACE)
        return ceil_div(self.tiles, ceil_div(self.tiles, max(1, limit // ELEMENT_BYTES // self.per_tile)))
