"""Which tile the Hopper convolution uses, and how its rings share the card's shared memory."""

from ..errors import UnsuitedRouteError
from .frames import round_up
from .problem import Problem, Storage, Tile, cheapest_channels

HOPPER_SHARED_BYTES = 227 * 1024

_BLOCK_K, _TILE_HEIGHT = 32, 16
# Tile width by tile channels: as wide as 192 sums to a thread allow.
_TILE_WIDTHS = {32: 32, 64: 32, 96: 32, 128: 24, 160: 16, 192: 16}
_NARROW_CHANNELS, _NARROW_WIDTH = 8, 32
_MAX_STRIDE = 4
_ROW_BYTES = _BLOCK_K * 2
_ALIGNMENT = 1024
_ALIGNMENT_AND_BARRIER_BYTES = 2048
_MIN_PATCH_STAGES, _MAX_WEIGHT_STAGES = 3, 12


def ring_stages(tile: Tile) -> tuple[int, int]:
    """Depths of the patch and weight rings, which run equally far ahead."""
    patch_bytes = round_up(tile.patch_pixels * _ROW_BYTES, _ALIGNMENT)
    tap_row_bytes = tile.taps * tile.channels * _ROW_BYTES
    room = HOPPER_SHARED_BYTES - _ALIGNMENT_AND_BARRIER_BYTES
    patches = max(_MIN_PATCH_STAGES, room // (patch_bytes + tile.taps * tap_row_bytes))
    return patches, min(_MAX_WEIGHT_STAGES, (room - patches * patch_bytes) // tap_row_bytes)


def choose_tile(problem: Problem) -> Tile:
    """The tile for `problem`, or an UnsuitedRouteError that says why there is none."""
    for axis in (problem.y, problem.x):
        last_position = (axis.output - 1) * axis.stride + (axis.taps - 1) * axis.dilation - axis.padding
        if problem.padding_mode != "zeros" and (axis.padding > 0 or last_position >= axis.input):
            raise UnsuitedRouteError(f"its copy engine pads height and width with zeros, not by {problem.padding_mode}")
        if axis.stride > _MAX_STRIDE:
            raise UnsuitedRouteError(f"its copy engine takes strides up to {_MAX_STRIDE}, not {axis.stride}")

    few_elements = problem.storage == Storage.ELEMENTS and problem.out_channels <= _NARROW_CHANNELS
    if few_elements or problem.storage == Storage.FLOATS:
        return Tile(_NARROW_CHANNELS, _NARROW_WIDTH, _TILE_HEIGHT, problem.patch_taps, _BLOCK_K, problem.storage)
    channels = cheapest_channels(problem.out_channels, tuple(_TILE_WIDTHS))
    return Tile(channels, _TILE_WIDTHS[channels], _TILE_HEIGHT, problem.patch_taps, _BLOCK_K, problem.storage)
