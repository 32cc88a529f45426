"""The matrix products of the `sm80`, `sm75` and `simt` routes."""

import ctypes
import functools
from typing import ClassVar

import torch

from ..layout.frames import RUN
from ..runtime.compiler import Variant
from ..runtime.hardware import Simt, Sm75, Sm80
from ..runtime.launch import fields, load_kernel
from .route import GemmRoute, GemmTile, ProductParams, is_aligned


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

    @property
    def tile(self) -> GemmTile:
        return self.block_tile

    @functools.cached_property
    def _variants(self) -> dict[bool, Variant]:
        """By whether B is stored by rows, which only tensor cores can read as it is."""
        return {b_by_rows: self._variant(b_by_rows) for b_by_rows in {False, self.tensor_cores}}

    @functools.cached_property
    def _slab_variant(self) -> Variant:
        return self._variant(b_by_rows=False, slabs=True)

    def _variant(self, b_by_rows: bool, slabs: bool = False) -> Variant:
        tile, (warp_rows, warp_columns) = self.tile, self.warp_tile
        slots = self.stages * (tile.rows + tile.columns) * tile.block_k // RUN
        shared_bytes = slots * (16 if self.tensor_cores else 32)
        defines = tile.defines(_Params) | {
            "STAGES": self.stages,
            "B_BY_ROWS": int(b_by_rows),
            "SLABS": int(slabs),
            "WARP_ROWS": warp_rows,
            "WARP_COLUMNS": warp_columns,
            "TENSOR_CORES": int(self.tensor_cores),
            "SHARED_BYTES": shared_bytes,
        }
        return self.target.variant(f"gemm_{self.name}", defines, shared_bytes=shared_bytes, file="gemm_pipeline")

    def variants(self) -> set[Variant]:
        return set(self._variants.values())

    def slab_variant(self, columns: int) -> Variant:
        return self._slab_variant

    def launch(self, a: torch.Tensor, b: torch.Tensor, params: ProductParams) -> None:
        b_by_rows = self.tensor_cores and is_aligned(b)
        a, b = self.aligned(a), b if b_by_rows else self.aligned(b.mT)
        warps = self.tile.rows * self.tile.columns // (self.warp_tile[0] * self.warp_tile[1])
        kernel = load_kernel(self._slab_variant if params.slab_rows else self._variants[b_by_rows], self.device)
        kernel.launch((params.tiles, 1), 32 * warps, _Params(_lines(a), _lines(b), params))


class Sm80Gemm(Sm80, _PipelineGemm):
    # 48 KiB, so that two blocks share a multiprocessor on RTX cards too.
    block_tile, warp_tile, stages = GemmTile(128, 128, 32), (64, 64), 3


class Sm75Gemm(Sm75, _PipelineGemm):
    block_tile, warp_tile = GemmTile(128, 128, 32), (64, 64)


class SimtGemm(Simt, _PipelineGemm):
    block_tile, warp_tile = GemmTile(128, 128, 16), (64, 64)
