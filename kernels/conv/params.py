"""The argument of the convolution kernels; conv_problem.cuh holds the same structures."""

import ctypes
import functools

from ..layout.frames import RUN, ceil_div
from ..runtime.launch import fields
from .divisor import Divisor, divisor_of
from .layer import MAX_FRAMES
from .problem import PADDING_MODES, Axis, Problem, Tile

MAX_TIME_TAPS, MAX_FRAME_SPLIT = 3, 2
"""Limits for frames that come as a list, since each takes a place in the kernel's argument."""
MAX_INPUTS, MAX_OUTPUTS = MAX_FRAMES + MAX_TIME_TAPS - 1, MAX_FRAMES * MAX_FRAME_SPLIT


class Geometry(ctypes.Structure):
    _fields_ = (
        *fields(ctypes.c_int64, "item_stride frame_stride channel_stride"),
        ("pixel_stride", ctypes.c_int),
        *fields(ctypes.c_int * len(Axis._fields), "time y x"),
        ("groups", ctypes.c_int),
        *fields(Divisor, "frame_split scale weight_tiles output_frames tiles_x tiles_y channel_tiles"),
        *fields(ctypes.c_int, "in_runs k_blocks out_channels listed padding_mode time_padding_mode silu fp16_normed"),
        ("epsilon", ctypes.c_float),
        ("odd_start", ctypes.c_int),
    )


class ProblemParams(ctypes.Structure):
    _fields_ = (
        ("geometry", Geometry),
        *fields(ctypes.c_void_p * MAX_OUTPUTS, "residual raw normed"),
        *fields(ctypes.c_void_p, "weights bias affine"),
    )


def tile_defines(tile: Tile, params: type[ctypes.Structure]) -> dict[str, int]:
    return {
        "TAPS": tile.taps,
        "STORAGE": int(tile.storage),
        "TILE_CHANNELS": tile.channels,
        "TILE_WIDTH": tile.width,
        "TILE_HEIGHT": tile.height,
        "BLOCK_K": tile.block_k,
        "ROW_PAIRS": int(tile.arithmetic.row_pairs),
        "FRAME_PAIRS": int(tile.arithmetic.frame_pairs),
        "WITH_SHIFT": int(tile.with_shift),
        "MAX_INPUTS": MAX_INPUTS,
        "MAX_OUTPUTS": MAX_OUTPUTS,
        "PARAMS_BYTES": ctypes.sizeof(params),
    }


@functools.lru_cache(maxsize=1024)
def geometry_of(
    problem: Problem,
    tile: Tile,
    strides: tuple[int, int, int, int],
    listed: bool,
    silu: bool = False,
    fp16_normed: bool = False,
    epsilon: float = 0,
) -> Geometry:
    """`strides` are the output's, by item, frame, channel and pixel."""
    return Geometry(
        *strides,
        time=tuple(problem.time),
        y=tuple(problem.y),
        x=tuple(problem.x),
        groups=problem.groups,
        frame_split=divisor_of(problem.frame_split),
        scale=divisor_of(problem.scale),
        weight_tiles=divisor_of(tile.weight_tiles(problem)),
        output_frames=divisor_of(tile.tiles_in_time(problem)),
        tiles_x=divisor_of(ceil_div(problem.x.output, tile.width)),
        tiles_y=divisor_of(tile.rows_of_tiles(problem)),
        channel_tiles=divisor_of(tile.channel_tiles(problem)),
        in_runs=ceil_div(problem.in_channels, RUN),
        k_blocks=tile.k_blocks(problem),
        out_channels=problem.out_channels,
        listed=listed,
        padding_mode=PADDING_MODES.index(problem.padding_mode),
        # In a list, any other padding is among the frames already.
        time_padding_mode=PADDING_MODES.index("zeros" if listed else problem.padding_mode),
        silu=silu,
        fp16_normed=fp16_normed,
        epsilon=epsilon,
        odd_start=problem.odd_start,
    )
