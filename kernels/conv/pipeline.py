"""The `sm80`, `sm75` and `simt` routes. They differ in how a block copies and multiplies, and share the rest."""

import ctypes
import functools
from typing import ClassVar

import torch

from ..layout.frames import RUN, ceil_div
from ..runtime.compiler import Variant
from ..runtime.hardware import Simt, Sm75, Sm80
from ..runtime.launch import load_kernel
from ..runtime.target import ELEMENTS, Target
from .arithmetic import DIRECT, Arithmetic
from .kernel_route import KernelRoute, Launcher
from .pack_weights import StepLayout
from .params import MAX_INPUTS, MAX_TIME_TAPS, ProblemParams, tile_defines
from .pipeline_tiles import SIMT, SM75, SM80, Pipeline, blocks_together, warps_of
from .problem import Problem, Storage, Tile

_ENDLESS = 2**30


def _chain_steps(target: Target, tile: Tile) -> int:
    """A step adds three products to a chain. In fp16, eighteen err by less than rounding to bf16 does.

    An fp16 network has room for the error of three. Turing, which copies through registers, has none left for more.
    """
    if target.before_ampere:
        return 1
    return _ENDLESS if not tile.arithmetic.half_sums else 6 if target.dtype == torch.bfloat16 else 1


class _Params(ctypes.Structure):
    _fields_ = (("input", ctypes.c_void_p * MAX_INPUTS), ("problem", ProblemParams))


def _has_row_pairs(problem: Problem) -> bool:
    # The kernel keeps an address for each time tap, and counts a frame's runs in 32 bits.
    runs = problem.y.input * problem.x.input * problem.groups * ceil_div(problem.in_channels, RUN)
    return problem.patch_taps == 3 and problem.time.taps <= MAX_TIME_TAPS and runs < 2**32


class _PipelineRoute(KernelRoute):
    pipeline: ClassVar[Pipeline]

    def blocks_together(self, tile: Tile) -> int:
        return blocks_together(tile)

    def fastest_arithmetic(self, problem: Problem, fits_fp16: bool) -> Arithmetic:
        if not (self.tensor_cores and _has_row_pairs(problem)):
            return DIRECT
        if self.card.sums_faster_in_fp16:
            # No kernel with fp16 chains stores floats: such a layer's error would go straight into the result.
            half_sums = fits_fp16 and problem.storage != Storage.FLOATS
            return Arithmetic(row_pairs=True, half_sums=half_sums, fp16_operands=fits_fp16)
        # Row pairs ask more of shared memory. With fp32 sums that pays only where it is fast beside the tensor cores.
        pays = not self.before_ampere and not self.card.has_wide_tensor_cores
        return Arithmetic(row_pairs=True, fp16_operands=fits_fp16) if pays else DIRECT

    def choose_tile(self, problem: Problem) -> Tile:
        return self.pipeline.choose_tile(problem, self.card)

    def variant(self, tile: Tile) -> Variant:
        return _variant(self.name, self.target, tile, self.tensor_cores, self.pipeline)

    def step_layout(self, tile: Tile) -> StepLayout:
        columns = 16 if tile.arithmetic.row_pairs else tile.channels
        tap = tile.block_k // RUN * columns
        tap_x = tile.step_taps // tile.taps * tap
        return StepLayout(tap_y=tap, tap_x=tap_x, column=1, run=columns, swizzled=False, part_columns=columns)

    def launcher(self, problem: Problem, tile: Tile, listed: bool) -> Launcher:
        kernel, grid = load_kernel(self.variant(tile), self.device), (tile.count(problem), 1)
        threads = 32 * warps_of(tile)
        return lambda inputs, params: kernel.launch(grid, threads, _Params(inputs, params))


@functools.cache
def _variant(route: str, target: Target, tile: Tile, tensor_cores: bool, pipeline: Pipeline) -> Variant:
    shared_bytes = pipeline.shared_bytes(tile)
    defines = tile_defines(tile, _Params) | {
        "OPERANDS": ELEMENTS[tile.arithmetic.operand_dtype(target.dtype)],
        "WITH_FP16_NORMED": int(tensor_cores),
        "WARPS": warps_of(tile),
        "BLOCKS_TOGETHER": blocks_together(tile),
        "TENSOR_CORES": int(tensor_cores),
        "SHARED_BYTES": shared_bytes,
    }
    if tile.arithmetic.row_pairs:
        defines |= {
            "HALF_SUMS": int(tile.arithmetic.half_sums),
            "CHAIN_STEPS": _chain_steps(target, tile),
            "MAX_TIME_TAPS": MAX_TIME_TAPS,
        }
        name = f"conv_{route}_{'half_' * tile.arithmetic.half_sums}pairs"
        return target.variant(name, defines, shared_bytes=shared_bytes, file="conv_row_pairs")
    return target.variant(f"conv_{route}", defines, shared_bytes=shared_bytes, file="conv_pipeline")


class Sm80Route(Sm80, _PipelineRoute):
    pipeline, attention_shared_bytes = SM80, 99 * 1024


class Sm75Route(Sm75, _PipelineRoute):
    pipeline = SM75


class SimtRoute(Simt, _PipelineRoute):
    pipeline = SIMT
