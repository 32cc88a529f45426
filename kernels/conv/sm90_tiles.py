"""Which tile the Hopper convolution uses, and how its rings share the card's shared memory."""

from ...errors import UnsuitedRouteError
from ..layout.frames import round_up
from ..runtime.card import Card
from ..runtime.wgmma import ALIGNMENT_AND_BARRIER_BYTES
from .problem import Problem, Storage, Tile, cheapest_channels

HOPPER_SHARED_BYTES = 227 * 1024

_BLOCK_K, _TILE_HEIGHT = 32, 16
# Tile width by tile channels: as wide as 192 sums per thread allow.
_TILE_WIDTHS = {32: 32, 64: 32, 96: 32, 128: 24, 160: 16, 192: 16}
# Width and height by tile channels, for the sums of two frames. 128 channels leave registers for a third consumer.
_PAIR_SHAPES = {96: (16, 16), 128: (8, 24), 160: (8, 16), 192: (8, 16)}
_NARROW_CHANNELS, _NARROW_WIDTH = 8, 32
# Only a network's last layer, which has few channels, stores floats. LTX's has 48.
_HEAD_CHANNELS = 48, 64
_MAX_STRIDE = 4
_MULTIPLY_ADDS_OF_A_LONG_TILE = 3e8  # about 0.1 ms
_ROW_BYTES = _BLOCK_K * 2
_ALIGNMENT = 1024
_MIN_PATCH_STAGES, _MAX_WEIGHT_STAGES = 3, 12


def ring_stages(tile: Tile) -> tuple[int, int]:
    """Depths of the patch and weight rings, which run equally far ahead."""
    patch_bytes = round_up(tile.patch_pixels * _ROW_BYTES, _ALIGNMENT) * (1 + tile.arithmetic.frame_pairs)
    tap_row_bytes = tile.taps * tile.channels * _ROW_BYTES
    room = HOPPER_SHARED_BYTES - ALIGNMENT_AND_BARRIER_BYTES
    # Half of the phases of box sums have a single row of taps.
    step_bytes = patch_bytes + (2 * tile.taps - tile.arithmetic.box_sums) * tap_row_bytes // 2
    patches = max(_MIN_PATCH_STAGES, room // step_bytes)
    return patches, min(_MAX_WEIGHT_STAGES, (room - patches * patch_bytes) // tap_row_bytes)


def block_count(problem: Problem, tile: Tile, card: Card) -> int:
    """Short tiles go to blocks that stay, and load the next while they store the last.

    Long ones get a block each. Tiles at an edge are quicker, and the card's own scheduler then evens that out.
    """
    is_long = tile.width * tile.height * tile.weights_in_tile(problem) >= _MULTIPLY_ADDS_OF_A_LONG_TILE
    return tile.count(problem) if is_long else card.multiprocessors


def can_pad(problem: Problem) -> bool:
    depth = 1 if problem.patch_taps == 3 else 0
    return problem.padding_mode == "zeros" or max(problem.y.overhang, problem.x.overhang) <= depth


def is_wide(problem: Problem) -> bool:
    """Whether it has 3x3 taps, and so many channels that the tensor cores bound it."""
    has_filters = cheapest_channels(problem.out_channels, tuple(_TILE_WIDTHS)) in _PAIR_SHAPES
    return problem.patch_taps == 3 and problem.storage == Storage.RUNS and has_filters


def choose_tile(problem: Problem) -> Tile:
    """The tile for `problem`, or an UnsuitedRouteError that says why there is none."""
    if not can_pad(problem):
        raise UnsuitedRouteError(
            f"it pads height and width by {problem.padding_mode} only one pixel deep, for 3x3 taps without stride"
        )
    for axis in (problem.y, problem.x):
        if axis.stride > _MAX_STRIDE:
            raise UnsuitedRouteError(f"its copy engine takes strides up to {_MAX_STRIDE}, not {axis.stride}")

    floats = problem.storage == Storage.FLOATS
    if problem.storage != Storage.RUNS and problem.out_channels <= _NARROW_CHANNELS * (1 + floats):
        channels, width = round_up(problem.out_channels, _NARROW_CHANNELS), _NARROW_WIDTH
    elif floats:
        channels, width = cheapest_channels(problem.out_channels, _HEAD_CHANNELS), _NARROW_WIDTH
    else:
        channels = cheapest_channels(problem.out_channels, tuple(_TILE_WIDTHS))
        width = _TILE_WIDTHS[channels]
    # The tensor cores wait for this kernel's epilogue, so it pays to compile one without what the norm does not need.
    shifts, in_fp16 = (needs and problem.out_channels <= channels for needs in (problem.shifts, problem.fp16_normed))
    if shifts and in_fp16 and channels == 96:
        width = 24  # Such an epilogue would spill beside the sums of 32 columns.
    shape = _PAIR_SHAPES[channels] if problem.arithmetic.frame_pairs else (width, _TILE_HEIGHT)
    return Tile(channels, *shape, problem.patch_taps, _BLOCK_K, problem.storage, shifts, problem.arithmetic, in_fp16)
