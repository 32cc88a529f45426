"""Launches the attention kernel, for one wide head on routes sm90 and sm80."""

import ctypes
import functools
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from ..layout.frames import RUN, addresses, ceil_div
from ..runtime.compiler import Variant
from ..runtime.launch import fields, load_kernel
from ..runtime.target import Target
from .layer import MAX_FRAMES

HEAD_WIDTHS = range(384, 1152 + 1, 128)
"""torch's own kernels are fast on narrower heads."""

_WARPS, _KEYS, _SLOT_BYTES = 8, 256, 16
# What a thread can give to its sums and scores.
_REGISTERS = 192
_MOST_ROW_TILES, _MOST_STAGES = 4, 4


class _Params(ctypes.Structure):
    _fields_ = (
        *fields(ctypes.c_void_p * MAX_FRAMES, "queries keys values output"),
        ("stride", ctypes.c_uint32),
        *fields(ctypes.c_int, "query_count key_count"),
        ("scale", ctypes.c_float),
    )


@dataclass(frozen=True)
class FusedAttention:
    """It needs no scratch memory, and a query's result does not depend on which others are launched with it."""

    target: Target
    channels: int
    most_shared_bytes: int

    @property
    def _row_tiles(self) -> int:
        return min(_MOST_ROW_TILES, _REGISTERS * 16 // (self.channels + _KEYS))

    def _shared_bytes(self, depth: int, stages: int) -> int:
        """As attention.cu lays it out."""
        queries = 16 * self._row_tiles
        stage = depth // RUN * max(queries + _KEYS, self.channels // 2)
        return (stages * stage + _KEYS // RUN * queries) * _SLOT_BYTES + 2 * queries * _WARPS * 4

    @functools.cached_property
    def variant(self) -> Variant:
        # Deep steps need fewer barriers, but too few of them leave the copies no time.
        choices = [(64, _MOST_STAGES), (64, 3), *((32, stages) for stages in range(_MOST_STAGES, 1, -1))]
        depth, stages = next(choice for choice in choices if self._shared_bytes(*choice) <= self.most_shared_bytes)
        shared_bytes = self._shared_bytes(depth, stages)
        defines = {
            "CHANNELS": self.channels,
            "ROW_TILES": self._row_tiles,
            "DEPTH": depth,
            "STAGES": stages,
            "MAX_FRAMES": MAX_FRAMES,
            "SHARED_BYTES": shared_bytes,
            "PARAMS_BYTES": ctypes.sizeof(_Params),
        }
        return self.target.variant("attention", defines, shared_bytes=shared_bytes)

    def attend(self, operands: Sequence[Sequence[torch.Tensor]], outputs: Sequence[torch.Tensor]) -> None:
        """For each frame its queries, keys and values, all (N, C) at one stride, and a dense output."""
        query, key, _ = operands[0]
        sizes = query.stride(0) // RUN, len(query), len(key), self.channels**-0.5
        params = _Params(*map(addresses, zip(*operands, strict=True)), addresses(outputs), *sizes)
        grid = ceil_div(len(query), 16 * self._row_tiles), len(outputs)
        load_kernel(self.variant, query.device).launch(grid, 32 * _WARPS, params)
