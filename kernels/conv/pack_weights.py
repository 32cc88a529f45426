"""Weights in the order in which a convolution kernel copies them to shared memory."""

import ctypes
import functools
from collections.abc import Callable
from typing import NamedTuple

import torch

from ..layout.frames import RUN, ceil_div
from ..runtime.compiler import Variant
from ..runtime.launch import MAX_GRID_HEIGHT, fields, load_kernel
from ..runtime.target import Target
from .problem import Problem, Tile

_THREADS, _RUNS_PER_THREAD = 128, 4


class StepLayout(NamedTuple):
    """Strides, in runs, within the weights of one step."""

    tap_y: int
    tap_x: int
    column: int
    run: int
    swizzled: bool
    part_columns: int
    """The weights are stored for this many columns at a time."""


class PackedLayout(ctypes.Structure):
    _fields_ = (
        *fields(ctypes.c_uint32, "tile_channels channel_tiles block_runs k_blocks taps step_taps"),
        *fields(ctypes.c_uint32, "tap_y_place tap_x_place column_place run_place swizzled part_columns"),
    )


def packed_layout(problem: Problem, tile: Tile, step: StepLayout) -> PackedLayout:
    counts = tile.channel_tiles(problem), tile.block_k // RUN, tile.k_blocks(problem), problem.packed_taps
    return PackedLayout(tile.channels, *counts, tile.step_taps, *step)


class _Params(ctypes.Structure):
    _fields_ = (
        *fields(ctypes.c_void_p, "weight packed"),
        *fields(ctypes.c_int64, "out_stride in_stride time_stride y_stride x_stride"),
        *fields(ctypes.c_uint32, "out_channels in_channels y_taps x_taps"),
        ("layout", PackedLayout),
    )


@functools.cache
def pack_variant(target: Target) -> Variant:
    return target.variant("pack_weights", {"THREADS": _THREADS, "PARAMS_BYTES": ctypes.sizeof(_Params)})


def four_phases(weight: torch.Tensor, by_parity: Callable[[torch.Tensor, int], list[torch.Tensor]]) -> torch.Tensor:
    """The kernels for (row, column) parities (0, 0), (0, 1), (1, 0) and (1, 1), given the two along any one axis."""
    return torch.cat([kernel for rows in by_parity(weight, -2) for kernel in by_parity(rows, -1)])


def fold_upsampling(weight: torch.Tensor) -> torch.Tensor:
    """(O, I, T, 3, 3) on a 2x nearest-upsampled image -> (4 * O, I, T, 2, 2) on the image itself.

    Two of three neighbouring taps always land on the same small pixel; which two depends on the output's parity.
    """

    def by_parity(kernel: torch.Tensor, dim: int) -> list[torch.Tensor]:
        before, centre, after = kernel.unbind(dim)
        return [torch.stack([before, centre + after], dim), torch.stack([before + centre, after], dim)]

    return four_phases(weight, by_parity)


def near_taps_of(weight: torch.Tensor) -> torch.Tensor:
    """(4 * O, I, T, 3, 3) -> (4 * O, I, T, 2, 2), in the order of `four_phases`."""
    phases = enumerate(weight.chunk(4))
    return torch.cat([own.narrow(3, phase // 2, 2).narrow(4, phase % 2, 2) for phase, own in phases])


def _for_pairs(weight: torch.Tensor, axis: int, dtype: torch.dtype) -> torch.Tensor:
    """The four taps of F(2,3) along one axis, each rounded once."""
    first, middle, last = weight.unbind(axis)
    paired = weight.new_empty(*weight.shape[:axis], 4, *weight.shape[axis + 1 :], dtype=dtype)
    taps = paired.movedim(axis, 0)
    taps[0], taps[3] = first, last
    for tap, sign in ((1, 1), (2, -1)):
        taps[tap] = first.to(torch.float32, copy=True).add_(last).add_(middle, alpha=sign).div_(2)
    return paired


def pack_weights(
    target: Target, problem: Problem, tile: Tile, layout: StepLayout, weight: torch.Tensor
) -> torch.Tensor:
    """`weight` is (groups * phases * O, I, T, H, W) at any strides."""
    dtype, paired_axis = tile.arithmetic.operand_dtype(target.dtype), 3 if tile.arithmetic.row_pairs else 2
    weight = _for_pairs(weight, paired_axis, dtype) if tile.arithmetic.has_pairs else weight.to(dtype)
    weight_tiles, weights_in_tile = tile.weight_tiles(problem), tile.weights_in_tile(problem)
    packed = weight.new_empty(weight_tiles, weights_in_tile)
    params = _Params(
        weight.data_ptr(), packed.data_ptr(), *weight.stride(), problem.out_channels, problem.in_channels,
        *weight.shape[3:], packed_layout(problem, tile, layout),
    )  # fmt: skip
    blocks_per_column = ceil_div(weights_in_tile // tile.channels, RUN * _THREADS * _RUNS_PER_THREAD)
    grid = (weight_tiles * tile.channels, min(MAX_GRID_HEIGHT, blocks_per_column))
    load_kernel(pack_variant(target), weight.device).launch(grid, _THREADS, params)
    return packed


def pad_to_tiles(values: torch.Tensor, problem: Problem, tile: Tile) -> torch.Tensor:
    """Rows of one value to a channel, in fp32, with zeros up to whole tiles."""
    values = values.reshape(-1, problem.out_channels)
    padded = values.new_zeros(len(values), tile.channel_tiles(problem) * tile.channels, dtype=torch.float32)
    padded[:, : problem.out_channels] = values
    return padded
