"""A convolution as the kernels see it, and the tile that it is cut into. Plain numbers, with no tensors."""

import enum
import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

from ..layout.frames import ceil_div
from .arithmetic import DIRECT, Arithmetic
from .layer import ConvLayer

PADDING_MODES = ("zeros", "replicate", "reflect")

Window = tuple[int, int, int]
"""Along one axis, before any upsampling: the input's length, where in it the output starts, and the output's length."""


class Storage(enum.IntEnum):
    """How results are written; the same numbers as in conv_problem.cuh."""

    RUNS = 0
    ELEMENTS = 1
    FLOATS = 2


class Axis(NamedTuple):
    input: int
    output: int
    taps: int
    stride: int = 1
    dilation: int = 1
    padding: int = 0
    """In front. What lies behind follows from `output`."""

    @property
    def overhang(self) -> int:
        """How far the taps reach past either end of the input."""
        last_position = (self.output - 1) * self.stride + (self.taps - 1) * self.dilation - self.padding
        return max(0, self.padding, last_position + 1 - self.input)


@dataclass(frozen=True)
class Problem:
    time: Axis
    y: Axis
    x: Axis
    in_channels: int
    out_channels: int
    """Per group, as `in_channels` is."""
    items: int = 1
    groups: int = 1
    padding_mode: str = "zeros"
    storage: Storage = Storage.RUNS
    upsample: bool = False
    frame_split: int = 1
    scale: int = 1
    """Each position gives a square of this side."""
    shifts: bool = False
    """Whether a norm follows whose shift may be other than zero."""
    arithmetic: Arithmetic = DIRECT
    odd_start: bool = False
    """Whether the output starts with the second of a pair. Rows and frames pair alike in every part of a clip."""
    fp16_normed: bool = False

    @property
    def axes(self) -> tuple[Axis, Axis, Axis]:
        return self.time, self.y, self.x

    @property
    def phases(self) -> int:
        return self.frame_split * self.scale**2

    @property
    def patch_taps(self) -> int:
        """The side of the square of taps that one patch of input serves."""
        if self.upsample:
            return 2
        return 3 if all((a.taps, a.stride, a.dilation) == (3, 1, 1) for a in (self.y, self.x)) else 1

    @property
    def kernel_taps(self) -> int:
        return self.time.taps * self.y.taps * self.x.taps

    @property
    def packed_taps(self) -> int:
        """Along their axis, pairs have four taps for the kernel's three."""
        return (self.time.taps + self.arithmetic.frame_pairs) * (self.y.taps + self.arithmetic.row_pairs) * self.x.taps

    @property
    def flops(self) -> int:
        outputs = (self.items, self.groups, self.phases, self.time.output, self.y.output, self.x.output)
        return 2 * math.prod(outputs) * self.out_channels * self.in_channels * self.kernel_taps


def problem_of(
    layer: ConvLayer,
    arithmetic: Arithmetic = DIRECT,
    rows: Window = (1, 0, 1),
    columns: Window = (1, 0, 1),
    history: int = 0,
    frames: int = 1,
    odd_start: bool = False,
) -> Problem:
    """The defaults serve for choosing a tile, which never depends on the frames."""
    taps, made = 2 if layer.has_four_phases else layer.space_taps, ceil_div(frames, layer.time_stride)
    y, x = (
        Axis(side, length, taps, layer.stride, padding=layer.leading_padding - first)
        for side, first, length in (rows, columns)
    )
    return Problem(
        Axis(history + frames, made, layer.time_taps, layer.time_stride, padding=layer.time_taps - 1 - history),
        y,
        x,
        layer.in_channels,
        layer.out_channels,
        padding_mode=layer.padding_mode,
        storage=Storage.FLOATS if layer.float_output else Storage.RUNS,
        upsample=layer.has_four_phases,
        frame_split=layer.frame_split,
        scale=layer.scale,
        shifts=layer.norm and not (layer.zero_shift or layer.norm_groups),
        arithmetic=arithmetic,
        odd_start=odd_start and arithmetic.has_pairs,
        fp16_normed=layer.fp16_normed and not layer.norm_groups,
    )


@functools.lru_cache(maxsize=4096)
def streaming_problem(
    layer: ConvLayer,
    input_shape: tuple[int, ...],
    output_shape: tuple[int, ...],
    corner: tuple[int, int],
    history: int,
    frames: int,
    arithmetic: Arithmetic = DIRECT,
    odd_start: bool = False,
) -> Problem:
    """Of one ConvCall. The shapes are a frame's, (H, W, C)."""
    rows, columns = ((input_shape[i], corner[i], output_shape[i] // layer.scale) for i in (0, 1))
    return problem_of(layer, arithmetic, rows, columns, history, frames, odd_start)


@dataclass(frozen=True)
class Tile:
    channels: int
    width: int
    height: int
    taps: int
    """`Problem.patch_taps`."""
    block_k: int
    storage: Storage
    with_shift: bool = True
    """Without, the kernel takes a norm's shift for zero."""
    arithmetic: Arithmetic = DIRECT
    with_fp16_normed: bool = True
    """Without, the kernel stores a norm's result in the route's dtype."""

    @property
    def step_taps(self) -> int:
        return (self.taps + self.arithmetic.row_pairs) * self.taps

    @property
    def patch_pixels(self) -> int:
        return (self.width + self.taps - 1) * (self.height + self.taps - 1)

    def channel_tiles(self, problem: Problem) -> int:
        return ceil_div(problem.out_channels, self.channels)

    def k_blocks(self, problem: Problem) -> int:
        return ceil_div(problem.in_channels, self.block_k)

    def weight_tiles(self, problem: Problem) -> int:
        return problem.groups * problem.phases * self.channel_tiles(problem)

    def weights_in_tile(self, problem: Problem) -> int:
        return self.channels * self.k_blocks(problem) * self.block_k * problem.packed_taps

    def rows_of_tiles(self, problem: Problem) -> int:
        return ceil_div(problem.y.output + problem.odd_start * self.arithmetic.row_pairs, self.height)

    def tiles_in_time(self, problem: Problem) -> int:
        frames = problem.time.output
        return ceil_div(frames + problem.odd_start, 2) if self.arithmetic.frame_pairs else frames

    def count(self, problem: Problem) -> int:
        places = self.rows_of_tiles(problem) * ceil_div(problem.x.output, self.width)
        return places * problem.items * self.tiles_in_time(problem) * self.weight_tiles(problem)


@functools.cache
def cheapest_channels(out_channels: int, choices: tuple[int, ...]) -> int:
    """The tile width that wastes least. Each tile loads the input anew, which costs about as much as 16 channels."""
    return min(choices, key=lambda channels: ceil_div(out_channels, channels) * (channels + 16))
