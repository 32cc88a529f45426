"""The matrix product of the `sm90` route."""

import ctypes
import functools

import torch

from ..layout.frames import bytes_of, round_up
from ..runtime.compiler import Variant
from ..runtime.hardware import Sm90
from ..runtime.launch import fields, load_kernel
from ..runtime.target import Target
from ..runtime.tensor_map import BoxedTensor, TensorMap, tensor_map_of
from ..runtime.wgmma import ALIGNMENT_AND_BARRIER_BYTES, wgmma_header
from .route import GemmRoute, GemmTile, ProductParams, is_aligned

_TILE, _THREADS = GemmTile(128, 256, 64), 384
# Winograd's layers come in a few widths, and 320 or 384 would leave much of a second tile of 256 empty.
_SLAB_COLUMNS = (256, 192, 160)
_RING_BYTES = 224 * 1024


class _Params(ctypes.Structure):
    _fields_ = (
        *fields(TensorMap, "a b"),
        ("product", ProductParams),
        *fields(ctypes.c_int, "a_has_items b_has_items"),
        # The kernel's structure is aligned to 64 bytes, as its tensor maps are.
        ("padding", ctypes.c_char * (-(ctypes.sizeof(ProductParams) + 8) % 64)),
    )


@functools.cache
def _variant(target: Target, b_by_rows: bool, tile: GemmTile, /) -> Variant:
    stage_bytes = (tile.rows + tile.columns) * tile.block_k * bytes_of(target.dtype)
    stages = _RING_BYTES // stage_bytes
    shared_bytes = stages * stage_bytes + ALIGNMENT_AND_BARRIER_BYTES
    defines = tile.defines(_Params) | {
        "B_BY_ROWS": int(b_by_rows),
        "RING_STAGES": stages,
        "SHARED_BYTES": shared_bytes,
    }
    header = wgmma_header(tile.columns, target.dtype, transposed_b=b_by_rows)
    return target.variant("gemm_sm90", defines, headers=(header,), shared_bytes=shared_bytes)


@functools.cache
def _slab_tile(columns: int) -> GemmTile:
    return _TILE._replace(columns=min(_SLAB_COLUMNS, key=lambda own: round_up(columns, own)))


def _map_of(lines: torch.Tensor, lines_in_box: int) -> ctypes.Array[ctypes.c_uint64]:
    (items, count, length), (item_stride, line_stride, _) = lines.shape, lines.stride()
    # An axis of one may have any stride in torch, but not in a tensor map.
    line_stride = line_stride if count > 1 else length
    item_stride = item_stride if items > 1 else line_stride
    strides = (line_stride, item_stride, item_stride, item_stride)
    boxed = BoxedTensor((length, count, items, 1, 1), strides, (_TILE.block_k, lines_in_box, 1, 1, 1), (1,) * 5)
    return tensor_map_of(lines.data_ptr(), boxed)


class Sm90Gemm(Sm90, GemmRoute):
    @property
    def tile(self) -> GemmTile:
        return _TILE

    def slab_tile(self, columns: int) -> GemmTile:
        return _slab_tile(columns)

    def variants(self) -> set[Variant]:
        return {_variant(self.target, b_by_rows, _TILE) for b_by_rows in (False, True)}

    def slab_variant(self, columns: int) -> Variant:
        return _variant(self.target, False, self.slab_tile(columns))

    def launch(self, a: torch.Tensor, b: torch.Tensor, params: ProductParams) -> None:
        b_by_rows = is_aligned(b)
        a, b = self.aligned(a), b if b_by_rows else self.aligned(b.mT)
        tile = self.slab_tile(params.columns) if params.slab_rows else _TILE
        maps = _map_of(a, tile.rows), _map_of(b, tile.block_k if b_by_rows else tile.columns)
        kernel = load_kernel(_variant(self.target, b_by_rows, tile), self.device)
        grid = (min(params.tiles, self.card.multiprocessors), 1)
        kernel.launch(grid, _THREADS, _Params(*maps, params, len(a) > 1, len(b) > 1))
