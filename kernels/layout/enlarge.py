"""The shortcut around an upsampling: channels are repeated until there are four for each of the large frame's, which
then spread over a 2x2 square. The small frame has as many channels as the large one, or twice as many.
"""

import ctypes
import functools

import torch

from ..runtime.compiler import Variant
from ..runtime.launch import MAX_GRID_HEIGHT, fields, load_kernel
from ..runtime.target import Target
from .frames import RUN, ceil_div, zero_padding

_THREADS = 256


class SmallFrame(ctypes.Structure):
    _fields_ = (("pixels", ctypes.c_void_p), ("row_stride", ctypes.c_int64), *fields(ctypes.c_uint32, "runs halves"))


class _Params(ctypes.Structure):
    _fields_ = (("small", SmallFrame), ("large", ctypes.c_void_p), *fields(ctypes.c_uint32, "runs height width"))


def small_frame(small: torch.Tensor, large_channels: int) -> SmallFrame:
    channels = small.shape[2]
    return SmallFrame(small.data_ptr(), small.stride(0) // RUN, ceil_div(channels, RUN), channels > large_channels)


@functools.cache
def enlarge_variant(target: Target) -> Variant:
    return target.variant("enlarge", {"THREADS": _THREADS, "PARAMS_BYTES": ctypes.sizeof(_Params)})


def enlarge(target: Target, small: torch.Tensor, large: torch.Tensor) -> None:
    """Both are in the kernels' layout. `small` may be a view that starts within a frame, and may be too large."""
    height, width, runs = large.shape[0] // 2, large.shape[1] // 2, ceil_div(large.shape[2], RUN)
    params = _Params(small_frame(small, large.shape[2]), large.data_ptr(), runs, height, width)
    grid = ceil_div(width * runs, _THREADS), min(height, MAX_GRID_HEIGHT)
    load_kernel(enlarge_variant(target), large.device).launch(grid, _THREADS, params)


def enlarge_in_torch(small: torch.Tensor, large: torch.Tensor) -> None:
    height, width, channels = large.shape
    step = small.shape[2] // channels
    squares = large.view(height // 2, 2, width // 2, 2, channels)
    squares.copy_(small.as_strided(squares.shape, (small.stride(0), step // 2, small.stride(1), 0, step)))
    zero_padding(large)
