"""What every route's matrix product does on the host. A subclass brings its kernel."""

import abc
import ctypes
from typing import NamedTuple

import torch

from ...errors import UnsuitedRouteError
from ..layout.channels_last import channels_last, channels_last_variant
from ..layout.frames import RUN, ceil_div, round_up
from ..layout.resize import resized
from ..runtime.compiler import Variant
from ..runtime.hardware import Hardware
from ..runtime.launch import fields, load_all

SLAB_UNIT = 64
"""A multiple of every route's step."""

_MAX_COUNT = 2**30


class ProductParams(ctypes.Structure):
    _fields_ = (
        *fields(ctypes.c_void_p, "output bias"),
        *fields(ctypes.c_int, "rows columns depth tiles slab_depth slab_rows"),
    )


class GemmTile(NamedTuple):
    rows: int
    columns: int
    block_k: int

    def count_in(self, items: int, rows: int, columns: int) -> int:
        return items * ceil_div(rows, self.rows) * ceil_div(columns, self.columns)

    def defines(self, params: type[ctypes.Structure]) -> dict[str, int]:
        names = ("TILE_ROWS", "TILE_COLUMNS", "BLOCK_K", "PARAMS_BYTES")
        return dict(zip(names, (*self, ctypes.sizeof(params)), strict=True))


def is_aligned(lines: torch.Tensor) -> bool:
    """Whether (B, lines, length) consists of whole, aligned runs, as the kernels read them."""
    item_stride, line_stride, stride = lines.stride()
    length = lines.shape[2]
    whole_runs = all(count % RUN == 0 for count in (item_stride, line_stride, length))
    return stride == 1 and whole_runs and line_stride >= length and lines.data_ptr() % 16 == 0


class GemmRoute(Hardware):
    @property
    @abc.abstractmethod
    def tile(self) -> GemmTile: ...

    def slab_tile(self, columns: int) -> GemmTile:
        return self.tile

    @abc.abstractmethod
    def variants(self) -> set[Variant]: ...

    @abc.abstractmethod
    def slab_variant(self, columns: int) -> Variant: ...

    @abc.abstractmethod
    def launch(self, a: torch.Tensor, b: torch.Tensor, params: ProductParams) -> None:
        """`a` and `b` are as `product` takes them, but with one item where that serves them all."""

    def load(self) -> None:
        load_all(frozenset({*self.variants(), channels_last_variant(self.target)}), self.device)

    def aligned(self, lines: torch.Tensor) -> torch.Tensor:
        """(B, lines, depth) itself if the kernels can read it, else a copy that is padded with zeros."""
        if is_aligned(lines):
            return lines
        if lines.stride(2) == 1:
            return resized(lines, lines.shape[1], round_up(lines.shape[2], RUN))
        return channels_last(self.target, lines.mT[:, :, None, None], groups=1)[:, 0, 0]

    def product(self, a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        """(B, M, K) times (B, K, N) plus (N,), at any strides -> contiguous (B, M, N)."""
        (items, rows, depth), columns = a.shape, b.shape[2]
        tiles = self.tile.count_in(items, rows, columns)
        if max(tiles, rows, columns, depth) > _MAX_COUNT:
            raise UnsuitedRouteError("the product has more than 2^30 tiles, rows or columns; split it")
        output = a.new_empty(items, rows, columns)
        if tiles == 0 or depth == 0:
            return output.zero_() if bias is None else output.copy_(bias)
        bias = None if bias is None else bias.contiguous()
        params = ProductParams(
            output.data_ptr(), None if bias is None else bias.data_ptr(), rows, columns, depth, tiles, depth, 0
        )
        self.launch(a[:1] if a.stride(0) == 0 else a, b[:1] if b.stride(0) == 0 else b, params)
        return output

    def product_in_slabs(self, a: torch.Tensor, b: torch.Tensor, output: torch.Tensor, slab_rows: int) -> None:
        """A row of the product reads several of `a`, `slab_rows` apart, as if they lay side by side.

        `a` and `output` are contiguous, `a`'s width is a multiple of SLAB_UNIT, and `b` is stored by columns.
        """
        _, rows, columns = output.shape
        sizes = rows, columns, b.shape[1], self.slab_tile(columns).count_in(*output.shape), a.shape[2], slab_rows
        self.launch(a, b, ProductParams(output.data_ptr(), None, *sizes))
