"""An encoder's first load: a picture is scaled, and each square of its pixels becomes one pixel's channels.

They are ordered (channel, column, row). Squares may overlap, which gives a layer on three channels enough of them to
fill the tensor cores.
"""

import ctypes
import functools
from typing import NamedTuple

import torch

from ..layout.frames import RUN, ceil_div, zero_padding
from ..layout.padded import padded
from ..runtime.compiler import Variant
from ..runtime.launch import MAX_GRID_HEIGHT, fields, load_kernel
from ..runtime.target import Target
from .problem import PADDING_MODES, Axis

_THREADS = 256


class Patches(NamedTuple):
    y: Axis
    x: Axis
    padding_mode: str
    gain: float
    shift: float
    """Both apply before any padding."""


class _Params(ctypes.Structure):
    _fields_ = (
        *fields(ctypes.c_void_p, "picture frame"),
        *fields(ctypes.c_int * len(Axis._fields), "y x"),
        *fields(ctypes.c_uint32, "padding_mode channels runs"),
        *fields(ctypes.c_float, "gain shift"),
    )


@functools.cache
def patches_variant(target: Target) -> Variant:
    return target.variant("pixel_patches", {"THREADS": _THREADS, "PARAMS_BYTES": ctypes.sizeof(_Params)})


def gather_patches(target: Target, picture: torch.Tensor, patches: Patches, frame: torch.Tensor) -> None:
    """`picture` is dense (H, W, C) in fp32, and `frame` is in the kernels' layout."""
    y, x, mode, gain, shift = patches
    runs = ceil_div(frame.shape[2], RUN)
    params = _Params(
        picture.data_ptr(), frame.data_ptr(), tuple(y), tuple(x),
        PADDING_MODES.index(mode), picture.shape[2], runs, gain, shift,
    )  # fmt: skip
    grid = ceil_div(x.output * runs, _THREADS), min(y.output, MAX_GRID_HEIGHT)
    load_kernel(patches_variant(target), frame.device).launch(grid, _THREADS, params)


def gather_patches_in_torch(picture: torch.Tensor, patches: Patches, frame: torch.Tensor) -> None:
    y, x, mode, gain, shift = patches
    depth = max(y.overhang, x.overhang)
    squares = padded(picture.mul(gain).add_(shift), depth, mode)[depth - y.padding :, depth - x.padding :]
    squares = squares.unfold(1, x.taps, x.stride).unfold(0, y.taps, y.stride)[: y.output, : x.output]
    frame.view(squares.shape).copy_(squares)
    zero_padding(frame)
