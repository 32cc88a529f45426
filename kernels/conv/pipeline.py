"""The `sm80`, `sm75` and `simt` routes. They differ in how a block copies and multiplies, and share the rest."""

import ctypes
import functools
from typing import ClassVar

from ..layout.frames import RUN
from ..runtime.compiler import Variant
from ..runtime.hardware import Simt, Sm75, Sm80
from ..runtime.launch import load_kernel
from ..runtime.target import Target
from .kernel_route import KernelRoute, Launcher
from .pack_weights import StepLayout
from .params import MAX_INPUTS, ProblemParams, tile_defines
from .pipeline_tiles import BLOCKS_TOGETHER, SIMT, SM75, SM80, WARPS, Pipeline
from .problem import Problem, Tile


class _Params(ctypes.Structure):
    _fields_ = (("input", ctypes.c_void_p * MAX_INPUTS), ("problem", ProblemParams))


class _PipelineRoute(KernelRoute):
    pipeline: ClassVar[Pipeline]
    blocks_together = BLOCKS_TOGETHER

    def choose_tile(self, problem: Problem) -> Tile:
        return self.pipeline.choose_tile(problem, self.card)

    def variant(self, tile: Tile) -> Variant:
        return _variant(self.name, self.target, tile, self.tensor_cores, self.pipeline.shared_bytes(tile))

    def step_layout(self, tile: Tile) -> StepLayout:
        tap = tile.block_k // RUN * tile.channels
        return StepLayout(tap_y=tap, tap_x=tile.taps * tap, column=1, run=tile.channels, swizzled=False)

    def launcher(self, problem: Problem, tile: Tile, listed: bool) -> Launcher:
        kernel, grid = load_kernel(self.variant(tile), self.device), (tile.count(problem), 1)
        return lambda inputs, params: kernel.launch(grid, WARPS * 32, _Params(inputs, params))


@functools.cache
def _variant(route: str, target: Target, tile: Tile, tensor_cores: bool, shared_bytes: int) -> Variant:
    defines = tile_defines(tile, _Params) | {
        "WARPS": WARPS,
        "BLOCKS_TOGETHER": BLOCKS_TOGETHER,
        "TENSOR_CORES": int(tensor_cores),
        "SHARED_BYTES": shared_bytes,
    }
    return target.variant(f"conv_{route}", defines, shared_bytes=shared_bytes, file="conv_pipeline")


class Sm80Route(Sm80, _PipelineRoute):
    pipeline = SM80


class Sm75Route(Sm75, _PipelineRoute):
    pipeline = SM75


class SimtRoute(Simt, _PipelineRoute):
    pipeline = SIMT
