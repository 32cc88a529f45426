"""Launches Hopper's own attention kernel, for Wan 2.1's head."""

import ctypes
import functools
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from ..layout.frames import addresses, bytes_of, ceil_div
from ..runtime.compiler import Variant
from ..runtime.launch import fields, load_kernel
from ..runtime.tensor_map import BoxedTensor, TensorMap, tensor_map_of
from ..runtime.wgmma import ALIGNMENT_AND_BARRIER_BYTES, wgmma_from_registers_header, wgmma_header
from .fused_attention import FusedAttention
from .layer import MAX_FRAMES

SM90_HEAD_WIDTH = 384
"""A wider head's sums do not fit one warpgroup's registers."""

_QUERIES, _KEYS, _LINE, _THREADS = 128, 32, 64, 384


class _Params(ctypes.Structure):
    _fields_ = (
        *fields(TensorMap * MAX_FRAMES, "queries keys values"),
        ("output", ctypes.c_void_p * MAX_FRAMES),
        *fields(ctypes.c_int, "query_count key_count"),
        ("scale", ctypes.c_float),
        # The kernel's structure is aligned to 64 bytes, as its tensor maps are.
        ("padding", ctypes.c_char * 52),
    )


def _maps(frames: Sequence[torch.Tensor], pixels_in_box: int) -> tuple[ctypes.Array[ctypes.c_uint64], ...]:
    (pixels, channels), stride = frames[0].shape, frames[0].stride(0)
    shape, box = ((_LINE, count, channels // _LINE, 1, 1) for count in (pixels, pixels_in_box))
    boxed = BoxedTensor(shape, (stride, _LINE, stride, stride), box, (1,) * 5)
    return tuple(tensor_map_of(address, boxed) for address in addresses(frames))


@dataclass(frozen=True)
class Sm90Attention(FusedAttention):
    @functools.cached_property
    def variant(self) -> Variant:
        dtype = self.target.dtype
        pixels = (self.most_shared_bytes - ALIGNMENT_AND_BARRIER_BYTES) // (self.channels * bytes_of(dtype))
        defines = {
            "CHANNELS": self.channels,
            "QUERIES": _QUERIES,
            "KEYS": _KEYS,
            "RING_STAGES": (pixels - _QUERIES) // _KEYS,
            "MAX_FRAMES": MAX_FRAMES,
            "SHARED_BYTES": self.most_shared_bytes,
            "PARAMS_BYTES": ctypes.sizeof(_Params),
        }
        headers = wgmma_header(_KEYS, dtype), wgmma_from_registers_header(self.channels // 2, dtype)
        return self.target.variant("attention_sm90", defines, headers=headers, shared_bytes=self.most_shared_bytes)

    def attend(self, operands: Sequence[Sequence[torch.Tensor]], outputs: Sequence[torch.Tensor]) -> None:
        (query, key, _), by_role = operands[0], zip(*operands, strict=True)
        maps = map(_maps, by_role, (_QUERIES, _KEYS, _KEYS))
        params = _Params(*maps, addresses(outputs), len(query), len(key), self.channels**-0.5)
        load_kernel(self.variant, query.device).launch((ceil_div(len(query), _QUERIES), len(outputs)), _THREADS, params)
