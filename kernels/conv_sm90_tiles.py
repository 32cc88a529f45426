"""Which tile the Hopper convolution uses for a layer. It never depends on the size of the frames."""

import functools
from dataclasses import dataclass

from ..errors import RouteError
from .conv import ConvLayer
from .frames import ceil_div, round_up

BLOCK_K = 32
TILE_HEIGHT = 16
MAX_TIME_TAPS = 3
MAX_FRAME_SPLIT = 2
HOPPER_SHARED_BYTES = 227 * 1024

# Tile width by tile channels: as wide as 192 sums to a thread allow.
_TILE_WIDTHS = {32: 32, 64: 32, 96: 32, 128: 24, 192: 16}
_FLOAT_OUTPUT_CHANNELS, _FLOAT_OUTPUT_WIDTH = 8, 32
_ROW_BYTES = BLOCK_K * 2
_ALIGNMENT = 1024
_ALIGNMENT_AND_BARRIER_BYTES = 2048
_MIN_PATCH_STAGES, _MAX_WEIGHT_STAGES = 3, 12


@dataclass(frozen=True)
class Tile:
    channels: int
    width: int
    taps: int
    """1 or 3; or 2, for the phases that a 3x3 kernel after upsampling folds into."""
    float_output: bool

    @property
    def patch_box(self) -> tuple[int, int, int]:
        return BLOCK_K, self.width + self.taps - 1, TILE_HEIGHT + self.taps - 1

    @property
    def stages(self) -> tuple[int, int]:
        """Depths of the patch and weight rings, which share the card's shared memory and run equally far ahead."""
        _, patch_width, patch_height = self.patch_box
        patch_bytes = round_up(patch_width * patch_height * _ROW_BYTES, _ALIGNMENT)
        tap_row_bytes = self.taps * self.channels * _ROW_BYTES
        room = HOPPER_SHARED_BYTES - _ALIGNMENT_AND_BARRIER_BYTES
        patches = max(_MIN_PATCH_STAGES, room // (patch_bytes + self.taps * tap_row_bytes))
        return patches, min(_MAX_WEIGHT_STAGES, (room - patches * patch_bytes) // tap_row_bytes)

    def count_across(self, channels: int) -> int:
        return ceil_div(channels, self.channels)


@functools.cache
def choose_tile(layer: ConvLayer) -> Tile:
    """The tile for `layer`, or a RouteError that says why there is none."""
    if layer.space_taps not in (1, 3) or layer.time_taps > MAX_TIME_TAPS:
        size = f"{layer.time_taps}x{layer.space_taps}x{layer.space_taps}"
        raise RouteError(f"it has no kernel for a {size} convolution")
    if layer.frame_split > MAX_FRAME_SPLIT:
        raise RouteError(f"it splits a frame into at most {MAX_FRAME_SPLIT}, not {layer.frame_split}")
    if layer.upsample and (layer.space_taps != 3 or layer.frame_split != 1):
        raise RouteError("it folds upsampling only into a 3x3 convolution that does not split frames")

    taps = 2 if layer.upsample else layer.space_taps
    if layer.float_output:
        return Tile(_FLOAT_OUTPUT_CHANNELS, _FLOAT_OUTPUT_WIDTH, taps, float_output=True)
    # Fewest tiles first, since a single one lets the norm fuse; then the least padding.
    channels = min(_TILE_WIDTHS, key=lambda channels: (ceil_div(layer.out_channels, channels), channels))
    return Tile(channels, _TILE_WIDTHS[channels], taps, float_output=False)
