"""The matrix products of the `sm80`, `sm75` and `simt` routes."""

import ctypes
import functools
from typing import ClassVar

import torch

from .compiler import Variant
from .conv_params import fields
from .frames import RUN
from .gemm_route import GemmRoute, GemmTile, ProductParams
from .hardware import Simt, Sm75, Sm80
from .launch import load_kernel


class _Lines(ctypes.Structure):
    _fields_ = (("first", ctypes.c_void_p), *fields(ctypes.c_int64, "item_stride stride"))


class _Params(ctypes.Structure):
    _fields_ = (*fields(_Lines, "a b"), ("product", ProductParams))


def _lines(lines: torch.Tensor) -> _Lines:
    return _Lines(lines.data_ptr(), lines.stride(0) // RUN if len(lines) > 1 else 0, lines.stride(1) // RUN)


class _PipelineGemm(GemmRoute):
    block_tile: ClassVar[GemmTile]
    warp_tile: ClassVar[tuple[int, int]]
    stages: ClassVar[int] = 2
    spread: ClassVar[int] = 0

    @property
    def tile(self) -> GemmTile:
        return self.block_tile

    @functools.cached_property
    def _variant(self) -> Variant:
        tile, (warp_rows, warp_columns) = self.tile, self.warp_tile
        slots = self.stages * (tile.rows + tile.columns) * tile.block_k // RUN
        shared_bytes = slots * (16 if self.tensor_cores else 32)
        defines = tile.defines(_Params) | {
            "STAGES": self.stages,
            "SPREAD": self.spread,
            "WARP_ROWS": warp_rows,
            "WARP_COLUMNS": warp_columns,
            "TENSOR_CORES": int(self.tensor_cores),
            "SHARED_BYTES": shared_bytes,
        }
        return self.target.variant(f"gemm_{self.name}", defines, shared_bytes=shared_bytes, file="gemm_pipeline")

    def variants(self) -> set[Variant]:
        return {self._variant}

    def launch(self, a: torch.Tensor, b: torch.Tensor, params: ProductParams) -> None:
        a, b = self.aligned(a), self.aligned(b.mT)
        warps = self.tile.rows * self.tile.columns // (self.warp_tile[0] * self.warp_tile[1])
        kernel = load_kernel(self._variant, self.device)
        kernel.launch((params.tiles, 1), 32 * warps, _Params(_lines(a), _lines(b), params))


class Sm80Gemm(Sm80, _PipelineGemm):
    block_tile, warp_tile = GemmTile(128, 128, 64), (64, 64)


class Sm75Gemm(Sm75, _PipelineGemm):
    block_tile, warp_tile = GemmTile(128, 128, 32), (64, 64)


class SimtGemm(Simt, _PipelineGemm):
    block_tile, warp_tile = GemmTile(128, 128, 16), (64, 64)
